//! Counts memory from `cuMemCreate`, which NCCL, vLLM and PyTorch's expandable segments use.

use alloc::vec::Vec;

use super::{
    api::{Address, AllocationProperties, Handle, OUT_OF_MEMORY},
    current::Current,
    pools,
    process::{Allocation, Mapping, PROCESS, Process, gpu_of},
    waiting,
};
use crate::{
    gpu::Charge,
    wrap::{Pointer, SUCCESS, Status},
};

/// Changes an allocation's counts, and refunds it if nothing refers to it any more.
fn update(process: &mut Process, id: u64, change: impl FnOnce(&mut Allocation)) {
    let allocations = &mut process.held.virtual_memory.allocations;
    let Some(allocation) = allocations.get_mut(&id) else {
        return;
    };
    change(allocation);
    if let Allocation {
        gpu,
        size,
        handles: 0,
        mappings: 0,
    } = *allocation
    {
        allocations.remove(&id);
        process.gpu(gpu).refund(Charge::Bytes(size));
    }
}

/// The device is the one in the properties, which need not be that of the current context.
pub fn create(
    handle: Pointer<Handle>,
    size: u64,
    properties: Pointer<AllocationProperties>,
    real: impl Fn() -> Status,
) -> Status {
    let Some(gpu) = properties
        .get()
        .and_then(|properties| gpu_of(properties.location.device()?))
    else {
        return real();
    };
    let current = Current::get();
    let fits = pools::retry_after_trimming(|process| {
        if let Some(current) = current {
            current.count_if_unseen(process);
        }
        process.gpu(gpu).try_charge(Charge::Bytes(size))
    });
    if !fits {
        return OUT_OF_MEMORY;
    }
    let status = waiting::retry_if_card_is_full(gpu, real);
    PROCESS.with(|process| {
        let Some(handle) = handle.get().filter(|_| status == SUCCESS) else {
            return process.gpu(gpu).refund(Charge::Bytes(size));
        };
        let memory = &mut process.held.virtual_memory;
        memory.last_id += 1;
        memory.allocations.insert(
            memory.last_id,
            Allocation {
                gpu,
                size,
                handles: 1,
                mappings: 0,
            },
        );
        memory.handles.insert(handle, memory.last_id);
    });
    status
}

/// `address` can be anywhere in a mapping.
pub fn retain(handle: Pointer<Handle>, address: Address, status: Status) -> Status {
    let Some(handle) = handle.get().filter(|_| status == SUCCESS) else {
        return status;
    };
    PROCESS.with(|process| {
        let memory = &mut process.held.virtual_memory;
        if let Some((&start, &Mapping { id, size })) = memory.mappings.range(..=address).next_back()
            && address - start < size
        {
            memory.handles.insert(handle, id);
            update(process, id, |allocation| allocation.handles += 1);
        }
    });
    status
}

pub fn release(handle: Handle, real: impl FnOnce() -> Status) -> Status {
    // Looked up first: after the release, another thread can be given the same handle.
    let Some(id) =
        PROCESS.with(|process| process.held.virtual_memory.handles.get(&handle).copied())
    else {
        return real();
    };
    let status = real();
    if status == SUCCESS {
        PROCESS.with(|process| {
            update(process, id, |allocation| {
                allocation.handles = allocation.handles.saturating_sub(1)
            });
            let memory = &mut process.held.virtual_memory;
            let was_last = memory
                .allocations
                .get(&id)
                .is_none_or(|allocation| allocation.handles == 0);
            if was_last && memory.handles.get(&handle) == Some(&id) {
                memory.handles.remove(&handle);
            }
        });
    }
    status
}

pub fn map(address: Address, size: u64, handle: Handle, status: Status) -> Status {
    if status == SUCCESS {
        PROCESS.with(|process| {
            let memory = &mut process.held.virtual_memory;
            if let Some(&id) = memory.handles.get(&handle) {
                memory.mappings.insert(address, Mapping { id, size });
                update(process, id, |allocation| allocation.mappings += 1);
            }
        });
    }
    status
}

/// The range can cover several mappings.
pub fn unmap(address: Address, size: u64, real: impl FnOnce() -> Status) -> Status {
    let range = address..address.saturating_add(size);
    let mappings: Vec<_> = PROCESS.with(|process| {
        process
            .held
            .virtual_memory
            .mappings
            .extract_if(range, |_, _| true)
            .collect()
    });
    let status = real();
    PROCESS.with(|process| {
        if status != SUCCESS {
            return process.held.virtual_memory.mappings.extend(mappings);
        }
        for (_, Mapping { id, .. }) in mappings {
            update(process, id, |allocation| {
                allocation.mappings = allocation.mappings.saturating_sub(1)
            });
        }
    });
    status
}
