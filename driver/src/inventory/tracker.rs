//! The monitor's memory and its decisions. It turns NVML's snapshots and XIDs into inventories, and
//! says when the next snapshot is due. It does no I/O, and is told the time.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    decision::{InventoryInputs, decide_inventory},
    devices::{Device, Inventory},
    health::{self, Cause, Faults},
};
use crate::{config::Health, host::gpu::NvmlSnapshot};

const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Tracker {
    /// The UUIDs of all GPUs that have been in a snapshot.
    seen_gpus: BTreeSet<String>,
    /// The UUIDs of the GPUs on which a host process has been computing since they were first
    /// seen.
    busy_gpus: BTreeSet<String>,
    faults: Faults,
    /// The devices of the latest inventory.
    devices: Vec<Device>,
    /// `None` means that a snapshot is due at once.
    next_snapshot: Option<Instant>,
}

impl Tracker {
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn is_snapshot_due(&self, now: Instant) -> bool {
        self.next_snapshot.is_none_or(|due| now >= due)
    }

    /// The monitor calls this when it has reason to think that the inventory has changed.
    pub fn request_snapshot(&mut self) {
        self.next_snapshot = None;
    }

    /// Returns whether the XID takes the GPU out of service.
    pub fn observe_xid(&mut self, uuid: &str, xid: u64, config: &Health, now: Instant) -> bool {
        let is_fault = health::is_fault(xid, config);
        if is_fault {
            self.faults.record(uuid, Cause::Xid(xid), now);
            self.request_snapshot();
        }
        is_fault
    }

    pub fn observe_snapshot(
        &mut self,
        snapshot: &NvmlSnapshot,
        inputs: &InventoryInputs,
        now: Instant,
    ) -> Inventory {
        self.update_busy_gpus(snapshot, inputs);
        self.update_faults(snapshot, &inputs.config.health, now);
        let mut inventory = decide_inventory(snapshot, inputs, &self.busy_gpus);
        for device in self.lost_devices(snapshot) {
            self.faults.record(device.gpu_uuid(), Cause::Lost, now);
            inventory.devices.push(device);
        }
        inventory.devices.sort_by_key(|device| device.offer.index);
        for device in &mut inventory.devices {
            let cause = self.faults.cause(device.gpu_uuid());
            device.offer.fault = cause.map(|cause| cause.to_string());
        }
        self.devices.clone_from(&inventory.devices);

        // A faulty GPU is looked at on every tick, so that it returns as soon as it has recovered.
        let all_healthy = self
            .devices
            .iter()
            .all(|device| device.offer.fault.is_none());
        self.next_snapshot = all_healthy.then(|| now + SNAPSHOT_INTERVAL);
        inventory
    }

    /// MPS would lock a host process out, so a GPU that has one at the start is time-sliced until
    /// that process has left.
    fn update_busy_gpus(&mut self, snapshot: &NvmlSnapshot, inputs: &InventoryInputs) {
        for gpu in &snapshot.cards {
            let is_new = self.seen_gpus.insert(gpu.uuid.clone());
            if gpu.compute_processes == 0 {
                self.busy_gpus.remove(&gpu.uuid);
            } else if is_new && !inputs.tenants.contains_key(&gpu.uuid) {
                self.busy_gpus.insert(gpu.uuid.clone());
            }
        }
    }

    fn update_faults(&mut self, snapshot: &NvmlSnapshot, config: &Health, now: Instant) {
        let quiet_period = Duration::from_secs(config.recover_seconds.get().into());
        for gpu in &snapshot.cards {
            if gpu.awaits_reset && self.faults.cause(&gpu.uuid).is_some() {
                self.faults.record(&gpu.uuid, Cause::NeedsReset, now);
            }
            self.faults.recover_if_quiet(&gpu.uuid, quiet_period, now);
        }
    }

    /// A GPU that has stopped answering stays listed, as unhealthy. One that is missing while all
    /// others answer was removed on purpose.
    fn lost_devices(&self, snapshot: &NvmlSnapshot) -> Vec<Device> {
        if snapshot.unreadable.is_empty() {
            return Vec::new();
        }
        let answers = |uuid: &str| snapshot.cards.iter().any(|gpu| gpu.uuid == uuid);
        self.devices
            .iter()
            .filter(|device| !answers(device.gpu_uuid()))
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::{device::Version, units::Bytes};

    use super::*;
    use crate::{
        config::Config,
        host::{gpu::PhysicalGpu, root::DriverRoot},
    };

    const UUID: &str = "GPU-1f3a9c20-0";

    #[derive(Clone, Copy, Debug)]
    enum Gpu {
        Idle,
        Computing,
        AwaitsReset,
        Unreadable,
        Removed,
        ReportsXid(u64),
    }

    fn snapshot_of(state: Gpu) -> NvmlSnapshot {
        let mut snapshot = NvmlSnapshot::default();
        match state {
            Gpu::Removed => {}
            Gpu::Unreadable => snapshot.unreadable.push((0, "it is lost".into())),
            _ => snapshot.cards.push(PhysicalGpu {
                uuid: UUID.into(),
                compute_capability: Version(7, 5, 0),
                usable_memory: Some(Bytes::gib(15)),
                compute_processes: matches!(state, Gpu::Computing).into(),
                awaits_reset: matches!(state, Gpu::AwaitsReset),
                ..PhysicalGpu::default()
            }),
        }
        snapshot
    }

    /// Each step has a time in seconds, the GPU's state, and what the latest inventory then shows:
    /// the GPU's fault, or else its sharing.
    fn check(steps: &[(u64, Gpu, &str)]) {
        let inputs = InventoryInputs {
            node: "n",
            config: &Config::default(),
            root: &DriverRoot::default(),
            no_mps: None,
            tenants: &Default::default(),
            mig_minors: "",
            pcie_root: &|_| None,
        };
        let start = Instant::now();
        let mut tracker = Tracker::default();
        for &(seconds, state, expected) in steps {
            let now = start + Duration::from_secs(seconds);
            if let Gpu::ReportsXid(xid) = state {
                tracker.observe_xid(UUID, xid, &inputs.config.health, now);
            }
            if tracker.is_snapshot_due(now) {
                tracker.observe_snapshot(&snapshot_of(state), &inputs, now);
            }
            let shown = tracker.devices().first().map_or("gone", |device| {
                let sharing = device.offer.sharing.as_str();
                device.offer.fault.as_deref().unwrap_or(sharing)
            });
            assert_eq!(shown, expected, "at {seconds} s, {state:?}");
        }
    }

    #[test]
    fn a_hardware_xid_shows_at_once_and_ends_after_a_quiet_minute() {
        check(&[
            (0, Gpu::Idle, "mps"),
            (1, Gpu::ReportsXid(31), "mps"),
            (2, Gpu::ReportsXid(48), "xid-48"),
            (61, Gpu::Idle, "xid-48"),
            (62, Gpu::Idle, "mps"),
        ]);
    }

    #[test]
    fn a_faulty_gpu_stays_out_while_it_awaits_a_reset() {
        check(&[
            (0, Gpu::AwaitsReset, "mps"),
            (1, Gpu::ReportsXid(48), "xid-48"),
            (100, Gpu::AwaitsReset, "xid-48"),
            (160, Gpu::Idle, "mps"),
        ]);
    }

    #[test]
    fn a_gpu_that_stops_answering_stays_listed_and_one_that_is_removed_does_not() {
        check(&[
            (0, Gpu::Idle, "mps"),
            (5, Gpu::Unreadable, "lost"),
            (500, Gpu::Unreadable, "lost"),
            (501, Gpu::Removed, "gone"),
        ]);
    }

    #[test]
    fn only_a_process_that_was_there_at_the_start_keeps_mps_off() {
        check(&[
            (0, Gpu::Computing, "timeslice"),
            (4, Gpu::Idle, "timeslice"),
            (5, Gpu::Idle, "mps"),
            (10, Gpu::Computing, "mps"),
        ]);
    }
}
