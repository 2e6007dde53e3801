//! This file sums up each budget, for metrics, Events and the kubectl plugin.

use std::collections::BTreeSet;

use tranche_api::event::{EventSpec, InvolvedObject};

use super::{
    charge::{Charge, held_by},
    check::limit_on,
    usage::Usage,
};
use crate::{
    model::{BudgetResource, ObjectKey, in_namespace},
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

pub fn statuses(state: &ClusterState) -> Vec<BudgetStatus> {
    let namespaces: BTreeSet<&str> = state.budgets().keys().map(ObjectKey::namespace).collect();
    let mut statuses = Vec::new();
    for namespace in namespaces {
        let used = Usage::of_claims(state, namespace).total();
        let allocated: Charge = in_namespace(state.claims(), namespace)
            .map(|(_, claim)| held_by(state, claim))
            .sum();
        for resource in BudgetResource::ALL {
            statuses.extend(limit_on(state, namespace, resource).map(|(quota, limit)| {
                BudgetStatus {
                    quota: ObjectKey::new(namespace, quota),
                    resource,
                    limit,
                    used: used.of(resource),
                    allocated: allocated.of(resource),
                }
            }));
        }
    }
    statuses
}

pub fn excess_events(state: &ClusterState) -> Vec<EventSpec> {
    let event = |status: BudgetStatus| {
        let BudgetStatus {
            quota, resource, ..
        } = &status;
        let message = format!(
            "the namespace's claims hold {} of {}, over the limit of {}; no pod is evicted for \
             that, and new claims wait; end some pods, or raise the limit",
            resource.format(status.allocated),
            resource.key(),
            resource.format(status.limit)
        );
        EventSpec::warning(
            InvolvedObject::quota(quota.namespace(), quota.name()),
            "GpuBudgetOverrun",
            message,
        )
    };
    statuses(state)
        .into_iter()
        .filter(BudgetStatus::is_exceeded)
        .map(event)
        .collect()
}
