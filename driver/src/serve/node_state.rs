//! A read-only view of the node, for the tasks that report on it. Reading it never waits for the
//! disk, for NVML or for the API server.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::watch;
use tranche_api::{names::NVIDIA_GPU, status::Problem};

use super::node_watch::DevicePlugin;
use crate::{
    claims::ledger::{LedgerSnapshot, PreparedClaim},
    enforce::{
        mps::{MpsServers, protocol::MpsServerStatus},
        watchdog::{Pod, Pods, WatchdogReport},
    },
    host::paths::ClaimUid,
    inventory::{Inventory, InventoryWatch, problem, remedy},
    usage::{ClaimFigures, Figures, Reports},
};

/// The channels on which the driver's tasks keep their latest results.
#[derive(Clone)]
pub struct NodeSources {
    pub node: String,
    pub inventory: InventoryWatch,
    pub ledger: LedgerSnapshot,
    pub pods: Pods,
    pub mps_servers: MpsServers,
    pub watchdog_report: watch::Sender<Arc<WatchdogReport>>,
    pub figures: watch::Sender<Arc<Figures>>,
    pub reports: watch::Sender<Arc<Reports>>,
    /// Whether the kubelet has registered the driver.
    pub is_registered: watch::Sender<bool>,
    /// The names of the devices that have shares which the watchdog cannot measure.
    pub unwatched_devices: watch::Sender<BTreeSet<String>>,
    pub device_plugin: watch::Sender<DevicePlugin>,
}

/// The node at one moment.
pub struct NodeState {
    pub node: String,
    pub inventory: Arc<Inventory>,
    pub claims: Vec<Arc<PreparedClaim>>,
    pub pods: Vec<Arc<Pod>>,
    pub mps_servers: Vec<MpsServerStatus>,
    pub watchdog_report: Arc<WatchdogReport>,
    figures: Arc<Figures>,
    pub is_registered: bool,
    pub unwatched_devices: BTreeSet<String>,
    pub device_plugin: DevicePlugin,
}

impl NodeSources {
    pub fn state(&self) -> NodeState {
        NodeState {
            node: self.node.clone(),
            inventory: self.inventory.current(),
            claims: self.ledger.claims().unwrap_or_default(),
            pods: self.pods.listed().unwrap_or_default(),
            mps_servers: self.mps_servers.latest(),
            watchdog_report: self.watchdog_report.borrow().clone(),
            figures: self.figures.borrow().clone(),
            is_registered: *self.is_registered.borrow(),
            unwatched_devices: self.unwatched_devices.borrow().clone(),
            device_plugin: self.device_plugin.borrow().clone(),
        }
    }

    /// The returned future completes at the first change after this call. The watchdog's report
    /// does not count, because it changes every second.
    pub fn next_change(&self) -> impl Future<Output = ()> + use<> {
        let mut inventory = self.inventory.receiver.clone();
        inventory.mark_unchanged();
        let ledger = self.ledger.next_change();
        let mut pods = self.pods.changes();
        let mut mps_servers = self.mps_servers.changes();
        let mut is_registered = self.is_registered.subscribe();
        let mut unwatched_devices = self.unwatched_devices.subscribe();
        let mut device_plugin = self.device_plugin.subscribe();
        async move {
            tokio::select! {
                _ = inventory.changed() => {}
                () = ledger => {}
                _ = pods.changed() => {}
                _ = mps_servers.changed() => {}
                _ = is_registered.changed() => {}
                _ = unwatched_devices.changed() => {}
                _ = device_plugin.changed() => {}
            }
        }
    }
}

impl NodeState {
    pub fn figures_of(&self, claim: &ClaimUid, device: &str) -> ClaimFigures {
        self.figures
            .get(&(claim.clone(), device.into()))
            .copied()
            .unwrap_or_default()
    }

    pub fn users_of<'a>(&'a self, claim: &'a PreparedClaim) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.uses(claim))
    }

    /// Lists the reasons why GPUs of this node are missing or at risk.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.inventory.problems.clone();
        for device in &self.inventory.devices {
            let name = &device.published.name;
            if let Some(fault) = &device.published.fault {
                let remedy = remedy(fault, &format!("{}/{name}", self.node));
                problems.push(problem(
                    "GpuUnhealthy",
                    format!("{name} is out of service ({fault}); {remedy}"),
                ));
            }
            // A GPU that gives no sample at all has a problem of its own.
            let is_sampled = self.watchdog_report.readings.devices.contains_key(name);
            if is_sampled && self.unwatched_devices.contains(name) {
                let message = format!(
                    "NVML does not say how much memory the processes on {name} use, so the \
                     watchdog cannot hold its shares to their size; see heldBy in their claims' \
                     status for what still does"
                );
                problems.push(problem("WatchdogBlind", message));
            }
        }
        if self.device_plugin.overlaps(&self.inventory) {
            let message = format!(
                "a device plugin also advertises {NVIDIA_GPU} on this node, so both can hand out \
                 the same GPU; turn it off here, or exclude its GPUs in driver.config.gpus"
            );
            problems.push(problem("RivalDevicePlugin", message));
        }
        problems
    }
}
