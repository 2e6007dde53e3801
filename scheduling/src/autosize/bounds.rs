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
pub fn largest_gpu(state: &ClusterState, constraints: &NodeConstraints) -> Option<Bytes> {
    let gpu_nodes = || state.nodes().iter().filter(|node| !node.gpus.is_empty());
    let allowed = || gpu_nodes().filter(|node| node.satisfies(constraints));
    let present = allowed()
        .flat_map(|node| node.real_gpus())
        .map(|gpu| gpu.model.total.memory())
        .max();
    let expected = state.expected_gpu_sizes().mib().last().map(Bytes::mib);
    present
        .filter(|_| allowed().count() < gpu_nodes().count())
        .or(expected)
}

pub fn of_gpu(largest: Bytes) -> Bound {
    Bound::at_most(largest, "the largest GPU")
}

/// A namespace's budget of memory.
#[derive(Clone, Copy)]
pub struct Budget {
    limit: Bytes,
    pub free: Bytes,
}

impl Budget {
    pub fn of(state: &ClusterState, namespace: &str) -> Option<Self> {
        let limit = Bytes(Limits::of(state, namespace).on(BudgetResource::Memory)?);
        let charges = Charges::new(state);
        let claims = in_namespace(state.claims(), namespace);
        Some(Self {
            limit,
            free: limit - claims.map(|(_, claim)| charges.held_by(claim).memory).sum(),
        })
    }

    /// `own` is what the container holds in all its `replicas`. Other workloads come and go, so what
    /// they hold cuts a size only down to what is `needed`.
    pub fn bounds(self, own: Bytes, replicas: usize, needed: Bytes) -> [Bound; 2] {
        let each = |total: Bytes| Bytes(total.0 / replicas.max(1) as u64);
        [
            Bound::at_most(each(self.limit), "the namespace's budget"),
            Bound::at_most(
                each(self.free + own).max(needed),
                "what is free of the namespace's budget",
            ),
        ]
    }
}
