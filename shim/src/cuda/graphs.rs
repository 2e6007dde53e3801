//! Counts the memory that graphs allocate. A graph gets it when it is uploaded or launched, not
//! when it is built.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{
    api::{
        self, AllocationNode, Device, Handle, NODE_TYPE_MEM_ALLOC, NodeParameters, OUT_OF_MEMORY,
        Stream,
    },
    pools::{self, SizeBefore},
    process::PoolId,
    waiting,
};
use crate::{
    activity,
    wrap::{Pointer, SUCCESS, Status},
};

/// Most graphs allocate nothing, and their launches then go straight through.
static ANY_GRAPH_ALLOCATES: AtomicBool = AtomicBool::new(false);

pub fn add_node(parameters: Pointer<NodeParameters>, real: impl FnOnce() -> Status) -> Status {
    let allocation = parameters
        .get()
        .filter(|parameters| parameters.kind == NODE_TYPE_MEM_ALLOC);
    add_allocation_node(allocation.map(|parameters| parameters.allocation), real)
}

pub fn add_allocation_node(node: Option<AllocationNode>, real: impl FnOnce() -> Status) -> Status {
    match node {
        Some(node) => add_allocation(node.pool.location.device(), node.size, real),
        None => real(),
    }
}

/// Refuses an allocation that would not fit even alone. Whether a whole graph fits shows at its
/// launch.
pub fn add_allocation(device: Option<Device>, size: u64, real: impl FnOnce() -> Status) -> Status {
    let Some(device) = device else { return real() };
    let id = PoolId::Graphs(device);
    let Some(gpu) = pools::track(id, device) else {
        return real();
    };
    ANY_GRAPH_ALLOCATES.store(true, Relaxed);
    let fits = pools::retry_after_trimming(|process| {
        let reserved = process.held.pools.get(&id).map_or(0, |pool| pool.charged);
        process.gpu(gpu).has_room_for(size.saturating_sub(reserved))
    });
    if fits { real() } else { OUT_OF_MEMORY }
}

/// Uploads a graph, and gives its memory back if that exceeds the limit.
fn upload_within_limit(stream: Stream, upload: impl Fn() -> Status) -> Status {
    let before = SizeBefore::of_all();
    // Undoing the first attempt trims the pools, which may free enough memory for a second.
    for _ in 0..2 {
        let status = waiting::retry_with_whole_request(&upload);
        if status != SUCCESS || !before.iter().any(|pool| pool.has_grown_past_limit()) {
            return status;
        }
        api::without_disturbing_capture(|| api::cuStreamSynchronize(stream));
        pools::trim_all();
    }
    OUT_OF_MEMORY
}

pub fn upload(stream: Stream, real: impl Fn() -> Status) -> Status {
    if ANY_GRAPH_ALLOCATES.load(Relaxed) {
        upload_within_limit(stream, real)
    } else {
        real()
    }
}

pub fn launch(graph: Handle, stream: Stream, real: impl FnOnce() -> Status) -> Status {
    activity::submit();
    if !ANY_GRAPH_ALLOCATES.load(Relaxed) || stream.is_capturing() {
        return real();
    }
    // An upload takes the memory that the launch needs and runs nothing, so it can still be undone.
    if upload_within_limit(stream, || api::cuGraphUpload(graph, stream)) == OUT_OF_MEMORY {
        return OUT_OF_MEMORY;
    }
    pools::recount_after(real())
}
