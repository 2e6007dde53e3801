//! This file adds up what counts against a namespace's budget: its claims, the claims that their
//! pods still lack, and the claims that were admitted but have not been seen yet.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tranche_api::units::Bytes;

use super::charge::{Charge, ClaimCharge, claim_charge, held_by};
use crate::{
    model::{ClaimSpec, ObjectKey, OwnerPod, Pod, in_namespace},
    state::ClusterState,
};

/// Long enough for a new claim to reach the cache of every replica.
pub const RESERVATION_SECONDS: i64 = 30;

/// A claim that was admitted, and that may not be in the cache of every replica yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimReservation {
    pub namespace: String,
    pub name: String,
    pub bytes: Bytes,
    /// In Unix seconds.
    pub expires: i64,
    /// The first release wrote neither this field nor those after it.
    #[serde(default)]
    pub sm_percent: u64,
    #[serde(default)]
    pub whole_gpus: u64,
    pub pod: Option<OwnerPod>,
    /// What all claims of that pod count for.
    #[serde(default)]
    pub pod_total: Charge,
}

impl ClaimReservation {
    fn is_in(&self, state: &ClusterState, uid: &str) -> bool {
        let claim = state
            .claims()
            .get(&ObjectKey::new(&self.namespace, &self.name));
        claim.is_some_and(|claim| *claim.uid == *uid)
    }
}

/// The spec of each claim that a pod gets from a template, or `None` where that is not known.
fn template_specs<'a>(
    state: &'a ClusterState,
    key: &'a ObjectKey,
    pod: &'a Pod,
) -> impl Iterator<Item = Option<Arc<ClaimSpec>>> {
    let names = pod
        .claims
        .iter()
        .filter_map(|reference| reference.template.as_deref());
    names.map(|name| match state.templates().get(&key.sibling(name)) {
        Some(template) => Some(template.spec.clone()),
        None => pod
            .waiting
            .as_ref()?
            .gpu_requests
            .get(name)?
            .claim_spec(&state.sizes_for_fractions())
            .map(Arc::new),
    })
}

fn find_pod<'a>(
    state: &'a ClusterState,
    namespace: &str,
    owner: &OwnerPod,
) -> Option<(&'a ObjectKey, &'a Pod)> {
    let found = state
        .pods()
        .get_key_value(&ObjectKey::new(namespace, &owner.name));
    found.filter(|(_, pod)| pod.uid == owner.uid)
}

/// Whether the state has a pod, and can tell what all its claims will be.
pub fn knows_all_templates(state: &ClusterState, namespace: &str, owner: &OwnerPod) -> bool {
    find_pod(state, namespace, owner)
        .is_some_and(|(key, pod)| template_specs(state, key, pod).all(|spec| spec.is_some()))
}

#[derive(Clone, Copy, Default)]
struct PodUsage {
    /// Of its claims that exist or are reserved.
    claims: Charge,
    /// Of all the claims that it needs.
    total: Charge,
}

pub(super) struct Usage<'a> {
    state: &'a ClusterState,
    namespace: &'a str,
    /// The claims of no pod are under `None`.
    by_pod: BTreeMap<Option<OwnerPod>, PodUsage>,
    /// A Deployment's claims are all alike, so each charge is worked out once.
    charges: HashMap<Arc<ClaimSpec>, ClaimCharge>,
}

impl<'a> Usage<'a> {
    /// A claim counts with the most that it could get, because it can be freed and allocated again.
    /// That ends when it belongs to a pod that is bound.
    pub fn of_claims(state: &'a ClusterState, namespace: &'a str) -> Self {
        let mut usage = Self {
            state,
            namespace,
            by_pod: BTreeMap::new(),
            charges: HashMap::new(),
        };
        for (_, claim) in in_namespace(state.claims(), namespace) {
            let owner = claim.owner.as_ref();
            let pod = owner.and_then(|owner| find_pod(state, namespace, owner));
            let mut charge = held_by(state, claim);
            if !(claim.is_allocated() && pod.is_some_and(|(_, pod)| pod.node.is_some())) {
                charge = charge.max(usage.charge_of(&claim.spec).charge);
            }
            let total = owner.map(|owner| usage.pod_total(owner).charge);
            usage.add(owner, charge, total.unwrap_or_default());
        }
        usage
    }

    pub fn add_reservations(&mut self, reservations: &BTreeMap<String, ClaimReservation>) {
        for (uid, reservation) in reservations {
            if reservation.namespace != self.namespace || self.state.was_deleted(uid) {
                continue;
            }
            let mut charge = Charge::default();
            if !reservation.is_in(self.state, uid) {
                charge = Charge {
                    memory: reservation.bytes,
                    sm_percent: reservation.sm_percent,
                    whole_gpus: reservation.whole_gpus,
                };
            }
            let owner = reservation.pod.as_ref();
            let pod = owner.and_then(|owner| find_pod(self.state, self.namespace, owner));
            let is_bound = pod.is_some_and(|(_, pod)| pod.node.is_some());
            self.add(
                owner,
                charge,
                if is_bound {
                    Charge::default()
                } else {
                    reservation.pod_total
                },
            );
        }
    }

    pub fn add(&mut self, owner: Option<&OwnerPod>, claim: Charge, pod_total: Charge) {
        let usage = self.by_pod.entry(owner.cloned()).or_default();
        usage.claims = usage.claims + claim;
        usage.total = usage.total.max(pod_total);
    }

    fn charge_of(&mut self, spec: &Arc<ClaimSpec>) -> ClaimCharge {
        *self
            .charges
            .entry(spec.clone())
            .or_insert_with(|| claim_charge(self.state, spec))
    }

    /// What all the claims of a waiting pod count for. It is nothing for any other pod.
    pub fn pod_total(&mut self, owner: &OwnerPod) -> ClaimCharge {
        let mut total = ClaimCharge::default();
        let waiting =
            find_pod(self.state, self.namespace, owner).filter(|(_, pod)| pod.node.is_none());
        if let Some((key, pod)) = waiting {
            for spec in template_specs(self.state, key, pod).flatten() {
                let claim = self.charge_of(&spec);
                total.charge = total.charge + claim.charge;
                total.lacks_size |= claim.lacks_size;
            }
        }
        total
    }

    /// A pod that has one of its claims counts with all of them. Otherwise several pods could each
    /// get some, and none of them could run.
    pub fn total(&self) -> Charge {
        self.by_pod
            .values()
            .map(|usage| usage.claims.max(usage.total))
            .sum()
    }

    pub fn lacked_by(&self, owner: OwnerPod) -> Charge {
        let usage = self.by_pod.get(&Some(owner)).copied().unwrap_or_default();
        usage.total.combine(usage.claims, u64::saturating_sub)
    }

    /// The total without the claims that are yet to come.
    pub fn of_existing_claims(&self) -> Charge {
        self.by_pod.values().map(|usage| usage.claims).sum()
    }
}
