//! Counts blocks of linear memory: plain, pitched, managed and stream-ordered ones.
//!
//! A block is charged before NVIDIA's library is asked for it, so the share is never exceeded, even
//! for a moment.

use super::{
    api::{self, Address, Handle, OUT_OF_MEMORY, Stream},
    current::Current,
    graphs,
    pools::{self, SizeBefore},
    process::{Block, BlockId, GpuId, Owner, PROCESS, PoolId},
    waiting,
};
use crate::{
    format::MIB,
    gpu::{Charge, PAGE},
    wrap::{Pointer, SUCCESS, Status},
};

/// Small blocks, and the rows of a pitched one, start at multiples of this.
const ALIGNMENT: u64 = 512;

/// What a block takes of the card. Small ones share a page, and larger ones have whole pages.
fn footprint(size: u64) -> u64 {
    size.checked_next_multiple_of(if size > MIB { PAGE } else { ALIGNMENT })
        .unwrap_or(u64::MAX)
}

/// What NVIDIA's library has handed out.
pub struct Allocated {
    pub id: BlockId,
    pub size: u64,
}

/// Charges `expected_size` to the current context's GPU, calls `real`, and records what `result`
/// then finds.
pub fn allocate_in_context(
    expected_size: u64,
    real: impl Fn() -> Status,
    result: impl FnOnce() -> Option<Allocated>,
) -> Status {
    let Some(current) = Current::get() else {
        return real();
    };
    let charged = footprint(expected_size);
    let fits = pools::retry_after_trimming(|process| {
        current.count_if_unseen(process);
        process.gpu(current.gpu).try_charge(Charge::Bytes(charged))
    });
    if !fits {
        return OUT_OF_MEMORY;
    }
    let status = waiting::retry_if_card_is_full(current.gpu, real);
    let allocated = if status == SUCCESS { result() } else { None };
    PROCESS.with(|process| {
        let size = allocated
            .as_ref()
            .map_or(0, |allocated| footprint(allocated.size));
        if size < charged {
            process
                .gpu(current.gpu)
                .refund(Charge::Bytes(charged - size));
        } else if size > charged {
            process
                .gpu(current.gpu)
                .force_charge(Charge::Bytes(size - charged));
        }
        if let Some(Allocated { id, .. }) = allocated {
            process.add_block(
                id,
                Block {
                    gpu: current.gpu,
                    size,
                    owner: Owner::Context(current.handle),
                },
            );
        }
    });
    status
}

pub fn allocate<Size: Copy + Into<u64>>(
    address: Pointer<Size>,
    size: u64,
    real: impl Fn() -> Status,
) -> Status {
    allocate_in_context(size, real, || {
        Some(Allocated {
            id: BlockId::Linear(address.get()?.into()),
            size,
        })
    })
}

pub fn allocate_pitched<Size: Copy + Into<u64>>(
    address: Pointer<Size>,
    pitch: Pointer<Size>,
    width: Size,
    height: Size,
    real: impl Fn() -> Status,
) -> Status {
    let expected_pitch = width
        .into()
        .checked_next_multiple_of(ALIGNMENT)
        .unwrap_or(u64::MAX);
    allocate_in_context(expected_pitch.saturating_mul(height.into()), real, || {
        let size = pitch.get()?.into().saturating_mul(height.into());
        Some(Allocated {
            id: BlockId::Linear(address.get()?.into()),
            size,
        })
    })
}

/// Without a `pool`, the block comes from the current pool of the stream's device.
pub fn allocate_async(
    address: Pointer<Address>,
    size: u64,
    pool: Option<Handle>,
    stream: Stream,
    real: impl Fn() -> Status,
) -> Status {
    if stream.is_capturing() {
        return graphs::add_allocation(stream.device(), size, real);
    }
    let pool = pool.or_else(|| api::current_pool(stream.device()?));
    let Some((pool, gpu)) = pool.and_then(|pool| Some((pool, pools::gpu_of_pool(pool)?))) else {
        return real();
    };
    let block = Block {
        gpu,
        size,
        owner: Owner::Pool(pool),
    };
    // Undoing the first attempt trims the pools, which may free enough memory for a second.
    for _ in 0..2 {
        if !charge_pool(pool, gpu, size) {
            break;
        }
        let before = SizeBefore::of(PoolId::Pool(pool));
        let status = waiting::retry_if_card_is_full(gpu, &real);
        // A pool grows in steps of its own choosing, so only now is the true charge known.
        let is_over = before.has_grown_past_limit();
        let Some(address) = address.get().filter(|_| status == SUCCESS) else {
            PROCESS.with(|process| process.refund_block(block));
            return status;
        };
        if !is_over {
            PROCESS.with(|process| process.add_block(BlockId::Linear(address), block));
            return status;
        }
        api::without_disturbing_capture(|| {
            api::cuMemFreeAsync(address, stream);
            api::cuStreamSynchronize(stream);
        });
        PROCESS.with(|process| process.refund_block(block));
        pools::trim_all();
    }
    OUT_OF_MEMORY
}

/// Charges the least that a pool has to grow by to hold `size` more.
fn charge_pool(pool: Handle, gpu: GpuId, size: u64) -> bool {
    let id = PoolId::Pool(pool);
    let current = Current::get();
    pools::retry_after_trimming(|process| {
        if let Some(current) = current {
            current.count_if_unseen(process);
        }
        let Some(pool) = process.held.pools.get(&id) else {
            return true;
        };
        let growth = pool
            .in_use
            .saturating_add(size)
            .saturating_sub(pool.charged);
        let fits = process.gpu(gpu).try_charge(Charge::Bytes(growth));
        if let Some(pool) = process.held.pools.get_mut(&id).filter(|_| fits) {
            pool.charged += growth;
            pool.in_use += size;
        }
        fits
    })
}

pub fn free(address: Address, real: impl FnOnce() -> Status) -> Status {
    free_block(BlockId::Linear(address), real)
}

pub fn free_block(id: BlockId, real: impl FnOnce() -> Status) -> Status {
    // The record goes first: once the block is free, another thread can be given the same address.
    let Some(block) = PROCESS.with(|process| process.held.blocks.remove(&id)) else {
        return real();
    };
    let status = real();
    PROCESS.with(|process| {
        if status == SUCCESS {
            process.refund_block(block)
        } else {
            process.add_block(id, block)
        }
    });
    status
}
