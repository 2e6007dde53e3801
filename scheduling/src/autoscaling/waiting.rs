//! This file groups the pods that need a new node, and tries them on nodes.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::node_types::NodeType;
use crate::{
    allocator::{NodeRoom, PodRequests},
    model::{ClaimSpec, GpuRequest, GpuSizes, NodeConstraints, Resources},
    state::{ClusterState, UnboundPod},
};

/// Waiting pods that ask for the same.
pub struct AlikePods<'a> {
    /// Each claim, with the request that it was generated from. That can be had for any GPU.
    pub claims: Vec<(&'a Arc<ClaimSpec>, Option<&'a GpuRequest>)>,
    pub resources: Resources,
    pub node_constraints: &'a NodeConstraints,
    pub is_one_per_node: bool,
    /// When the oldest of them was created.
    pub since: Timestamp,
    pub count: usize,
}

impl<'a> AlikePods<'a> {
    pub fn of(pod: &'a UnboundPod) -> Self {
        let request_of = |spec: &Arc<ClaimSpec>| {
            let template = pod.claims.template_of(spec)?;
            pod.waiting.gpu_requests.get(template)
        };
        Self {
            claims: pod
                .claims
                .specs()
                .map(|spec| (spec, request_of(spec)))
                .collect(),
            resources: pod.pod.resources,
            node_constraints: &pod.node_constraints,
            is_one_per_node: pod.waiting.is_one_per_node,
            since: pod.pod.created,
            count: 0,
        }
    }

    /// Puts up to `count` of the pods on a node, and returns how many that is.
    pub fn fill(&self, state: &ClusterState, room: &mut NodeRoom, count: usize) -> usize {
        let physical = room
            .node()
            .real_gpus()
            .filter(|gpu| gpu.model.is_physical_gpu());
        let sizes = GpuSizes::from_mib(physical.map(|gpu| gpu.model.total.memory().floor_mib()));
        let for_this_node = |(spec, request): &(&Arc<ClaimSpec>, Option<&GpuRequest>)| {
            let generated = request.and_then(|request| request.claim_spec(&sizes, state.cluster()));
            generated.map_or_else(|| Arc::clone(spec), Arc::new)
        };
        let specs: Vec<_> = self.claims.iter().map(for_this_node).collect();
        let count = if self.is_one_per_node {
            count.min(1)
        } else {
            count
        };
        let pod = PodRequests {
            state,
            specs: specs.iter().collect(),
            resources: self.resources,
        };
        (0..count).take_while(|_| room.try_place(&pod)).count()
    }

    pub fn may_run_on(&self, node_type: &NodeType) -> bool {
        let info = node_type.node.info.as_ref();
        info.is_some_and(|info| {
            self.node_constraints
                .may_allow_new(&info.labels, &info.taints)
        })
    }

    /// How many of the pods an empty node of this type holds.
    pub fn per_node(&self, state: &ClusterState, node_type: &NodeType, at_most: usize) -> usize {
        self.fill(state, &mut NodeRoom::of(&node_type.node), at_most)
    }
}

pub fn groups_of<'a>(pods: &[&'a UnboundPod]) -> Vec<AlikePods<'a>> {
    let mut positions = BTreeMap::new();
    let mut groups = Vec::new();
    for pod in pods {
        let position = *positions.entry(pod.kind).or_insert(groups.len());
        if position == groups.len() {
            groups.push(AlikePods::of(pod));
        }
        let group = &mut groups[position];
        group.since = group.since.min(pod.pod.created);
        group.count += 1;
    }
    groups
}
