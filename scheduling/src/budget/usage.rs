//! This file adds up what counts against a namespace's budget: its claims, the claims that their
//! pods still lack, and the claims that were admitted but have not been seen yet.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use tranche_api::units::Bytes;

use super::{
    charge::{Charge, Charges},
    limits::Limits,
};
use crate::{
    model::{Claim, ClaimSpec, ObjectKey, OwnerPod, Pod},
    state::ClusterState,
};

/// Long enough for a new claim to reach the cache of every replica.
pub const RESERVATION_SECONDS: i64 = 15;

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
    #[serde(default, skip_serializing_if = "is_default")]
    pub sm_percent: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole_gpus: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub pod: Option<OwnerPod>,
    /// What all claims of that pod count for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod_total: Charge,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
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
            .claim_spec(&state.sizes_for_fractions(), state.cluster())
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

/// What the allocations of a namespace's claims hold.
pub(super) fn allocated_in(charges: &Charges, namespace: &str) -> Charge {
    let others = charges.state.other_claims(namespace);
    charges.held_by_bound_pods(namespace) + others.map(|(_, claim)| charges.held_by(claim)).sum()
}

#[derive(Clone, Copy, Default)]
pub struct PodUsage {
    /// Of its claims that exist or are reserved.
    pub claims: Charge,
    /// Of all the claims that it needs.
    total: Charge,
    /// Whether one of them is allocated.
    pub is_allocated: bool,
}

impl PodUsage {
    /// A pod that has one of its claims counts with all of them. Otherwise several pods could each
    /// get some, and none of them could run.
    pub fn counted(self) -> Charge {
        self.claims.max(self.total)
    }
}

pub struct Usage<'a> {
    state: &'a ClusterState,
    charges: &'a Charges<'a>,
    namespace: &'a str,
    pub limits: Limits,
    /// What the allocations hold.
    pub allocated: Charge,
    /// The unallocated claims that were made from templates.
    pub generated: Vec<(&'a ObjectKey, &'a Claim)>,
    /// Of the claims of no pod, and of those of pods that are bound.
    others: Charge,
    by_pod: BTreeMap<OwnerPod, PodUsage>,
}

impl<'a> Usage<'a> {
    /// A claim counts with the most that it could get, because it can be freed and allocated again.
    /// That ends when it belongs to a pod that is bound.
    pub fn of_claims(charges: &'a Charges<'a>, namespace: &'a str) -> Self {
        let state = charges.state;
        let of_bound_pods = charges.held_by_bound_pods(namespace);
        let mut usage = Self {
            state,
            charges,
            namespace,
            limits: Limits::of(state, namespace),
            allocated: of_bound_pods,
            generated: Vec::new(),
            others: of_bound_pods,
            by_pod: BTreeMap::new(),
        };
        for (key, claim) in state.other_claims(namespace) {
            usage.add_claim(key, claim);
        }
        usage
    }

    /// What a claim counts for, and so what its deletion frees.
    pub fn of_claim(&self, claim: &Claim) -> Charge {
        let held = self.charges.held_by(claim);
        match self.is_settled(claim, held) {
            true => held,
            false => held.max(self.charge_of(&claim.spec, claim.owner.as_ref())),
        }
    }

    /// Whether a claim can never take more than it holds.
    fn is_settled(&self, claim: &Claim, held: Charge) -> bool {
        let could_grow = || !(self.charges.of_spec(&claim.spec).charge - held).is_zero();
        let is_settled = |owner: &OwnerPod| match find_pod(self.state, self.namespace, owner) {
            Some((_, pod)) if pod.node.is_some() => true,
            Some((_, pod)) if pod.waiting.is_some() => false,
            _ => !could_grow(),
        };
        claim.is_allocated() && claim.owner.as_ref().is_some_and(is_settled)
    }

    fn add_claim(&mut self, key: &'a ObjectKey, claim: &'a Claim) {
        let held = self.charges.held_by(claim);
        self.allocated = self.allocated + held;
        let owner = claim.owner.as_ref();
        if self.is_settled(claim, held) {
            self.others = self.others + held;
            return;
        }
        let charge = self.of_claim(claim);
        if claim.generated_at.is_some() && !charge.is_zero() {
            self.generated.push((key, claim));
        }
        let total = owner.map(|owner| self.pod_total(owner));
        self.add(owner, charge, total.unwrap_or_default());
        if let Some(usage) = owner.and_then(|owner| self.by_pod.get_mut(owner)) {
            usage.is_allocated |= claim.is_allocated();
        }
    }

    pub(super) fn add_reservations(&mut self, reservations: &BTreeMap<String, ClaimReservation>) {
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

    pub(super) fn add(&mut self, owner: Option<&OwnerPod>, claim: Charge, pod_total: Charge) {
        let Some(owner) = owner else {
            self.others = self.others + claim;
            return;
        };
        let usage = self.by_pod.entry(owner.clone()).or_default();
        usage.claims = usage.claims + claim;
        usage.total = usage.total.max(pod_total);
    }

    /// The most that a claim with this spec counts for.
    pub fn charge_of(&self, spec: &Arc<ClaimSpec>, owner: Option<&OwnerPod>) -> Charge {
        let claim = self.charges.of_spec(spec);
        let owner = owner.filter(|_| claim.is_guess);
        let pod = owner.and_then(|owner| find_pod(self.state, self.namespace, owner));
        self.limits
            .count(claim, pod.map_or(1, |(_, pod)| pod.claims.len()))
    }

    /// What a claim with this spec takes for certain once it is allocated.
    pub fn least_of(&self, spec: &Arc<ClaimSpec>) -> Charge {
        let claim = self.charges.of_spec(spec);
        let is_exact = spec
            .requests
            .iter()
            .all(|request| request.sub_requests.len() == 1)
            && spec
                .sub_requests()
                .all(|each| each.requested_memory().is_some());
        if is_exact {
            claim.charge
        } else {
            Charge::default()
        }
    }

    /// What all the claims of an unbound pod count for. It is nothing for any other pod.
    pub(super) fn pod_total(&self, owner: &OwnerPod) -> Charge {
        let found = find_pod(self.state, self.namespace, owner);
        let unbound = found.filter(|(_, pod)| pod.node.is_none());
        unbound
            .map(|(key, pod)| self.needed_by(key, pod))
            .unwrap_or_default()
    }

    /// What the claims that an unbound pod gets from templates count for.
    pub fn needed_by(&self, key: &ObjectKey, pod: &Pod) -> Charge {
        let specs = template_specs(self.state, key, pod).flatten();
        specs
            .map(|spec| {
                self.limits
                    .count(self.charges.of_spec(&spec), pod.claims.len())
            })
            .sum()
    }

    pub(super) fn of_pod(&self, owner: Option<&OwnerPod>) -> PodUsage {
        let usage = owner.and_then(|owner| self.by_pod.get(owner));
        usage.copied().unwrap_or_default()
    }

    pub fn of_unbound_pod(&self, key: &ObjectKey, pod: &Pod) -> PodUsage {
        // Usually no pod that waits has a claim yet, which spares copying each one's name and UID.
        let owner = (!self.by_pod.is_empty()).then(|| OwnerPod::new(key, &pod.uid));
        self.of_pod(owner.as_ref())
    }

    pub fn total(&self) -> Charge {
        self.others + self.by_pod.values().map(|usage| usage.counted()).sum()
    }

    /// The total without the claims that are yet to come.
    pub(super) fn of_existing_claims(&self) -> Charge {
        self.others + self.by_pod.values().map(|usage| usage.claims).sum()
    }
}
