//! Holds each claim to its total. MPS limits are per process, and a time-sliced GPU has none.

pub mod cgroup;
mod judge;
mod pods;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::sync::watch;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    status::Usage,
    units::Bytes,
};

use self::judge::{Account, Process};
pub use self::pods::{Pod, Pods};
use crate::{
    config::WatchdogMode,
    enforce::shim::{Measurer, Sampled},
    keeper::protocol::{self, Request},
    ledger::Entry,
    monitor::Samples,
    nvml,
    paths::{ClaimUid, Paths},
    prepare::Driver,
    report,
};

/// Two samples' worth, so that one falls inside it.
const BEFORE_DEADLINE: SignedDuration = SignedDuration::from_secs(2);
/// A new container's ID takes a moment to reach its pod's status.
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(2);

/// The last measurement.
#[derive(Default)]
pub struct Readings {
    pub devices: BTreeMap<String, DeviceReading>,
}

#[derive(Default)]
pub struct DeviceReading {
    pub used: Usage,
    pub claims: BTreeMap<ClaimUid, Usage>,
    pub unattributed: Bytes,
    /// Whether a container that no pod owns is on the device, as after a force delete.
    orphans: bool,
}

impl Readings {
    pub fn may_be_active(&self, entry: &Entry) -> bool {
        let mut devices = entry
            .grants
            .iter()
            .filter_map(|grant| self.devices.get(&grant.device));
        devices.any(|device| device.orphans || device.claims.contains_key(&entry.uid))
    }

    /// A claim with no process uses nothing, where the device can tell at all.
    pub fn of(&self, device: &str, claim: &ClaimUid) -> Usage {
        self.devices
            .get(device)
            .map_or(Usage::default(), |reading| {
                let idle = Usage {
                    memory_bytes: Some(Bytes(0)),
                    sm_percent: reading.used.sm_percent.map(|_| 0),
                };
                reading.claims.get(claim).copied().unwrap_or(idle)
            })
    }
}

type ProcessId = (u32, u64);

fn start_time(pid: u32) -> Option<u64> {
    cgroup::start_time(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
}

/// `None` if the PID changed hands while it was being read.
fn identify(process: &nvml::Process) -> Option<Process> {
    let nvml::Process {
        pid,
        used,
        mps_client,
    } = *process;
    let before = start_time(pid)?;
    let container_ids =
        cgroup::container_ids(&fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?)
            .map(Into::into)
            .collect();
    (start_time(pid)? == before).then_some(Process {
        pid,
        start_time: before,
        container_ids,
        used,
        mps_client,
    })
}

fn terminate_client(paths: &Paths, device: &str, process: &Process) {
    let request = Request::TerminateClient {
        device: device.into(),
        pid: process.pid,
    };
    if process.mps_client
        && start_time(process.pid) == Some(process.start_time)
        && let Err(error) = protocol::call::<()>(paths, &request, TERMINATE_TIMEOUT)
    {
        tracing::warn!(pid = process.pid, "terminate_client: {error}");
    }
}

fn stop(paths: &Paths, device: &str, process: &Process) -> Result<()> {
    // The handle pins the process, so the check below holds for the signal.
    let handle = pidfd_open(
        Pid::from_raw(process.pid as i32).context("no PID")?,
        PidfdFlags::empty(),
    )?;
    ensure!(
        start_time(process.pid) == Some(process.start_time),
        "the process has gone"
    );
    terminate_client(paths, device, process);
    Ok(pidfd_send_signal(handle, Signal::KILL)?)
}

/// What one sample leaves for the next.
#[derive(Default)]
struct Memory {
    first_seen: HashMap<ProcessId, Instant>,
    /// When each account went over, and whether its pod has been warned.
    over: HashMap<(String, BTreeSet<ClaimUid>), (Instant, bool)>,
    handled: HashSet<ProcessId>,
}

struct Round<'a> {
    driver: &'a Arc<Driver>,
    now: Instant,
    last: Memory,
    next: Memory,
}

impl Round<'_> {
    /// True only the first time for a process.
    fn first_time(&mut self, process: &Process) -> bool {
        self.next.handled.insert((process.pid, process.start_time))
    }

    fn age(&self, process: &Process) -> Duration {
        self.last
            .first_seen
            .get(&(process.pid, process.start_time))
            .map_or(Duration::ZERO, |at| self.now - *at)
    }

    fn enforce(&mut self, device: &str, account: &Account, entries: &[Arc<Entry>]) {
        let config = &self.driver.setup.config.watchdog;
        let Some(((process, pod), limit)) = account
            .offender()
            .zip(account.limit)
            .filter(|_| config.mode != WatchdogMode::Off)
        else {
            return;
        };
        let key = (device.to_owned(), account.claims.clone());
        let (since, warned) = self
            .last
            .over
            .get(&key)
            .copied()
            .unwrap_or((self.now, false));
        // Seen in two samples under one start time, the process is the one that NVML meant.
        let due = self.now - since + Duration::from_millis(100)
            >= Duration::from_secs(config.grace_seconds.0.into())
            && !self.age(process).is_zero();
        self.next.over.insert(key, (since, warned || due));
        let enforce = config.mode == WatchdogMode::Enforce;
        if !due
            || if enforce {
                !self.first_time(process)
            } else {
                warned
            }
        {
            return;
        }
        let claims: Vec<_> = entries
            .iter()
            .filter(|entry| account.claims.contains(&entry.uid))
            .collect();
        claims
            .iter()
            .for_each(|entry| self.driver.counters.violated(&entry.uid));
        let names: Vec<&str> = claims.iter().map(|entry| entry.name.as_str()).collect();
        let facts = format!(
            "claim {} used {} of {device}, over its limit of {limit}",
            names.join(" and "),
            account.memory()
        );
        let (driver, device, process, subject) = (
            self.driver.clone(),
            device.to_owned(),
            process.clone(),
            pod.subject(),
        );
        tokio::task::spawn_blocking(move || {
            let done = match enforce.then(|| stop(&driver.setup.paths, &device, &process)) {
                None => "nothing was stopped, because the watchdog only warns".into(),
                Some(Ok(())) => format!(
                    "its process {} (host PID, {}) was stopped",
                    process.pid,
                    process.memory()
                ),
                Some(Err(error)) => {
                    format!("its process {} was not signalled: {error}", process.pid)
                }
            };
            let message = format!("{facts}; {done}; ask for more memory, or use less");
            report::event(
                &driver.client,
                EventSpec::warning(subject, "GpuMemoryExceeded", message),
            );
        });
    }

    /// The kubelet's SIGKILL to a client with work in flight can hang or corrupt its neighbours.
    fn drain(&mut self, device: &str, account: &Account) {
        let soon = Timestamp::now() + BEFORE_DEADLINE;
        for (process, pod) in &account.processes {
            if process.mps_client
                && pod.deadline.is_some_and(|deadline| deadline <= soon)
                && self.first_time(process)
            {
                let (driver, device, process) =
                    (self.driver.clone(), device.to_owned(), process.clone());
                tokio::task::spawn_blocking(move || {
                    terminate_client(&driver.setup.paths, &device, &process)
                });
            }
        }
    }

    fn report_stranger(&mut self, device: &str, process: &Process) {
        if self.age(process) >= STRANGER_PATIENCE && self.first_time(process) {
            let message = format!(
                "process {} uses {} of {device} outside any claim, and is left alone; if it is \
                 meant to run, see that reservedMemory covers it",
                process.pid,
                process.memory()
            );
            report::event(
                &self.driver.client,
                EventSpec::warning(
                    InvolvedObject::node(&self.driver.node),
                    "UnclaimedGpuProcess",
                    message,
                ),
            );
        }
    }
}

fn usage(account: &Account) -> Usage {
    let used = || account.processes.iter().map(|(process, _)| process.used);
    Usage {
        memory_bytes: used().map(|used| used.memory_bytes).sum(),
        sm_percent: used().map(|used| used.sm_percent).sum(),
    }
}

pub(crate) async fn run(
    driver: Arc<Driver>,
    pods: Pods,
    mut samples: watch::Receiver<Arc<Samples>>,
) {
    let mut memory = Memory::default();
    let mut measurer = Measurer::default();
    while samples.changed().await.is_ok() {
        let samples = samples.borrow_and_update().clone();
        let servers: Vec<u32> = driver
            .daemons()
            .await
            .unwrap_or_default()
            .iter()
            .map(|running| running.server_pid)
            .collect();
        let (pods, entries) = (pods.all(), driver.setup.ledger.entries());
        let mut round = Round {
            driver: &driver,
            now: Instant::now(),
            last: memory,
            next: Memory::default(),
        };
        let mut readings = Readings::default();
        for (device, sample) in samples.iter() {
            let processes: Vec<Process> = sample
                .processes
                .iter()
                .filter(|process| !servers.contains(&process.pid))
                .filter_map(identify)
                .collect();
            for id in processes
                .iter()
                .map(|process| (process.pid, process.start_time))
            {
                round.next.first_seen.insert(
                    id,
                    round.last.first_seen.get(&id).copied().unwrap_or(round.now),
                );
                round.next.handled.extend(round.last.handled.get(&id));
            }
            let (mut accounts, strangers) = judge::attribute(device, processes, &pods, &entries);
            let mut reading = DeviceReading {
                used: sample.used,
                unattributed: strangers.iter().map(Process::memory).sum(),
                orphans: strangers
                    .iter()
                    .any(|process| !process.container_ids.is_empty()),
                claims: BTreeMap::new(),
            };
            for account in &mut accounts {
                let claims = entries
                    .iter()
                    .filter(|entry| account.claims.contains(&entry.uid));
                let shares: Vec<_> = claims
                    .flat_map(|entry| driver.setup.shim.share_files(entry, device))
                    .collect();
                let sampled = |(process, _): &(Process, _)| Sampled {
                    host_pid: process.pid,
                    used: process.memory(),
                };
                account.has_shim =
                    measurer.measure(device, &shares, account.processes.iter().map(sampled));
                round.enforce(device, account, &entries);
                round.drain(device, account);
                // What claims use together is shown under the first, so that sums stay right.
                let idle = Usage {
                    memory_bytes: Some(Bytes(0)),
                    sm_percent: None,
                };
                let shown = std::iter::once(usage(account)).chain(std::iter::repeat(idle));
                reading
                    .claims
                    .extend(account.claims.iter().cloned().zip(shown));
            }
            strangers
                .iter()
                .for_each(|process| round.report_stranger(device, process));
            readings.devices.insert(device.clone(), reading);
        }
        memory = round.next;
        measurer.end_round();
        driver.counters.retain(&entries);
        *driver.readings.lock() = Arc::new(readings);
    }
}
