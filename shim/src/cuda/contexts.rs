//! Counts CUDA contexts against the share. A context takes memory of its own. When it ends, CUDA
//! frees its blocks without any call that the shim could see.

use alloc::vec::Vec;

use super::{
    api::{self, Device, Handle, OUT_OF_MEMORY},
    pools,
    process::{Block, Context, Owner, PROCESS, Process, gpu_of},
    waiting,
};
use crate::{
    gpu::Charge,
    wrap::{Pointer, SUCCESS, Status},
};

/// The handle of a primary context that NVIDIA's library is still making.
const STARTING: Handle = 0;

pub fn retain_primary(
    context: Pointer<Handle>,
    device: Device,
    real: impl Fn() -> Status,
) -> Status {
    let Some(gpu) = gpu_of(device) else {
        return real();
    };
    let is_primary = |context: &Context| context.is_primary && context.gpu == gpu;
    // It is recorded before it exists, so that threads that retain it at the same moment are
    // charged once.
    let fits = pools::retry_after_trimming(|process| {
        if process.held.contexts.iter().any(is_primary) {
            return true;
        }
        let fits = process.gpu(gpu).try_charge(Charge::Context);
        process.held.contexts.extend(fits.then_some(Context {
            handle: STARTING,
            gpu,
            is_primary: true,
        }));
        fits
    });
    if !fits {
        return OUT_OF_MEMORY;
    }
    let status = waiting::retry_if_card_is_full(gpu, real);
    PROCESS.with(
        |process| match context.get().filter(|_| status == SUCCESS) {
            Some(handle) => {
                let primaries = process
                    .held
                    .contexts
                    .iter_mut()
                    .filter(|context| is_primary(context));
                primaries.for_each(|context| context.handle = handle);
            }
            None => end_contexts(process, |context| {
                is_primary(context) && context.handle == STARTING
            }),
        },
    );
    status
}

pub fn create(context: Pointer<Handle>, device: Device, real: impl Fn() -> Status) -> Status {
    let Some(gpu) = gpu_of(device) else {
        return real();
    };
    if !pools::retry_after_trimming(|process| process.gpu(gpu).try_charge(Charge::Context)) {
        return OUT_OF_MEMORY;
    }
    let status = waiting::retry_if_card_is_full(gpu, real);
    PROCESS.with(
        |process| match context.get().filter(|_| status == SUCCESS) {
            Some(handle) => process.held.contexts.push(Context {
                handle,
                gpu,
                is_primary: false,
            }),
            None => process.gpu(gpu).refund(Charge::Context),
        },
    );
    status
}

pub fn destroy(handle: Handle, status: Status) -> Status {
    if status == SUCCESS {
        PROCESS.with(|process| {
            end_contexts(process, |context| context.handle == handle);
            end_blocks(process, |block| block.owner == Owner::Context(handle));
        });
    }
    pools::recount_after(status)
}

pub fn release_primary(device: Device, status: Status) -> Status {
    if api::primary_context_has_ended(device) {
        reset_primary(device, status)
    } else {
        status
    }
}

pub fn reset_primary(device: Device, status: Status) -> Status {
    let Some(gpu) = gpu_of(device).filter(|_| status == SUCCESS) else {
        return status;
    };
    PROCESS.with(|process| {
        end_contexts(process, |context| context.is_primary && context.gpu == gpu);
        // A green context has a handle of its own but ends with the primary one. So a block has
        // ended if its context is not among those that remain.
        let remaining: Vec<Handle> = process
            .held
            .contexts
            .iter()
            .map(|context| context.handle)
            .collect();
        end_blocks(process, |block| {
            block.gpu == gpu
                && matches!(block.owner, Owner::Context(handle) if !remaining.contains(&handle))
        });
    });
    pools::recount_after(status)
}

fn end_contexts(process: &mut Process, has_ended: impl Fn(&Context) -> bool) {
    let ended: Vec<Context> = process
        .held
        .contexts
        .extract_if(.., |context| has_ended(context))
        .collect();
    for context in ended {
        process.gpu(context.gpu).refund(Charge::Context);
    }
}

fn end_blocks(process: &mut Process, has_ended: impl Fn(&Block) -> bool) {
    let ended: Vec<_> = process
        .held
        .blocks
        .extract_if(.., |_, block| has_ended(block))
        .collect();
    for (_, block) in ended {
        process.refund_block(block);
    }
}
