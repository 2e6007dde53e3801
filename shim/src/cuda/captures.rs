//! Tracks whether the program is capturing a CUDA graph. The shim must not synchronise a context
//! during a capture, because that would invalidate the capture.

use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::api::{self, Stream};
use crate::{
    libc,
    wrap::{SUCCESS, Status},
};

static OPEN_CAPTURES: AtomicUsize = AtomicUsize::new(0);
static SYNCHRONISING_THREADS: AtomicUsize = AtomicUsize::new(0);

pub fn begin(real: impl FnOnce() -> Status) -> Status {
    OPEN_CAPTURES.fetch_add(1, SeqCst);
    while SYNCHRONISING_THREADS.load(SeqCst) > 0 {
        libc::sched_yield();
    }
    let status = real();
    if status != SUCCESS {
        OPEN_CAPTURES.fetch_sub(1, SeqCst);
    }
    status
}

/// A capture can end even though the call fails, so this checks the stream and not the status.
pub fn end(stream: Stream, real: impl FnOnce() -> Status) -> Status {
    let was_capturing = stream.is_capturing();
    let status = real();
    if was_capturing && !stream.is_capturing() {
        let _ = OPEN_CAPTURES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
    status
}

pub fn is_any_open() -> bool {
    OPEN_CAPTURES.load(SeqCst) > 0
}

/// Waits for the current context's work, unless that would invalidate a capture.
pub fn synchronise_if_none_is_open() {
    SYNCHRONISING_THREADS.fetch_add(1, SeqCst);
    if !is_any_open() {
        api::cuCtxSynchronize();
    }
    SYNCHRONISING_THREADS.fetch_sub(1, SeqCst);
}
