//! This file finds the pods that wait for GPU room, and tries them on nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::node_types::NodeType;
use crate::{
    allocator::{NodeRoom, PodRequests},
    model::{ClaimSpec, GpuRequest, GpuSizes, NodeConstraints, Resources, fingerprint},
    state::{ClusterState, PodKind},
};

/// Waiting pods that ask for the same.
pub struct PodGroup<'a> {
    /// Each claim, with the request that it was generated from. That can be had for any GPU.
    pub claims: Vec<(&'a Arc<ClaimSpec>, Option<&'a GpuRequest>)>,
    pub resources: Resources,
    pub node_constraints: &'a NodeConstraints,
    pub is_one_per_node: bool,
    /// When the oldest of them was created.
    pub since: Timestamp,
    pub count: usize,
}

impl PodGroup<'_> {
    /// Puts up to `count` of the pods on a node, and returns how many that is.
    pub fn fill(&self, state: &ClusterState, room: &mut NodeRoom, count: usize) -> usize {
        let physical = room
            .node()
            .real_gpus()
            .filter(|gpu| gpu.model.is_physical_gpu());
        let sizes = GpuSizes::from_mib(physical.map(|gpu| gpu.model.total.memory().floor_mib()));
        let for_this_node = |(spec, request): &(&Arc<ClaimSpec>, Option<&GpuRequest>)| {
            let generated = request.and_then(|request| request.claim_spec(&sizes));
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

/// The pods that the scheduler has turned down. One that a budget holds back has no claim.
pub fn waiting_groups(state: &ClusterState) -> Vec<PodGroup<'_>> {
    let mut groups: BTreeMap<u64, PodGroup> = BTreeMap::new();
    let mut counted_claims = BTreeSet::new();
    for (key, pod, waiting) in state.waiting_pods() {
        let claims = state.pod_claims(key, pod);
        let has_all_claims =
            claims.missing.is_empty() && claims.specs_without_claim().next().is_none();
        let is_free_to_move = pod.node.is_none()
            && claims.tied_to.is_none()
            && !state.nominations().contains_key(key);
        let is_ours = claims.specs().any(|spec| state.uses_our_classes(spec));
        if !(waiting.unschedulable && has_all_claims && is_free_to_move && is_ours)
            || waiting.lacks_volume
        {
            continue;
        }
        // Pods that share a claim need its GPU once.
        let mut open = claims.open.iter().filter_map(|(_, claim)| claim.as_ref());
        if !open.all(|(key, _)| counted_claims.insert(key.clone())) {
            continue;
        }
        let request_of = |claim: &str| {
            let reference = pod
                .claims
                .iter()
                .find(|reference| reference.claim.as_deref() == Some(claim))?;
            waiting.gpu_requests.get(reference.template.as_deref()?)
        };
        let identity = fingerprint(PodKind::of(pod, waiting, &claims));
        let group = groups.entry(identity).or_insert_with(|| PodGroup {
            claims: claims
                .open
                .iter()
                .map(|(spec, claim)| {
                    (
                        *spec,
                        claim.as_ref().and_then(|(key, _)| request_of(key.name())),
                    )
                })
                .collect(),
            resources: pod.resources,
            node_constraints: &waiting.node_constraints,
            is_one_per_node: waiting.is_one_per_node,
            since: pod.created,
            count: 0,
        });
        group.since = group.since.min(pod.created);
        group.count += 1;
    }
    groups.into_values().collect()
}
