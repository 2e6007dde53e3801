//! Checks that CUDA and NVML work on a GPU without MPS. Each check returns what it saw, or fails
//! with the reason.

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tranche_api::units::Bytes;

use super::target::Target;

const BLOCK: Bytes = Bytes::mib(256);

pub fn cuda(target: &Target) -> Result<String> {
    let mut tenant = target.start_plain_tenant()?;
    ensure!(tenant.allocates(BLOCK)?, "{BLOCK} cannot be allocated");
    // Discovery gives 0 for a model whose SMs it cannot count.
    let discovered = target.device.published.sm_count;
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

/// A forked child keeps its parent's connection to the GPU open, as a data loader's workers do.
pub fn killed_parent(target: &Target) -> Result<String> {
    let used_before = target.used_memory()?;
    let mut parent = target.start_plain_tenant()?;
    parent.allocates(BLOCK)?;
    let (parent_pid, child_pid) = (parent.pid(), parent.fork()?);
    let sample = parent
        .kill()
        .and_then(|()| Ok(target.nvml.sample(&target.device.published.uuid)?));
    kill(Pid::from_raw(child_pid as i32), Signal::SIGKILL)?;
    let sample = sample?;

    let describe = |used: Option<Bytes>| used.map_or("no figure".into(), |used| used.to_string());
    let listed = |pid| {
        let process = sample.processes.iter().find(|process| process.pid == pid);
        process.map_or("nothing".into(), |process| {
            describe(process.used.memory_bytes)
        })
    };
    let kept = sample.used.memory_bytes.zip(used_before);
    Ok(format!(
        "while its child lives, NVML lists {} for the parent and {} for the child; the GPU holds {} \
         more than before",
        listed(parent_pid),
        listed(child_pid),
        describe(kept.map(|(now, before)| now - before))
    ))
}
