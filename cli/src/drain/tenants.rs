//! This file finds the pods on the devices that are being drained, and follows them until they have
//! left. A pod is on a device for as long as it is in `reservedFor` of a claim allocated there.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::{core::v1 as core, resource::v1::ResourceClaim};
use kube::{Api, Client};
use tranche_scheduling::model::{Claim, ObjectKey};

use super::losses::Losses;
use crate::{snapshot, target::Target};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DrainedPod {
    pub key: ObjectKey,
    pub uid: String,
}

pub struct DrainedPods {
    by_claim: BTreeMap<ObjectKey, BTreeSet<DrainedPod>>,
}

/// Returns no pod unless the claim is allocated on one of the targets.
fn pods_of(claim: &ResourceClaim, targets: &[Target]) -> BTreeSet<DrainedPod> {
    let is_on_target = Claim::read(claim)
        .allocated_devices()
        .iter()
        .any(|allocated| {
            targets.iter().any(|target| {
                *target.node == *allocated.node && *target.device == *allocated.device
            })
        });
    let status = claim.status.as_ref().filter(|_| is_on_target);
    let consumers = status
        .into_iter()
        .flat_map(|status| status.reserved_for.iter().flatten());
    consumers
        .filter(|consumer| consumer.resource == "pods")
        .map(|pod| DrainedPod {
            key: ObjectKey::of(claim).sibling(&pod.name),
            uid: pod.uid.clone(),
        })
        .collect()
}

impl DrainedPods {
    pub async fn find(client: &Client, targets: &[Target]) -> Result<Self> {
        let claims = snapshot::list_all::<ResourceClaim>(client).await?;
        ensure!(
            claims.complete,
            "you may not list the ResourceClaims of all namespaces; ask an administrator to run \
             this"
        );
        let entries = claims
            .items
            .iter()
            .map(|claim| (ObjectKey::of(claim), pods_of(claim, targets)));
        Ok(Self {
            by_claim: entries.filter(|(_, pods)| !pods.is_empty()).collect(),
        })
    }

    /// Lists each pod once, however many claims it has.
    pub fn pods(&self) -> impl Iterator<Item = DrainedPod> + use<> {
        let pods: BTreeSet<DrainedPod> = self.by_claim.values().flatten().cloned().collect();
        pods.into_iter()
    }

    /// Finds the running pods whose eviction needs the user's consent.
    pub async fn losses(&self, client: &Client) -> Result<Losses> {
        let mut losses = Losses::default();
        for tenant in self.pods() {
            let api = Api::<core::Pod>::namespaced(client.clone(), tenant.key.namespace());
            if let Some(pod) = api.get_opt(tenant.key.name()).await? {
                losses.add(&tenant.key, &pod);
            }
        }
        Ok(losses)
    }

    /// Reads the claims again, and returns the pods that have left. It fails if a new pod has
    /// joined a claim, because evicting that one too would never end.
    pub async fn remove_those_that_left(
        &mut self,
        client: &Client,
        targets: &[Target],
    ) -> Result<Vec<DrainedPod>> {
        let before = self.pods();
        for (key, known) in &mut self.by_claim {
            let api = Api::<ResourceClaim>::namespaced(client.clone(), key.namespace());
            let claim = api.get_opt(key.name()).await?;
            let present = claim
                .map(|claim| pods_of(&claim, targets))
                .unwrap_or_default();
            if let Some(newcomer) = present.difference(known).next() {
                bail!(
                    "claim {key} stays on its GPU while any pod uses it, and the new pod {} does; \
                     stop all pods of that claim, and drain again",
                    newcomer.key
                );
            }
            *known = present;
        }
        self.by_claim.retain(|_, pods| !pods.is_empty());
        let remaining: BTreeSet<DrainedPod> = self.pods().collect();
        Ok(before.filter(|pod| !remaining.contains(pod)).collect())
    }
}
