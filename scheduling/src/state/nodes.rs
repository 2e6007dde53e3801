//! This file stores the nodes. It lists apart the few that each pass has to look at.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use smallvec::SmallVec;

use crate::model::{Gpu, Node, fingerprint};

#[derive(Default)]
pub(super) struct Nodes {
    all: Vec<Node>,
    /// For each node. See [`Self::likenesses`].
    likenesses: Vec<SmallVec<[u64; 8]>>,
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

    /// The GPUs of a node and one of its placeholders, each with a hash that is the same for all of
    /// one model that have the same allocations and taints.
    pub fn likenesses(&self, position: usize) -> impl Iterator<Item = (&Gpu, u64)> {
        let node = &self.all[position];
        let gpus = node.gpus[first_distinct(node)..].iter();
        gpus.zip(self.likenesses[position].iter().copied())
    }

    /// The node is added if it is new, and removed once nothing refers to it.
    pub fn update(&mut self, name: &str, version: u64, update: impl FnOnce(&mut Node)) {
        let position = self.position(name).unwrap_or_else(|| self.add(name.into()));
        let node = &mut self.all[position];
        node.version = version;
        update(node);
        let gpus = &node.gpus[first_distinct(node)..];
        self.likenesses[position] = gpus.iter().map(likeness).collect();
        if node.is_unreferenced() {
            self.remove(position);
        }
        self.list(position);
    }

    fn add(&mut self, name: Arc<str>) -> usize {
        let position = self.all.len();
        self.all.push(Node::named(name.clone()));
        self.likenesses.push(SmallVec::new());
        self.by_name.insert(name, position);
        position
    }

    fn remove(&mut self, position: usize) {
        let removed = self.all.swap_remove(position);
        self.likenesses.swap_remove(position);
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

/// The placeholders come first, and are all alike.
fn first_distinct(node: &Node) -> usize {
    node.real_positions().start.saturating_sub(1)
}

fn likeness(gpu: &Gpu) -> u64 {
    fingerprint((
        gpu.model.id,
        gpu.allocated,
        gpu.tainted.then(|| &gpu.info.taints),
    ))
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
