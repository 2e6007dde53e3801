//! NVIDIA's checkpoint calls, as its documentation describes them. No data is copied.

use std::mem;

use super::Machine;
use crate::wire::{
    CheckpointStep, Code, Role,
    cuda_error::{INVALID_VALUE, NOT_READY, NOT_SUPPORTED},
};

impl Machine {
    pub(super) fn checkpoint(&mut self, pid: u32, step: CheckpointStep) -> Result<(), Code> {
        let mut contexts = self.contexts.values_mut();
        let context = contexts
            .find(|context| context.owner.pid == pid)
            .ok_or(INVALID_VALUE)?;
        if context.role != Role::Plain {
            return Err(NOT_SUPPORTED);
        }
        match step {
            // The simulated libcuda repeats a call for as long as it gets this error.
            CheckpointStep::Lock => context.error = Some(NOT_READY),
            CheckpointStep::Checkpoint => context.parked = mem::take(&mut context.used),
            CheckpointStep::Restore => context.used = context.used + mem::take(&mut context.parked),
            CheckpointStep::Unlock => context.error = None,
        }
        Ok(())
    }
}
