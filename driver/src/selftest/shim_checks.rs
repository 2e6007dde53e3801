//! Checks that the shim shows a share as the whole GPU, and holds processes to it. Each check
//! returns what it saw, or fails with the reason.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, bail, ensure};
use tranche_api::units::Bytes;
use tranche_cuda::AllocationMethod;

use super::{report::CannotRun, target::Target};
use crate::{
    enforce::shim::{self, Libraries, Limit, ShareFiles, Standalone, trial::GpuAccess},
    host::tenant::{CudaError, CudaProcess},
};

const SHARE: Bytes = Bytes::gib(4);
const PAGE: Bytes = Bytes::mib(2);

/// A share of the GPU, for processes outside any container.
pub struct Share<'a> {
    target: &'a Target,
    pub size: Bytes,
    pub access: GpuAccess,
    pub files: Standalone,
    pub counts: ShareFiles,
}

/// Takes a percentage of `size`, rounded down to whole pages.
fn percent_of(size: Bytes, percent: u64) -> Bytes {
    Bytes(size.0 / 100 * percent / PAGE.0 * PAGE.0)
}

impl<'a> Share<'a> {
    /// `context` is what the trial has measured, if it could.
    pub fn create(
        target: &'a Target,
        dir: &Path,
        libraries: &Libraries,
        context: Option<Bytes>,
    ) -> Result<Self> {
        let gpu = &target.device.published;
        // The card has to hold more than the share, or a refusal could be its own.
        let size = SHARE.min(percent_of(gpu.capacity.memory, 60));
        let context = context.unwrap_or(shim::estimated_context(gpu.sm_count));
        let files = Standalone::create(dir, &target.host, &target.root, Some(libraries))?;
        let limit = Limit {
            burst_bytes: None,
            has_driver: false,
            gpu_uuid: gpu.uuid.clone(),
            memory_bytes: size.0,
            context_bytes: context.0,
        };
        let counts = files.add_share("check", &limit)?;
        Ok(Self {
            target,
            size,
            access: GpuAccess::without_mps(&gpu.uuid),
            files,
            counts,
        })
    }

    fn start(&self) -> Result<CudaProcess> {
        self.access.start_tenant(&self.files)
    }

    pub fn totals(&self) -> Result<String> {
        let seen = self.start()?.memory(&self.access.gpu_uuid)?;
        let size = self.size;
        ensure!(
            seen.total <= size,
            "CUDA reports {} for a share of {size}",
            seen.total
        );
        ensure!(
            seen.device_total == seen.total,
            "the device's properties say {}",
            seen.device_total
        );
        let nvml_total = seen
            .nvml_total
            .context("NVML gives no total through the shim")?;
        ensure!(
            nvml_total == size,
            "NVML reports {nvml_total} for a share of {size}"
        );
        Ok(format!(
            "of a {size} share, CUDA reports {}Mi and NVML {nvml_total}",
            seen.total.floor_mib()
        ))
    }

    pub fn nvidia_smi(&self) -> Result<String> {
        let Some(smi) = &self.target.root.smi else {
            bail!(CannotRun("the driver root has no nvidia-smi".into()));
        };
        let output = Command::new(self.target.host.local(smi))
            .args(["--query-gpu=uuid,memory.total", "--format=csv,noheader"])
            .env("LD_LIBRARY_PATH", &self.files.dir)
            .output()?;
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let total = printed
            .lines()
            .find_map(|line| line.strip_prefix(&self.access.gpu_uuid)?.strip_prefix(", "));
        let total = total.with_context(|| format!("it prints {printed:?}"))?;
        ensure!(
            total == format!("{} MiB", self.size.floor_mib()),
            "it gives {total} for a share of {}",
            self.size
        );
        Ok(format!("it gives a total of {total}"))
    }

    pub fn ninety_percent(&self) -> Result<String> {
        let before = self.target.used_memory()?;
        let mut tenant = self.start()?;
        let seen = tenant.memory(&self.access.gpu_uuid)?;
        let size = percent_of(seen.total, 90);
        // vLLM stops if less than its fraction of the total is free.
        ensure!(
            seen.free >= size,
            "only {} of {} is free at the start",
            seen.free,
            seen.total
        );
        ensure!(
            tenant.allocates(size)?,
            "{size} of {} does not fit",
            seen.total
        );
        let Some((before, after)) = before.zip(self.target.used_memory()?) else {
            return Ok(format!("{size} fits"));
        };
        let taken = after - before;
        ensure!(
            taken <= self.size,
            "with its context, it takes {taken} of the card"
        );
        Ok(format!(
            "{size} fits, and with its context takes {}Mi of the card",
            taken.floor_mib()
        ))
    }

    pub fn allocation_method(&self, method: AllocationMethod) -> Result<String> {
        let mut tenant = self.start()?;
        // Most of the share is taken the plain way, since arrays have size limits of their own.
        let block = Bytes::mib(256);
        let room = Bytes::mib(384);
        let free = tenant.memory(&self.access.gpu_uuid)?.free;
        ensure!(
            tenant.allocates(free - room)?,
            "{} is reported as free, and does not fit",
            free - room
        );
        match tenant.allocates_by(method, block) {
            Err(error) if matches!(error.downcast_ref(), Some(CudaError::NotSupported(_))) => {
                bail!(CannotRun(format!("this GPU or driver lacks it: {error}")));
            }
            fits => ensure!(fits?, "{block} does not fit in {room}"),
        }
        ensure!(
            !tenant.allocates_by(method, block)?,
            "twice {block} was allocated in {room}"
        );
        tenant.release_all()?;
        let free_again = tenant.memory(&self.access.gpu_uuid)?.free;
        ensure!(
            free_again == free,
            "{free} was free before, and {free_again} after all was freed"
        );
        Ok(format!("in {room}, {block} fits once and is refunded"))
    }

    /// vLLM sizes its cache from the free memory right after it has loaded its kernels.
    pub fn loaded_code(&self) -> Result<String> {
        const PTX: &str = ".version 6.0\n.target sm_50\n.address_size 64\n\
                           .visible .global .b8 table[67108864];\n";
        let mut tenant = self.start()?;
        let free_before = tenant.memory(&self.access.gpu_uuid)?.free;
        let used_before = self.target.used_memory()?;
        tenant.load_module(PTX)?;
        let counted = free_before - tenant.memory(&self.access.gpu_uuid)?.free;
        let used = self.target.used_memory()?.zip(used_before);
        let (after, before) = used.context("NVML gives no figure")?;
        let taken = after - before;
        Ok(format!(
            "{}; a module takes {taken} of the card, and the share's free memory falls by {counted}",
            taken - counted
        ))
    }

    pub fn second_process(&self) -> Result<String> {
        let size = percent_of(self.size, 55);
        let mut first = self.start()?;
        let mut second = self.start()?;
        ensure!(
            first.allocates(size)?,
            "{size} does not fit the first process"
        );
        ensure!(
            !second.allocates(size)?,
            "two processes hold {size} each of a {} share",
            self.size
        );
        first.kill()?;
        ensure!(
            second.allocates(size)?,
            "the count of a killed process was not freed"
        );
        Ok(format!(
            "it is refused {size} beside the first, and gets it after kill -9"
        ))
    }
}
