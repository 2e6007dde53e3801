//! This file says what a pod adds to the time for which its node is in use, and how much that counts
//! beside fragmentation. All amounts are in GPUs. `hack/bench bill` measures the constants.

use super::free_gpu_taint;
use crate::{allocator::AllocationResult, model::Node, state::ClusterState};

/// For the first pod of a node.
const FIRST_POD: f32 = 0.5;
/// For each GPU of the node, divided among its pods.
const PER_GPU_OF_NODE: f32 = 0.2;
/// What a share gains by putting an idle GPU of a node in use to work.
const IDLE_GPU: f32 = 0.4;

/// The cost counts in full once this part of the nodes in use has room for the pod.
const ROOM_FOR_FULL_WEIGHT: f32 = 0.02;
/// Keeps the weight high in a small cluster, where one more node is a large part of the bill.
const SMALL_CLUSTER: f32 = 2.0;

/// See [`empty_nodes_are_lost`].
const MIN_LOST_NODES: usize = 16;
const LOST_NODES_ONE_IN: usize = 20;
/// What a pod then gains by taking an empty node before a pod without a GPU does.
pub const BONUS_FOR_EMPTY_NODE: f32 = 0.05;

/// A node is in use until its last pod ends. If pods live about equally long, the n-th pod puts that
/// off by 1/n of a lifetime.
pub fn of_one_more_pod(node: &Node) -> f32 {
    let (first_pod, pods) = if node.is_idle() {
        (FIRST_POD, 1)
    } else {
        (0.0, node.pods_with_devices().max(1) + 1)
    };
    let gpus = node.gpu_count() as f32;
    first_pod + PER_GPU_OF_NODE * gpus / pods as f32
}

/// The node is paid for anyway.
pub fn gain_from_idle_gpu(node: &Node, results: &[AllocationResult]) -> f32 {
    let is_share_of_idle_gpu = |result: &AllocationResult| {
        let gpu = &node.gpus[result.gpu];
        gpu.expected == Default::default() && result.amounts.memory() < gpu.model.total.memory()
    };
    if !node.is_idle() && results.iter().any(is_share_of_idle_gpu) {
        IDLE_GPU
    } else {
        0.0
    }
}

/// From 0 to 1. Where the nodes in use have little `room` for a pod, another node will soon be needed
/// anyway. It is then better to take that node now than to strand GPUs.
pub fn weight(room: f32, gpus_of_nodes_in_use: f32) -> f32 {
    let enough = ROOM_FOR_FULL_WEIGHT * gpus_of_nodes_in_use;
    ((room + SMALL_CLUSTER) / (enough + SMALL_CLUSTER)).min(1.0)
}

/// Whether the scheduler is spreading pods without a GPU over the GPU nodes. Without the taint, the
/// nodes that are kept empty would then lose their CPU to those pods, and their GPUs with it.
pub fn empty_nodes_are_lost(state: &ClusterState) -> bool {
    let lost = free_gpu_taint::nodes_with_pods_without_gpus(state);
    lost >= MIN_LOST_NODES && lost * LOST_NODES_ONE_IN >= state.nodes().len()
}
