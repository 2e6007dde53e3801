//! The monitor's memory and its decisions. It turns NVML's snapshots and XIDs into inventories,
//! says when the next snapshot is due, and chooses the GPUs to release. It does no I/O, and is told
//! the time.
//!
//! A GPU cannot be reset while any program has it open in NVML. So the driver releases a GPU that
//! has no tenants and is cordoned or in need of a reset, and remembers what it last saw of it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use tranche_api::device::{Kind, PublishedDevice, device_name};

use super::{
    decision::{InventoryInputs, decide_inventory},
    devices::{Device, Inventory, problem},
    health::{self, Cause, Faults, XidsByUuid},
};
use crate::{
    config::Health,
    host::gpu::{NvmlSnapshot, PhysicalGpu, RecoveryAction},
};

const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(5);

/// How long no single GPU is released after NVML has numbered the GPUs anew.
const RENUMBERING_PAUSE: Duration = Duration::from_secs(30);

/// The indexes that NVML gives GPUs.
pub type GpuIndexes = BTreeSet<u32>;

/// One look at the node.
pub struct Observation<'a> {
    /// It lacks the released GPUs, and is `None` if all are released.
    pub snapshot: Option<NvmlSnapshot>,
    pub released: &'a GpuIndexes,
    /// The names of the cordoned devices.
    pub cordoned: &'a BTreeSet<String>,
    /// Whether NVIDIA's files no longer match the kernel module, so that no new program can start.
    pub is_outdated: bool,
}

#[derive(Default)]
pub struct Tracker {
    /// The UUIDs of all GPUs that have been in a snapshot.
    seen_gpus: BTreeSet<String>,
    /// The UUIDs of the GPUs on which a host process has been computing since they were first
    /// seen.
    busy_gpus: BTreeSet<String>,
    faults: Faults,
    /// The latest that is known of each GPU, whether it is released or not.
    snapshot: NvmlSnapshot,
    /// The devices of the latest inventory.
    devices: Vec<Device>,
    to_release: GpuIndexes,
    /// When to look whether the released GPUs that needed a reset have had it.
    next_recheck: Option<Instant>,
    /// When NVML was last found to have numbered the GPUs anew.
    last_renumbering: Option<Instant>,
    /// `None` means that a snapshot is due at once.
    next_snapshot: Option<Instant>,
}

impl Tracker {
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn gpus_to_release(&self) -> &GpuIndexes {
        &self.to_release
    }

    /// If so, NVML can be closed, and the kernel module can be unloaded.
    pub fn releases_all_gpus(&self) -> bool {
        !self.to_release.is_empty() && self.to_release == self.snapshot.indexes()
    }

    /// NVML numbers the GPUs anew when it is opened after one has left. A released index may then
    /// be that of another GPU, which would seem lost. If this returns true, the monitor has to look
    /// at all GPUs again.
    pub fn detect_renumbering(
        &mut self,
        fresh: &NvmlSnapshot,
        released: &GpuIndexes,
        now: Instant,
    ) -> bool {
        let has_moved = |gpu: &PhysicalGpu| {
            self.snapshot
                .gpus
                .iter()
                .any(|earlier| earlier.uuid == gpu.uuid && earlier.index != gpu.index)
        };
        let is_renumbered = !released.is_empty()
            && (fresh.indexes() != &self.snapshot.indexes() - released
                || fresh.gpus.iter().any(has_moved));
        if is_renumbered {
            self.last_renumbering = Some(now);
        }
        is_renumbered
    }

    pub fn xids(&self) -> XidsByUuid {
        self.faults.xids()
    }

    /// Takes over the XIDs of an earlier driver. Their quiet period starts anew.
    pub fn restore_xids(&mut self, xids: &XidsByUuid, now: Instant) {
        for (uuid, xid) in xids {
            self.faults.record(uuid, Cause::Xid(*xid), now);
        }
    }

    /// Asks for a look at all GPUs, because NVIDIA's driver may be another one now.
    pub fn start_over(&mut self) {
        self.to_release.clear();
        self.request_snapshot();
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

    pub fn observe(
        &mut self,
        mut observation: Observation,
        inputs: &InventoryInputs,
        now: Instant,
    ) -> Inventory {
        let snapshot = self.with_released_gpus(observation.snapshot.take(), observation.released);
        self.update_busy_gpus(&snapshot, inputs);
        self.update_faults(&snapshot, observation.released, &inputs.config.health, now);

        let mut inventory = decide_inventory(&snapshot, inputs, &self.busy_gpus);
        for device in self.lost_devices(&snapshot, inputs) {
            let needs_reset = snapshot.reset_required.contains(&device.published.index);
            let cause = if needs_reset {
                Cause::NeedsReset
            } else {
                Cause::Lost
            };
            self.faults.record(device.gpu_uuid(), cause, now);
            // Two UUIDs can give one name, and a slice that has a name twice is refused.
            if inventory.device(&device.published.name).is_none() {
                inventory.devices.push(device);
            }
        }
        inventory
            .devices
            .sort_by_key(|device| device.published.index);
        for device in &mut inventory.devices {
            let cause = self.faults.cause(device.gpu_uuid());
            let cause = cause.or(observation.is_outdated.then_some(Cause::NeedsReboot));
            device.published.fault = cause.map(|cause| cause.to_string());
            device.published.cordoned = observation.cordoned.contains(&device.published.name);
            device.is_released = observation.released.contains(&device.published.index);
        }
        for gpu in snapshot
            .gpus
            .iter()
            .filter(|gpu| self.would_gain_from_reset(gpu))
        {
            let message = format!(
                "GPU {} ({}) works, but has a repair pending; drain and reset it when that is \
                 convenient",
                gpu.index, gpu.name
            );
            inventory.notices.push(problem("GpuResetAdvised", message));
        }

        self.snapshot = snapshot;
        self.devices.clone_from(&inventory.devices);
        self.choose_gpus_to_release(&observation, inputs, now);
        // A GPU that is out of service is looked at on every tick, so that it is released as soon
        // as it is empty, and returns as soon as it has recovered.
        let is_in_service =
            |device: &Device| device.published.fault.is_none() && !device.published.cordoned;
        let is_settled =
            self.devices.iter().all(is_in_service) && self.to_release == *observation.released;
        self.next_snapshot = is_settled.then(|| now + SNAPSHOT_INTERVAL);
        inventory
    }

    fn with_released_gpus(
        &self,
        fresh: Option<NvmlSnapshot>,
        released: &GpuIndexes,
    ) -> NvmlSnapshot {
        let Some(mut snapshot) = fresh else {
            return self.snapshot.clone();
        };
        let earlier = &self.snapshot;
        snapshot.gpus.extend(
            earlier
                .gpus
                .iter()
                .filter(|gpu| released.contains(&gpu.index))
                .cloned(),
        );
        snapshot.unreadable.extend(
            earlier
                .unreadable
                .iter()
                .filter(|(index, _)| released.contains(index))
                .cloned(),
        );
        snapshot
            .reset_required
            .extend(&earlier.reset_required & released);
        snapshot.gpus.sort_by_key(|gpu| gpu.index);
        snapshot.unreadable.sort();
        snapshot
    }

    fn choose_gpus_to_release(
        &mut self,
        observation: &Observation,
        inputs: &InventoryInputs,
        now: Instant,
    ) {
        let is_recheck_due = self.next_recheck.is_some_and(|due| now >= due);
        let mut to_release = GpuIndexes::new();
        let mut without_device = GpuIndexes::new();
        let mut awaits_recheck = false;
        for index in self.snapshot.indexes() {
            let devices = self.devices.iter().map(|device| &device.published);
            let offers: Vec<_> = devices.filter(|offer| offer.index == index).collect();
            if offers
                .iter()
                .any(|offer| inputs.tenants.contains_key(&offer.uuid))
            {
                continue;
            }
            let is_cordoned = !offers.is_empty() && offers.iter().all(|offer| offer.cordoned);
            if observation.is_outdated || is_cordoned {
                to_release.insert(index);
            } else if !is_recheck_due && self.needs_reset(index) {
                to_release.insert(index);
                awaits_recheck = true;
            } else if offers.is_empty() {
                without_device.insert(index);
            }
        }

        // A GPU that is not offered cannot be cordoned, and must not be all that keeps NVML open.
        let releases_all_others =
            !to_release.is_empty() && &to_release | &without_device == self.snapshot.indexes();
        if releases_all_others {
            to_release.extend(without_device);
        } else if self
            .last_renumbering
            .is_some_and(|time| now - time < RENUMBERING_PAUSE)
        {
            to_release.clear();
        }
        let interval = quiet_period(&inputs.config.health).max(SNAPSHOT_INTERVAL);
        self.next_recheck = awaits_recheck.then(|| self.next_recheck.unwrap_or(now + interval));
        self.to_release = to_release;
    }

    fn needs_reset(&self, index: u32) -> bool {
        let gpu = self.snapshot.gpus.iter().find(|gpu| gpu.index == index);
        gpu.and_then(|gpu| self.present_fault(gpu)) == Some(Cause::NeedsReset)
            || self.snapshot.reset_required.contains(&index)
    }

    /// A pending repair is no fault by itself, but a GPU that has had a fault stays out for it.
    fn present_fault(&self, gpu: &PhysicalGpu) -> Option<Cause> {
        let stays_out = gpu.awaits_reset && self.faults.cause(&gpu.uuid).is_some();
        Cause::of(gpu).or(stays_out.then_some(Cause::NeedsReset))
    }

    fn would_gain_from_reset(&self, gpu: &PhysicalGpu) -> bool {
        let has_pending_repair =
            gpu.awaits_reset || gpu.recovery_action == RecoveryAction::RecoverLinks;
        has_pending_repair && self.faults.cause(&gpu.uuid).is_none()
    }

    /// MPS would lock a host process out, so a GPU that has one at the start is time-sliced until
    /// that process has left.
    fn update_busy_gpus(&mut self, snapshot: &NvmlSnapshot, inputs: &InventoryInputs) {
        for gpu in &snapshot.gpus {
            let is_new = self.seen_gpus.insert(gpu.uuid.clone());
            if gpu.compute_processes == 0 {
                self.busy_gpus.remove(&gpu.uuid);
            } else if is_new && !inputs.tenants.contains_key(&gpu.uuid) {
                self.busy_gpus.insert(gpu.uuid.clone());
            }
        }
    }

    fn update_faults(
        &mut self,
        snapshot: &NvmlSnapshot,
        released: &GpuIndexes,
        config: &Health,
        now: Instant,
    ) {
        for gpu in &snapshot.gpus {
            match self.present_fault(gpu) {
                Some(cause) => self.faults.record(&gpu.uuid, cause, now),
                // Nobody has looked at it, so it cannot be said to look well.
                None if released.contains(&gpu.index) => {}
                None => self
                    .faults
                    .recover_if_quiet(&gpu.uuid, quiet_period(config), now),
            }
        }
    }

    /// A GPU that has stopped answering stays listed, as unhealthy. One that is missing while all
    /// others answer was removed on purpose, unless it still has tenants.
    fn lost_devices(&self, snapshot: &NvmlSnapshot, inputs: &InventoryInputs) -> Vec<Device> {
        let mut lost = Vec::new();
        if !snapshot.unreadable.is_empty() {
            let is_lost = |device: &&Device| !snapshot.has_device(device.gpu_uuid());
            lost.extend(self.devices.iter().filter(is_lost).cloned());
        }
        for (uuid, tenants) in inputs.tenants {
            if !snapshot.has_device(uuid)
                && !lost.iter().any(|device| device.published.uuid == *uuid)
            {
                let mut device = known_only_by_uuid(uuid);
                device.published.sharing = tenants.sharing;
                lost.push(device);
            }
        }
        lost
    }
}

fn quiet_period(config: &Health) -> Duration {
    Duration::from_secs(config.recover_seconds.get().into())
}

/// Describes a device that this driver has never seen. It has no capacity and no device nodes.
fn known_only_by_uuid(uuid: &str) -> Device {
    let kind = if uuid.starts_with("MIG-") {
        Kind::Mig
    } else {
        Kind::Gpu
    };
    Device {
        published: PublishedDevice {
            name: device_name(kind, uuid),
            uuid: uuid.into(),
            index: u32::MAX,
            ..PublishedDevice::default()
        },
        ..Device::default()
    }
}

#[cfg(test)]
mod tests;
