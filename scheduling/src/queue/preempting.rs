//! This file decides, for one pod after the other, whether it preempts.

use std::collections::HashMap;

use super::prospects::Prospect;
use crate::{
    allocator::PodRequests,
    budget::{Charge, Charges, Limits},
    model::{Now, fingerprint},
    preemption::{
        BoundPods, BudgetVictims, Choice, Chooser, KeyedPod, Obstacle, Preemptions, Scope, room_for,
    },
    state::{ClusterState, Nomination, UnboundPod},
};

/// No search starts once a pass has tried pods on so many nodes.
pub const MAX_WORK: usize = 3000;

/// The searches that have found nothing. A kind is searched again only when all others have had
/// their turn, so that pods which can never preempt do not use up every pass.
#[derive(Default)]
pub struct FailedSearches {
    this_round: HashMap<u64, Obstacle>,
    last_round: HashMap<u64, Obstacle>,
    has_put_off: bool,
}

impl FailedSearches {
    pub fn finish_pass(&mut self) {
        if !std::mem::take(&mut self.has_put_off) {
            self.last_round = std::mem::take(&mut self.this_round);
        }
    }
}

/// What a pod lacks of its namespace's budget.
pub struct BudgetNeed<'n> {
    pub limits: &'n Limits,
    /// What the pods that are no lower take, and those that preempt ahead of it will.
    pub ahead: Charge,
    pub asked: Charge,
}

impl BudgetNeed<'_> {
    fn is_met_by(&self, freed: Charge) -> bool {
        self.limits.check(self.ahead - freed, self.asked).is_ok()
    }
}

pub enum Attempt {
    /// Room is now kept for it.
    Started,
    /// Nobody has to go, and nobody lower is after that room.
    HasRoomSoon(Nomination),
    Blocked(Obstacle),
    PutOff,
}

pub struct Preempting<'a, 'q> {
    pub bound_pods: BoundPods<'a>,
    pub preemptions: &'q mut Preemptions,
    failed: &'q mut FailedSearches,
    state: &'a ClusterState,
    now: Now,
    max_work: usize,
    chooser: Chooser<'a>,
    budget_victims: HashMap<&'a str, BudgetVictims<'a>>,
    /// The victims that count as ending only because the present pod plans to evict them.
    yet_to_evict: Vec<KeyedPod<'a>>,
    /// The UIDs of the victims that its record called its own when its turn began.
    earlier_victims: Vec<String>,
    lowest_bound: i32,
    lowest_waiting: i32,
}

impl<'a, 'q> Preempting<'a, 'q> {
    pub fn new(
        (state, now): (&'a ClusterState, Now),
        bound_pods: BoundPods<'a>,
        (preemptions, failed): (&'q mut Preemptions, &'q mut FailedSearches),
        waiting: &[UnboundPod],
        max_work: usize,
    ) -> Self {
        let bound = state.nodes().iter().filter_map(|node| node.lowest_priority);
        Self {
            bound_pods,
            preemptions,
            failed,
            state,
            now,
            max_work,
            chooser: Chooser::default(),
            budget_victims: HashMap::new(),
            yet_to_evict: Vec::new(),
            earlier_victims: Vec::new(),
            lowest_bound: bound.min().unwrap_or(i32::MAX),
            lowest_waiting: waiting
                .iter()
                .map(|pod| pod.pod.priority)
                .min()
                .unwrap_or(i32::MAX),
        }
    }

    pub fn start_turn(&mut self, pod: &UnboundPod) {
        let room = self.preemptions.room_of(pod.pod);
        self.earlier_victims = room
            .map(|(_, room)| room.own_victims.clone())
            .unwrap_or_default();
        self.yet_to_evict = self
            .preemptions
            .count_victims_of(pod.pod, &mut self.bound_pods);
    }

    /// Gives up any room that is kept for the present pod. Nobody may then count on the end of those
    /// that it has not evicted, not even the pod itself in its next search.
    pub fn give_up_room(&mut self, pod: &UnboundPod) {
        self.preemptions.end(&pod.pod.uid);
        self.bound_pods
            .spare(&std::mem::take(&mut self.yet_to_evict));
    }

    /// The pods of the namespace that end anyway, and the budget that they free. Pods come by
    /// priority, so the first that asks has the highest.
    fn leaving(
        &mut self,
        charges: &Charges<'a>,
        pod: &UnboundPod<'a>,
    ) -> (Vec<KeyedPod<'a>>, Charge) {
        let namespace = pod.key.namespace();
        let entry = self.budget_victims.entry(namespace);
        let victims = entry.or_insert_with(|| {
            BudgetVictims::new(charges, &self.bound_pods, namespace, pod.pod.priority)
        });
        victims.leaving(&self.bound_pods, pod.pod)
    }

    /// An idle pod is lower than a waiting one of the same priority.
    pub fn has_lower_pods(&self, priority: i32) -> bool {
        self.lowest_bound < priority || self.bound_pods.has_idle_pods(priority)
    }

    pub fn waits_for_stuck_victim(&self, pod: &UnboundPod) -> bool {
        let victims = self
            .preemptions
            .room_of(pod.pod)
            .into_iter()
            .flat_map(|(_, room)| &room.victims);
        victims
            .filter_map(|victim| self.state.pod(victim))
            .any(|(_, victim)| self.bound_pods.is_overdue(victim))
    }

    /// Whether the pods that are ending free all the budget that the pod lacks.
    pub fn gets_budget(
        &mut self,
        charges: &Charges<'a>,
        pod: &UnboundPod<'a>,
        need: &BudgetNeed,
    ) -> bool {
        need.is_met_by(self.leaving(charges, pod).1)
    }

    /// Like [`Self::gets_budget`], if the pod spared those that it is yet to evict.
    pub fn gets_budget_without_victims(
        &mut self,
        charges: &Charges<'a>,
        pod: &UnboundPod<'a>,
        need: &BudgetNeed,
    ) -> bool {
        let (_, freed) = self.leaving(charges, pod);
        let of_victims = self.budget_victims[pod.key.namespace()].freed_by(&self.yet_to_evict);
        need.is_met_by(freed - of_victims)
    }

    pub fn may_keep_room(&self, pod: &UnboundPod) -> bool {
        let mut sub_requests = pod.claims.specs().flat_map(|spec| spec.sub_requests());
        // Another scheduler has its own order and its own preemption.
        pod.waiting.other_scheduler.is_none()
            && !pod.waiting.held_by_others
            && pod.claims.missing.is_empty()
            && sub_requests.all(|each| self.state.mode_of(&each.class).is_some())
    }

    /// Returns `None` if a search of this kind may be made now. Otherwise it returns why the last one
    /// failed, if there was one.
    pub fn put_off_or_failed(&mut self, kind: u64) -> Option<Option<Obstacle>> {
        if let Some(obstacle) = self.failed.this_round.get(&kind) {
            return Some(Some(*obstacle));
        }
        let is_put_off = self.chooser.work > self.max_work;
        self.failed.has_put_off |= is_put_off;
        is_put_off.then(|| self.failed.last_round.get(&kind).copied())
    }

    /// For a search for moves, which shares the bound on the work of a pass.
    pub fn count_search(&mut self, kind: u64, work: usize, has_succeeded: bool) {
        self.chooser.work += work;
        if !has_succeeded {
            self.failed.this_round.insert(kind, Obstacle::NotHelpful);
        }
    }

    pub fn try_start(
        &mut self,
        charges: &Charges<'a>,
        (pod, prospect): (&UnboundPod<'a>, &Prospect<'a>),
        need: Option<&BudgetNeed>,
    ) -> Attempt {
        let priority = pod.pod.priority;
        let has_lower =
            self.has_lower_pods(priority) || (need.is_none() && self.lowest_waiting < priority);
        if !has_lower || !self.may_keep_room(pod) {
            return Attempt::Blocked(Obstacle::NotHelpful);
        }
        if self.state.gang_of(pod.key, pod.pod).is_some() {
            let could_evict = self.has_lower_pods(priority) && pod.waiting.preemptor.may_evict;
            return Attempt::Blocked(if could_evict {
                Obstacle::Gang
            } else {
                Obstacle::NotHelpful
            });
        }
        if let Some(obstacle) = self.preemptions.pause_of(pod.pod, self.now.instant) {
            return Attempt::Blocked(obstacle);
        }
        let namespace = need.map(|_| pod.key.namespace());
        let kind = fingerprint((self.bound_pods.kind_of(pod), namespace));
        if let Some(failure) = self.put_off_or_failed(kind) {
            return failure.map_or(Attempt::PutOff, Attempt::Blocked);
        }
        let found = match need {
            Some(need) => self.choose_with_budget(charges, (pod, prospect), need),
            None => self
                .choose(pod, prospect, Scope::Cluster)
                .map(|choice| (choice, Vec::new())),
        };
        match found {
            Ok((choice, for_budget)) => self.start(pod, &choice, &for_budget),
            Err(obstacle) => {
                let replaces_idle_pod = self.bound_pods.replaces_idle_pod(pod.pod);
                let obstacle = if replaces_idle_pod {
                    Obstacle::ReplacesIdlePod
                } else {
                    obstacle
                };
                self.failed.this_round.insert(kind, obstacle);
                Attempt::Blocked(obstacle)
            }
        }
    }

    fn choose(
        &mut self,
        pod: &UnboundPod<'a>,
        prospect: &Prospect<'a>,
        scope: Scope,
    ) -> Result<Choice<'a>, Obstacle> {
        let nodes = (&prospect.nodes.nodes[..], prospect.explanation.is_none());
        self.chooser.choose(&mut self.bound_pods, pod, nodes, scope)
    }

    /// Nobody is evicted for budget unless the pod then has room too. Victims of its own namespace
    /// give it both.
    fn choose_with_budget(
        &mut self,
        charges: &Charges<'a>,
        (pod, prospect): (&UnboundPod<'a>, &Prospect<'a>),
        need: &BudgetNeed,
    ) -> Result<(Choice<'a>, Vec<KeyedPod<'a>>), Obstacle> {
        let namespace = pod.key.namespace();
        let (leaving, freed) = self.leaving(charges, pod);
        let is_enough = |more| need.is_met_by(freed + more);
        if !self.bound_pods.may_preempt(pod) {
            return Err(Obstacle::NotHelpful);
        }
        // This is much cheaper than the search for room, and usually decides.
        self.budget_victims[namespace].add_enough(
            &self.bound_pods,
            pod.pod,
            &mut Vec::new(),
            is_enough,
        )?;
        let own = self.choose(pod, prospect, Scope::Namespace(namespace));
        let mut choice = own.or_else(|_| self.choose(pod, prospect, Scope::Cluster))?;
        self.budget_victims[namespace].add_enough(
            &self.bound_pods,
            pod.pod,
            &mut choice.victims,
            is_enough,
        )?;
        Ok((choice, leaving))
    }

    fn start(
        &mut self,
        pod: &UnboundPod<'a>,
        choice: &Choice<'a>,
        for_budget: &[KeyedPod<'a>],
    ) -> Attempt {
        let Some((nomination, mut room)) = room_for(&mut self.bound_pods, pod, choice, for_budget)
        else {
            return Attempt::Blocked(Obstacle::NotHelpful);
        };
        self.bound_pods.add_coming(&nomination);
        // It keeps the credit for those that it has evicted, and whose room it still counts on.
        let evicted = room.victims.iter().filter(|victim| {
            self.earlier_victims.contains(&victim.uid)
                && !room.is_own_victim(&victim.uid)
                && !self.preemptions.is_untouched(self.state, victim)
        });
        let evicted: Vec<_> = evicted.map(|victim| victim.uid.clone()).collect();
        room.own_victims.extend(evicted);
        // The replacement of a lower pod that ends would take the room, and have to be evicted.
        let mut awaited = room
            .victims
            .iter()
            .filter_map(|victim| self.state.pod(victim));
        let has_lower_rival = self.lowest_waiting < pod.pod.priority
            || awaited.any(|(_, other)| other.priority < pod.pod.priority);
        let fits_now =
            room.victims.is_empty() && PodRequests::of(self.state, pod).fit_on(choice.node);
        if !room.evicts() && (fits_now || !has_lower_rival) {
            return Attempt::HasRoomSoon(nomination);
        }
        self.preemptions.keep(nomination.node, room);
        Attempt::Started
    }
}
