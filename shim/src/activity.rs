//! Counts the time in which this process gives the GPU work or waits for it, in the share's activity
//! file.
//!
//! A launch has to stay cheap. So this takes no lock, and reads the kernel's coarse clock, which
//! ticks every 1 to 10 ms. A tick in which work is submitted counts whole.

use core::{
    ptr,
    sync::atomic::{
        AtomicPtr, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    format::{self, LONG_WAIT_NANOSECONDS},
    libc::coarse_time,
    wrap::{SUCCESS, Status},
};

pub type Totals = format::ActivityTotals<AtomicU64>;
pub type Slot = format::ActivitySlot<AtomicU64>;

/// `CUDA_ERROR_NOT_READY`.
const NOT_READY: Status = 600;

/// A wait that finds no work takes less than this, whatever the clock's tick.
const PIECE_NANOSECONDS: u64 = 15_000_000;

static TOTALS: AtomicPtr<Totals> = AtomicPtr::new(ptr::null_mut());
/// Null while nothing is counted.
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());
static TICK: AtomicU64 = AtomicU64::new(0);
static LAST_SUBMISSION: AtomicU64 = AtomicU64::new(0);

/// What the return of a call says about the work that was submitted before.
#[derive(Clone, Copy, PartialEq)]
pub enum Afterwards {
    Finished,
    MayBeUnfinished,
}

pub fn start_counting(totals: &'static Totals, slot: &'static Slot, pid: u64) {
    if SLOT.load(Relaxed).is_null() {
        TICK.store(crate::libc::coarse_tick(), Relaxed);
        slot.waiting.store(0, Relaxed);
        slot.unfinished.store(0, Relaxed);
        slot.pid.store(pid, Relaxed);
        TOTALS.store(ptr::from_ref(totals).cast_mut(), Relaxed);
        SLOT.store(ptr::from_ref(slot).cast_mut(), Release);
    }
}

/// For a forked child. The slot stays its parent's.
pub fn stop_counting() {
    SLOT.store(ptr::null_mut(), Relaxed);
}

fn slot() -> Option<&'static Slot> {
    // SAFETY: it is null, or was a static reference.
    unsafe { SLOT.load(Acquire).as_ref() }
}

/// Adds the part of this period that no thread or process of the share has counted yet.
fn count(from: u64, until: u64) {
    // SAFETY: it is null, or was a static reference.
    if let Some(totals) = unsafe { TOTALS.load(Relaxed).as_ref() } {
        let counted = totals.counted_until.fetch_max(until, Relaxed);
        let new = until.saturating_sub(from.max(counted));
        totals.active.fetch_add(new, Relaxed);
    }
}

#[inline]
fn submit_at(slot: &Slot, now: u64) {
    slot.unfinished.store(1, Relaxed);
    if LAST_SUBMISSION.load(Relaxed) != now {
        LAST_SUBMISSION.store(now, Relaxed);
        count(now, now + TICK.load(Relaxed));
    }
}

#[inline]
pub fn submit() {
    if let Some(slot) = slot() {
        submit_at(slot, coarse_time());
    }
}

/// Runs `real` where the driver can see that a thread is in it. Returns the time of its end too.
fn as_waiting(slot: &Slot, start: u64, real: impl FnOnce() -> Status) -> (Status, u64) {
    if slot.waiting.load(Relaxed) == 0 {
        slot.waiting_since.store(start, Relaxed);
    }
    slot.waiting.fetch_add(1, Release);
    let status = real();
    slot.waiting.fetch_sub(1, Relaxed);
    (status, coarse_time())
}

/// A wait counts only if there can have been work to wait for. A server may call it all day.
pub fn wait(real: impl FnOnce() -> Status) -> Status {
    let Some(slot) = slot() else { return real() };
    let submitted = LAST_SUBMISSION.load(Relaxed);
    let was_unfinished = slot.unfinished.swap(0, Relaxed) != 0;
    let start = coarse_time();
    let (status, end) = as_waiting(slot, start, real);
    let is_for_work = if was_unfinished && end > start {
        count(submitted, end);
        true
    } else if start < submitted + LONG_WAIT_NANOSECONDS || end >= start + LONG_WAIT_NANOSECONDS {
        // The wait before may have been for another stream.
        count(start, end);
        true
    } else {
        false
    };
    // A program may queue much work, and then wait for one piece after the other.
    if is_for_work && end > start + PIECE_NANOSECONDS {
        LAST_SUBMISSION.store(end, Relaxed);
    }
    status
}

pub fn copy(afterwards: Afterwards, real: impl FnOnce() -> Status) -> Status {
    let Some(slot) = slot() else { return real() };
    let submitted = LAST_SUBMISSION.load(Relaxed);
    let was_unfinished = slot.unfinished.swap(0, Relaxed) != 0;
    let start = coarse_time();
    let (status, end) = as_waiting(slot, start, real);
    // A copy takes time of its own, so it says nothing of work that was submitted long before.
    let follows_work = was_unfinished && start < submitted + LONG_WAIT_NANOSECONDS;
    if end > start {
        count(if follows_work { submitted } else { start }, end);
    }
    count(end, end + TICK.load(Relaxed));
    LAST_SUBMISSION.store(end, Relaxed);
    if afterwards == Afterwards::MayBeUnfinished {
        slot.unfinished.store(1, Relaxed);
    }
    status
}

/// For a call that asks whether work has finished. Only the answer "not yet" is activity.
pub fn query(status: Status) -> Status {
    let Some(slot) = slot() else { return status };
    if status == SUCCESS {
        slot.unfinished.store(0, Relaxed);
    } else if status == NOT_READY {
        let now = coarse_time();
        if slot.unfinished.load(Relaxed) != 0 {
            count(LAST_SUBMISSION.load(Relaxed), now);
        }
        submit_at(slot, now);
    }
    status
}
