//! Runs the trial on the keeper's server whenever its outcome is needed and not known yet, and
//! decides from the outcome how a new claim may reach MPS.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tranche_api::device::PublishedDevice;

use super::{
    protocol::{Isolation, MpsServerStatus},
    trial::Trial,
};
use crate::{
    config::Config,
    host::{
        mps::{Control, Namespace, Protocol},
        paths::Paths,
        root::DriverRoot,
        tenant,
    },
    inventory::{MpsTrials, TrialOutcome},
};

/// A trial that has ended without an outcome is not repeated sooner for a claim, so that a broken
/// GPU does not slow every prepare down.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub struct Trials {
    paths: Paths,
    has_trusted_tenants: bool,
    stored: Arc<MpsTrials>,
    /// The latest error by the PID of the server that it was seen on. The lock is held for a whole
    /// trial, so claims that need the same outcome wait for it.
    errors: Mutex<BTreeMap<u32, (Instant, String)>>,
}

impl Trials {
    pub fn new(paths: Paths, config: &Config, stored: Arc<MpsTrials>) -> Self {
        Self {
            paths,
            has_trusted_tenants: config.trusted_tenants.get(),
            stored,
            errors: Mutex::default(),
        }
    }

    /// An error is the reason why a new claim has to do without MPS.
    fn isolation(&self, outcome: &TrialOutcome) -> Result<Isolation, String> {
        match outcome.obstacle() {
            Some(obstacle) if !self.has_trusted_tenants => Err(obstacle),
            _ => Ok(Isolation {
                has_gate: outcome.gate_failure.is_none(),
                has_own_shm: outcome.shm_failure.is_none(),
            }),
        }
    }

    /// Returns `None` if the trial has yet to run.
    pub fn known(
        &self,
        gpu: &PublishedDevice,
        protocol: Protocol,
    ) -> Option<Result<Isolation, String>> {
        Some(self.isolation(self.stored.outcomes().get(gpu, protocol)?))
    }

    /// The trial runs as the first process of `share`, so it takes only memory that is booked and
    /// not in use. The outer error means that it has had no outcome.
    pub fn known_or_run(
        &self,
        root: &DriverRoot,
        gpu: &PublishedDevice,
        server: &MpsServerStatus,
        share: &Namespace,
    ) -> Result<Result<Isolation, String>> {
        let asked_for = server.requested_protocol();
        if let Some(known) = self.known(gpu, asked_for) {
            return Ok(known);
        }
        let mut errors = self.errors.lock();
        if let Some(known) = self.known(gpu, asked_for) {
            return Ok(known);
        }
        errors.retain(|_, (at, _)| at.elapsed() < RETRY_INTERVAL);
        if let Some((_, error)) = errors.get(&server.server_pid) {
            anyhow::bail!("{error}");
        }
        let result = self.run(root, gpu, server, share);
        tracing::info!(gpu = gpu.name, ?result, "the trial of MPS has run");
        // A share that is too small for a context says nothing about the next share.
        if let Err(error) = &result
            && !tenant::is_out_of_memory(error)
        {
            errors.insert(server.server_pid, (Instant::now(), format!("{error:#}")));
        }
        let outcome = result?;
        self.stored.record(gpu, asked_for, outcome.clone())?;
        Ok(self.isolation(&outcome))
    }

    fn run(
        &self,
        root: &DriverRoot,
        gpu: &PublishedDevice,
        server: &MpsServerStatus,
        share: &Namespace,
    ) -> Result<TrialOutcome> {
        let host = self.paths.host();
        let tool = host.local(
            root.mps_control
                .as_ref()
                .context("MPS has no control tool")?,
        );
        let trial = Trial {
            host: &host,
            root,
            gpu,
            control: &Control::new(tool, &server.daemon_dir(&self.paths), server.protocol),
            memory: share.memory,
            dirs: &|isolation| server.client_dirs(&self.paths, &share.name, isolation),
        };
        trial.run()
    }
}
