//! This file gives one pod after the other its verdict.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::{
    budget_turns::{BudgetTurns, Turn},
    expected_nodes::ExpectedNodes,
    preempting::{Attempt, BudgetNeed, Preempting},
    prospects::{Chance, Prospect, Prospects},
    settings::Settings,
    verdict::{Outcome, Verdict},
};
use crate::{
    allocator::PodRequests,
    budget::{BudgetExceeded, Charge, Charges},
    consolidation::{Destinations, MoveSearch},
    explain::{Explanation, Reason},
    model::{Now, ObjectKey, Strategy},
    placement::{
        PendingPod, Planner, WaitingPods,
        release::{self, GatedPods},
    },
    preemption::{Obstacle, Progress},
    state::{ClusterState, Nomination, UnboundPod},
};

/// Choosing a node takes up to a millisecond. The rest of a burst waits for the next pass.
pub const MAX_NOMINATIONS: usize = 100;

/// Keeps many preemptors and many waiting pods from multiplying.
const MAX_KEPT_ROOMS_TRIED: usize = 4;

/// One namespace's budget during a pass.
pub struct NamespaceBudget<'a> {
    pub turns: BudgetTurns<'a>,
    /// What the pods so far will get from pods that end.
    promised: Charge,
    /// The priority of the first pod that waits with no such promise. It would get what a lower pod
    /// frees.
    first_unserved: Option<i32>,
}

impl<'a> NamespaceBudget<'a> {
    pub fn new(turns: BudgetTurns<'a>) -> Self {
        Self {
            turns,
            promised: Charge::default(),
            first_unserved: None,
        }
    }
}

pub type Budgets<'a> = HashMap<&'a str, NamespaceBudget<'a>>;

pub struct Pass<'a, 'q> {
    pub state: &'a ClusterState,
    pub now: Now,
    pub settings: Settings,
    /// Whether pods are taken as the scheduler will leave them, although it has not tried them yet.
    pub is_preview: bool,
    pub charges: Charges<'a>,
    pub prospects: Prospects<'a>,
    pub nodes: ExpectedNodes<'a>,
    pub budgets: Budgets<'a>,
    pub preempting: Preempting<'a, 'q>,
    pub destinations: &'q mut Destinations,
    pub move_search: MoveSearch<'a>,
    pub planner: &'q mut Option<Planner>,
    pub queue: &'a [UnboundPod<'a>],
    /// Those of them that want room. It is `None` until a pod is nominated.
    pub waiting: Option<WaitingPods<'a>>,
    pub gated_pods: &'q mut GatedPods,
    pub placement: Vec<release::Action>,
    pub may_create_claims: BTreeSet<ObjectKey>,
    pub nominations_left: usize,
    /// Pods that share a claim need its GPUs once.
    pub counted_claims: HashSet<ObjectKey>,
    pub over_budget: HashMap<BudgetExceeded, Arc<Explanation>>,
}

impl<'a> Pass<'a, '_> {
    pub fn decide(&mut self, pod: &UnboundPod<'a>) -> Verdict {
        self.preempting.start_turn(pod);
        let prospect = self.prospects.of(pod);
        let budget = self.budgets.get(pod.key.namespace());
        let turn = budget.map_or(Turn::Granted, |budget| {
            budget.turns.turn_of(pod.key).clone()
        });
        let is_ours = pod
            .claims
            .specs()
            .any(|spec| self.state.uses_our_classes(spec));
        let mut verdict = match &turn {
            Turn::TooBig => Verdict::new(Outcome::NeverRuns, prospect.explanation.clone()),
            Turn::Waits { exceeded, ahead } => {
                self.held_by_budget((pod, &prospect), exceeded, *ahead)
            }
            Turn::Next(exceeded) if self.preempting.preemptions.room_of(pod.pod).is_none() => {
                Verdict::new(Outcome::HeldByBudget, Some(self.explain_budget(exceeded)))
            }
            _ if is_ours || self.preempting.preemptions.room_of(pod.pod).is_some() => {
                self.find_room(pod, &prospect)
            }
            _ if prospect.explanation.is_some() => {
                Verdict::new(Outcome::NeverRuns, prospect.explanation.clone())
            }
            _ => Verdict::new(Outcome::Undecided, None),
        };
        if is_ours && pod.lacks_claim() && matches!(turn, Turn::Granted) {
            self.may_create_claims.insert(pod.key.clone());
        }
        verdict.obstacle = verdict
            .obstacle
            .filter(|obstacle| *obstacle != Obstacle::NotHelpful);
        if self.gated_pods.is_undecided(pod) && !self.keeps_gate(pod, &prospect, &verdict) {
            if self.has_preferences(pod)
                && !pod.waiting.held_by_others
                && matches!(verdict.outcome, Outcome::GoesTo(_))
            {
                self.gated_pods
                    .let_take_turns(pod.key, pod.pod, self.now.instant);
            } else {
                self.gated_pods.decide(pod.key, pod.pod);
            }
            if self.takes_advice(pod)
                && matches!(verdict.outcome, Outcome::NeedsNode | Outcome::NeverRuns)
            {
                self.placement
                    .push(release::Action::Count(release::Outcome::NoFit));
            }
        }
        verdict
    }

    /// The scheduler cannot try a pod that lacks a claim, so its gate delays nothing until then.
    fn keeps_gate(&self, pod: &UnboundPod, prospect: &Prospect, verdict: &Verdict) -> bool {
        if pod.lacks_claim() {
            return prospect.chance == Chance::MayRun
                || !pod.pod.is_stuck(true, self.now.timestamp);
        }
        match verdict.outcome {
            Outcome::HeldByBudget => true,
            Outcome::Undecided => {
                self.nominations_left == 0 || self.destinations.is_replacement(pod)
            }
            _ => false,
        }
    }

    fn strategy(&self, pod: &UnboundPod) -> Strategy {
        pod.waiting
            .strategy
            .unwrap_or(self.settings.default_strategy)
    }

    /// Another gate may hold a pod for hours, and room cannot be reserved for that long.
    pub(super) fn takes_advice(&self, pod: &UnboundPod) -> bool {
        !pod.lacks_claim()
            && !pod.waiting.held_by_others
            && pod.claims.tied_to.is_none()
            && self.strategy(pod) != Strategy::Off
            && !self.has_preferences(pod)
    }

    fn has_preferences(&self, pod: &UnboundPod) -> bool {
        self.state
            .preferences_matter(&pod.waiting.preferences, &pod.waiting.node_constraints)
    }

    fn explain_budget(&mut self, exceeded: &BudgetExceeded) -> Arc<Explanation> {
        let entry = self.over_budget.entry(exceeded.clone()).or_insert_with(|| {
            let remedy = "ask for less, end another GPU pod here, or raise the quota";
            let explanation = Explanation::new(Reason::OverBudget, exceeded.to_string(), remedy);
            Arc::new(Explanation {
                memory: exceeded.asked.memory,
                ..explanation
            })
        });
        entry.clone()
    }

    fn held_by_budget(
        &mut self,
        (pod, prospect): (&UnboundPod<'a>, &Prospect<'a>),
        exceeded: &BudgetExceeded,
        ahead: Option<Charge>,
    ) -> Verdict {
        let mut verdict = Verdict::new(Outcome::HeldByBudget, Some(self.explain_budget(exceeded)));
        let namespace = pod.key.namespace();
        let priority = pod.pod.priority;
        let (Some(ahead), Some(budget)) = (
            ahead.filter(|_| self.settings.may_preempt),
            self.budgets.get(namespace),
        ) else {
            self.preempting.give_up_room(pod);
            return verdict;
        };
        if !self.preempting.has_lower_pods(priority)
            && self.preempting.preemptions.room_of(pod.pod).is_none()
        {
            return verdict;
        }
        let limits = budget.turns.limits.clone();
        let need = BudgetNeed {
            limits: &limits,
            ahead: ahead + budget.promised,
            asked: exceeded.asked,
        };
        let is_next = budget.first_unserved.is_none_or(|first| first == priority);

        if self.is_preempting_for_nothing(pod, prospect)
            && self
                .preempting
                .gets_budget_without_victims(&self.charges, pod, &need)
        {
            self.preempting.give_up_room(pod);
        }
        let mut is_served = is_next && self.preempting.gets_budget(&self.charges, pod, &need);
        let had_room = self.preempting.preemptions.room_of(pod.pod).is_some();
        // Without new room in place of one that is lost, the budget of its victims would go to another.
        let can_wait = (is_served || self.preempting.waits_for_stuck_victim(pod))
            && (self.carry_on(pod, &mut verdict) || !had_room);
        if !can_wait {
            self.preempting.give_up_room(pod);
        }
        // The victims that it has just spared free nothing.
        if had_room && self.preempting.preemptions.room_of(pod.pod).is_none() {
            is_served = is_served && self.preempting.gets_budget(&self.charges, pod, &need);
        }
        if !can_wait && is_next {
            match self
                .preempting
                .try_start(&self.charges, (pod, prospect), Some(&need))
            {
                Attempt::Started => {
                    verdict.outcome = self.preempts(pod);
                    is_served = true;
                }
                Attempt::Blocked(obstacle) => verdict.obstacle = Some(obstacle),
                Attempt::HasRoomSoon(_) | Attempt::PutOff => {}
            }
        }
        self.budgets
            .entry(namespace)
            .and_modify(|budget| match is_served {
                true => budget.promised = budget.promised + exceeded.asked,
                false => budget.first_unserved = budget.first_unserved.or(Some(priority)),
            });
        verdict
    }

    fn find_room(&mut self, pod: &UnboundPod<'a>, prospect: &Prospect<'a>) -> Verdict {
        let mut verdict = Verdict::new(Outcome::NeedsNode, prospect.explanation.clone());
        if self.is_preempting_for_nothing(pod, prospect) {
            self.preempting.give_up_room(pod);
        }
        if self.carry_on(pod, &mut verdict) {
            return verdict;
        }
        let mut claims = pod
            .claims
            .open
            .iter()
            .filter_map(|(_, claim)| claim.as_ref());
        let is_first_user = claims
            .all(|(key, claim)| claim.owner.is_some() || self.counted_claims.insert(key.clone()));
        if prospect.chance != Chance::MayRun {
            verdict.outcome = Outcome::NeverRuns;
        } else if let Some(outcome) = self.place(pod, prospect, is_first_user) {
            verdict.outcome = outcome;
        } else if !is_first_user {
            verdict.outcome = Outcome::Undecided;
        } else {
            verdict.explanation = verdict.explanation.or_else(|| self.explain_kept_room(pod));
            let is_blocked = pod.is_turned_down() || self.is_preview;
            if self.settings.may_move
                && is_blocked
                && let Some(outcome) = self.try_moves(pod, prospect)
            {
                verdict.outcome = outcome;
            } else if self.settings.may_preempt && is_blocked {
                let attempt = self
                    .preempting
                    .try_start(&self.charges, (pod, prospect), None);
                match attempt {
                    Attempt::Started => verdict.outcome = self.preempts(pod),
                    Attempt::HasRoomSoon(nomination) => {
                        verdict.outcome = Outcome::GoesTo(Box::new(nomination))
                    }
                    Attempt::Blocked(obstacle) => verdict.obstacle = Some(obstacle),
                    Attempt::PutOff => verdict.outcome = Outcome::Undecided,
                }
            }
        }
        verdict
    }

    /// Whether room has come free elsewhere before anyone was evicted for the pod.
    fn is_preempting_for_nothing(&mut self, pod: &UnboundPod, prospect: &Prospect) -> bool {
        let preemptions = &self.preempting.preemptions;
        preemptions
            .room_of(pod.pod)
            .is_some_and(|(_, room)| preemptions.is_yet_to_evict(self.state, room))
            && prospect.explanation.is_none()
            && self.nodes.first_fit(pod, &prospect.nodes).is_some()
    }

    /// Returns false if no preemption is under way for the pod.
    fn carry_on(&mut self, pod: &UnboundPod<'a>, verdict: &mut Verdict) -> bool {
        let Preempting {
            preemptions,
            bound_pods,
            ..
        } = &mut self.preempting;
        let progress = preemptions.carry_on(bound_pods, pod, self.now);
        if preemptions.room_of(pod.pod).is_none() {
            self.preempting.give_up_room(pod);
        }
        match progress {
            Progress::UnderWay(nomination) => {
                nomination
                    .iter()
                    .for_each(|nomination| self.preempting.bound_pods.add_coming(nomination));
                verdict.outcome = self.preempts(pod);
            }
            Progress::Blocked(obstacle) => verdict.obstacle = Some(obstacle),
            Progress::Lost => return false,
        }
        true
    }

    fn preempts(&self, pod: &UnboundPod) -> Outcome {
        match self.preempting.preemptions.room_of(pod.pod) {
            Some((node, room)) => Outcome::Preempts(node.clone(), Box::new(room.clone())),
            None => Outcome::Undecided,
        }
    }

    /// Returns `None` if no node has room for the pod beside those that are ahead of it.
    fn place(
        &mut self,
        pod: &UnboundPod<'a>,
        prospect: &Prospect<'a>,
        takes_room: bool,
    ) -> Option<Outcome> {
        if let Some(outcome) = self.place_replacement(pod) {
            return Some(outcome);
        }
        let is_full = prospect.explanation.is_some();
        let earlier = self.state.nominations().get(pod.key);
        let nomination =
            if let Some(earlier) = earlier.filter(|_| !(is_full && pod.waiting.unschedulable)) {
                earlier.clone()
            } else if is_full {
                return None;
            } else if self.gated_pods.is_undecided(pod) && self.takes_advice(pod) {
                if self.nominations_left == 0 {
                    return Some(Outcome::Undecided);
                }
                self.nominate(pod)?
            } else {
                let nomination = self.nodes.first_fit(pod, &prospect.nodes)?;
                // The scheduler is about to try it again.
                if pod.is_turned_down() && takes_room {
                    self.nodes.add(&nomination);
                }
                nomination
            };
        if !pod.lacks_claim() && !pod.waiting.held_by_others && takes_room {
            self.preempting.bound_pods.add_coming(&nomination);
        }
        Some(Outcome::GoesTo(Box::new(nomination)))
    }

    fn nominate(&mut self, pod: &UnboundPod<'a>) -> Option<Nomination> {
        self.nominations_left -= 1;
        let pending = PendingPod {
            specs: pod
                .claims
                .specs()
                .filter(|spec| self.state.uses_our_classes(spec))
                .collect(),
            resources: pod.pod.resources,
            node_constraints: &pod.node_constraints,
            strategy: self.strategy(pod),
            gpu_strategy: pod
                .waiting
                .gpu_strategy
                .or(Some(self.settings.default_gpu_strategy)),
            owner: pod.pod.owner,
        };
        let planner = self.planner.get_or_insert_with(|| {
            Planner::for_bound_pods(self.state, self.settings.has_free_gpu_taint)
        });
        planner.learn(&pending.specs, pending.resources);
        let waiting = self
            .waiting
            .get_or_insert_with(|| WaitingPods::new(self.state, self.queue, self.now.timestamp));
        let mut nomination =
            planner.nominate_among(self.state, &self.nodes.nodes, &pending, waiting)?;
        waiting.remove(pod);
        nomination.chosen_at = Some(self.now.instant);
        self.nodes.add(&nomination);
        self.placement.push(release::Action::Reserve {
            pod: pod.key.clone(),
            nomination: nomination.clone(),
        });
        Some(nomination)
    }

    fn explain_kept_room(&self, pod: &UnboundPod<'a>) -> Option<Arc<Explanation>> {
        let requests = PodRequests::of(self.state, pod);
        let nodes = self
            .preempting
            .preemptions
            .rooms()
            .filter_map(|(name, _)| self.state.node(name));
        let node = nodes
            .take(MAX_KEPT_ROOMS_TRIED)
            .find(|node| node.satisfies(&pod.node_constraints) && requests.fit_on(node))?;
        let message = format!(
            "the room that {} has is kept for a pod that is ahead in the queue",
            node.name
        );
        Some(Arc::new(Explanation::new(
            Reason::Full,
            message,
            "wait for that pod to start, or add a GPU",
        )))
    }
}
