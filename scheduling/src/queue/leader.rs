//! This file makes one pass over the queue, and holds what the leader remembers between passes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    iter,
};

use tranche_api::kept_room::KeptRoom;

use super::{
    budget_turns::BudgetTurns,
    expected_nodes::ExpectedNodes,
    pass::{Budgets, MAX_NOMINATIONS, NamespaceBudget, Pass},
    preempting::{FailedSearches, MAX_WORK, Preempting},
    prospects::Prospects,
    settings::Settings,
    verdict::{Outcome, Verdicts},
};
use crate::{
    autoscaling::{NodeTypes, StandIn, stand_ins},
    budget::Charges,
    consolidation::{Destinations, MoveSearch, Rules},
    model::{Now, ObjectKey, read_ahead, touch_waiting_pod},
    placement::{
        Planner,
        release::{self, GatedPods},
    },
    preemption::{self, BoundPods, Preemptions},
    state::{ClusterState, UnboundPod},
};

/// What one pass has decided.
#[derive(Default)]
pub struct Decisions {
    pub verdicts: Verdicts,
    /// The pods that lack a claim which the webhook would admit now.
    pub may_create_claims: BTreeSet<ObjectKey>,
    /// These have to be carried out before [`Queue::release_due`] is called.
    pub placement: Vec<release::Action>,
    pub preemption: Vec<preemption::Action>,
    /// The claims whose budget is needed, with their UIDs. Each is to be deleted if it is still
    /// unallocated.
    pub claims_to_take_back: Vec<(ObjectKey, Box<str>)>,
    pub stand_ins: BTreeMap<String, StandIn>,
}

pub struct Queue {
    pub gated_pods: GatedPods,
    pub preemptions: Preemptions,
    destinations: Destinations,
    settings: Settings,
    is_preview: bool,
    /// `None` until a pod needs it.
    planner: Option<Planner>,
    failed_searches: FailedSearches,
    last_node_version: u64,
}

impl Queue {
    pub fn new(settings: Settings) -> Self {
        Self {
            gated_pods: GatedPods::default(),
            preemptions: Preemptions::default(),
            destinations: Destinations::default(),
            settings,
            is_preview: false,
            planner: None,
            failed_searches: FailedSearches::default(),
            last_node_version: u64::MAX,
        }
    }

    /// The verdicts that a leader would arrive at, however many passes that took it.
    pub fn preview(
        state: &ClusterState,
        node_types: Option<&NodeTypes>,
        settings: Settings,
        now: Now,
    ) -> Verdicts {
        let mut queue = Self::new(Settings {
            max_stand_ins: 0,
            ..settings
        });
        queue.is_preview = true;
        queue.step(state, node_types, now).verdicts
    }

    /// `node_types` is `None` if nothing is known of an autoscaler.
    pub fn step(
        &mut self,
        state: &ClusterState,
        node_types: Option<&NodeTypes>,
        now: Now,
    ) -> Decisions {
        let mut bound_pods = BoundPods::new(state, now.timestamp, self.settings.max_grace_seconds);
        let is_enabled = |room: &KeptRoom| match room.moves.is_empty() {
            true => self.settings.may_preempt,
            false => self.settings.may_move,
        };
        self.preemptions
            .start_pass(&mut bound_pods, is_enabled, now);
        self.destinations
            .start_pass(state, &mut self.preemptions, now);
        let charges = Charges::new(state);
        let mut prospects = Prospects::new(state, node_types);
        let (pods, budgets) = self.line_up(&charges, &mut prospects, now);
        let mut decisions = Decisions::default();
        if !pods.is_empty() {
            let pass = self.start_pass((charges, prospects, budgets), bound_pods, &pods, now);
            let last_node_version;
            (decisions, last_node_version) = run(pass, &pods);
            self.last_node_version = last_node_version;
        }
        self.failed_searches.finish_pass();
        self.destinations
            .finish_pass(state, &mut self.preemptions, now);
        decisions.preemption = self.preemptions.finish_pass(state, now);
        decisions
    }

    /// The placements of the last step have to be in the state by now.
    pub fn release_due(&mut self, state: &ClusterState, now: Now) -> Vec<release::Action> {
        self.gated_pods
            .release_due(state, self.settings.default_gpu_strategy, now)
    }

    /// The unbound pods in the order of the queue, and the budgets of their namespaces. Each budget is
    /// handed out while its pods are still in the processor's cache.
    fn line_up<'a>(
        &self,
        charges: &Charges<'a>,
        prospects: &mut Prospects<'a>,
        now: Now,
    ) -> (Vec<UnboundPod<'a>>, Budgets<'a>) {
        let state = charges.state;
        let stage_of = |pod: &UnboundPod| self.preemptions.stage_of(state, pod.pod);
        let mut pods = Vec::with_capacity(state.pods().waiting_count());
        let mut budgets = Budgets::new();
        let mut unbound = state.unbound_pods().peekable();
        while let Some(first) = unbound.peek() {
            let (namespace, start) = (first.key.namespace(), pods.len());
            pods.extend(iter::from_fn(|| {
                unbound.next_if(|pod| pod.key.namespace() == namespace)
            }));
            if state.has_budget(namespace) {
                let turns = BudgetTurns::new(
                    (charges, prospects),
                    namespace,
                    &pods[start..],
                    stage_of,
                    now.timestamp,
                );
                budgets.insert(namespace, NamespaceBudget::new(turns));
            }
        }
        pods.sort_by_cached_key(|pod| (Reverse(pod.pod.priority), stage_of(pod), pod.pod.created));
        (pods, budgets)
    }

    fn start_pass<'a>(
        &mut self,
        (charges, prospects, budgets): (Charges<'a>, Prospects<'a>, Budgets<'a>),
        mut bound_pods: BoundPods<'a>,
        pods: &'a [UnboundPod<'a>],
        now: Now,
    ) -> Pass<'a, '_> {
        let state = charges.state;
        let mut nodes = ExpectedNodes::new(state, self.last_node_version);
        for (node, room) in self.preemptions.rooms() {
            let is_being_freed = room.victims.is_empty()
                || room
                    .victims
                    .iter()
                    .any(|victim| state.pod(victim).is_none());
            if now.timestamp <= room.until.0 && (room.needs_free_room || is_being_freed) {
                nodes.close(node, &room.gpus);
            }
        }
        for destination in self.destinations.promised(state) {
            nodes.add(&destination);
            bound_pods.add_coming(&destination);
        }
        let rules = Rules {
            default_strategy: self.settings.default_strategy,
            max_grace_seconds: self.settings.max_grace_seconds,
            now: now.timestamp,
        };
        let (max_work, nominations_left) = match self.is_preview {
            true => (usize::MAX, usize::MAX),
            false => (MAX_WORK, MAX_NOMINATIONS),
        };
        let memory = (&mut self.preemptions, &mut self.failed_searches);
        Pass {
            state,
            now,
            settings: self.settings,
            is_preview: self.is_preview,
            charges,
            prospects,
            nodes,
            budgets,
            preempting: Preempting::new((state, now), bound_pods, memory, pods, max_work),
            destinations: &mut self.destinations,
            move_search: MoveSearch::new(state, rules),
            planner: &mut self.planner,
            queue: pods,
            waiting: None,
            gated_pods: &mut self.gated_pods,
            placement: Vec::new(),
            may_create_claims: BTreeSet::new(),
            nominations_left,
            counted_claims: HashSet::new(),
            over_budget: HashMap::new(),
        }
    }
}

/// Also returns the last version that a changed node was given.
fn run<'a>(mut pass: Pass<'a, '_>, pods: &[UnboundPod<'a>]) -> (Decisions, u64) {
    let mut verdicts = Verdicts::with_capacity(pods.len());
    let mut needing_nodes = Vec::new();
    for pod in read_ahead(pods.iter(), |pod| touch_waiting_pod(pod.key, pod.pod)) {
        let verdict = pass.decide(pod);
        if matches!(verdict.outcome, Outcome::NeedsNode)
            && pod.is_turned_down()
            && pod.claims.tied_to.is_none()
        {
            needing_nodes.push(pod);
        }
        verdicts.insert(pod.key.clone(), verdict);
    }
    let at_most = pass.settings.max_stand_ins;
    let new_nodes = pass
        .prospects
        .new_nodes
        .as_ref()
        .filter(|_| at_most > 0 && !needing_nodes.is_empty());
    let to_take_back = pass
        .budgets
        .values()
        .flat_map(|budget| &budget.turns.to_take_back);
    let decisions = Decisions {
        verdicts,
        may_create_claims: pass.may_create_claims,
        placement: pass.placement,
        preemption: Vec::new(),
        claims_to_take_back: to_take_back
            .map(|(key, claim)| ((*key).clone(), claim.uid.clone()))
            .collect(),
        stand_ins: new_nodes
            .map(|new_nodes| {
                stand_ins(
                    pass.state,
                    (&needing_nodes, &pass.nodes.nodes),
                    new_nodes,
                    at_most,
                    pass.now.timestamp,
                )
            })
            .unwrap_or_default(),
    };
    (decisions, pass.nodes.last_version)
}
