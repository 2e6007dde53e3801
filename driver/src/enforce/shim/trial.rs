//! Shows that the shim works on this node's NVIDIA driver, and measures a CUDA context on the way.
//!
//! The trial runs when a claim is prepared, as that claim's first process. So it takes only memory
//! that is booked and not yet in use, and joins MPS exactly as the claim's containers will.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tranche_api::units::Bytes;
use tranche_shim::format::Limit;

use super::{libraries::Libraries, standalone::Standalone};
use crate::host::{child, filesystem::Host, root::DriverRoot, tenant::CudaProcess};

const LIMIT: Bytes = Bytes::mib(16);
/// One fits the limit, and two do not.
const BLOCK: Bytes = Bytes::mib(10);

#[derive(Debug, thiserror::Error)]
#[error("a CUDA context leaves almost nothing of the share")]
pub struct NoRoom;

/// How a process gets to one GPU.
pub struct GpuAccess {
    pub gpu_uuid: String,
    pub environment: Vec<(&'static str, String)>,
    /// The MPS server's `/dev/shm`, if its clients need that.
    pub shm: Option<PathBuf>,
}

impl GpuAccess {
    pub fn without_mps(gpu_uuid: &str) -> Self {
        let environment = vec![
            ("CUDA_VISIBLE_DEVICES", gpu_uuid.into()),
            // Left unset, it would mean the host's own daemon.
            ("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent".into()),
        ];
        Self {
            gpu_uuid: gpu_uuid.into(),
            environment,
            shm: None,
        }
    }

    pub(crate) fn start_tenant(&self, standalone: &Standalone) -> Result<CudaProcess> {
        let mut command = CudaProcess::command(&standalone.libcuda(), &self.environment)?;
        command.env("LD_LIBRARY_PATH", &standalone.dir);
        if let Some(shm) = &self.shm {
            child::with_mounts(&mut command, &[(shm, Path::new(child::DEV_SHM))])?;
        }
        CudaProcess::spawn(command)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Findings {
    /// The memory that a CUDA context took, if NVML could tell.
    pub context: Option<Bytes>,
    /// Whether the work that the trial gave the GPU was counted as activity.
    pub sees_work: bool,
}

/// `scratch` is a directory for temporary files.
pub fn run(
    scratch: &Path,
    host: &Host,
    root: &DriverRoot,
    shim: &Libraries,
    access: &GpuAccess,
) -> Result<Findings> {
    let dir = tempfile::tempdir_in(scratch)?;
    let standalone = Standalone::create(dir.path(), host, root, Some(shim))?;
    let limit = Limit {
        burst_bytes: None,
        has_driver: false,
        gpu_uuid: access.gpu_uuid.clone(),
        memory_bytes: LIMIT.0,
        context_bytes: 0,
    };
    let files = standalone.add_share("trial", &limit)?;
    let mut tenant = access.start_tenant(&standalone)?;

    let seen = tenant.memory(&access.gpu_uuid)?;
    let totals = [Some(seen.total), Some(seen.device_total), seen.nvml_total];
    for total in totals.into_iter().flatten() {
        ensure!(total == LIMIT, "a share of {LIMIT} is reported as {total}");
    }
    ensure!(seen.free >= BLOCK, NoRoom);
    ensure!(
        tenant.allocates(BLOCK)?,
        "{BLOCK} does not fit a share of {LIMIT}"
    );
    ensure!(
        !tenant.allocates(BLOCK)?,
        "twice {BLOCK} was allocated in a share of {LIMIT}"
    );
    let slots = files.live_slots().context("reading the usage file")?;
    ensure!(
        slots.iter().any(|(_, slot)| slot.allocated == BLOCK.0),
        "processes cannot share a count here"
    );
    tenant.release_all()?;
    ensure!(
        tenant.allocates(BLOCK)?,
        "memory that was freed cannot be allocated again"
    );
    let activity = files.read_activity().unwrap_or_default();
    Ok(Findings {
        context: seen.own_use,
        sees_work: !activity.active.is_zero() && !activity.processes.is_empty(),
    })
}
