//! Finds the GPU that a self-test or a hardware check runs on.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tranche_api::{
    device::{Kind, VOLTA},
    units::Bytes,
};

use crate::{
    config::Config,
    inventory::Device,
    monitor::Monitor,
    nvml::Library,
    root::{DriverRoot, Host},
};

pub struct Target {
    pub host: Host,
    pub root: DriverRoot,
    pub nvml: Library,
    pub device: Device,
}

impl Target {
    /// `wanted` is an index or a UUID. Without it, this is the first GPU.
    pub fn find(host: &Host, config: Config, wanted: Option<&str>) -> Result<Self> {
        let inventory =
            Monitor::new("", host.clone(), Arc::new(config), Default::default).discover();
        let why = inventory.problems.first().map_or(
            "no NVIDIA driver was found; name its root with --driver-root",
            |problem| &problem.message,
        );
        let mut gpus = inventory
            .devices
            .iter()
            .filter(|device| device.offer.kind == Kind::Gpu);
        let device = match wanted {
            Some(id) => gpus
                .find(|device| device.offer.uuid == id || device.offer.index.to_string() == id)
                .with_context(|| format!("there is no shareable GPU {id}"))?,
            None => gpus
                .next()
                .with_context(|| format!("there is no shareable GPU: {why}"))?,
        };
        let root = inventory.root.clone().context("no driver root")?;
        let nvml = Library::open(&host.local(&root.nvml))?;
        Ok(Self {
            host: host.clone(),
            root,
            nvml,
            device: device.clone(),
        })
    }

    pub fn ensure_idle(&self) -> Result<()> {
        let gpu = &self.device.offer;
        let busy = self.nvml.sample(&gpu.uuid)?.processes.len();
        ensure!(
            busy == 0,
            "GPU {} is busy with {busy} compute process(es), which the test could disturb; stop \
             them, or choose another with --gpu",
            gpu.index
        );
        Ok(())
    }

    pub fn free_memory(&self) -> Result<Bytes> {
        let used = self.nvml.sample(&self.device.offer.uuid)?.used.memory_bytes;
        Ok(used.map_or(Bytes(0), |used| self.device.total_memory - used))
    }

    pub fn has_mps(&self) -> bool {
        self.device.offer.compute_capability >= VOLTA && self.root.mps_control.is_some()
    }
}
