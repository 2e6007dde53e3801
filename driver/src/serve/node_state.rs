//! A read-only view of the node, for the tasks that report on it. Reading it never waits for the
//! disk, for NVML or for the API server.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher},
};
use tokio::sync::watch;
use tranche_api::{names::NVIDIA_GPU, status::Problem};

use crate::{
    claims::ledger::{LedgerSnapshot, PreparedClaim},
    enforce::{
        mps::{MpsServers, protocol::MpsServerStatus},
        watchdog::{Pod, Pods, WatchdogReport},
    },
    inventory::{Inventory, InventoryWatch, problem},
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
    /// Whether the kubelet has registered the driver.
    pub is_registered: watch::Sender<bool>,
    /// Whether a device plugin advertises `nvidia.com/gpu` on this node.
    pub has_device_plugin: watch::Sender<bool>,
}

/// The node at one moment.
pub struct NodeState {
    pub node: String,
    pub inventory: Arc<Inventory>,
    pub claims: Vec<Arc<PreparedClaim>>,
    pub pods: Vec<Arc<Pod>>,
    pub mps_servers: Vec<MpsServerStatus>,
    pub watchdog_report: Arc<WatchdogReport>,
    pub is_registered: bool,
    pub has_device_plugin: bool,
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
            is_registered: *self.is_registered.borrow(),
            has_device_plugin: *self.has_device_plugin.borrow(),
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
        let mut has_device_plugin = self.has_device_plugin.subscribe();
        async move {
            tokio::select! {
                _ = inventory.changed() => {}
                () = ledger => {}
                _ = pods.changed() => {}
                _ = mps_servers.changed() => {}
                _ = is_registered.changed() => {}
                _ = has_device_plugin.changed() => {}
            }
        }
    }
}

impl NodeState {
    pub fn users_of<'a>(&'a self, claim: &'a PreparedClaim) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.uses(claim))
    }

    /// Lists the reasons why GPUs of this node are missing or at risk.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.inventory.problems.clone();
        for device in &self.inventory.devices {
            if let Some(fault) = &device.offer.fault {
                let message = format!(
                    "{} is out of service ({fault}); it returns by itself when it has recovered",
                    device.offer.name
                );
                problems.push(problem("GpuUnhealthy", message));
            }
        }
        if self.has_device_plugin && !self.inventory.devices.is_empty() {
            let message = format!(
                "a device plugin also advertises {NVIDIA_GPU} on this node, so both can hand out \
                 the same GPU; turn it off here. If driver.config.gpus excludes all of its GPUs, \
                 this does no harm"
            );
            problems.push(problem("RivalDevicePlugin", message));
        }
        problems
    }
}

pub async fn watch_for_device_plugin(
    client: Client,
    node: String,
    has_device_plugin: watch::Sender<bool>,
) {
    let own_node = watcher::Config::default().fields(&format!("metadata.name={node}"));
    let mut updates = watcher(Api::<Node>::all(client), own_node)
        .default_backoff()
        .applied_objects()
        .boxed();
    while let Some(update) = updates.next().await {
        let Ok(node) = update else { continue };
        let advertised = node
            .status
            .and_then(|status| status.allocatable?.remove(NVIDIA_GPU));
        let is_advertised = advertised.is_some_and(|count| count.0 != "0");
        if *has_device_plugin.borrow() != is_advertised {
            has_device_plugin.send_replace(is_advertised);
        }
    }
}
