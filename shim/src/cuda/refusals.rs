//! Tells the driver of each call that has failed for lack of memory.

use super::{
    api::OUT_OF_MEMORY,
    process::{PROCESS, Process},
    waiting,
};
use crate::wrap::Status;

/// Passes `status` on.
pub fn record(status: Status) -> Status {
    // A program often ends at once, and its files go with it. So it waits until the driver has
    // looked, but only the first time, because some programs try allocations all the time.
    if status == OUT_OF_MEMORY
        && let Some((gpu, 1)) = PROCESS.with(Process::record_refusal)
    {
        waiting::for_measurement(gpu);
    }
    status
}
