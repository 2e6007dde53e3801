//! This file lists the sets of pods whose leaving would make room for a waiting pod on one node.

use super::movable::MovablePod;
use crate::{
    allocator::{Against, Allocator, Fit},
    model::{ConsumedCapacity, Gpu, Node},
};

const MAX_SETS_PER_GPU: usize = 64;
/// For a pod that needs several GPUs, only combinations of the easiest ones are tried.
const MAX_GPUS_COMBINED: usize = 8;

/// Some GPUs of a node, and the pods that have to leave them.
#[derive(Clone, Default)]
pub struct Clearing {
    /// Positions in the node's `gpus`.
    pub gpus: Vec<usize>,
    /// Ascending positions among the movable pods.
    pub pods: Vec<usize>,
}

/// No fewer pods than this can make room on the node. Returns `None` if no GPU suits the pod.
pub fn fewest_moves(allocator: &Allocator, node: &Node) -> Option<u64> {
    let moves = |gpu: &Gpu| {
        let needs_all = allocator.consumed_of(gpu)?.amounts.memory() == gpu.model.total.memory();
        Some(if needs_all {
            gpu.expected.amounts.shares().max(1)
        } else {
            1
        })
    };
    node.real_gpus().filter_map(moves).min()
}

/// The clearings with the fewest pods come first, and among those the ones that move least memory.
pub fn clearings(allocator: &Allocator, node: &Node, pods: &[MovablePod]) -> Vec<Clearing> {
    let Fit::Yes(results) = allocator.fit(&node.as_new(), Against::Allocated) else {
        return Vec::new();
    };
    let mut used: Vec<usize> = results.iter().map(|result| result.gpu).collect();
    used.sort();
    let by_gpu: Vec<_> = used.chunk_by(|left, right| left == right).collect();
    let needed_of = |gpu: &Gpu| match by_gpu[..] {
        // Several containers can have shares of one GPU.
        [[_, _, ..]] => allocator.consumed_of(gpu).and(
            results
                .iter()
                .map(|each| each.used)
                .reduce(|sum, used| sum + used),
        ),
        _ => allocator.consumed_of(gpu),
    };
    let size = |clearing: &Clearing| {
        (
            clearing.pods.len(),
            clearing
                .pods
                .iter()
                .map(|each| pods[*each].memory_mib())
                .sum::<u64>(),
        )
    };
    let mut found = Vec::new();
    for position in node.real_positions() {
        let gpu = &node.gpus[position];
        let Some(needed) = needed_of(gpu) else {
            continue;
        };
        let mut sets = Vec::new();
        find_sets(
            gpu,
            gpu.expected + needed,
            &tenants_of(gpu, pods),
            &mut Vec::new(),
            &mut sets,
        );
        found.extend(sets.into_iter().map(|pods| Clearing {
            gpus: vec![position],
            pods,
        }));
    }
    found.sort_by_cached_key(size);
    if by_gpu.len() > 1 {
        let mut easiest: Vec<Clearing> = Vec::new();
        for clearing in found {
            if easiest.len() < MAX_GPUS_COMBINED
                && easiest.iter().all(|each| each.gpus != clearing.gpus)
            {
                easiest.push(clearing);
            }
        }
        found = combinations(&easiest, by_gpu.len());
        found.sort_by_cached_key(size);
    }
    found
}

fn tenants_of(gpu: &Gpu, pods: &[MovablePod]) -> Vec<(usize, ConsumedCapacity)> {
    let used_by = |(position, pod): (usize, &MovablePod)| {
        let here = pod
            .devices
            .iter()
            .filter(|each| *each.device == *gpu.name());
        Some((
            position,
            here.map(|each| each.used).reduce(|sum, used| sum + used)?,
        ))
    };
    pods.iter().enumerate().filter_map(used_by).collect()
}

/// `wanted` is what would be taken of the GPU with the waiting pod, and without those `chosen`.
fn find_sets(
    gpu: &Gpu,
    wanted: ConsumedCapacity,
    tenants: &[(usize, ConsumedCapacity)],
    chosen: &mut Vec<usize>,
    sets: &mut Vec<Vec<usize>>,
) {
    if !wanted.exceeds(gpu.model.total) {
        sets.push(chosen.clone());
        return;
    }
    for (turn, (pod, used)) in tenants.iter().enumerate() {
        let without_the_rest = tenants[turn..]
            .iter()
            .fold(wanted, |left, (_, used)| left - *used);
        if sets.len() == MAX_SETS_PER_GPU || without_the_rest.exceeds(gpu.model.total) {
            return;
        }
        chosen.push(*pod);
        find_sets(gpu, wanted - *used, &tenants[turn + 1..], chosen, sets);
        chosen.pop();
    }
}

fn combinations(parts: &[Clearing], count: usize) -> Vec<Clearing> {
    let masks = (0..1_u32 << parts.len()).filter(|mask| mask.count_ones() as usize == count);
    let combine = |mask: u32| {
        let mut all = Clearing::default();
        for (_, part) in parts
            .iter()
            .enumerate()
            .filter(|(bit, _)| mask >> bit & 1 == 1)
        {
            all.gpus.extend(&part.gpus);
            all.pods.extend(&part.pods);
        }
        all.pods.sort();
        all.pods.dedup();
        all
    };
    masks.map(combine).collect()
}
