//! This file holds the nodes that a pod may run on, with their GPUs in groups that are alike.
//!
//! A large cluster has far fewer such groups than GPUs. So each kind of pod is tried on the groups.

use std::cell::OnceCell;

use crate::{
    model::{Gpu, Node, read_ahead, touch_text},
    state::{ClusterState, UnboundPod},
};

/// GPUs of one model, of which the same is allocated.
pub(super) struct GpuGroup<'a> {
    /// The member whose node's name comes first.
    pub node: &'a Node,
    pub gpu: &'a Gpu,
    pub count: usize,
}

pub struct NodeSet<'a> {
    pub nodes: Vec<&'a Node>,
    /// The position of each among the cluster's nodes.
    pub positions: Vec<usize>,
    state: &'a ClusterState,
    with_withdrawn: OnceCell<Vec<&'a Node>>,
    groups: OnceCell<Vec<GpuGroup<'a>>>,
}

impl<'a> NodeSet<'a> {
    /// The nodes that the scheduler would consider.
    pub fn allowed_for(state: &'a ClusterState, pod: &UnboundPod) -> Self {
        let is_allowed = |(_, node): &(usize, &Node)| {
            pod.claims.tied_to.is_none_or(|name| *name == *node.name)
                && node.satisfies(&pod.node_constraints)
        };
        let (positions, nodes) = state.nodes().iter().enumerate().filter(is_allowed).unzip();
        Self {
            nodes,
            positions,
            state,
            with_withdrawn: OnceCell::new(),
            groups: OnceCell::new(),
        }
    }

    /// Those whose driver has left devices out of its slices.
    pub(super) fn with_withdrawn(&self) -> &[&'a Node] {
        self.with_withdrawn.get_or_init(|| {
            self.nodes
                .iter()
                .copied()
                .filter(|node| node.withdrawn.is_some())
                .collect()
        })
    }

    /// One placeholder of each node is among them too.
    pub(super) fn groups(&self) -> &[GpuGroup<'a>] {
        self.groups.get_or_init(|| {
            let mut groups: Vec<GpuGroup> = Vec::new();
            // The keys are hashes already, so a quick hasher will do.
            let mut positions = foldhash::HashMap::default();
            let nodes = read_ahead(self.nodes.iter(), |node| touch_text(&node.name));
            for (&node, &in_cluster) in nodes.zip(&self.positions) {
                for (gpu, likeness) in self.state.gpu_likenesses(in_cluster) {
                    let position = *positions.entry(likeness).or_insert(groups.len());
                    match groups.get_mut(position) {
                        Some(group) if node.name < group.node.name => {
                            *group = GpuGroup {
                                node,
                                gpu,
                                count: group.count + 1,
                            };
                        }
                        Some(group) => group.count += 1,
                        None => groups.push(GpuGroup {
                            node,
                            gpu,
                            count: 1,
                        }),
                    }
                }
            }
            groups
        })
    }
}
