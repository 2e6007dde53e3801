//! Holds modules, libraries and executable graphs to the share. No call says how much memory they
//! take, so the shim looks at the card's free memory before and after.
//!
//! Neighbours change that figure too. So it is never charged, and nothing is refused for it, unless
//! unloading the code gives as much back.

use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use super::{
    api::{self, Handle, OUT_OF_MEMORY},
    captures,
    current::Current,
    process::{GpuId, PROCESS},
    waiting,
};
use crate::{
    format::MIB,
    wrap::{Pointer, SUCCESS, Status},
};

/// Smaller code always loads, and is charged when the driver next measures the process.
const LARGE: u64 = 32 * MIB;
/// How often code is loaded before it is refused.
const ATTEMPTS: usize = 3;
/// Some programs look a kernel up at every launch, and must not wait for a measurement ever after.
const MAX_MEASUREMENTS_IN_VAIN: u32 = 3;

static IS_UNMEASURED: AtomicBool = AtomicBool::new(false);
static MEASUREMENTS_IN_VAIN: AtomicU32 = AtomicU32::new(0);

/// For a call that may load a kernel or grow a stack, which nothing can undo.
pub fn load_for_good(real: impl Fn() -> Status) -> Status {
    let status = waiting::retry_with_whole_request(real);
    if MEASUREMENTS_IN_VAIN.load(Relaxed) < MAX_MEASUREMENTS_IN_VAIN {
        IS_UNMEASURED.store(true, Relaxed);
    }
    status
}

/// Has the driver measure what has been loaded, since programs size themselves by what is free just
/// after that.
pub fn measure_if_outdated(gpu: GpuId) {
    if !IS_UNMEASURED.swap(false, Relaxed) {
        return;
    }
    let overhead = || PROCESS.with(|process| process.gpu(gpu).own_overhead());
    let before = overhead();
    waiting::for_measurement(gpu);
    if overhead() == before {
        MEASUREMENTS_IN_VAIN.fetch_add(1, Relaxed);
    } else {
        MEASUREMENTS_IN_VAIN.store(0, Relaxed);
    }
}

/// `real` writes the handle of the code to `loaded`, and `unload` takes that handle.
pub fn load(
    loaded: Pointer<Handle>,
    unload: fn(Handle) -> Status,
    real: impl Fn() -> Status,
) -> Status {
    let current = Current::get().filter(|_| !captures::is_any_open());
    let Some((gpu, mut free)) =
        current.and_then(|current| Some((current.gpu, api::free_memory()?)))
    else {
        return load_for_good(real);
    };
    let (used, overhead) = PROCESS.with(|process| {
        let gpu = process.gpu(gpu);
        (gpu.used(), gpu.own_overhead())
    });
    let fits = |size: u64| {
        waiting::until_allowed(|process| {
            process
                .gpu(gpu)
                .may_hold_with_code(used.saturating_add(size))
        })
    };
    // The driver would end a process that it finds with code for which there is no room. So it is
    // asked only while the code is not loaded, until it has agreed.
    let fits_unasked = |size: u64| {
        PROCESS.with(|process| {
            let fits = process
                .gpu(gpu)
                .may_hold_with_code(used.saturating_add(size));
            process.take_shortfall();
            fits
        })
    };
    let mut has_agreed = false;
    let mut size = u64::MAX;
    for attempt in 0..ATTEMPTS {
        let status = waiting::retry_with_whole_request(&real);
        let (SUCCESS, Some(handle), Some(free_with_code)) =
            (status, loaded.get(), api::free_memory())
        else {
            return status;
        };
        size = size.min(free.saturating_sub(free_with_code));
        if size > 0 {
            IS_UNMEASURED.store(true, Relaxed);
            MEASUREMENTS_IN_VAIN.store(0, Relaxed);
        }
        if size < LARGE {
            return status;
        }
        if fits_unasked(size) || (has_agreed && fits(size)) {
            if waiting::for_measurement(gpu) {
                return status;
            }
            // Without the driver, the shim has to charge it.
            if attempt > 0 {
                PROCESS.with(|process| {
                    process
                        .gpu(gpu)
                        .set_own_overhead(overhead.saturating_add(size))
                });
                return status;
            }
        }
        if unload(handle) != SUCCESS {
            return status;
        }
        free = api::free_memory().unwrap_or(free);
        size = size.min(free.saturating_sub(free_with_code));
        has_agreed = size < LARGE || fits(size);
    }
    if has_agreed {
        load_for_good(real)
    } else {
        OUT_OF_MEMORY
    }
}
