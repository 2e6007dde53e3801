//! Finds the GPU that a self-test or a hardware check runs on, and holds what every check needs of
//! it.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use tranche_api::{
    device::{Kind, VOLTA},
    units::Bytes,
};

use super::report::CannotRun;
use crate::{
    config::Config,
    enforce::shim::trial::GpuAccess,
    host::{
        filesystem::Host, gpu::SampledProcess, nvml::Library, root::DriverRoot, tenant::CudaProcess,
    },
    inventory::{Device, Inventory, monitor},
};

/// The inode that Linux gives the host's PID namespace.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct Target {
    pub host: Host,
    pub root: DriverRoot,
    pub nvml: Library,
    pub device: Device,
    scratch_dir: TempDir,
}

fn choose_gpu<'a>(inventory: &'a Inventory, wanted: Option<&str>) -> Result<&'a Device> {
    let mut gpus = inventory
        .devices
        .iter()
        .filter(|device| device.published.kind == Kind::Gpu);
    if let Some(id) = wanted {
        let is_wanted = |device: &&Device| {
            device.published.uuid == id || device.published.index.to_string() == id
        };
        return gpus
            .find(is_wanted)
            .with_context(|| format!("there is no shareable GPU {id}"));
    }
    let reason = match inventory.problems.first() {
        Some(problem) => &problem.message,
        None => "no NVIDIA driver was found; name its root with --driver-root",
    };
    gpus.next()
        .with_context(|| format!("there is no shareable GPU: {reason}"))
}

impl Target {
    /// `wanted` is an index or a UUID. Without it, this takes the first GPU.
    pub fn find(host: &Host, config: Config, wanted: Option<&str>) -> Result<Self> {
        let inventory = monitor::discover("", host.clone(), config);
        let device = choose_gpu(&inventory, wanted)?.clone();
        let root = inventory.root.context("no driver root")?;
        let nvml = Library::open(&host.local(&root.nvml))?;
        Ok(Self {
            host: host.clone(),
            root,
            nvml,
            device,
            scratch_dir: tempfile::tempdir()?,
        })
    }

    /// A directory for temporary files, which is removed with this value.
    pub fn scratch_dir(&self) -> &Path {
        self.scratch_dir.path()
    }

    pub fn ensure_idle(&self) -> Result<()> {
        let gpu = &self.device.published;
        let busy = self.nvml.sample(&gpu.uuid)?.processes.len();
        ensure!(
            busy == 0,
            "GPU {} is busy with {busy} compute process(es), which the test could disturb; stop \
             them, or choose another with --gpu",
            gpu.index
        );
        Ok(())
    }

    /// Returns `None` where NVML gives no figure.
    pub fn used_memory(&self) -> Result<Option<Bytes>> {
        Ok(self
            .nvml
            .sample(&self.device.published.uuid)?
            .used
            .memory_bytes)
    }

    pub fn free_memory(&self) -> Result<Bytes> {
        let used = self.used_memory()?;
        Ok(used.map_or(Bytes(0), |used| self.device.total_memory - used))
    }

    pub fn has_mps(&self) -> bool {
        self.device.published.compute_capability >= VOLTA && self.root.mps_control.is_some()
    }

    pub fn libcuda(&self) -> Result<PathBuf> {
        let path = self.root.library("libcuda.so.1");
        Ok(self
            .host
            .local(path.context("the driver root has no libcuda.so.1")?))
    }

    /// Starts a CUDA process without MPS and without the shim.
    pub fn start_plain_tenant(&self) -> Result<CudaProcess> {
        let access = GpuAccess::without_mps(&self.device.published.uuid);
        CudaProcess::start(&self.libcuda()?, &access.environment, None)
    }

    /// Returns what NVML shows for the tenant's process.
    pub fn sample(&self, tenant: &CudaProcess) -> Result<SampledProcess> {
        let processes = self.nvml.sample(&self.device.published.uuid)?.processes;
        let found = processes
            .into_iter()
            .find(|process| process.pid == tenant.pid());
        if found.is_none() && fs_err::metadata("/proc/self/ns/pid")?.ino() != HOST_PID_NAMESPACE {
            bail!(CannotRun(
                "NVML lists the host's PIDs; run this in the host's PID namespace".into()
            ));
        }
        found.context("NVML does not list the process")
    }
}
