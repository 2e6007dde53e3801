//! Prepare and unprepare: fetch the claim, check the ledger, set the node up.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    failpoint, grant,
    inventory::Inventory,
    ledger::{Entry, NoRoom},
    metrics::Counters,
    monitor::InventoryReceiver,
    paths::ClaimUid,
    report,
    setup::Setup,
    watchdog::Readings,
};

pub const API_TIMEOUT: Duration = Duration::from_secs(10);

/// The state that the driver's tasks share.
pub struct Driver {
    pub node: String,
    pub client: Client,
    pub setup: Arc<Setup>,
    pub inventory: InventoryReceiver,
    pub counters: Counters,
    pub readings: Mutex<Arc<Readings>>,
    /// When the latest prepare began.
    pub last_prepare: Mutex<Option<Instant>>,
    pub registered: AtomicBool,
    /// Whether another plugin advertises `nvidia.com/gpu` on this node.
    pub rival: AtomicBool,
    /// Set once the ledger has been compared with the CDI files.
    pub ledger_checked: tokio::sync::Mutex<bool>,
}

impl Driver {
    /// Waits for the first look at NVML, which the monitor bounds.
    pub async fn inventory(&self) -> Arc<Inventory> {
        self.inventory
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|inventory| inventory.clone())
            .unwrap_or_default()
    }

    pub fn inventory_now(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone().unwrap_or_default()
    }

    /// Runs blocking work under a claim's lock. It finishes even if the kubelet hangs up.
    pub async fn locked<T: Send + 'static>(
        &self,
        uid: &ClaimUid,
        work: impl FnOnce(&Setup) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (setup, uid) = (self.setup.clone(), uid.clone());
        tokio::task::spawn_blocking(move || {
            let _lock = setup.ledger.lock_claim(&uid)?;
            work(&setup)
        })
        .await?
    }

    pub async fn fetch(&self, namespace: &str, name: &str) -> Result<Option<ResourceClaim>> {
        let api = Api::namespaced(self.client.clone(), namespace);
        Ok(timeout(API_TIMEOUT, api.get_opt(name))
            .await
            .context("the API server does not answer")??)
    }

    pub async fn prepare(
        self: &Arc<Self>,
        namespace: &str,
        name: &str,
        uid: &ClaimUid,
    ) -> Result<Arc<Entry>> {
        *self.last_prepare.lock() = Some(Instant::now());
        let claim = match self.fetch(namespace, name).await {
            Ok(Some(claim)) if claim.metadata.uid.as_deref() == Some(uid.as_str()) => {
                Arc::new(claim)
            }
            Ok(_) => bail!("it no longer exists with UID {uid}"),
            // After a reboot the ledger is enough, and the API server may be one of the pods that
            // wait.
            Err(error) => {
                let (inventory, key) = (self.inventory().await, uid.clone());
                return self
                    .locked(uid, move |setup| {
                        let entry = setup
                            .ledger
                            .lock()?
                            .book()
                            .get(&key)
                            .cloned()
                            .ok_or(error)?;
                        setup.establish(&entry, &inventory).map(|()| entry)
                    })
                    .await;
            }
        };
        self.rebuild()
            .await
            .context("the ledger is damaged and cannot be rebuilt yet")?;
        let mut result = self.admit(uid, &claim).await;
        if let Some(full) = no_room(&result) {
            // A tenant that was force-deleted may still be on the books.
            let tenants = self
                .setup
                .ledger
                .entries()
                .into_iter()
                .filter(|entry| entry.grants.iter().any(|grant| grant.device == full.device));
            if self.drop_stale(tenants.collect()).await > 0 {
                result = self.admit(uid, &claim).await;
            }
        }
        if let Some(full) = no_room(&result) {
            let (client, patch) = (
                self.client.clone(),
                report::refusal(&claim, &self.node, full),
            );
            tokio::spawn(async move {
                report::write_status(&client, &patch)
                    .await
                    .inspect_err(|error| tracing::warn!("{error:#}"))
            });
        }
        result
    }

    async fn admit(&self, uid: &ClaimUid, claim: &Arc<ResourceClaim>) -> Result<Arc<Entry>> {
        let (inventory, node, claim, key) = (
            self.inventory().await,
            self.node.clone(),
            claim.clone(),
            uid.clone(),
        );
        self.locked(uid, move |setup| {
            let known = setup.ledger.lock()?.book().get(&key).cloned();
            match known {
                Some(entry) if grant::is_current(&entry, &claim, &node) => {
                    return setup.establish(&entry, &inventory).map(|()| entry);
                }
                Some(_) => setup.remove(&key)?,
                None => {}
            }
            let offer = |name: &str| inventory.device(name).map(|device| &device.offer);
            let entry = grant::entry(
                &key,
                &claim,
                &node,
                offer,
                jiff::Timestamp::now().as_second(),
            );
            let entry = Arc::new(match (entry, inventory.problems.first()) {
                (Err(missing @ grant::Refusal::NoSuchDevice(_)), Some(problem)) => {
                    bail!("{missing}: {}", problem.message)
                }
                (entry, _) => entry?,
            });
            if let Some(grant) = entry.grants.iter().find(|grant| grant.opted_out_of_mps) {
                ensure!(
                    setup.config.allow_timeslice_claims.0,
                    "it asks for sharing: timeslice on {}, which has MPS, and \
                     driver.config.allowTimesliceClaims forbids that; remove the line, or select \
                     a GPU whose sharing is timeslice",
                    grant.device
                );
            }
            failpoint::pass(&setup.paths, "prepare-before-ledger");
            {
                let mut ledger = setup.ledger.lock()?;
                ensure!(
                    ledger.damaged().is_empty(),
                    "the ledger is being rebuilt; the next attempt will find it whole"
                );
                ledger.book().check(&entry, |name| {
                    offer(name).map(|offer| offer.capacity).unwrap_or_default()
                })?;
                ledger
                    .put(entry.clone())
                    .context("cannot write the ledger")?;
            }
            failpoint::pass(&setup.paths, "prepare-after-ledger");
            setup
                .establish(&entry, &inventory)
                .inspect_err(|_| drop(setup.remove(&key)))
                .map(|()| entry)
        })
        .await
    }

    pub async fn unprepare(&self, uid: &ClaimUid) -> Result<()> {
        let key = uid.clone();
        self.locked(uid, move |setup| setup.remove(&key)).await
    }
}

pub fn no_room<T>(result: &Result<T>) -> Option<&NoRoom> {
    result.as_ref().err()?.downcast_ref()
}
