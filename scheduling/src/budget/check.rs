//! This file decides whether a claim, or a pod's claims, fit in the budget.

use std::collections::BTreeMap;

use tranche_api::units::Bytes;

use super::{
    charge::{Charge, claim_charge},
    usage::{ClaimReservation, Usage},
};
use crate::{
    model::{BudgetResource, ClaimSpec, ObjectKey, OwnerPod, Pod, in_namespace},
    state::ClusterState,
};

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct BudgetExceeded {
    /// The memory that was asked for. `None` for a whole GPU of unknown size.
    pub asked: Option<Bytes>,
    message: String,
}

/// The name and the limit of the namespace's strictest quota on a resource.
pub fn limit_on<'a>(
    state: &'a ClusterState,
    namespace: &'a str,
    resource: BudgetResource,
) -> Option<(&'a str, u64)> {
    let budgets = in_namespace(state.budgets(), namespace);
    let limits =
        budgets.filter_map(|(quota, budget)| Some((budget.limit(resource)?, quota.name())));
    limits.min().map(|(limit, quota)| (quota, limit))
}

/// A resource that does not grow is no obstacle, even if it is over its limit.
fn check_growth(
    state: &ClusterState,
    namespace: &str,
    before: Charge,
    after: Charge,
    lacks_size: bool,
) -> Result<(), BudgetExceeded> {
    for resource in BudgetResource::ALL {
        let Some((quota, limit)) = limit_on(state, namespace, resource) else {
            continue;
        };
        let key = resource.key();
        let (used, total) = (before.of(resource), after.of(resource));
        let message = if lacks_size && resource == BudgetResource::Memory {
            format!(
                "quota {quota} limits {key} to {}, and no present GPU tells how large a whole one \
                 is; ask for an amount of memory",
                resource.format(limit)
            )
        } else if total > used && total > limit {
            let [asked, used, limit] =
                [total - used, used, limit].map(|amount| resource.format(amount));
            format!("exceeded quota {quota}: {key} asked: {asked}, used: {used}, limit: {limit}")
        } else {
            continue;
        };
        let asked = (!lacks_size).then_some(after.memory - before.memory);
        return Err(BudgetExceeded { asked, message });
    }
    Ok(())
}

/// Checks a new claim together with the other claims of its pod. Returns what to reserve for it.
pub fn admit(
    state: &ClusterState,
    (key, spec, owner): (&ObjectKey, &ClaimSpec, Option<&OwnerPod>),
    reservations: &BTreeMap<String, ClaimReservation>,
    expires: i64,
) -> Result<Option<ClaimReservation>, BudgetExceeded> {
    let namespace = key.namespace();
    let claim = claim_charge(state, spec);
    if claim.charge == Charge::default() && !claim.lacks_size {
        return Ok(None);
    }
    let mut usage = Usage::of_claims(state, namespace);
    usage.add_reservations(reservations);
    let (total, existing) = (usage.total(), usage.of_existing_claims());
    let pod = owner
        .map(|owner| usage.pod_total(owner))
        .unwrap_or_default();
    usage.add(owner, claim.charge, pod.charge);
    check_growth(
        state,
        namespace,
        total,
        usage.total(),
        claim.lacks_size || pod.lacks_size,
    )?;
    // The budget may have been lowered since the pod got its first claim.
    check_growth(
        state,
        namespace,
        existing,
        usage.of_existing_claims(),
        false,
    )?;
    Ok(Some(ClaimReservation {
        namespace: namespace.into(),
        name: key.name().into(),
        bytes: claim.charge.memory,
        expires,
        sm_percent: claim.charge.sm_percent,
        whole_gpus: claim.charge.whole_gpus,
        pod: owner.cloned(),
        pod_total: pod.charge,
    }))
}

/// Checks that the claims which a waiting pod still lacks would be admitted.
pub fn check_pod(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Result<(), BudgetExceeded> {
    let namespace = key.namespace();
    if !state.has_budget(namespace)
        || state
            .pod_claims(key, pod)
            .specs_without_claim()
            .next()
            .is_none()
    {
        return Ok(());
    }
    let owner = OwnerPod {
        name: key.name().into(),
        uid: pod.uid.clone(),
    };
    let mut usage = Usage::of_claims(state, namespace);
    let (total, existing) = (usage.total(), usage.of_existing_claims());
    let needed = usage.pod_total(&owner);
    usage.add(Some(&owner), Charge::default(), needed.charge);
    check_growth(state, namespace, total, usage.total(), needed.lacks_size)?;
    check_growth(
        state,
        namespace,
        existing,
        existing + usage.lacked_by(owner),
        false,
    )
}
