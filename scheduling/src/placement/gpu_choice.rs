//! This file chooses a pod's GPUs within one node.
//!
//! The scheduler takes the first GPUs that fit. So a choice is an order of the node's GPUs, and what
//! the allocator finds in that order.

use super::{
    gpu_load,
    needed_room::{self, Candidate, Need},
};
use crate::{
    allocator::{Against, AllocationResult, Allocator, Fit},
    model::{CapacityName, ConsumedCapacity, Gpu, GpuStrategy, Node, RecentSizes},
};

/// For a GPU that has a replica of the same workload, in the unit of [`gpu_load`].
const BESIDE_REPLICA: f32 = 12.0;
/// There are four attributes of nearness. After them come GPUs of one model, and then any.
const SAME_MODEL: usize = 4;

/// What decides among GPUs, apart from their tenants.
#[derive(Clone, Copy)]
pub struct Criteria<'a> {
    pub strategy: GpuStrategy,
    pub recent: &'a RecentSizes,
    pub waiting: &'a [Need<'a>],
    /// The positions of the GPUs that have a replica of the pod.
    pub replicas: &'a [usize],
}

pub struct GpuChoice {
    pub results: Vec<AllocationResult>,
    /// From 0 for one GPU or one NVLink group, to 5 for GPUs of different models.
    pub distance: usize,
}

impl<'a> Criteria<'a> {
    /// For a pod of which only the strategy is known.
    pub fn new(strategy: GpuStrategy, recent: &'a RecentSizes) -> Self {
        Self {
            strategy,
            recent,
            waiting: &[],
            replicas: &[],
        }
    }

    /// The positions of the node's GPUs, each with its cost, from the best to the worst. Among equals
    /// the lowest index comes first. The cost is infinite where the tenant does not fit.
    pub fn rank(
        &self,
        node: &Node,
        consumed_of: impl Fn(&Gpu) -> Option<ConsumedCapacity>,
    ) -> Vec<(usize, f32)> {
        let free_of = |gpu: &Gpu| {
            gpu.model
                .fraction(gpu.free(gpu.expected), CapacityName::Memory)
        };
        let (mut product, mut free_of_each) = (None, Vec::new());
        let mut ranked = Vec::with_capacity(node.gpu_count());
        for position in node.real_positions() {
            let gpu = &node.gpus[position];
            let fits = |new: &ConsumedCapacity| !(gpu.expected + *new).exceeds(gpu.model.total);
            let Some(new) = consumed_of(gpu).filter(fits) else {
                ranked.push((position, f32::INFINITY));
                continue;
            };
            let mut cost = match self.strategy {
                GpuStrategy::Pack => free_of(gpu),
                _ if self.replicas.contains(&position) => gpu_load::load(gpu, new) + BESIDE_REPLICA,
                _ => gpu_load::load(gpu, new),
            };
            if self.strategy == GpuStrategy::Auto {
                if product.replace(gpu.model.product) != Some(gpu.model.product) {
                    let alike = node
                        .real_gpus()
                        .filter(|other| other.model.product == gpu.model.product && !other.tainted);
                    free_of_each = alike.map(free_of).collect();
                }
                let candidate = Candidate {
                    gpu,
                    size: needed_room::size_on(gpu, new),
                    free: free_of(gpu),
                    free_of_each: &free_of_each,
                };
                cost += needed_room::cost_for_recent(self.recent, &candidate)
                    + needed_room::cost_for_waiting(self.waiting, &candidate);
            }
            // Rounding errors must not decide among equals.
            ranked.push((position, (cost * 1000.0).round()));
        }
        ranked.sort_by(|left, right| left.1.total_cmp(&right.1));
        ranked
    }
}

impl GpuChoice {
    /// `first_fit` is what the pod would get in the node's present order.
    pub fn new(
        criteria: Option<Criteria>,
        allocator: &Allocator,
        node: &Node,
        first_fit: Vec<AllocationResult>,
    ) -> Self {
        let choice = |results, distance| Self { results, distance };
        let Some(criteria) = criteria.filter(|_| node.gpu_count() > 1) else {
            return choice(first_fit, 0);
        };
        let ranked = criteria.rank(node, |gpu| allocator.consumed_of(gpu));
        let order: Vec<usize> = ranked.iter().map(|(position, _)| *position).collect();
        let results = match allocator.fit_in_order(node, &order, Against::Expected) {
            Fit::Yes(results) => results,
            _ => first_fit,
        };
        if results.iter().all(|result| result.gpu == results[0].gpu) {
            return choice(results, 0);
        }
        (0..=SAME_MODEL)
            .find_map(|distance| {
                Some(choice(
                    best_group(allocator, node, &ranked, distance)?,
                    distance,
                ))
            })
            .unwrap_or(choice(results, SAME_MODEL + 1))
    }
}

/// The best GPUs of one model that are no further apart than `distance`. Among equals it takes the
/// group that has the fewest to offer, and leaves the larger ones whole.
fn best_group(
    allocator: &Allocator,
    node: &Node,
    ranked: &[(usize, f32)],
    distance: usize,
) -> Option<Vec<AllocationResult>> {
    let group_of = |position: usize| {
        let gpu = &node.gpus[position];
        Some((
            gpu.model.product,
            gpu.info.groups.get(distance).copied().unwrap_or(Some(0))?,
        ))
    };
    let mut tried = Vec::new();
    let mut best: Option<((f32, usize), Vec<AllocationResult>)> = None;
    for group in ranked
        .iter()
        .filter_map(|(position, _)| group_of(*position))
    {
        if tried.contains(&group) {
            continue;
        }
        tried.push(group);
        let members = ranked
            .iter()
            .filter(|(position, _)| group_of(*position) == Some(group));
        let order: Vec<usize> = members.clone().map(|(position, _)| *position).collect();
        if let Fit::Yes(results) = allocator.fit_in_order(node, &order, Against::Expected)
            && results.iter().all(|result| order.contains(&result.gpu))
        {
            let open = members.filter(|(_, cost)| cost.is_finite());
            let taken = open
                .clone()
                .filter(|(position, _)| results.iter().any(|result| result.gpu == *position));
            let rank = (taken.map(|(_, cost)| cost).sum(), open.count());
            if best.as_ref().is_none_or(|(least, _)| rank < *least) {
                best = Some((rank, results));
            }
        }
    }
    best.map(|(_, results)| results)
}
