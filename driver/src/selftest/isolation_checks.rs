//! Runs the trials that decide whether tenants that do not trust each other may use MPS.

use std::{fs::Permissions, os::unix::fs::PermissionsExt, process::Command};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err as fs;

use super::{
    mps_server::CEILING,
    report::{CannotRun, Report},
    target::Target,
};
use crate::{
    enforce::mps::{
        client::ClientDirs,
        protocol::{Isolation, daemon_pipe},
        trial::{self, Trial},
    },
    host::{
        child,
        mps::{Launch, Namespace, Protocol, gate::Gate},
    },
    inventory::TrialOutcome,
};

fn ensure_mounts_are_allowed() -> Result<()> {
    let mut command = Command::new("true");
    child::with_mounts(&mut command, &[])?;
    let why = "needs root, with the right to make mount namespaces";
    ensure!(command.status().is_ok(), CannotRun(why.into()));
    Ok(())
}

fn run_trial(target: &Target, protocol: Protocol) -> Result<TrialOutcome> {
    ensure_mounts_are_allowed()?;
    let gpu = &target.device.published;
    let dir = target.scratch_dir().join(format!("isolation-{protocol:?}"));
    let [shm, gate_dir] = ["shm", "gate"].map(|name| dir.join(name));
    fs::create_dir_all(&shm)?;
    fs::set_permissions(&shm, Permissions::from_mode(0o1777))?;
    let launch = Launch {
        host: &target.host,
        root: &target.root,
        dir: &dir,
        uuid: &gpu.uuid,
        shm: Some(&shm),
        verbose: false,
    };
    let Ok(daemon) = launch.multi_user(protocol) else {
        bail!(CannotRun(match protocol {
            Protocol::V2 => "needs NVIDIA driver 555 or later".into(),
            Protocol::V3 => "needs NVIDIA driver 615 or later".into(),
        }));
    };
    daemon.start_server(&gpu.uuid)?;
    let share = Namespace {
        name: "trial".into(),
        memory: CEILING,
        sm_percent: trial::SM_PERCENT,
        priority: Default::default(),
    };
    if protocol == Protocol::V3 {
        daemon.control.create_namespace(&share)?;
    }
    let pipe = daemon_pipe(&dir, protocol, &share.name);
    let _gate = Gate::open(&gate_dir, &pipe)?;
    let dirs = |isolation: Isolation| ClientDirs {
        pipe: if isolation.has_gate { &gate_dir } else { &pipe }.clone(),
        shm: (!isolation.has_own_shm).then(|| shm.clone()),
    };
    let trial = Trial {
        host: &target.host,
        root: &target.root,
        gpu,
        control: &daemon.control,
        memory: share.memory,
        dirs: &dirs,
    };
    trial.run().context("the trial has no outcome")
}

pub fn check(target: &Target, protocol: Protocol, report: &mut Report) {
    let prefix = match protocol {
        Protocol::V2 => "trial",
        Protocol::V3 => "trial of protocol 3",
    };
    let outcome = match run_trial(target, protocol) {
        Ok(outcome) => outcome,
        Err(error) => return report.check(prefix, Err(error)),
    };
    let parts = [
        (
            "own /dev/shm",
            outcome.shm_failure,
            "a client that is not root works without the server's /dev/shm",
        ),
        (
            "gate",
            outcome.gate_failure,
            "a client passes it, and root's control tool does not",
        ),
    ];
    for (part, failure, success) in parts {
        let result = match failure {
            Some(failure) => Err(anyhow!("{failure}; Tranche time-slices this GPU")),
            None => Ok(success.into()),
        };
        report.check(&format!("{prefix}: {part}"), result);
    }
}
