//! This file finds the pods of a namespace that have to go so that its budget has room for another.

use std::cmp::Reverse;

use super::{
    bound_pods::{BoundPods, KeyedPod},
    choice::Obstacle,
};
use crate::{
    budget::{Charge, Charges, Usage},
    model::Pod,
};

/// The bound pods of one namespace that end, or could be made to.
pub struct BudgetVictims<'a> {
    /// Each with what its end frees. The longest idle come first, then the lowest priority, and then
    /// the largest pod.
    pods: Vec<(KeyedPod<'a>, Charge)>,
    /// What the claims count for whose pods have just gone.
    released: Charge,
}

impl<'a> BudgetVictims<'a> {
    /// No preemptor has a priority above `highest`. A claim that a pod only names outlasts it, and
    /// so frees no budget.
    pub fn new(
        charges: &Charges<'a>,
        bound_pods: &BoundPods,
        namespace: &'a str,
        highest: i32,
    ) -> Self {
        let state = charges.state;
        let usage = Usage::of_claims(charges, namespace);
        let mut pods = Vec::new();
        for (key, pod) in state.pods().in_namespace(namespace) {
            if pod.node.is_some()
                && (pod.priority < highest
                    || pod.is_terminating
                    || bound_pods.idle_since(pod).is_some())
            {
                let own = state.existing_claims(key, pod).filter(|claim| {
                    claim
                        .owner
                        .as_ref()
                        .is_some_and(|owner| owner.uid == pod.uid)
                });
                let charge: Charge = own.map(|claim| usage.of_claim(claim)).sum();
                pods.extend((!charge.is_zero()).then_some(((key, pod), charge)));
            }
        }
        pods.sort_by_key(|((_, pod), charge)| {
            let idle_since = bound_pods.idle_since(pod);
            (
                idle_since.is_none(),
                idle_since,
                pod.priority,
                Reverse((charge.memory, pod.created)),
            )
        });
        let released = state
            .released_claims()
            .filter(|(key, claim)| key.namespace() == namespace && claim.owner.is_some());
        Self {
            pods,
            released: released.map(|(_, claim)| usage.of_claim(claim)).sum(),
        }
    }

    /// The pods whose budget the preemptor can count on, and what they and those before them free.
    pub fn leaving(&self, bound_pods: &BoundPods, preemptor: &Pod) -> (Vec<KeyedPod<'a>>, Charge) {
        let is_leaving = |pod: &Pod| {
            bound_pods.is_ending(pod)
                && !bound_pods.is_overdue(pod)
                && (pod.priority < preemptor.priority || !bound_pods.is_slow(pod))
        };
        let leaving = self.pods.iter().filter(|((_, pod), _)| is_leaving(pod));
        let freed = leaving.clone().map(|(_, charge)| *charge).sum();
        (
            leaving.map(|(pod, _)| *pod).collect(),
            self.released + freed,
        )
    }

    pub fn freed_by(&self, victims: &[KeyedPod]) -> Charge {
        let is_victim = |key| victims.iter().any(|(victim, _)| *victim == key);
        let pods = self.pods.iter().filter(|((key, _), _)| is_victim(*key));
        pods.map(|(_, charge)| *charge).sum()
    }

    /// Adds to `victims` until `is_enough` holds for what they free. None that it adds could be
    /// spared.
    pub fn add_enough(
        &self,
        bound_pods: &BoundPods,
        preemptor: &Pod,
        victims: &mut Vec<KeyedPod<'a>>,
        is_enough: impl Fn(Charge) -> bool,
    ) -> Result<(), Obstacle> {
        let for_room = victims.clone();
        let is_for_room = |(key, _): &KeyedPod| for_room.iter().any(|(other, _)| other == key);
        let already = self.pods.iter().filter(|(pod, _)| is_for_room(pod));
        let mut freed: Charge = already.map(|(_, charge)| *charge).sum();
        let mut with_protected = freed;
        let mut added = Vec::new();
        for &((key, pod), charge) in &self.pods {
            if is_enough(freed) {
                break;
            }
            if !bound_pods.gives_way(pod, preemptor)
                || bound_pods.is_ending(pod)
                || is_for_room(&(key, pod))
            {
                continue;
            }
            with_protected = with_protected + charge;
            victims.push((key, pod));
            if bound_pods.may_evict(victims) {
                freed = freed + charge;
                added.push((key, charge));
            } else {
                victims.pop();
            }
        }
        if !is_enough(freed) {
            return Err(if is_enough(with_protected) {
                Obstacle::DisruptionBudget
            } else {
                Obstacle::NotHelpful
            });
        }
        for (key, charge) in added.into_iter().rev() {
            if is_enough(freed - charge) {
                freed = freed - charge;
                victims.retain(|(victim, _)| *victim != key);
            }
        }
        Ok(())
    }
}
