//! This file keeps a learned size within what a new pod could be given.

use tranche_api::{
    names::{GPU_MEMORY, GPU_MEMORY_LIMIT},
    units::Bytes,
};

use super::learning::Wanted;
use crate::{
    budget::{Charges, Limits},
    model::{BudgetResource, GpuLimit, NodeConstraints, in_namespace},
    state::ClusterState,
};

/// A size that may not be passed, and what sets it.
pub struct Bound {
    size: Bytes,
    is_minimum: bool,
    source: String,
}

impl Bound {
    fn at_most(size: Bytes, source: impl Into<String>) -> Self {
        Self {
            size: Bytes::mib(size.floor_mib()),
            is_minimum: false,
            source: source.into(),
        }
    }
}

/// No bound takes a size beyond the written one, which is the user's own choice.
pub fn within(
    mut wanted: Wanted,
    written: Bytes,
    bounds: impl IntoIterator<Item = Bound>,
) -> Wanted {
    let needed = wanted.size;
    for Bound {
        size,
        is_minimum,
        source,
    } in bounds
    {
        let (allowed, word) = match is_minimum {
            true => (wanted.size.max(size.min(written)), "least"),
            false => (wanted.size.min(size.max(written)), "most"),
        };
        if allowed != wanted.size {
            wanted.size = allowed;
            wanted.stopped_by = Some(format!(
                "it would get {needed}, but {source} allows at {word} {size}"
            ));
        }
    }
    wanted
}

/// The bounds that the webhook would refuse a pod for.
pub fn of_pod(limit_ranges: &[GpuLimit], memory_limit: Option<Bytes>) -> Vec<Bound> {
    let mut bounds = Vec::from_iter(
        memory_limit.map(|limit| Bound::at_most(limit, format!("its {GPU_MEMORY_LIMIT}"))),
    );
    for limit in limit_ranges
        .iter()
        .filter(|limit| limit.resource == GPU_MEMORY)
    {
        let source = format!("the LimitRange {}", limit.limit_range);
        bounds.extend(limit.max.map(|max| Bound::at_most(max.into(), &source)));
        bounds.extend(limit.min.map(|min| Bound {
            size: min.into(),
            is_minimum: true,
            source,
        }));
    }
    bounds
}

/// If the pod's constraints rule out no node, the GPUs that an autoscaler can add count too.
pub fn of_gpus(state: &ClusterState, constraints: Option<&NodeConstraints>) -> Option<Bound> {
    let gpu_nodes = || state.nodes().iter().filter(|node| !node.gpus.is_empty());
    let allowed = || gpu_nodes().filter(|node| constraints.is_none_or(|own| node.satisfies(own)));
    let present = allowed()
        .flat_map(|node| node.real_gpus())
        .map(|gpu| gpu.model.total.memory())
        .max();
    let expected = state.expected_gpu_sizes().mib().last().map(Bytes::mib);
    let largest = present
        .filter(|_| allowed().count() < gpu_nodes().count())
        .or(expected)?;
    Some(Bound::at_most(largest, "the largest GPU"))
}

/// What the namespace's budget has left. Returns `None` if it has no budget of memory.
pub fn free_budget(state: &ClusterState, namespace: &str) -> Option<Bytes> {
    let limit = Limits::of(state, namespace).on(BudgetResource::Memory)?;
    let charges = Charges::new(state);
    let claims = in_namespace(state.claims(), namespace);
    Some(Bytes(limit) - claims.map(|(_, claim)| charges.held_by(claim).memory).sum())
}

/// `own` is what the container holds in all pods of its workload.
pub fn of_budget(free: Bytes, own: Bytes) -> Bound {
    Bound::at_most(free + own, "the namespace's budget")
}
