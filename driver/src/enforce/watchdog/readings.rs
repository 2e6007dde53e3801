//! What the watchdog has measured, for the metrics and for `kubectl tranche top`.

use std::{collections::BTreeMap, time::Instant};

use tranche_api::{status::Usage, units::Bytes};

use super::attribution::{Attribution, ClaimProcesses, Process};
use crate::{
    claims::ledger::PreparedClaim,
    host::{gpu::SampledProcess, paths::ClaimUid},
};

#[derive(Default)]
pub(crate) struct WatchdogReport {
    pub readings: Readings,
    /// No reading is older. It is `None` before the first sample.
    pub sampled_at: Option<Instant>,
    /// How often each claim has stayed over its limit.
    pub violations: BTreeMap<ClaimUid, u64>,
}

/// The latest sample of each device, by device name.
#[derive(Default)]
pub struct Readings {
    pub devices: BTreeMap<String, DeviceReading>,
}

#[derive(Default)]
pub struct DeviceReading {
    pub used: Usage,
    pub claims: BTreeMap<ClaimUid, Usage>,
    /// The memory that is known to be used outside any claim.
    pub unattributed: Bytes,
    /// The memory of containers whose claims are not known yet.
    pub undecided: Bytes,
    pub(crate) groups: Vec<ClaimProcesses>,
    /// The cgroups of the processes whose claims are not known yet.
    pub(crate) undecided_cgroups: Vec<String>,
    /// NVML charges it with the work of all its clients.
    pub(crate) mps_server: Option<SampledProcess>,
    /// Whether NVML shows work for any process.
    pub(crate) has_working_process: bool,
    /// Every process that NVML lists.
    pub(crate) pids: Vec<u32>,
    /// Whether there may be more than `unattributed`.
    is_unattributed_partial: bool,
    /// Whether a container of no known claim is on the device, as after a force delete.
    has_unknown_container: bool,
    /// Whether NVML gave no list of the processes.
    pub(crate) lacks_processes: bool,
    /// Whether NVML gave no memory figure for a tenant's process.
    lacks_tenant_memory: bool,
}

impl DeviceReading {
    pub(super) fn new(used: Usage, attribution: &Attribution, lacks_processes: bool) -> Self {
        let Attribution {
            claimed,
            unclaimed,
            undecided,
        } = attribution;
        let mut claims = BTreeMap::new();
        for group in claimed {
            // What claims use together is shown under the first, so that sums stay right.
            let mut usage = group.usage();
            for claim in &group.claims {
                claims.insert(claim.uid.clone(), usage);
                usage = Usage {
                    memory_bytes: usage.memory_bytes.map(|_| Bytes(0)),
                    sm_percent: None,
                };
            }
        }
        let lacks_figure = |process: &Process| process.used.memory_bytes.is_none();
        Self {
            used,
            lacks_processes,
            lacks_tenant_memory: claims.values().any(|usage| usage.memory_bytes.is_none()),
            claims,
            groups: claimed.clone(),
            undecided_cgroups: undecided
                .iter()
                .map(|process| process.cgroup.clone())
                .collect(),
            mps_server: None,
            has_working_process: false,
            pids: claimed
                .iter()
                .flat_map(|group| &group.processes)
                .map(|tenant| &tenant.process)
                .chain(unclaimed)
                .chain(undecided)
                .map(|process| process.id.pid)
                .collect(),
            undecided: undecided.iter().map(Process::memory).sum(),
            unattributed: unclaimed.iter().map(Process::memory).sum(),
            is_unattributed_partial: lacks_processes
                || !undecided.is_empty()
                || unclaimed.iter().any(lacks_figure),
            has_unknown_container: unclaimed
                .iter()
                .chain(undecided)
                .any(Process::is_in_container),
        }
    }

    /// Returns `None` if that cannot be told.
    pub(crate) fn unclaimed_memory(&self) -> Option<Bytes> {
        (!self.is_unattributed_partial).then_some(self.unattributed)
    }
}

impl Readings {
    /// Whether a tenant of the device could use any amount of memory unseen.
    pub(crate) fn is_blind_on(&self, device: &str) -> bool {
        self.devices
            .get(device)
            .is_none_or(|reading| reading.lacks_processes || reading.lacks_tenant_memory)
    }

    /// Tells whether a process of the claim may be on one of its devices.
    pub fn may_be_active(&self, claim: &PreparedClaim) -> bool {
        claim
            .devices
            .iter()
            .filter_map(|prepared| self.devices.get(&prepared.device))
            .any(|device| device.has_unknown_container || device.claims.contains_key(&claim.uid))
    }

    /// Returns what a claim uses of a device. With no process, that is zero for each figure that
    /// the device gives at all.
    pub fn of(&self, device: &str, claim: &ClaimUid) -> Usage {
        let Some(reading) = self
            .devices
            .get(device)
            .filter(|reading| !reading.lacks_processes)
        else {
            return Usage::default();
        };
        let idle = Usage {
            memory_bytes: Some(Bytes(0)),
            sm_percent: reading.used.sm_percent.map(|_| 0),
        };
        reading.claims.get(claim).copied().unwrap_or(idle)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::attribution::example::*, *};

    #[test]
    fn unclaimed_memory_is_left_out_when_it_is_not_known() {
        let unclaimed = |process: Process| {
            let attribution = attribution(&[host_process(1, 1), process], Some(pod()));
            DeviceReading::new(Usage::default(), &attribution, false).unclaimed_memory()
        };
        assert_eq!(unclaimed(process(2, OF_B, 2)), Some(Bytes::gib(1)));
        assert_eq!(unclaimed(process(2, NOT_IN_STATUS, 2)), None);
        assert_eq!(
            unclaimed(Process {
                used: Usage::default(),
                ..host_process(2, 2)
            }),
            None
        );
    }
}
