//! This file keeps the nodes as they are expected to be, with the pods that a pass has put on them.

use std::collections::HashMap;

use crate::{
    allocator::{Against, Allocator, Fit},
    explain::NodeSet,
    model::{ExpectedNode, Resources},
    placement::nomination_for,
    state::{ClusterState, Nomination, UnboundPod},
};

#[derive(Clone)]
pub struct ExpectedNodes<'a> {
    state: &'a ClusterState,
    /// In the order of the state's.
    pub nodes: Vec<ExpectedNode<'a>>,
    /// The planner caches scores by version. These count down from the top, to stay apart from the
    /// state's.
    pub last_version: u64,
    /// For each kind of pod, how many of its nodes are known to have no room. Room only shrinks.
    full: HashMap<u64, usize>,
}

impl<'a> ExpectedNodes<'a> {
    pub fn new(state: &'a ClusterState, last_version: u64) -> Self {
        Self {
            state,
            nodes: state.nodes().iter().map(ExpectedNode::unchanged).collect(),
            last_version,
            full: HashMap::new(),
        }
    }

    pub fn add(&mut self, nomination: &Nomination) {
        let Some(position) = self.state.node_position(&nomination.node) else {
            return;
        };
        let node = self.nodes[position].change();
        nomination.add_to(node);
        self.last_version -= 1;
        node.version = self.last_version;
    }

    /// Makes these GPUs look full.
    pub fn close(&mut self, node: &str, gpus: &[String]) {
        self.add(&Nomination::of_whole_gpus(node, gpus, Resources::default()));
    }

    /// The first of the pod's nodes that has room for it.
    pub fn first_fit(&mut self, pod: &UnboundPod, allowed: &NodeSet) -> Option<Nomination> {
        let full = self.full.entry(pod.kind).or_default();
        let allocator = Allocator::for_specs(self.state, pod.claims.specs()).ok()?;
        while let Some(position) = allowed.positions.get(*full) {
            let node = &self.nodes[*position];
            // What keeps its replicas apart may keep it off any node that is in use.
            let is_open =
                node.is_idle() || !(pod.waiting.is_one_per_node && pod.waiting.unschedulable);
            if is_open
                && pod.pod.resources.fits_in(node.free_resources())
                && let Fit::Yes(results) = allocator.fit(node, Against::Expected)
            {
                return Some(nomination_for(node, &results, pod.pod.resources));
            }
            *full += 1;
        }
        None
    }
}
