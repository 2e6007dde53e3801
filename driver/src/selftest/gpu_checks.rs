//! Checks that CUDA and NVML work on a GPU without MPS. Each check returns what it saw, or fails
//! with the reason.

use anyhow::{Context, Result, ensure};
use tranche_api::units::Bytes;

use super::target::Target;

const BLOCK: Bytes = Bytes::mib(256);

pub fn cuda(target: &Target) -> Result<String> {
    let mut tenant = target.start_plain_tenant()?;
    ensure!(tenant.allocates(BLOCK)?, "{BLOCK} cannot be allocated");
    // Discovery gives 0 for a model whose SMs it cannot count.
    let discovered = target.device.offer.sm_count;
    let counted = tenant.sm_count;
    ensure!(
        discovered == 0 || discovered == counted,
        "CUDA counts {counted} SMs, and discovery {discovered}"
    );
    Ok(format!("allocated and wrote {BLOCK}; {counted} SMs"))
}

pub fn memory_per_process(target: &Target) -> Result<String> {
    let mut tenant = target.start_plain_tenant()?;
    tenant.allocates(BLOCK)?;
    let used = target.sample(&tenant)?.used.memory_bytes;
    let used = used.context("NVML gives no memory for the process, so the watchdog is blind")?;
    ensure!(
        used >= BLOCK,
        "NVML shows {used} for a process that holds {BLOCK}"
    );
    Ok(format!("NVML shows {used} for {BLOCK} and a context"))
}
