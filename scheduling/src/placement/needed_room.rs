//! This file says what a new tenant costs on one GPU, by the room that it takes from larger pods.
//! The unit is that of [`super::gpu_load`]. Sizes and free memory are parts of one GPU's memory.

use jiff::Timestamp;

use crate::{
    allocator::{Against, Allocator, Fit},
    model::{CapacityName, ConsumedCapacity, Gpu, Node, RecentSizes},
    state::{ClusterState, UnboundPod},
};

/// For a whole GPU that recent pods are likely to need again. `hack/bench bill` measures it.
const RECENT: f32 = 20.0;
/// For a whole GPU that a waiting pod needs.
const WAITING: f32 = 200.0;
/// Only the first kinds of the queue count.
const MAX_WAITING_KINDS: usize = 32;
/// Keeps rounding errors from making an exact fit look too large.
const EPSILON: f32 = 1e-4;

/// One GPU that the new tenant could take, among the node's GPUs of that model.
pub struct Candidate<'a> {
    pub gpu: &'a Gpu,
    pub size: f32,
    pub free: f32,
    /// Includes its own.
    pub free_of_each: &'a [f32],
}

pub fn size_on(gpu: &Gpu, used: ConsumedCapacity) -> f32 {
    match used.whole {
        0 => gpu.model.fraction(used.amounts, CapacityName::Memory),
        _ => 1.0,
    }
}

fn places(free: f32, size: f32) -> f32 {
    (free / size + EPSILON).max(0.0) as u32 as f32
}

/// The node's free memory is expected to be asked for in the same mix of sizes as before. A place
/// that is left over beyond that mix costs nothing.
pub fn cost_for_recent(recent: &RecentSizes, candidate: &Candidate) -> f32 {
    let sizes = recent.on(&candidate.gpu.model);
    let all_held: f32 = sizes.clone().map(|(size, count)| size * count as f32).sum();
    let free_after = candidate.free_of_each.iter().sum::<f32>() - candidate.size;
    let (mut held, mut cost) = (0.0, 0.0_f32);
    for (size, count) in sizes.take_while(|(size, _)| *size > candidate.size + EPSILON) {
        held += size * count as f32;
        if places(candidate.free - candidate.size, size) < places(candidate.free, size) {
            let needed = (held / all_held * free_after).min(held) / size;
            let left = candidate
                .free_of_each
                .iter()
                .map(|free| places(*free, size))
                .sum::<f32>()
                - 1.0;
            cost = cost.max(size * (needed - left).clamp(0.0, 1.0));
        }
    }
    RECENT * cost
}

struct WaitingKind<'a> {
    pod: &'a UnboundPod<'a>,
    allocator: Allocator<'a>,
    count: usize,
}

/// The pods that have yet to be given room.
#[derive(Default)]
pub struct WaitingPods<'a>(Vec<WaitingKind<'a>>);

/// So many GPUs that each have room for such a pod.
pub struct Need<'a> {
    allocator: &'a Allocator<'a>,
    places: usize,
}

impl<'a> WaitingPods<'a> {
    pub fn new(state: &'a ClusterState, pods: &'a [UnboundPod<'a>], now: Timestamp) -> Self {
        let wants_room = |pod: &&UnboundPod| {
            let is_held = pod.lacks_claim() && pod.pod.is_stuck(true, now);
            !is_held && !pod.waiting.held_by_others && !state.nominations().contains_key(pod.key)
        };
        let mut kinds: Vec<WaitingKind> = Vec::new();
        for pod in pods.iter().filter(wants_room) {
            if let Some(kind) = kinds.iter_mut().find(|kind| kind.pod.kind == pod.kind) {
                kind.count += 1;
            } else if kinds.len() < MAX_WAITING_KINDS
                && let Ok(allocator) = Allocator::for_specs(state, pod.claims.specs())
            {
                kinds.push(WaitingKind {
                    pod,
                    allocator,
                    count: 1,
                });
            }
        }
        Self(kinds)
    }

    pub fn remove(&mut self, pod: &UnboundPod) {
        if let Some(kind) = self.0.iter_mut().find(|kind| kind.pod.kind == pod.kind) {
            kind.count = kind.count.saturating_sub(1);
        }
    }

    /// A pod that could not run on the node even if that were empty needs nothing there.
    pub fn needs_on(&self, node: &Node) -> Vec<Need<'_>> {
        let empty = std::cell::LazyCell::new(|| node.as_new());
        let may_run = |kind: &&WaitingKind| {
            kind.count > 0
                && node.satisfies(&kind.pod.node_constraints)
                && kind.pod.pod.resources.fits_in(empty.free_resources())
        };
        let needs = self.0.iter().filter(may_run).filter_map(|kind| {
            match kind.allocator.fit(&empty, Against::Allocated) {
                Fit::Yes(results) => Some(Need {
                    allocator: &kind.allocator,
                    places: kind.count * results.len(),
                }),
                _ => None,
            }
        });
        needs.collect()
    }
}

pub fn cost_for_waiting(needs: &[Need], candidate: &Candidate) -> f32 {
    let cost = |need: &Need| {
        let size = size_on(candidate.gpu, need.allocator.consumed_of(candidate.gpu)?);
        let mut after = candidate.free_of_each.to_vec();
        *after.iter_mut().find(|free| **free == candidate.free)? -= candidate.size;
        let loss =
            room(candidate.free_of_each, size, need.places) - room(&after, size, need.places);
        (size > candidate.size + EPSILON).then_some(size * loss)
    };
    WAITING * needs.iter().filter_map(cost).fold(0.0, f32::max)
}

/// How many of the wanted places there are. A part of a place counts as its square, so that the GPU
/// which is nearest to having room is left to empty.
fn room(free_of_each: &[f32], size: f32, wanted: usize) -> f32 {
    let whole: f32 = free_of_each.iter().map(|free| places(*free, size)).sum();
    let mut parts: Vec<f32> = free_of_each
        .iter()
        .map(|free| (free / size - places(*free, size)).powi(2))
        .collect();
    parts.sort_by(|left, right| right.total_cmp(left));
    let missing = wanted.saturating_sub(whole as usize);
    whole.min(wanted as f32) + parts.iter().take(missing).sum::<f32>()
}
