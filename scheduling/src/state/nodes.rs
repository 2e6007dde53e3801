//! This file stores the nodes. It lists apart the few that each pass has to look at.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use crate::model::Node;

#[derive(Default)]
pub(super) struct Nodes {
    all: Vec<Node>,
    /// These three hold positions in `all`.
    by_name: HashMap<Arc<str>, usize>,
    marked: BTreeSet<usize>,
    with_gpus_out_of_service: BTreeSet<usize>,
}

impl Nodes {
    pub fn all(&self) -> &[Node] {
        &self.all
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn marked(&self) -> impl Iterator<Item = &Node> {
        self.marked.iter().map(|position| &self.all[*position])
    }

    pub fn with_gpus_out_of_service(&self) -> impl Iterator<Item = &Node> {
        self.with_gpus_out_of_service
            .iter()
            .map(|position| &self.all[*position])
    }

    /// The node is added if it is new, and removed once nothing refers to it.
    pub fn update(&mut self, name: &str, version: u64, update: impl FnOnce(&mut Node)) {
        let position = self.position(name).unwrap_or_else(|| self.add(name.into()));
        let node = &mut self.all[position];
        node.set_version(version);
        update(node);
        if node.is_unreferenced() {
            self.remove(position);
        }
        self.list(position);
    }

    fn add(&mut self, name: Arc<str>) -> usize {
        let position = self.all.len();
        self.all.push(Node::named(name.clone()));
        self.by_name.insert(name, position);
        position
    }

    fn remove(&mut self, position: usize) {
        let removed = self.all.swap_remove(position);
        self.by_name.remove(&removed.name);
        if let Some(moved) = self.all.get(position) {
            self.by_name.insert(moved.name.clone(), position);
        }
        self.list(self.all.len());
    }

    fn list(&mut self, position: usize) {
        let node = self.all.get(position);
        let is_out_of_service = |node: &Node| node.out_of_service().next().is_some();
        for (list, is_member) in [
            (&mut self.marked, node.is_some_and(Node::is_marked)),
            (
                &mut self.with_gpus_out_of_service,
                node.is_some_and(is_out_of_service),
            ),
        ] {
            match is_member {
                true => list.insert(position),
                false => list.remove(&position),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::model::{NodeInfo, WAKE_LABEL};

    #[test]
    fn the_lists_follow_nodes_that_change_come_and_go() {
        let (mut nodes, mut rng, mut listed) = (Nodes::default(), Rng::with_seed(1), [0, 0]);
        for version in 1..2000 {
            let label = rng.choice(["other", WAKE_LABEL]).unwrap();
            let info = NodeInfo {
                labels: [(label.into(), "true".into())].into(),
                ..NodeInfo::default()
            };
            nodes.update(&rng.u8(..5).to_string(), version, |node| {
                node.info = (rng.u8(..3) > 0).then(|| Arc::new(info));
                node.withdrawn = rng.bool().then(|| "g0=xid-79".into());
            });
            let versions = |nodes: &mut dyn Iterator<Item = &Node>| {
                nodes.map(|node| node.version).collect::<Vec<_>>()
            };
            let all = nodes.all().iter();
            assert_eq!(
                versions(&mut nodes.marked()),
                versions(&mut all.clone().filter(|node| node.has_wake_label()))
            );
            assert_eq!(
                versions(&mut nodes.with_gpus_out_of_service()),
                versions(&mut all.clone().filter(|node| node.withdrawn.is_some()))
            );
            assert!(
                all.enumerate()
                    .all(|(position, node)| nodes.position(&node.name) == Some(position))
            );
            listed = [
                listed[0] + nodes.marked.len(),
                listed[1] + nodes.with_gpus_out_of_service.len(),
            ];
        }
        assert!(listed.iter().all(|count| *count > 1000), "{listed:?}");
    }
}
