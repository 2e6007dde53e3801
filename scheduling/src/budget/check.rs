//! This file decides whether a claim fits in the budget, when it is created and when it is allocated.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    charge::Charges,
    limits::{BudgetExceeded, Limits},
    usage::{ClaimReservation, Usage, allocated_in},
};
use crate::{
    model::{Claim, ClaimSpec, ObjectKey, OwnerPod},
    state::ClusterState,
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Exceeded(#[from] BudgetExceeded),
    #[error(
        "an earlier attempt to create this pod's claim still counts against the GPU budget; try again"
    )]
    EarlierAttempt,
    #[error("it would take GPU budget for a pod that can never run: {0}")]
    NeverRuns(String),
}

/// A claim that is being created.
#[derive(Clone)]
pub struct NewClaim {
    pub key: ObjectKey,
    pub spec: Arc<ClaimSpec>,
    pub owner: Option<OwnerPod>,
}

/// Checks a new claim together with the other claims of its pod. Returns what to reserve for it.
pub fn admit(
    state: &ClusterState,
    claim: &NewClaim,
    reservations: &BTreeMap<String, ClaimReservation>,
    expires: i64,
) -> Result<Option<ClaimReservation>, Refusal> {
    let charges = Charges::new(state);
    if charges.of_spec(&claim.spec).charge.is_zero() {
        return Ok(None);
    }
    let owner = claim.owner.as_ref();
    let mut usage = Usage::of_claims(&charges, claim.key.namespace());
    let before_reservations = usage.of_pod(owner).claims;
    usage.add_reservations(reservations);
    let charge = usage.charge_of(&claim.spec, owner);
    let pod_total = owner
        .map(|owner| usage.pod_total(owner))
        .unwrap_or_default();

    // Kubernetes tries again under a new name if something else has refused the claim.
    let earlier = usage.of_pod(owner).claims;
    let is_beyond_its_pod = !pod_total.is_zero() && !(earlier + charge - pod_total).is_zero();
    if earlier != before_reservations && is_beyond_its_pod {
        return Err(Refusal::EarlierAttempt);
    }
    let (total, existing) = (usage.total(), usage.of_existing_claims());
    usage.add(owner, charge, pod_total);
    usage.limits.check(total, usage.total() - total)?;
    // The budget may have been lowered since the pod got its first claim.
    usage.limits.check(existing, charge)?;
    Ok(Some(ClaimReservation {
        namespace: claim.key.namespace().into(),
        name: claim.key.name().into(),
        bytes: charge.memory,
        expires,
        sm_percent: charge.sm_percent,
        whole_gpus: charge.whole_gpus,
        pod: claim.owner.clone(),
        pod_total,
    }))
}

/// Whether the namespace holds more than its budget, so that what a pod frees cannot be had again.
pub fn is_overrun(state: &ClusterState, namespace: &str) -> bool {
    let limits = Limits::of(state, namespace).0;
    let allocated = std::cell::LazyCell::new(|| allocated_in(&Charges::new(state), namespace));
    limits
        .iter()
        .any(|limit| allocated.of(limit.resource) > limit.amount)
}

/// Checks an allocation that the scheduler is writing. A claim that was admitted fails here only if
/// the budget came or shrank later, or if its GPU is larger than was guessed.
pub fn check_allocation(
    state: &ClusterState,
    key: &ObjectKey,
    claim: &Claim,
) -> Result<(), BudgetExceeded> {
    if !state.has_budget(key.namespace()) {
        return Ok(());
    }
    let charges = Charges::new(state);
    let earlier = state
        .claims()
        .get(key)
        .map(|earlier| charges.held_by(earlier));
    let others = allocated_in(&charges, key.namespace()) - earlier.unwrap_or_default();
    Limits::of(state, key.namespace()).check(others, charges.held_by(claim))
}
