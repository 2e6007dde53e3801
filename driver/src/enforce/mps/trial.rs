//! Finds out on a running MPS server whether its tenants can be kept apart: whether a client works
//! through a gate and with a `/dev/shm` of its own, and whether the gate stops commands. NVIDIA
//! documents neither.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use tranche_api::{device::PublishedDevice, units::Bytes};

use super::{client::ClientDirs, protocol::Isolation};
use crate::{
    host::{
        child::{self, DEV_SHM},
        filesystem::Host,
        mps::Control,
        root::DriverRoot,
        tenant::{self, CudaProcess},
    },
    inventory::TrialOutcome,
};

const BLOCK: Bytes = Bytes::mib(2);
/// A client that sees fewer SMs than the GPU has is surely under MPS.
pub const SM_PERCENT: u64 = 50;

pub struct Trial<'a> {
    pub host: &'a Host,
    pub root: &'a DriverRoot,
    pub gpu: &'a PublishedDevice,
    /// It reaches the daemon on its own socket.
    pub control: &'a Control,
    /// The most that the trial's client may take of the GPU.
    pub memory: Bytes,
    pub dirs: &'a dyn Fn(Isolation) -> ClientDirs,
}

impl Trial<'_> {
    /// An error means that nothing has been learned, for example because no client works at all.
    pub fn run(&self) -> Result<TrialOutcome> {
        let mut outcome = find_cause(|isolation| self.run_client(isolation))?;
        if self
            .control
            .obeys_through(&(self.dirs)(Isolation::FULL).pipe)?
        {
            outcome.gate_failure = Some("root's control tool gets through".into());
        }
        Ok(outcome)
    }

    /// The client is not root, since only root may be able to open what the server has made.
    fn run_client(&self, isolation: Isolation) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
        let [libraries, pipe, own_shm] =
            ["lib", "pipe", "shm"].map(|name| scratch.path().join(name));
        self.root.link_libraries(self.host, &libraries)?;
        fs::create_dir(&pipe)?;
        fs::create_dir(&own_shm)?;
        fs::set_permissions(&own_shm, Permissions::from_mode(0o1777))?;

        let environment = [
            ("LD_LIBRARY_PATH", libraries.display().to_string()),
            ("CUDA_MPS_PIPE_DIRECTORY", pipe.display().to_string()),
            ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", SM_PERCENT.to_string()),
            (
                "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
                format!("0={}M", self.memory.floor_mib()),
            ),
        ];
        let mut command = CudaProcess::command(&libraries.join("libcuda.so.1"), &environment)?;
        let dirs = (self.dirs)(isolation);
        let shm = dirs.shm.as_ref().unwrap_or(&own_shm);
        child::with_mounts(
            &mut command,
            &[(&dirs.pipe, &pipe), (shm, Path::new(DEV_SHM))],
        )?;
        child::as_nobody(&mut command);

        let mut client = CudaProcess::spawn(command)?;
        ensure!(client.allocates(BLOCK)?, tenant::CudaError::OutOfMemory);
        client.allocate_pinned(BLOCK)?;
        ensure!(
            client.sm_count < self.gpu.sm_count || client.memory(&self.gpu.uuid)?.is_mps_client,
            "the client runs without MPS"
        );
        Ok(())
    }
}

/// Blames the gate or the client's own `/dev/shm` only if a client works without it, both before
/// and after it has failed with it.
fn find_cause(run_client: impl Fn(Isolation) -> Result<()>) -> Result<TrialOutcome> {
    let Err(first_error) = run_client(Isolation::FULL) else {
        return Ok(TrialOutcome::default());
    };
    let without_isolation = || run_client(Isolation::NONE).context("no client of MPS works");
    let failure_with = |has_gate, has_own_shm| match run_client(Isolation {
        has_gate,
        has_own_shm,
    }) {
        Ok(()) => Ok(None),
        Err(error) if tenant::is_out_of_memory(&error) => Err(error),
        Err(error) => Ok(Some(format!("{error:#}"))),
    };
    without_isolation()?;
    let outcome = TrialOutcome {
        gate_failure: failure_with(true, false)?,
        shm_failure: failure_with(false, true)?,
    };
    without_isolation()?;
    if outcome == TrialOutcome::default() {
        bail!(first_error);
    }
    Ok(outcome)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Returns whether the gate and whether `/dev/shm` is blamed. `works` is also told how many
    /// clients have run before.
    fn blamed(works: impl Fn(Isolation, u32) -> bool) -> Option<[bool; 2]> {
        let earlier = Cell::new(0);
        let outcome = find_cause(|isolation| {
            ensure!(works(isolation, earlier.replace(earlier.get() + 1)));
            Ok(())
        });
        let outcome = outcome.ok()?;
        Some([
            outcome.gate_failure.is_some(),
            outcome.shm_failure.is_some(),
        ])
    }

    #[test]
    fn only_a_failure_that_follows_one_measure_is_blamed_on_it() {
        assert_eq!(blamed(|_, _| true), Some([false, false]));
        assert_eq!(blamed(|with, _| !with.has_gate), Some([true, false]));
        assert_eq!(blamed(|with, _| !with.has_own_shm), Some([false, true]));
        assert_eq!(
            blamed(|with, _| with == Isolation::NONE),
            Some([true, true])
        );
        assert_eq!(blamed(|_, _| false), None);
        // The server was not up at first, or went down on the way.
        assert_eq!(blamed(|_, earlier| earlier > 0), None);
        assert_eq!(blamed(|_, earlier| earlier == 1), None);
    }
}
