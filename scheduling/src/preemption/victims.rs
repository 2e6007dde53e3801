//! This file finds the victims on one node.
//!
//! As kube-scheduler does, it takes all possible victims off a copy of the node, and then spares
//! one after the other for as long as the preemptor fits. So no victim could have been spared. The
//! order decides how many are left, and several orders are tried.

use std::{cmp::Reverse, collections::BTreeMap};

use super::bound_pods::{LONG_GRACE, PodsOfClaim, disruption_budgets_allow};
use crate::{
    allocator::{NodeRoom, PodRequests},
    model::{DisruptionBudget, ObjectKey, in_namespace},
};

/// Lower is better. As in kube-scheduler, the highest priority among the victims counts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Harm {
    pub highest_priority: i32,
    busy_pods: usize,
    pods: usize,
    /// Of the victim that has been idle for the shortest time.
    idle_since: Option<jiff::Timestamp>,
    /// Whether the preemptor may have to wait long for one of them.
    has_long_grace: bool,
    sum_of_priorities: i64,
    gpu_memory: u64,
    /// A newer pod has less work to lose.
    oldest: Reverse<Option<jiff::Timestamp>>,
}

impl Harm {
    pub fn of(victims: &[&PodsOfClaim]) -> Self {
        let pods = || {
            victims
                .iter()
                .flat_map(|tenant| &tenant.to_evict)
                .map(|(_, pod)| pod)
        };
        let devices = victims.iter().flat_map(|tenant| tenant.devices());
        Self {
            highest_priority: victims
                .iter()
                .map(|tenant| tenant.priority())
                .max()
                .unwrap_or(i32::MIN),
            busy_pods: victims
                .iter()
                .filter(|tenant| tenant.idle_since.is_none())
                .map(|tenant| tenant.to_evict.len())
                .sum(),
            idle_since: victims.iter().filter_map(|tenant| tenant.idle_since).max(),
            pods: pods().count(),
            has_long_grace: pods().any(|pod| i64::from(pod.grace_seconds) > LONG_GRACE.as_secs()),
            sum_of_priorities: pods().map(|pod| i64::from(pod.priority)).sum(),
            gpu_memory: devices
                .map(|device| device.used.amounts.memory().floor_mib())
                .sum(),
            oldest: Reverse(pods().map(|pod| pod.created).min()),
        }
    }
}

pub(super) struct Search<'a, 't> {
    pub preemptor: &'t PodRequests<'a>,
    /// The node, without the pods that are ending anyway.
    pub room: NodeRoom,
    pub candidates: Vec<&'t PodsOfClaim<'a>>,
    pub disruption_budgets: &'t BTreeMap<ObjectKey, DisruptionBudget>,
}

impl<'a, 't> Search<'a, 't> {
    fn room_without(&self, bound_pods: &[&PodsOfClaim]) -> NodeRoom {
        let mut room = self.room.clone();
        bound_pods
            .iter()
            .for_each(|tenant| tenant.remove_from(&mut room));
        room
    }

    fn is_allowed(&self, victims: &[&PodsOfClaim]) -> bool {
        let pods = victims.iter().flat_map(|tenant| &tenant.to_evict);
        disruption_budgets_allow(
            self.disruption_budgets,
            pods.map(|(key, pod)| (*key, &pod.disruption)),
        )
    }

    /// The lowest priority up to which pods have to go, if disruption budgets are left aside.
    pub fn lowest_priority_needed(&mut self) -> Option<i32> {
        self.candidates.sort_by_key(|tenant| tenant.priority());
        let mut room = self.room.clone();
        self.candidates
            .chunk_by(|left, right| left.priority() == right.priority())
            .find_map(|level| {
                level
                    .iter()
                    .for_each(|tenant| tenant.remove_from(&mut room));
                self.preemptor
                    .fit_on(room.node())
                    .then(|| level[0].priority())
            })
    }

    /// Returns `None` if the disruption budgets allow no set that would be enough.
    pub fn victims(&self) -> Option<Vec<&'t PodsOfClaim<'a>>> {
        let mut priorities: Vec<i32> = self
            .candidates
            .iter()
            .map(|tenant| tenant.priority())
            .collect();
        priorities.sort();
        priorities.dedup();
        priorities.into_iter().find_map(|highest| {
            let mut candidates = self.candidates.clone();
            candidates.retain(|tenant| tenant.priority() <= highest && self.is_allowed(&[tenant]));
            let victims = self.best_of_orders(&candidates)?;
            Some(self.exchange_for_lesser(victims, &candidates))
        })
    }

    fn best_of_orders(
        &self,
        candidates: &[&'t PodsOfClaim<'a>],
    ) -> Option<Vec<&'t PodsOfClaim<'a>>> {
        if !self.preemptor.fit_on(self.room_without(candidates).node()) {
            return None;
        }
        let has_disruption_budget = |tenant: &PodsOfClaim| {
            let mut pods = tenant.to_evict.iter();
            pods.any(|(key, pod)| {
                in_namespace(self.disruption_budgets, key.namespace())
                    .any(|(_, budget)| budget.covers(&pod.disruption.labels))
            })
        };
        let is_on =
            |tenant: &PodsOfClaim, gpu: &str| tenant.devices().any(|device| *device.device == *gpu);
        let neighbours = |tenant: &PodsOfClaim| {
            let first = tenant.devices().next().map_or("", |device| &device.device);
            candidates
                .iter()
                .filter(|other| is_on(other, first))
                .count()
        };
        // Busy pods are spared first, and then small pods and crowded GPUs, which leaves the fewest
        // victims.
        let mut by_size = candidates.to_vec();
        by_size.sort_by_cached_key(|tenant| {
            let harm = Harm::of(&[tenant]);
            (
                tenant.idle_since.is_some(),
                Reverse(neighbours(tenant)),
                harm.gpu_memory / harm.pods.max(1) as u64,
                Reverse(harm),
            )
        });
        let mut orders = Vec::new();
        for gpu in self.room.node().real_gpus() {
            let mut order = by_size.clone();
            order.sort_by_key(|tenant| is_on(tenant, gpu.name()));
            if order.iter().any(|tenant| has_disruption_budget(tenant)) {
                let mut protected_first = order.clone();
                protected_first.sort_by_key(|tenant| {
                    (is_on(tenant, gpu.name()), !has_disruption_budget(tenant))
                });
                orders.push(protected_first);
            }
            orders.push(order);
        }
        let sets = orders.into_iter().map(|order| self.spare_in_order(order));
        sets.filter(|victims| self.is_allowed(victims))
            .min_by_key(|victims| Harm::of(victims))
    }

    fn spare_in_order(&self, mut victims: Vec<&'t PodsOfClaim<'a>>) -> Vec<&'t PodsOfClaim<'a>> {
        let mut room = self.room_without(&victims);
        victims.retain(|tenant| {
            tenant.add_to(&mut room);
            let is_needed = !self.preemptor.fit_on(room.node());
            if is_needed {
                tenant.remove_from(&mut room);
            }
            is_needed
        });
        victims
    }

    /// Sparing the small pods first can leave a large victim where a smaller or lower one would do.
    fn exchange_for_lesser(
        &self,
        mut victims: Vec<&'t PodsOfClaim<'a>>,
        candidates: &[&'t PodsOfClaim<'a>],
    ) -> Vec<&'t PodsOfClaim<'a>> {
        for candidate in candidates {
            if victims
                .iter()
                .any(|victim| std::ptr::eq(*victim, *candidate))
            {
                continue;
            }
            let exchanged = (0..victims.len()).map(|index| {
                let mut set = victims.clone();
                set[index] = candidate;
                set
            });
            let better =
                exchanged.filter(|set| Harm::of(set) < Harm::of(&victims) && self.is_allowed(set));
            let enough = better.filter(|set| self.preemptor.fit_on(self.room_without(set).node()));
            if let Some(set) = enough.min_by_key(|set| Harm::of(set)) {
                victims = self.spare_in_order(set);
            }
        }
        victims
    }
}
