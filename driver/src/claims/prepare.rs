//! Carries out the kubelet's NodePrepareResources and NodeUnprepareResources for one claim.
//!
//! To prepare a claim, the driver fetches it, checks that it fits beside the other tenants, records
//! it in the ledger, and only then sets the node up for it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Client;

use super::{
    allocation::{self, InvalidAllocation},
    api,
    burst_policy::BurstPolicy,
    ledger::{NoRoom, PreparedClaim},
    rebuild::{Rebuilder, Unresolved},
    setup::NodeSetup,
    stale::StaleClaims,
};
use crate::{
    host::{failpoint, paths::ClaimUid},
    inventory::{Inventory, InventoryWatch},
};

#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    /// The scheduler has overbooked a GPU, and the controller has to hear of it.
    #[error("{no_room}")]
    NoRoom {
        no_room: NoRoom,
        claim: Arc<ResourceClaim>,
    },
    #[error("{0:#}")]
    Other(#[from] anyhow::Error),
}

pub struct Preparer {
    pub node: String,
    pub client: Client,
    pub setup: Arc<NodeSetup>,
    pub inventory: InventoryWatch,
    pub rebuilder: Arc<Rebuilder>,
    pub stale_claims: StaleClaims,
    pub allow_timeslice_claims: bool,
    pub burst_policy: BurstPolicy,
}

impl Preparer {
    pub async fn prepare(
        &self,
        namespace: &str,
        name: &str,
        uid: &ClaimUid,
    ) -> Result<Arc<PreparedClaim>, PrepareError> {
        let claim = match api::get(&self.client, namespace, name).await {
            Ok(Some(claim)) if claim.metadata.uid.as_deref() == Some(uid.as_str()) => {
                Arc::new(claim)
            }
            Ok(_) => return Err(anyhow!("it no longer exists with UID {uid}").into()),
            Err(api_error) => return Ok(self.prepare_from_ledger(uid, api_error).await?),
        };
        let mut result = self.try_prepare(uid, &claim).await?;
        // The room may be booked for a pod that was force-deleted.
        if let Err(no_room) = &result
            && self
                .stale_claims
                .remove(|tenant| tenant.uses(&no_room.device))
                .await
                > 0
        {
            result = self.try_prepare(uid, &claim).await?;
        }
        result.map_err(|no_room| PrepareError::NoRoom { no_room, claim })
    }

    /// After a reboot the ledger is enough. The API server may itself be one of the pods that wait.
    async fn prepare_from_ledger(
        &self,
        uid: &ClaimUid,
        api_error: anyhow::Error,
    ) -> Result<Arc<PreparedClaim>> {
        let inventory = self.inventory.wait().await;
        let work = move |setup: &NodeSetup, uid: &ClaimUid| {
            let prepared = setup.recorded(uid)?.ok_or(api_error)?;
            setup.prepare_devices(&prepared, &inventory)?;
            setup.settle_bursts(prepared, &inventory)
        };
        self.setup.with_claim_lock(uid, work).await
    }

    async fn try_prepare(
        &self,
        uid: &ClaimUid,
        claim: &Arc<ResourceClaim>,
    ) -> Result<Result<Arc<PreparedClaim>, NoRoom>> {
        let unresolved = self.rebuilder.rebuild_if_needed().await;
        let attempt = Attempt {
            node: self.node.clone(),
            claim: claim.clone(),
            inventory: self.inventory.wait().await,
            unresolved: unresolved.context("the ledger is damaged and cannot be rebuilt yet")?,
            allow_timeslice_claims: self.allow_timeslice_claims,
            burst_policy: self.burst_policy,
        };
        self.setup
            .with_claim_lock(uid, move |setup, uid| attempt.run(setup, uid))
            .await
    }

    pub async fn unprepare(&self, uid: &ClaimUid) -> Result<()> {
        self.setup.with_claim_lock(uid, NodeSetup::remove).await
    }
}

/// The part of a prepare that blocks, and that runs under the claim's lock.
struct Attempt {
    node: String,
    claim: Arc<ResourceClaim>,
    inventory: Arc<Inventory>,
    unresolved: Unresolved,
    allow_timeslice_claims: bool,
    burst_policy: BurstPolicy,
}

impl Attempt {
    fn run(&self, setup: &NodeSetup, uid: &ClaimUid) -> Result<Result<Arc<PreparedClaim>, NoRoom>> {
        if let Some(recorded) = setup.recorded(uid)? {
            if allocation::is_current(&recorded, &self.claim, &self.node) {
                setup.prepare_devices(&recorded, &self.inventory)?;
                return Ok(Ok(setup.settle_bursts(recorded, &self.inventory)?));
            }
            setup.remove(uid)?;
        }

        let prepared = Arc::new(self.read_allocation(uid)?);
        failpoint::kill_at(&setup.paths, "prepare-before-ledger");
        if let Err(no_room) = self.record(setup, &prepared)? {
            return Ok(Err(no_room));
        }
        failpoint::kill_at(&setup.paths, "prepare-after-ledger");

        if let Err(error) = setup.prepare_devices(&prepared, &self.inventory) {
            // If this fails too, the record stays until the claim is found to be stale.
            let _ = setup.remove(uid);
            return Err(error);
        }
        Ok(Ok(setup.settle_bursts(prepared, &self.inventory)?))
    }

    fn read_allocation(&self, uid: &ClaimUid) -> Result<PreparedClaim> {
        let find_device = |name: &str| {
            self.inventory
                .published()
                .find(|device| device.name == name)
        };
        let now = jiff::Timestamp::now().as_second();
        let result = allocation::to_prepared_claim(uid, &self.claim, &self.node, find_device, now);
        if let Err(missing @ InvalidAllocation::NoSuchDevice(_)) = &result
            && let Some(problem) = self.inventory.problems.first()
        {
            bail!("{missing}: {}", problem.message);
        }
        let mut prepared = result?;
        self.burst_policy
            .apply(&mut prepared, &self.claim, &self.inventory);
        for device in &prepared.devices {
            ensure!(
                self.allow_timeslice_claims || !device.opted_out_of_mps,
                "it asks for sharing: timeslice on {}, which has MPS, and \
                 driver.config.allowTimesliceClaims forbids that; remove the line, or select a \
                 GPU whose sharing is timeslice",
                device.device
            );
        }
        Ok(prepared)
    }

    /// Checks and writes under one lock, so that two claims cannot both take the last room.
    fn record(
        &self,
        setup: &NodeSetup,
        prepared: &Arc<PreparedClaim>,
    ) -> Result<Result<(), NoRoom>> {
        let mut ledger = setup.ledger.lock()?;
        ensure!(
            ledger
                .damaged()
                .keys()
                .all(|uid| self.unresolved.contains_key(uid)),
            "the ledger is being rebuilt; the next attempt will find it whole"
        );
        for (uid, devices) in &self.unresolved {
            if let Some(device) = devices.iter().find(|device| prepared.uses(device)) {
                bail!(
                    "what is free on {device} is not known, because the ledger record of claim \
                     {uid} is damaged; see the node's Events"
                );
            }
        }
        let capacity_of = |name: &str| {
            let device = self.inventory.device(name);
            device
                .map(|device| device.published.capacity)
                .unwrap_or_default()
        };
        if let Err(no_room) = ledger.claims().check(prepared, capacity_of) {
            return Ok(Err(no_room));
        }
        ledger
            .put(prepared.clone())
            .context("cannot write the ledger")?;
        Ok(Ok(()))
    }
}
