//! Starts MPS when a pod is bound to this node. The kubelet mounts the pod's volumes before it asks
//! for a prepare, and the server can start in that time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Client;
use tokio::time::{Instant, timeout_at};
use tranche_api::device::Sharing;

use crate::{
    claims::{allocation, api, ledger::Access, setup::NodeSetup},
    enforce::{
        mps::{Mps, early},
        watchdog::{Pod, Pods},
    },
    host::paths::ClaimUid,
    inventory::{Inventory, InventoryWatch},
};

/// How long a server waits for a pod that is stuck, for example on a volume.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct EarlyMps {
    pub node: String,
    pub client: Client,
    pub pods: Pods,
    pub inventory: InventoryWatch,
    pub setup: Arc<NodeSetup>,
    pub mps: Arc<Mps>,
}

/// The GPUs on which a starting pod will need MPS.
struct Awaited {
    devices: BTreeSet<String>,
    until: Instant,
}

impl EarlyMps {
    pub async fn run(self) {
        let mut changes = self.pods.changes();
        let mut by_pod_uid: BTreeMap<String, Awaited> = BTreeMap::new();
        // Until the pods are known, the servers that the last driver has started may be wanted.
        if self.pods.listed().is_none() {
            let _ = timeout_at(Instant::now() + PREPARE_TIMEOUT, changes.changed()).await;
        }
        loop {
            changes.mark_unchanged();
            let mut starting = self.pods.listed().unwrap_or_default();
            starting.retain(|pod| pod.containers.is_empty() && pod.deadline.is_none());
            by_pod_uid.retain(|uid, _| starting.iter().any(|pod| pod.uid == *uid));
            for pod in starting {
                if !by_pod_uid.contains_key(&pod.uid) {
                    let devices = self.start_for(&pod).await;
                    let until = Instant::now() + PREPARE_TIMEOUT;
                    by_pod_uid.insert(pod.uid.clone(), Awaited { devices, until });
                }
            }

            let now = Instant::now();
            let current = by_pod_uid.values().filter(|awaited| awaited.until > now);
            let devices = current.clone().flat_map(|awaited| awaited.devices.clone());
            self.stop_except(devices.collect()).await;
            // Without a pod to wait for, the timeout repeats a stop that has failed.
            let next_timeout = current.map(|awaited| awaited.until).min();
            let next_round = next_timeout.unwrap_or(now + PREPARE_TIMEOUT);
            let _ = timeout_at(next_round, changes.changed()).await;
        }
    }

    /// A failure costs only time, because the prepare starts MPS itself.
    async fn start_for(&self, pod: &Pod) -> BTreeSet<String> {
        self.try_start_for(pod).await.unwrap_or_else(|error| {
            tracing::debug!(pod = pod.name, "MPS was not started early: {error:#}");
            BTreeSet::new()
        })
    }

    async fn try_start_for(&self, pod: &Pod) -> Result<BTreeSet<String>> {
        let inventory = self.inventory.current();
        let mut devices = BTreeSet::new();
        // This spares the API server a call for most pods.
        if !self.has_idle_mps_gpu(&inventory) {
            return Ok(devices);
        }
        for name in &pod.claims {
            if let Some(claim) = api::get(&self.client, &pod.namespace, name).await? {
                devices.extend(mps_devices(&claim, &self.node, &inventory));
            }
        }
        let (mps, names) = (self.mps.clone(), devices.clone());
        let start = move |setup: &NodeSetup| {
            let mut gpus = names.iter().filter_map(|name| inventory.device(name));
            match &inventory.root {
                Some(root) => gpus.try_for_each(|gpu| early::start(&mps, setup, root, gpu)),
                None => Ok(()),
            }
        };
        self.setup.blocking(start).await?;
        Ok(devices)
    }

    fn has_idle_mps_gpu(&self, inventory: &Inventory) -> bool {
        let claims = self.setup.ledger.snapshot().claims().unwrap_or_default();
        inventory.published().any(|gpu| {
            gpu.sharing == Sharing::Mps && !claims.iter().any(|claim| claim.uses(&gpu.name))
        })
    }

    async fn stop_except(&self, awaited: BTreeSet<String>) {
        let mps = self.mps.clone();
        let stop = move |setup: &NodeSetup| early::stop_except(&mps, setup, &awaited);
        if let Err(error) = self.setup.blocking(stop).await {
            tracing::warn!("stopping an unused MPS server: {error:#}");
        }
    }
}

/// Lists the GPUs of which a prepare would give this claim a share under MPS.
fn mps_devices(claim: &ResourceClaim, node: &str, inventory: &Inventory) -> Vec<String> {
    let find_device = |name: &str| inventory.published().find(|device| device.name == name);
    let uid = claim.metadata.uid.as_deref().and_then(ClaimUid::parse);
    let prepared =
        uid.and_then(|uid| allocation::to_prepared_claim(&uid, claim, node, find_device, 0).ok());
    let shares = prepared.into_iter().flat_map(|prepared| prepared.devices);
    shares
        .filter(|share| share.access == Access::Mps)
        .map(|share| share.device)
        .collect()
}
