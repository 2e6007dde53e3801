//! The watchdog's loop. For each sample it identifies the processes, has them attributed and
//! judged, and carries out the resulting actions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use jiff::Timestamp;
use kube::Client;
use tokio::sync::watch;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    units::Bytes,
};

use super::{
    attribution::{self, Attribution, ClaimProcesses, PodsAndClaims, Process},
    decisions::{Action, Now, Violation, WatchdogState},
    identities::Identities,
    pods::Pods,
    readings::{DeviceReading, Readings, WatchdogReport},
    target::Target,
};
use crate::{
    claims::{enforcer::EnforcementStatus, ledger::LedgerSnapshot},
    config::{self, WatchdogMode},
    enforce::{
        mps::MpsServers,
        shim::{Leftovers, Measurer, Sampled, Shim},
    },
    events,
    host::paths::ClaimUid,
    inventory::{InventoryWatch, Samples},
};

/// The watchdog's part in a share's status.
pub fn enforcement_status(mode: WatchdogMode) -> EnforcementStatus {
    match mode {
        WatchdogMode::Enforce => EnforcementStatus::holding_memory("watchdog"),
        WatchdogMode::Warn | WatchdogMode::Off => EnforcementStatus::default(),
    }
}

/// The status of a share of a device that the watchdog cannot measure.
pub fn blind_status() -> EnforcementStatus {
    EnforcementStatus::inactive(
        "the watchdog is blind, because NVML gives no figures for the GPU's processes".into(),
    )
}

pub struct Watchdog {
    pub node: String,
    pub config: config::Watchdog,
    pub client: Client,
    pub pods: Pods,
    pub ledger: LedgerSnapshot,
    pub mps_servers: MpsServers,
    pub shim: Arc<Shim>,
    pub report: watch::Sender<Arc<WatchdogReport>>,
    pub inventory: InventoryWatch,
    /// The names of the devices that have shares which it cannot measure.
    pub unwatched_devices: watch::Sender<BTreeSet<String>>,
}

/// What one round of samples leaves for the next.
#[derive(Default)]
struct History {
    by_device: BTreeMap<String, WatchdogState>,
    identities: BTreeMap<String, Identities>,
    leftovers: Leftovers,
    violations: BTreeMap<ClaimUid, u64>,
    measurer: Measurer,
}

impl Watchdog {
    pub async fn run(self, mut samples: watch::Receiver<Arc<Samples>>) {
        let mut history = History::default();
        while samples.changed().await.is_ok() {
            let samples = samples.borrow_and_update().clone();
            self.mps_servers.refresh().await;
            let readings = self.check_devices(&samples, &mut history);
            let unwatched = self.find_unwatched_devices(&readings);
            let violations = history.violations.clone();
            self.report.send_replace(Arc::new(WatchdogReport {
                readings,
                sampled_at: Some(samples.taken_at),
                violations,
            }));
            if *self.unwatched_devices.borrow() != unwatched {
                self.unwatched_devices.send_replace(unwatched);
            }
        }
    }

    fn find_unwatched_devices(&self, readings: &Readings) -> BTreeSet<String> {
        if self.config.mode == WatchdogMode::Off {
            return BTreeSet::new();
        }
        let claims = self.ledger.claims().unwrap_or_default();
        let shares = claims
            .iter()
            .flat_map(|claim| &claim.devices)
            .filter(|prepared| prepared.is_share());
        shares
            .filter(|share| readings.is_blind_on(&share.device))
            .map(|share| share.device.clone())
            .collect()
    }

    fn check_devices(&self, samples: &Samples, history: &mut History) -> Readings {
        let pods = self.pods.listed_or_just_deleted();
        let claims = self.ledger.claims();
        let tenants = PodsAndClaims {
            pods: pods.as_deref(),
            claims: claims.as_deref(),
        };
        let now = Now {
            instant: Instant::now(),
            timestamp: Timestamp::now(),
        };

        let inventory = self.inventory.current();
        let mut readings = Readings::default();
        for (device, sample) in &samples.by_device {
            // The MPS server is neither a tenant nor an unclaimed process.
            let server = self.mps_servers.on(device).map(|server| server.server_pid);
            let sampled = sample
                .processes
                .iter()
                .filter(|process| Some(process.pid) != server);
            let identities = history.identities.entry(device.clone()).or_default();
            let processes = identities.identify(sampled, now.instant);
            // Some drivers show MPS clients only in a list of their own.
            let may_hide_clients = sample.lacks_mps_clients && server.is_some();
            let lacks_processes =
                sample.lacks_processes || (may_hide_clients && processes.is_empty());
            let mut attribution = attribution::attribute(device, processes, tenants);
            self.measure_for_shim(
                device,
                &mut attribution,
                samples.taken_at,
                &mut history.measurer,
            );
            let is_left_behind =
                |process: &Process| identities.has_left_memory_behind(process, now.instant);
            let left_behind = leftovers(&attribution, is_left_behind);
            let claims = tenants.claims.unwrap_or_default();
            history
                .leftovers
                .write(&self.shim, device, claims, &left_behind);
            let state = history.by_device.entry(device.clone()).or_default();
            let reserved = inventory
                .device(device)
                .map_or(Bytes(0), |gpu| gpu.reserved_memory);
            for action in state.step(&attribution, reserved, &self.config, now) {
                if let Action::Kill(violation) | Action::Warn(violation) = &action {
                    for uid in violation.group.uids() {
                        *history.violations.entry(uid).or_default() += 1;
                    }
                }
                self.carry_out(device, action);
            }
            let mut reading = DeviceReading::new(sample.used, &attribution, lacks_processes);
            reading.has_working_process = sample
                .processes
                .iter()
                .any(|process| process.used.sm_percent > Some(0));
            reading.mps_server = sample
                .processes
                .iter()
                .find(|process| Some(process.pid) == server)
                .cloned();
            readings.devices.insert(device.clone(), reading);
        }

        history.measurer.end_round();
        history
            .by_device
            .retain(|device, _| samples.by_device.contains_key(device));
        history
            .identities
            .retain(|device, _| samples.by_device.contains_key(device));
        let is_prepared = |uid: &ClaimUid| claims.iter().flatten().any(|claim| claim.uid == *uid);
        history.violations.retain(|uid, _| is_prepared(uid));
        readings
    }

    fn measure_for_shim(
        &self,
        device: &str,
        attribution: &mut Attribution,
        sampled_at: Instant,
        measurer: &mut Measurer,
    ) {
        for group in &mut attribution.claimed {
            let claims = group.claims.iter();
            let shares: Vec<_> = claims
                .flat_map(|claim| self.shim.share_files(claim, device))
                .collect();
            let processes = group.processes.iter().map(|tenant| Sampled {
                host_pid: tenant.process.id.pid,
                used: tenant.process.memory(),
                at: sampled_at,
            });
            group.has_shim = measurer.measure(device, &shares, processes);
        }
    }

    fn carry_out(&self, device: &str, action: Action) {
        match action {
            Action::Warn(violation) => {
                let outcome = "nothing was stopped, because the watchdog only warns";
                ViolationEvent::new(device, &violation).send(&self.client, outcome);
            }
            Action::Kill(violation) => {
                let event = ViolationEvent::new(device, &violation);
                let client = self.client.clone();
                self.in_background(device, &violation.offender.process, move |target| {
                    let pid = target.process.id.pid;
                    let memory = target.process.memory();
                    let outcome = match target.kill() {
                        Ok(()) => format!("its process {pid} (host PID, {memory}) was stopped"),
                        Err(error) => format!("its process {pid} was not signalled: {error}"),
                    };
                    event.send(&client, &outcome);
                });
            }
            Action::KillAgain(process) => self.in_background(device, process, |target| {
                let result = target.kill();
                tracing::warn!(
                    pid = target.process.id.pid,
                    ?result,
                    "killed a process again"
                );
            }),
            Action::TerminateClient(process) => {
                self.in_background(device, process, Target::terminate_client)
            }
            Action::ReportUnclaimed {
                process,
                total,
                reserved,
            } => {
                let message = format!(
                    "process {} uses {} of {device} outside any claim, and is left alone; such \
                     processes use {total} in all, and reservedMemory is {reserved}; raise that \
                     if they are meant to run",
                    process.id.pid,
                    process.memory()
                );
                let node = InvolvedObject::node(&self.node);
                events::send(
                    &self.client,
                    EventSpec::warning(node, "UnclaimedGpuProcess", message),
                );
            }
        }
    }

    /// A call to the keeper can take seconds, and must not hold up the next sample.
    fn in_background(
        &self,
        device: &str,
        process: &Process,
        work: impl FnOnce(&Target) + Send + 'static,
    ) {
        let target = Target {
            mps_servers: self.mps_servers.clone(),
            device: device.into(),
            process: process.clone(),
        };
        tokio::task::spawn_blocking(move || work(&target));
    }
}

/// What ended processes still hold, under the first of the claims that are counted together.
fn leftovers(
    attribution: &Attribution,
    is_left_behind: impl Fn(&Process) -> bool,
) -> BTreeMap<ClaimUid, Bytes> {
    let of_group = |group: &ClaimProcesses| {
        let processes = group.processes.iter().map(|tenant| &tenant.process);
        let bytes = processes
            .filter(|process| is_left_behind(process))
            .map(Process::memory)
            .sum();
        Some((group.claims.first()?.uid.clone(), bytes))
    };
    attribution.claimed.iter().filter_map(of_group).collect()
}

/// The Event for a violation, while its outcome is still open.
struct ViolationEvent {
    pod: InvolvedObject,
    facts: String,
}

impl ViolationEvent {
    fn new(device: &str, violation: &Violation) -> Self {
        let names: Vec<&str> = violation
            .group
            .claims
            .iter()
            .map(|claim| claim.name.as_str())
            .collect();
        Self {
            pod: violation.offender.pod.involved_object(),
            facts: format!(
                "claim {} used {} of {device}, over its limit of {}",
                names.join(" and "),
                violation.group.memory(),
                violation.limit
            ),
        }
    }

    fn send(self, client: &Client, outcome: &str) {
        let message = format!(
            "{}; {outcome}; ask for more memory, or use less",
            self.facts
        );
        events::send(
            client,
            EventSpec::warning(self.pod, "GpuMemoryExceeded", message),
        );
    }
}
