//! This file compares charges with the limits of a namespace's budget.

use std::fmt;

use tranche_api::units::{Bytes, MIN_SHARE};

use super::charge::{Charge, ClaimCharge};
use crate::{
    model::{BudgetResource, ObjectKey, in_namespace},
    state::ClusterState,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub struct BudgetExceeded {
    pub asked: Charge,
    quota: ObjectKey,
    resource: BudgetResource,
    used: u64,
    limit: u64,
    is_kept_for_others: bool,
}

impl fmt::Display for BudgetExceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amounts = [self.asked.of(self.resource), self.used, self.limit];
        let [asked, used, limit] = amounts.map(|amount| self.resource.format(amount));
        let (quota, key) = (self.quota.name(), self.resource.key());
        write!(
            f,
            "exceeded quota {quota}: {key} asked: {asked}, used: {used}, limit: {limit}"
        )?;
        if self.is_kept_for_others {
            f.write_str("; the rest is kept for pods that are ahead in the queue")?;
        }
        Ok(())
    }
}

/// A namespace's strictest limit on one resource.
#[derive(Clone)]
pub(super) struct Limit {
    pub quota: ObjectKey,
    pub resource: BudgetResource,
    pub amount: u64,
}

#[derive(Clone)]
pub struct Limits(pub(super) Vec<Limit>);

impl Limits {
    pub fn of(state: &ClusterState, namespace: &str) -> Self {
        let strictest = |resource| {
            let budgets = in_namespace(state.budgets(), namespace);
            let limits =
                budgets.filter_map(|(quota, budget)| Some((budget.limit(resource)?, quota)));
            let (amount, quota) = limits.min()?;
            Some(Limit {
                quota: quota.clone(),
                resource,
                amount,
            })
        };
        Self(
            BudgetResource::ALL
                .into_iter()
                .filter_map(strictest)
                .collect(),
        )
    }

    pub fn on(&self, resource: BudgetResource) -> Option<u64> {
        let limit = self.0.iter().find(|limit| limit.resource == resource)?;
        Some(limit.amount)
    }

    /// A resource that is not asked for is no obstacle, even if it is over its limit.
    pub fn check(&self, used: Charge, asked: Charge) -> Result<(), BudgetExceeded> {
        self.check_behind(used, used, asked)
    }

    /// Like [`Self::check`], for a pod that has to leave `ahead` to others while `used` is in use.
    pub fn check_behind(
        &self,
        ahead: Charge,
        used: Charge,
        asked: Charge,
    ) -> Result<(), BudgetExceeded> {
        let is_passed = |limit: &Limit, taken: Charge| {
            asked.of(limit.resource) > 0 && (taken + asked).of(limit.resource) > limit.amount
        };
        let Some(limit) = self.0.iter().find(|limit| is_passed(limit, ahead)) else {
            return Ok(());
        };
        Err(BudgetExceeded {
            asked,
            quota: limit.quota.clone(),
            resource: limit.resource,
            used: used.of(limit.resource),
            limit: limit.amount,
            is_kept_for_others: !is_passed(limit, used),
        })
    }

    /// What a claim counts for that is one of `claims` of its pod. A guess must not keep the pod
    /// from getting them, because an autoscaler would then never add the GPU that tells the size.
    pub fn count(&self, claim: ClaimCharge, claims: usize) -> Charge {
        let mut charge = claim.charge;
        if let Some(limit) = self.on(BudgetResource::Memory).filter(|_| claim.is_guess) {
            let part = Bytes(limit / claims.max(1) as u64);
            charge.memory = charge.memory.min(part.max(MIN_SHARE));
        }
        charge
    }
}
