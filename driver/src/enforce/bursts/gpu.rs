//! Carries out the decisions about one GPU: it writes allowances, answers questions, and stops the
//! process that is in another tenant's way. It refuses or stops nothing on a stale sample.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Client;
use tranche_api::{event::EventSpec, units::Bytes};

use super::{
    decisions::{self, Remedy, Share, Shortage},
    tenants::{self, PreparedShare},
};
use crate::{
    claims::ledger::PreparedClaim,
    enforce::{
        mps::MpsServers,
        shim::Shim,
        watchdog::{Target, TenantProcess, WatchdogReport, choose_offender},
    },
    events,
    host::process::ProcessId,
    inventory::{Device, Outputs},
};

/// A process is measured by the second sample after it has stood still.
const SAMPLES_FOR_ANSWER: u32 = 2;
/// After this, a killed process that is still there is killed again.
const EXIT_TIME: Duration = Duration::from_secs(5);

pub struct Parts {
    pub client: Client,
    pub shim: Arc<Shim>,
    pub mps_servers: MpsServers,
    pub monitor: Arc<Outputs>,
    /// False if the watchdog may not end processes.
    pub may_kill: bool,
}

/// The questions that wait for samples.
struct Round {
    /// The number of the latest question in each usage file.
    asked: BTreeMap<PathBuf, u64>,
    samples_left: u32,
    requested_at: Instant,
}

/// What is remembered of one GPU.
#[derive(Default)]
pub struct GpuState {
    round: Option<Round>,
    /// Only a sample from after this time shows that a shortage is real.
    short_since: Option<Instant>,
    /// Since when ended processes of the share that has to give way have held memory.
    ended_since: Option<Instant>,
    /// The latest process that was killed.
    killed: Option<(ProcessId, Instant)>,
}

impl GpuState {
    pub fn is_busy(&self) -> bool {
        self.round.is_some() || self.short_since.is_some()
    }

    /// `gpu` is `None` if the node has lost it.
    pub fn step(
        &mut self,
        parts: &Parts,
        device: &str,
        gpu: Option<&Device>,
        claims: &[Arc<PreparedClaim>],
        report: &WatchdogReport,
    ) {
        let reading = report.readings.devices.get(device);
        let mut tenants = tenants::read(&parts.shim, device, claims, reading);
        let Some(gpu) = gpu else {
            *self = Self::default();
            return tenants.iter().for_each(answer_now);
        };
        let shares: Vec<Share> = tenants.iter().map(|tenant| tenant.share.clone()).collect();
        // A new container's processes are in the shim's count before their pod is known.
        let unsampled = shares
            .iter()
            .map(|share| share.held() - share.sampled)
            .sum();
        let outside = reading.map_or(Bytes(0), |reading| reading.unattributed + reading.undecided);
        let capacity = gpu.published.capacity.memory - (outside - unsampled - gpu.reserved_memory);

        let shortage = decisions::find_shortage(&shares, capacity).filter(|_| parts.may_kill);
        let may_lend = !report.readings.is_blind_on(device);
        let allowances = decisions::allowances(&shares, capacity, may_lend);
        let above_requests = shares.iter().map(Share::excess).sum();
        let overdrawn = decisions::overdrawn(&shares, capacity).min(above_requests);
        let mut are_lowered = true;
        for (tenant, allowance) in tenants.iter_mut().zip(&allowances) {
            are_lowered &= tenant.lower_allowance(*allowance);
        }
        if !are_lowered {
            return;
        }
        for (index, (tenant, allowance)) in tenants.iter().zip(&allowances).enumerate() {
            let Share {
                request,
                limit,
                wanted,
                ..
            } = &tenant.share;
            // A share whose request was lent gets it only once it is really there.
            if shortage.is_none() {
                tenant.raise_allowance(*allowance);
            }
            if let ([(files, _)], true) = (&tenant.files[..], limit > request) {
                // This fails if the claim has just gone.
                let _ = files.set_available(decisions::available(&shares, index, capacity).0);
            }
            for (files, header) in tenant.files.iter().filter(|_| parts.may_kill) {
                if header.overdrawn != overdrawn.0 {
                    let _ = files.set_overdrawn(overdrawn.0);
                }
            }
            let is_granted = |total: &Bytes| request < total && total <= allowance;
            if shortage.is_none() && !wanted.is_empty() && wanted.iter().all(is_granted) {
                answer_now(tenant);
            }
        }

        self.answer_after_samples(parts, &tenants, shortage.is_some(), report);
        match shortage {
            Some(shortage) => {
                self.make_room(parts, device, &tenants[shortage.share], shortage, report)
            }
            None => (self.short_since, self.ended_since) = (None, None),
        }
    }

    fn answer_after_samples(
        &mut self,
        parts: &Parts,
        tenants: &[PreparedShare],
        is_short: bool,
        report: &WatchdogReport,
    ) {
        let all_files = || tenants.iter().flat_map(|tenant| &tenant.files);
        let Some(round) = &mut self.round else {
            let asked: BTreeMap<_, _> = all_files()
                .filter_map(|(files, _)| Some((files.usage.clone(), files.header().ok()?)))
                .filter(|(_, header)| header.has_question())
                .map(|(path, header)| (path, header.asked))
                .collect();
            if !asked.is_empty() {
                self.round = Some(Round {
                    asked,
                    samples_left: SAMPLES_FOR_ANSWER,
                    requested_at: Instant::now(),
                });
                parts.monitor.request_sample();
            }
            return;
        };
        if report.sampled_at <= Some(round.requested_at) {
            return;
        }
        round.samples_left -= 1;
        if round.samples_left > 0 {
            round.requested_at = Instant::now();
            return parts.monitor.request_sample();
        }
        for tenant in tenants {
            for (files, header) in &tenant.files {
                // A claim's first question is that of its prepare.
                let needs_room = tenant.share.awaited().is_some() || header.answered == 0;
                if let Some(&asked) = round.asked.get(&files.usage)
                    && !(is_short && needs_room)
                    && files.header().is_ok_and(|now| now.has_question())
                {
                    // This fails if the claim has just gone.
                    let _ = files.set_answered(asked);
                }
            }
        }
        self.round = None;
    }

    /// One process ends at a time, since that may be enough.
    fn make_room(
        &mut self,
        parts: &Parts,
        device: &str,
        tenant: &PreparedShare,
        shortage: Shortage,
        report: &WatchdogReport,
    ) {
        let now = Instant::now();
        if self
            .killed
            .is_some_and(|(process, time)| process.exists() && now - time < EXIT_TIME)
        {
            self.short_since = Some(now);
            return parts.monitor.request_sample();
        }
        let Some(since) = self.short_since else {
            self.short_since = Some(now);
            return parts.monitor.request_sample();
        };
        if report.sampled_at <= Some(since) {
            return;
        }
        self.short_since = Some(now);
        let needed = shortage.missing.min(tenant.share.excess());
        let (ended, running): (Vec<_>, Vec<_>) = tenant
            .processes
            .iter()
            .partition(|each| !each.process.id.exists());
        let left_behind: Bytes = ended.iter().map(|each| each.process.memory()).sum();
        self.ended_since = (left_behind > Bytes(0)).then(|| self.ended_since.unwrap_or(now));
        let parent = || ended.iter().copied().find(|each| each.process.has_ended);
        let victim = match decisions::remedy(self.ended_since.map(|since| now - since)) {
            Remedy::Wait => None,
            Remedy::KillChildren => parent(),
            Remedy::KillRunning => choose_offender(&running, needed).or_else(parent),
        };
        if let Some(victim) = victim {
            self.killed = Some((victim.process.id, now));
            let readings = report.readings.devices.values();
            let with_context = readings.flat_map(|reading| reading.pids.clone()).collect();
            stop(parts, device, tenant, victim, with_context);
        }
    }
}

fn answer_now(tenant: &PreparedShare) {
    for (files, header) in tenant
        .files
        .iter()
        .filter(|(_, header)| header.has_question())
    {
        // This fails if the claim has just gone.
        let _ = files.set_answered(header.asked);
    }
}

/// A call to the keeper can take seconds, so this works in the background.
fn stop(
    parts: &Parts,
    device: &str,
    tenant: &PreparedShare,
    victim: &TenantProcess,
    with_context: Vec<u32>,
) {
    let names: Vec<&str> = tenant
        .claims
        .iter()
        .map(|claim| claim.name.as_str())
        .collect();
    let facts = format!(
        "claim {} used {} of {device}, above its request of {}, and another tenant needed that memory",
        names.join(" and "),
        tenant.share.held(),
        tenant.share.request
    );
    let reason = if tenant.share.is_bursting() {
        "GpuBurstEnded"
    } else {
        "GpuMemoryExceeded"
    };
    let pod = victim.pod.involved_object();
    let target = Target {
        mps_servers: parts.mps_servers.clone(),
        device: device.into(),
        process: victim.process.clone(),
    };
    let client = parts.client.clone();
    tokio::task::spawn_blocking(move || {
        let pid = target.process.id.pid;
        let killed = if target.process.has_ended {
            target.kill_children(&with_context)
        } else {
            target.kill().map(|()| vec![pid])
        };
        for pid in killed.unwrap_or_else(|error| {
            tracing::warn!(pid, "taking memory back: {error}");
            Vec::new()
        }) {
            let message = format!(
                "{facts}; its process {pid} (host PID) was stopped; raise the request to keep the memory"
            );
            events::send(&client, EventSpec::warning(pod.clone(), reason, message));
        }
    });
}
