//! Counts memory pools. A pool keeps what is freed, so it is charged for all that it has reserved, as NVIDIA's library
//! reports it. The memory of graphs is counted in the same way.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{
    api::{self, Device, Handle, PoolProperties},
    process::{GpuId, Owner, PROCESS, Pool, PoolId, Process, gpu_of},
};
use crate::{
    gpu::Charge,
    wrap::{Pointer, SUCCESS, Status},
};

/// Most programs use no pool, and their calls then skip the lock.
static ANY_POOL: AtomicBool = AtomicBool::new(false);

/// Starts to count a pool, unless it is counted already.
pub fn track(id: PoolId, device: Device) -> Option<GpuId> {
    let gpu = gpu_of(device)?;
    ANY_POOL.store(true, Relaxed);
    PROCESS.with(|process| {
        process.held.pools.entry(id).or_insert(Pool { gpu, charged: 0, in_use: 0 });
    });
    Some(gpu)
}

/// `None` for a pool of the host's memory, or of a GPU that the container has whole.
pub fn gpu_of_pool(pool: Handle) -> Option<GpuId> {
    let id = PoolId::Pool(pool);
    let known = PROCESS.with(|process| process.held.pools.get(&id).map(|pool| pool.gpu));
    known.or_else(|| track(id, api::device_of_default_pool(pool)?))
}

pub fn create(pool: Pointer<Handle>, properties: Pointer<PoolProperties>, status: Status) -> Status {
    if status == SUCCESS
        && let Some(pool) = pool.get()
        && let Some(device) = properties.get().and_then(|properties| properties.location.device())
    {
        track(PoolId::Pool(pool), device);
    }
    status
}

pub fn destroy(handle: Handle, real: impl FnOnce() -> Status) -> Status {
    let id = PoolId::Pool(handle);
    // Taken out first, so that no other thread asks about a pool that has gone.
    let Some(pool) = PROCESS.with(|process| process.held.pools.remove(&id)) else { return real() };
    let status = real();
    PROCESS.with(|process| {
        if status != SUCCESS {
            process.held.pools.insert(id, pool);
            return;
        }
        let blocks = process.held.blocks.values_mut().filter(|block| block.owner == Owner::Pool(handle));
        blocks.for_each(|block| block.owner = Owner::Nobody);
        process.gpu(pool.gpu).refund(Charge::Bytes(pool.charged.saturating_sub(pool.in_use)));
    });
    status
}

/// Sets a pool's charge to what it has reserved. Returns false if it has grown past the limit.
pub fn recount(id: PoolId) -> bool {
    let reserved = match id {
        PoolId::Pool(pool) => api::reserved_by_pool(pool),
        PoolId::Graphs(device) => api::reserved_by_graphs(device),
    };
    PROCESS.with(|process| {
        let Some(pool) = process.held.pools.get_mut(&id) else { return true };
        let reserved = reserved.unwrap_or(pool.in_use);
        let charged = core::mem::replace(&mut pool.charged, reserved);
        let gpu = pool.gpu;
        let gpu = process.gpu(gpu);
        if reserved < charged {
            gpu.refund(Charge::Bytes(charged - reserved));
            return true;
        }
        let growth = Charge::Bytes(reserved - charged);
        let fits = gpu.try_charge(growth);
        if !fits {
            gpu.force_charge(growth);
        }
        fits
    })
}

fn all() -> Vec<PoolId> {
    if !ANY_POOL.load(Relaxed) {
        return Vec::new();
    }
    PROCESS.with(|process| process.held.pools.keys().copied().collect())
}

/// Returns false if any pool has grown past the limit.
pub fn recount_all() -> bool {
    let pools = all();
    pools.is_empty() || api::without_disturbing_capture(|| pools.into_iter().filter(|id| !recount(*id)).count() == 0)
}

/// For a call after which pools may be smaller.
pub fn recount_after(status: Status) -> Status {
    recount_all();
    status
}

/// Makes every pool give back what is not in use.
pub fn trim_all() {
    for id in all() {
        api::without_disturbing_capture(|| {
            match id {
                PoolId::Pool(pool) => api::cuMemPoolTrimTo(pool, 0),
                PoolId::Graphs(device) => api::cuDeviceGraphMemTrim(device),
            };
            recount(id);
        });
    }
}

/// Runs `attempt` once more after trimming the pools if it fails, as NVIDIA's library does on a full card.
pub fn retry_after_trimming(attempt: impl Fn(&mut Process) -> bool) -> bool {
    PROCESS.with(&attempt) || {
        trim_all();
        PROCESS.with(&attempt)
    }
}
