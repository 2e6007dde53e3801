//! Tries NVIDIA's checkpoint calls on a framework's process. Moving an idle tenant's memory to the
//! host would rest on the answers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tranche_api::units::Bytes;
use tranche_cuda::CheckpointStep;

use super::{
    framework_process::FrameworkProcess,
    frameworks::{CUPY, PYTORCH, Runner},
    target::Target,
};
use crate::enforce::shim::trial::GpuAccess;

const DATA: Bytes = Bytes::gib(1);
/// The shim shows a call that does not return after a second.
const PARKED_TIME: Duration = Duration::from_secs(2);

fn yes_or_no(answer: bool) -> &'static str {
    if answer { "yes" } else { "no" }
}

/// It takes PyTorch, or CuPy where that is missing.
pub fn try_parking(
    target: &Target,
    runner: &Runner,
    has_shim: bool,
    access: &GpuAccess,
) -> Result<String> {
    let libraries = if has_shim {
        &runner.share.files
    } else {
        &runner.without_shim
    };
    let start = |framework| {
        FrameworkProcess::start(runner, framework, libraries, access)
            .map(|process| (framework.name, process))
    };
    let (name, mut process) = start(&PYTORCH).or_else(|error| start(&CUPY).map_err(|_| error))?;
    process.ask("fill", DATA.0)?;
    process.answer::<()>()?;

    let (mut caller, pid) = (target.start_plain_tenant()?, process.pid());
    let mut take = |step| {
        let started = Instant::now();
        caller
            .checkpoint(pid, step)
            .with_context(|| format!("{name} cannot be parked; {step:?} fails"))?;
        anyhow::Ok(started.elapsed())
    };
    let before = target.used_memory()?;
    let to_host = take(CheckpointStep::Lock)? + take(CheckpointStep::Checkpoint)?;
    let freed = before
        .zip(target.used_memory()?)
        .map_or("an unknown amount".into(), |(before, after)| {
            format!("{}Mi", (before - after).floor_mib())
        });

    let active = || anyhow::Ok(runner.share.counts.read_activity()?.active);
    let active_before = active()?;
    process.ask("verify", 0)?;
    let early: Option<bool> = process.answer_within(PARKED_TIME)?;
    let wants_to_run = active()? > active_before;
    let back = take(CheckpointStep::Restore)? + take(CheckpointStep::Unlock)?;
    let survives = early.map_or_else(|| process.answer(), Ok)?;

    let mut answer = format!(
        "{name} with {DATA} frees {freed} in {:.2} s, and is back in {:.2} s; data survives: {}; its calls wait meanwhile: {}",
        to_host.as_secs_f64(),
        back.as_secs_f64(),
        yes_or_no(survives),
        yes_or_no(early.is_none())
    );
    if has_shim {
        answer += &format!(
            "; activity shows that it wants to run: {}",
            yes_or_no(wants_to_run)
        );
    }
    Ok(answer)
}
