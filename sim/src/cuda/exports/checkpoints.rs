//! CUDA's functions that move another process's memory to the host and back.

use super::arguments::Unused;
use crate::{
    cuda::driver::with_driver,
    ffi::exports,
    wire::{CheckpointStep, Code, Request},
};

fn take_step(pid: u32, step: CheckpointStep) -> Result<(), Code> {
    with_driver(|driver| driver.call(&Request::Checkpoint { pid, step }))
}

exports!(
    fn cuCheckpointProcessLock(pid: u32, _options: Unused) -> Result<(), Code> {
        take_step(pid, CheckpointStep::Lock)
    }

    fn cuCheckpointProcessCheckpoint(pid: u32, _options: Unused) -> Result<(), Code> {
        take_step(pid, CheckpointStep::Checkpoint)
    }

    fn cuCheckpointProcessRestore(pid: u32, _options: Unused) -> Result<(), Code> {
        take_step(pid, CheckpointStep::Restore)
    }

    fn cuCheckpointProcessUnlock(pid: u32, _options: Unused) -> Result<(), Code> {
        take_step(pid, CheckpointStep::Unlock)
    }
);
