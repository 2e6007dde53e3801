//! Runs the trial on a GPU that has no tenant. The GPU is then published as what it really is before
//! a pod comes, and no prepare has to wait for the trial.

use anyhow::{Context, Result, ensure};

use super::{
    enforcer::{Mps, START_TIMEOUT, TRIAL_HOLDER},
    protocol::TimesliceRequest,
    trial,
};
use crate::{
    claims::{enforcer::Enforcer, setup::NodeSetup},
    host::{mps::Namespace, root::DriverRoot},
    inventory::Device,
};

/// Does nothing if the GPU has a tenant, or if the outcome is known.
pub fn run(mps: &Mps, setup: &NodeSetup, root: &DriverRoot, gpu: &Device) -> Result<()> {
    // A prepare records its claim before it waits for this lock, so one sees the other.
    let lock = mps.idle_trial_lock(&gpu.published.name);
    let _running = lock.lock();
    let ledger = setup.ledger.lock()?;
    let has_tenants = ledger
        .claims()
        .entries()
        .any(|claim| claim.uses(&gpu.published.name));
    if has_tenants
        || !ledger.damaged().is_empty()
        || mps.trials.known(&gpu.published, mps.protocol).is_some()
    {
        return Ok(());
    }
    drop(ledger);
    let result = start_server_and_try(mps, root, gpu);
    clean_up(mps)?;
    result
}

/// Also stops a server that an earlier driver has left.
pub fn clean_up(mps: &Mps) -> Result<()> {
    mps.unprepare(&TRIAL_HOLDER)
}

fn start_server_and_try(mps: &Mps, root: &DriverRoot, gpu: &Device) -> Result<()> {
    let name = &gpu.published.name;
    // This keeps the GPU in the default compute mode, so that no host process is locked out.
    let default_mode = TimesliceRequest {
        uuid: gpu.published.uuid.clone(),
        nvml: root.nvml.clone(),
        reason: None,
    };
    default_mode.write(&mps.paths, name, &TRIAL_HOLDER)?;
    let share = Namespace {
        name: TRIAL_HOLDER.to_string(),
        memory: gpu.published.capacity.memory,
        sm_percent: trial::SM_PERCENT,
        priority: Default::default(),
    };
    let request = mps.request(root, gpu, vec![share.clone()]);
    request.write(&mps.paths, name, &TRIAL_HOLDER)?;
    let server = mps
        .sync(name, None, START_TIMEOUT)?
        .context("MPS did not start")?;
    ensure!(server.has_gates, "the keeper is of an earlier release");
    mps.trials
        .known_or_run(root, &gpu.published, &server, &share)
        .map(drop)
}
