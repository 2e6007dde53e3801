//! Decides what the watchdog does about the processes of one device, sample after sample. This
//! module does no I/O, and is told the time.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use tranche_api::units::Bytes;
use tranche_shim::format;

use super::attribution::{Attribution, ClaimProcesses, Process, TenantProcess};
use crate::{
    config::{self, WatchdogMode},
    host::{paths::ClaimUid, process::ProcessId},
};

/// Samples are a second apart, give or take this much.
const SAMPLE_JITTER: Duration = Duration::from_millis(100);
/// A killed process that is still on the GPU after this time is killed again.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// An unclaimed process that ends within this time is not worth an Event.
const REPORT_DELAY: Duration = Duration::from_secs(10);
/// This is two samples' worth, so that one of them falls before the end of a pod's grace period.
const BEFORE_DEADLINE: SignedDuration = SignedDuration::from_secs(2);
const MARGIN_PER_PROCESS: Bytes = Bytes::mib(64);

#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    /// A pod's deadline comes from the API, and so is in wall-clock time.
    pub timestamp: Timestamp,
}

/// A claim has stayed over its limit for the grace period.
#[derive(Debug)]
pub struct Violation<'a> {
    pub group: &'a ClaimProcesses,
    pub limit: Bytes,
    pub offender: &'a TenantProcess,
}

#[derive(Debug)]
pub enum Action<'a> {
    Kill(Violation<'a>),
    Warn(Violation<'a>),
    KillAgain(&'a Process),
    /// The kubelet is about to kill this MPS client. If it dies with work in flight, the server's
    /// other clients can hang or get wrong results, so its work is stopped first.
    TerminateClient(&'a Process),
    /// `total` is what all unclaimed processes use, and `reserved` what was set aside for them.
    ReportUnclaimed {
        process: &'a Process,
        total: Bytes,
        reserved: Bytes,
    },
}

/// Each thing that is done to a process is remembered apart, so that none stands in for another.
#[derive(Clone, Copy)]
struct ProcessHistory {
    first_seen: Instant,
    last_killed: Option<Instant>,
    was_terminated: bool,
    was_reported: bool,
}

#[derive(Clone, Copy)]
struct OverLimit {
    since: Instant,
    was_warned: bool,
}

/// What the watchdog remembers of one device.
#[derive(Default)]
pub struct WatchdogState {
    processes: HashMap<ProcessId, ProcessHistory>,
    over_limit: HashMap<BTreeSet<ClaimUid>, OverLimit>,
}

impl WatchdogState {
    /// `reserved` is the memory that is set aside for processes outside any claim.
    pub fn step<'a>(
        &mut self,
        sample: &'a Attribution,
        reserved: Bytes,
        config: &config::Watchdog,
        now: Now,
    ) -> Vec<Action<'a>> {
        self.forget_what_has_gone(sample);
        let mut actions = Vec::new();
        for group in &sample.claimed {
            for tenant in group
                .processes
                .iter()
                .filter(|tenant| !tenant.process.has_ended)
            {
                actions.extend(self.kill_again(&tenant.process, now));
                actions.extend(self.terminate_before_deadline(tenant, now));
            }
            actions.extend(self.enforce_limit(group, config, now));
        }
        for process in &sample.undecided {
            self.history(process, now);
        }
        let total = sample.unclaimed.iter().map(Process::memory).sum();
        let is_provided_for = reserved > Bytes(0) && total <= reserved;
        for process in &sample.unclaimed {
            let history = self.history(process, now);
            if !is_provided_for
                && !history.was_reported
                && now.instant - history.first_seen >= REPORT_DELAY
            {
                history.was_reported = true;
                actions.push(Action::ReportUnclaimed {
                    process,
                    total,
                    reserved,
                });
            }
        }
        actions
    }

    fn forget_what_has_gone(&mut self, sample: &Attribution) {
        let claimed = sample.claimed.iter().flat_map(|group| &group.processes);
        let present: Vec<ProcessId> = claimed
            .map(|tenant| &tenant.process)
            .chain(&sample.unclaimed)
            .chain(&sample.undecided)
            .map(|process| process.id)
            .collect();
        self.processes.retain(|id, _| present.contains(id));
        self.over_limit
            .retain(|uids, _| sample.claimed.iter().any(|group| group.uids() == *uids));
    }

    fn history(&mut self, process: &Process, now: Now) -> &mut ProcessHistory {
        self.processes.entry(process.id).or_insert(ProcessHistory {
            first_seen: now.instant,
            last_killed: None,
            was_terminated: false,
            was_reported: false,
        })
    }

    fn enforce_limit<'a>(
        &mut self,
        group: &'a ClaimProcesses,
        config: &config::Watchdog,
        now: Now,
    ) -> Option<Action<'a>> {
        let Some(violation) = self.find_violation(group) else {
            self.over_limit.remove(&group.uids());
            return None;
        };
        let offender = &violation.offender.process;
        // NVML gives only a PID. If two samples show it with one start time, it is the same
        // process.
        let is_confirmed = self.history(offender, now).first_seen < now.instant;
        let new = OverLimit {
            since: now.instant,
            was_warned: false,
        };
        let over_limit = self.over_limit.entry(group.uids()).or_insert(new);
        let grace_period = Duration::from_secs(config.grace_seconds.get().into());
        if !is_confirmed || now.instant - over_limit.since + SAMPLE_JITTER < grace_period {
            return None;
        }
        match config.mode {
            WatchdogMode::Enforce => {
                self.history(offender, now).last_killed = Some(now.instant);
                Some(Action::Kill(violation))
            }
            WatchdogMode::Warn if !over_limit.was_warned => {
                over_limit.was_warned = true;
                Some(Action::Warn(violation))
            }
            WatchdogMode::Warn | WatchdogMode::Off => None,
        }
    }

    /// Processes that were killed do not count. Otherwise one that is slow to die would shield the
    /// claim's other processes, or cost one of them its life.
    fn find_violation<'a>(&self, group: &'a ClaimProcesses) -> Option<Violation<'a>> {
        let limit = group.limit?;
        let was_killed = |process: &Process| {
            self.processes
                .get(&process.id)
                .is_some_and(|history| history.last_killed.is_some())
        };
        let alive: Vec<_> = group
            .processes
            .iter()
            .filter(|tenant| !tenant.process.has_ended && !was_killed(&tenant.process))
            .collect();
        let used: Bytes = alive.iter().map(|tenant| tenant.process.memory()).sum();
        let excess = used - (limit + margin(group, limit));
        if excess == Bytes(0) {
            return None;
        }
        let offender = choose_offender(&alive, excess)?;
        Some(Violation {
            group,
            limit,
            offender,
        })
    }

    fn kill_again<'a>(&mut self, process: &'a Process, now: Now) -> Option<Action<'a>> {
        let last_killed = self.history(process, now).last_killed.as_mut()?;
        if now.instant - *last_killed < KILL_TIMEOUT {
            return None;
        }
        *last_killed = now.instant;
        Some(Action::KillAgain(process))
    }

    fn terminate_before_deadline<'a>(
        &mut self,
        tenant: &'a TenantProcess,
        now: Now,
    ) -> Option<Action<'a>> {
        let is_due = tenant.pod.deadline? <= now.timestamp + BEFORE_DEADLINE;
        let history = self.history(&tenant.process, now);
        if !is_due || !tenant.process.mps_client || history.was_terminated {
            return None;
        }
        history.was_terminated = true;
        Some(Action::TerminateClient(&tenant.process))
    }
}

/// NVML may show a process with a little more than MPS has charged it. The shim cannot refuse a
/// kernel or a stack, so a program that it holds to the limit can pass that limit by more.
fn margin(group: &ClaimProcesses, limit: Bytes) -> Bytes {
    let most = Bytes(format::margin(limit.0));
    if group.has_shim {
        return most;
    }
    most.min(Bytes(MARGIN_PER_PROCESS.0 * group.processes.len() as u64))
}

/// Chooses the newest process whose end is enough, because it has the least work to lose. If no one
/// process is enough, it chooses the largest.
pub fn choose_offender<'a>(
    processes: &[&'a TenantProcess],
    excess: Bytes,
) -> Option<&'a TenantProcess> {
    let newest_that_is_enough = processes
        .iter()
        .filter(|tenant| tenant.process.memory() >= excess)
        .max_by_key(|tenant| (tenant.process.id.start_time, tenant.process.id.pid));
    let largest = processes
        .iter()
        .max_by_key(|tenant| tenant.process.memory());
    newest_that_is_enough.or(largest).copied()
}

#[cfg(test)]
mod tests {
    use super::{super::attribution::example::*, *};
    use crate::enforce::watchdog::pods::Pod;

    const RESERVED: Bytes = Bytes::gib(2);

    /// Takes one sample each second, and describes the actions as `<second>: <action> <PID>`.
    fn run(
        mode: WatchdogMode,
        seconds: u64,
        sample_at: impl Fn(u64) -> Attribution,
    ) -> Vec<String> {
        let config = config::Watchdog {
            mode,
            ..config::Watchdog::default()
        };
        let start = Instant::now();
        let mut state = WatchdogState::default();
        let mut log = Vec::new();
        for second in 0..seconds {
            let elapsed = Duration::from_secs(second);
            let now = Now {
                instant: start + elapsed,
                timestamp: Timestamp::UNIX_EPOCH + elapsed,
            };
            for action in state.step(&sample_at(second), RESERVED, &config, now) {
                let (name, process) = match action {
                    Action::Kill(violation) => ("kill", &violation.offender.process),
                    Action::Warn(violation) => ("warn", &violation.offender.process),
                    Action::KillAgain(process) => ("kill again", process),
                    Action::TerminateClient(process) => ("terminate", process),
                    Action::ReportUnclaimed { process, .. } => ("report", process),
                };
                log.push(format!("{second}: {name} {}", process.id.pid));
            }
        }
        log
    }

    /// Processes of claim `a`, which has 3Gi, with these sizes in Gi and the PIDs 1, 2 and so on.
    fn holding(sizes: &[u64]) -> Attribution {
        let processes: Vec<_> = (1..)
            .zip(sizes)
            .map(|(pid, gib)| process(pid, FIRST_OF_A, *gib))
            .collect();
        attribution(&processes, Some(pod()))
    }

    #[test]
    fn a_claim_over_its_limit_loses_the_newest_process_that_is_enough_after_the_grace_period() {
        use WatchdogMode::{Enforce, Off, Warn};
        for (mode, sizes, expected) in [
            (Enforce, &[2, 1][..], &[][..]),
            (Enforce, &[2, 2], &["2: kill 2"]),
            (Enforce, &[5, 1], &["2: kill 1"]),
            (Enforce, &[2, 3, 2], &["2: kill 2", "3: kill 3"]),
            (Warn, &[2, 2], &["2: warn 2"]),
            (Off, &[2, 2], &[]),
        ] {
            assert_eq!(
                run(mode, 6, |_| holding(sizes)),
                expected,
                "{mode:?} {sizes:?}"
            );
        }
    }

    #[test]
    fn a_claim_that_comes_back_under_its_limit_gets_a_new_grace_period() {
        let sample = |second| holding(if second == 2 { &[3] } else { &[4] });
        assert_eq!(run(WatchdogMode::Enforce, 6, sample), ["5: kill 1"]);
    }

    #[test]
    fn each_process_has_a_margin_and_the_shim_earns_a_larger_one() {
        for (has_shim, over_mib, expected) in [
            (false, 64, &[][..]),
            (false, 65, &["2: kill 1"]),
            (true, 512, &[]),
            (true, 513, &["2: kill 1"]),
        ] {
            let mut sample = holding(&[3]);
            sample.claimed[0].has_shim = has_shim;
            sample.claimed[0].processes[0].process.used.memory_bytes =
                Some(Bytes::mib(3072 + over_mib));
            assert_eq!(
                run(WatchdogMode::Enforce, 3, |_| sample.clone()),
                expected,
                "{over_mib}"
            );
        }
    }

    #[test]
    fn host_processes_are_reported_only_once_they_pass_the_reserved_memory() {
        let sample =
            |second| attribution(&[host_process(1, if second < 20 { 2 } else { 3 })], None);
        assert_eq!(run(WatchdogMode::Enforce, 30, sample), ["20: report 1"]);
    }

    #[test]
    fn a_process_that_survives_is_killed_again_and_shields_no_other() {
        let sample = |second| holding(if second < 8 { &[9] } else { &[9, 4] });
        assert_eq!(
            run(WatchdogMode::Enforce, 12, sample),
            ["2: kill 1", "7: kill again 1", "10: kill 2"]
        );
    }

    #[test]
    fn a_process_that_was_reported_as_unclaimed_can_still_be_killed_and_terminated() {
        let sample = |second| {
            let deadline = Some(Timestamp::UNIX_EPOCH + Duration::from_secs(15));
            let pod = if second <= 10 {
                Pod {
                    uid: "another".into(),
                    ..Pod::default()
                }
            } else {
                Pod { deadline, ..pod() }
            };
            attribution(&[process(1, FIRST_OF_A, 9)], Some(pod))
        };
        assert_eq!(
            run(WatchdogMode::Enforce, 16, sample),
            ["10: report 1", "13: terminate 1", "13: kill 1"]
        );
    }

    #[test]
    fn while_the_pods_are_unknown_only_a_host_process_is_reported() {
        let sample = |_| attribution(&[process(1, FIRST_OF_A, 9), host_process(2, 9)], None);
        assert_eq!(run(WatchdogMode::Enforce, 30, sample), ["10: report 2"]);
    }
}
