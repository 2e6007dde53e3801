//! Counts the memory that graphs allocate. A graph gets it when it is uploaded or launched, not when it is built.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{
    api::{self, AllocationNode, Device, Handle, NODE_TYPE_MEM_ALLOC, NodeParameters, OUT_OF_MEMORY, Stream},
    pools,
    process::PoolId,
};
use crate::wrap::{Pointer, SUCCESS, Status};

/// Most graphs allocate nothing, and their launches then go straight through.
static ANY_GRAPH_ALLOCATES: AtomicBool = AtomicBool::new(false);

pub fn add_node(parameters: Pointer<NodeParameters>, real: impl FnOnce() -> Status) -> Status {
    let allocation = parameters.get().filter(|parameters| parameters.kind == NODE_TYPE_MEM_ALLOC);
    add_allocation_node(allocation.map(|parameters| parameters.allocation), real)
}

pub fn add_allocation_node(node: Option<AllocationNode>, real: impl FnOnce() -> Status) -> Status {
    match node {
        Some(node) => add_allocation(node.pool.location.device(), node.size, real),
        None => real(),
    }
}

/// Refuses an allocation that would not fit even alone. Whether a whole graph fits shows at its launch.
pub fn add_allocation(device: Option<Device>, size: u64, real: impl FnOnce() -> Status) -> Status {
    let Some(device) = device else { return real() };
    let id = PoolId::Graphs(device);
    let Some(gpu) = pools::track(id, device) else { return real() };
    ANY_GRAPH_ALLOCATES.store(true, Relaxed);
    let fits = pools::retry_after_trimming(|process| {
        let reserved = process.held.pools.get(&id).map_or(0, |pool| pool.charged);
        process.gpu(gpu).has_room_for(size.saturating_sub(reserved))
    });
    if fits { real() } else { OUT_OF_MEMORY }
}

/// Returns false, and gives the memory back, if an upload has passed the limit.
fn keep_if_within_limit(stream: Stream) -> bool {
    let fits = pools::recount_all();
    if !fits {
        api::without_disturbing_capture(|| api::cuStreamSynchronize(stream));
        pools::trim_all();
    }
    fits
}

pub fn upload(stream: Stream, status: Status) -> Status {
    let is_refused = status == SUCCESS && ANY_GRAPH_ALLOCATES.load(Relaxed) && !keep_if_within_limit(stream);
    if is_refused { OUT_OF_MEMORY } else { status }
}

pub fn launch(graph: Handle, stream: Stream, real: impl FnOnce() -> Status) -> Status {
    if !ANY_GRAPH_ALLOCATES.load(Relaxed) || stream.is_capturing() {
        return real();
    }
    // An upload takes the memory that the launch needs and runs nothing, so it can still be undone.
    let fits = || api::cuGraphUpload(graph, stream) != SUCCESS || keep_if_within_limit(stream);
    // A first refusal has trimmed the pools, which may have made the room.
    if !(0..2).any(|_| fits()) {
        return OUT_OF_MEMORY;
    }
    pools::recount_after(real())
}
