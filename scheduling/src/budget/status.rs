//! This file sums up each budget, for metrics, Events and the kubectl plugin.

use std::collections::BTreeSet;

use tranche_api::event::{EventSpec, InvolvedObject};

use super::{
    charge::Charges,
    limits::{Limit, Limits},
    usage::{Usage, allocated_in},
};
use crate::{
    model::{BudgetResource, ObjectKey},
    state::ClusterState,
};

/// A namespace's strictest limit on one resource.
pub struct BudgetStatus {
    pub quota: ObjectKey,
    pub resource: BudgetResource,
    pub limit: u64,
    /// What counts against the limit. That includes the claims that wait.
    pub used: u64,
    pub allocated: u64,
}

impl BudgetStatus {
    pub fn is_exceeded(&self) -> bool {
        self.allocated > self.limit
    }
}

fn namespaces(state: &ClusterState) -> BTreeSet<&str> {
    state.budgets().keys().map(ObjectKey::namespace).collect()
}

pub fn statuses(state: &ClusterState) -> Vec<BudgetStatus> {
    let charges = Charges::new(state);
    let mut statuses = Vec::new();
    for namespace in namespaces(state) {
        let usage = Usage::of_claims(&charges, namespace);
        statuses.extend(usage.limits.0.iter().map(|limit| BudgetStatus {
            quota: limit.quota.clone(),
            resource: limit.resource,
            limit: limit.amount,
            used: usage.total().of(limit.resource),
            allocated: usage.allocated.of(limit.resource),
        }));
    }
    statuses
}

/// The warnings about ResourceQuotas: those that are exceeded, and those that limit nothing.
pub fn quota_events(state: &ClusterState) -> Vec<EventSpec> {
    let warning = |quota: &ObjectKey, reason, message: String| {
        let quota = InvolvedObject::quota(quota.namespace(), quota.name());
        EventSpec::warning(quota, reason, message)
    };
    let ignored = state.ignored_quotas().iter();
    let mut events: Vec<_> = ignored
        .map(|(quota, why)| warning(quota, "GpuQuotaIgnored", why.clone()))
        .collect();
    let charges = Charges::new(state);
    for namespace in namespaces(state) {
        let allocated = allocated_in(&charges, namespace);
        for Limit {
            quota,
            resource,
            amount,
        } in Limits::of(state, namespace).0
        {
            if allocated.of(resource) > amount {
                let message = format!(
                    "the namespace's claims hold {} of {}, over the limit of {}; no pod is evicted \
                     for that, and new claims wait; end some pods, or raise the limit",
                    resource.format(allocated.of(resource)),
                    resource.key(),
                    resource.format(amount)
                );
                events.push(warning(&quota, "GpuBudgetOverrun", message));
            }
        }
    }
    events
}
