//! NVIDIA's calls that move another process's GPU memory to the host and back.

use serde::{Deserialize, Serialize};

use crate::{context::Context, error::Error, library::CheckpointOptions};

/// In the order in which they are taken.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum CheckpointStep {
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

impl Context {
    pub fn checkpoint(&self, pid: u32, step: CheckpointStep) -> Result<(), Error> {
        let options = &mut CheckpointOptions::default();
        match step {
            CheckpointStep::Lock => self.library.cuCheckpointProcessLock(pid, options),
            CheckpointStep::Checkpoint => self.library.cuCheckpointProcessCheckpoint(pid, options),
            CheckpointStep::Restore => self.library.cuCheckpointProcessRestore(pid, options),
            CheckpointStep::Unlock => self.library.cuCheckpointProcessUnlock(pid, options),
        }
    }
}
