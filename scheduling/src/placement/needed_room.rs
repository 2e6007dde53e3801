//! This file says what a new tenant costs on one GPU, by the room that it takes from larger pods.
//! The unit is that of [`super::gpu_load`]. Sizes and free memory are parts of one GPU's memory.

use jiff::Timestamp;

use super::fragmentation::whole;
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

pub fn free_of(gpu: &Gpu) -> f32 {
    gpu.model
        .fraction(gpu.free(gpu.expected), CapacityName::Memory)
}

fn size_on(gpu: &Gpu, used: ConsumedCapacity) -> f32 {
    match used.whole {
        0 => gpu.model.fraction(used.amounts, CapacityName::Memory),
        _ => 1.0,
    }
}

fn places(free: f32, size: f32) -> f32 {
    whole((free / size + EPSILON).max(0.0))
}

/// What larger pods need of a node's GPUs of one model.
pub struct NeededRoom {
    pub model_id: u64,
    /// That of the new tenant.
    size: f32,
    free_of_each: Vec<f32>,
    /// The sizes of recent pods for which places are scarce, each with the cost of taking one.
    scarce: Vec<(f32, f32)>,
    /// The sizes of waiting pods, each with the number of places that they need.
    wanted: Vec<(f32, usize)>,
}

impl NeededRoom {
    /// `new` is what the new tenant would take of `gpu`.
    pub fn new(
        node: &Node,
        (gpu, new): (&Gpu, ConsumedCapacity),
        recent: &RecentSizes,
        waiting: &[Need],
    ) -> Self {
        let size = size_on(gpu, new);
        let mut free_of_each = Vec::with_capacity(node.gpu_count());
        let alike = node
            .real_gpus()
            .filter(|other| other.model.product == gpu.model.product && !other.tainted);
        free_of_each.extend(alike.map(free_of));
        let wanted = waiting
            .iter()
            .filter_map(|need| Some((size_on(gpu, need.allocator.consumed_of(gpu)?), need.places)));
        Self {
            model_id: gpu.model.id,
            size,
            scarce: scarce_sizes(recent.on(&gpu.model), &free_of_each, size),
            wanted: wanted
                .filter(|(other, _)| *other > size + EPSILON)
                .collect(),
            free_of_each,
        }
    }

    pub fn cost(&self, gpu: &Gpu) -> f32 {
        if self.scarce.is_empty() && self.wanted.is_empty() {
            return 0.0;
        }
        let free = free_of(gpu);
        let lost = self
            .scarce
            .iter()
            .filter(|(size, _)| places(free - self.size, *size) < places(free, *size));
        let for_waiting = |(size, wanted): &(f32, usize)| {
            let mut after = self.free_of_each.clone();
            *after.iter_mut().find(|each| **each == free)? -= self.size;
            Some(size * (room(&self.free_of_each, *size, *wanted) - room(&after, *size, *wanted)))
        };
        RECENT * lost.map(|(_, cost)| *cost).fold(0.0, f32::max)
            + WAITING
                * self
                    .wanted
                    .iter()
                    .filter_map(for_waiting)
                    .fold(0.0, f32::max)
    }
}

/// The node's free memory is expected to be asked for in the same mix of sizes as before. A place
/// that is left over beyond that mix costs nothing.
fn scarce_sizes(
    recent: impl Iterator<Item = (f32, u32)> + Clone,
    free_of_each: &[f32],
    new_size: f32,
) -> Vec<(f32, f32)> {
    let all_held: f32 = recent
        .clone()
        .map(|(size, count)| size * count as f32)
        .sum();
    let free_after = free_of_each.iter().sum::<f32>() - new_size;
    let (mut held, mut scarce) = (0.0, Vec::new());
    for (size, count) in recent.take_while(|(size, _)| *size > new_size + EPSILON) {
        held += size * count as f32;
        let needed = (held / all_held * free_after).min(held) / size;
        // Each GPU has less than one place that is too small to count.
        if needed > free_after / size - free_of_each.len() as f32 - 1.0 {
            let left = free_of_each
                .iter()
                .map(|free| places(*free, size))
                .sum::<f32>()
                - 1.0;
            scarce.extend((needed > left).then(|| (size, size * (needed - left).min(1.0))));
        }
    }
    scarce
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
