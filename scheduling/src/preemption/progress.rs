//! This file takes each preemption from its start to the removal of its taint.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tranche_api::{
    event::{EventSpec, InvolvedObject},
    text::plural,
};

use super::{
    bound_pods::{BoundPods, PodsOfClaim},
    choice::{Choice, Obstacle, choose, requests_of},
};
use crate::{
    allocator::NodeRoom,
    model::{
        Node, NodeConstraints, Now, ObjectKey, Pod, PodLabels, Preemptor, Toleration, fingerprint,
    },
    state::{ClusterState, PodKind},
};

/// Its value is the preemptor's UID. The prefix keeps Cluster Autoscaler from expecting new nodes
/// to have the taint too.
pub const TAINT: &str = "status-taint.cluster-autoscaler.kubernetes.io/tranche-preemption";

/// How long the watches may take to show a write of ours, and Kubernetes to free a claim.
const LAG: Duration = Duration::from_secs(10);
/// How long a node is kept for a pod that has its room, and that the scheduler does not bind.
const BINDING_TIMEOUT: Duration = Duration::from_secs(30);
/// A pod that has evicted so often and still waits is kept out by something that we cannot see.
const MAX_ROUNDS: u32 = 3;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(300);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// Keeps one pass short, so that it decides from a recent state.
const MAX_STARTS_PER_PASS: usize = 16;

/// The node that is kept for the pod with this UID.
pub fn node_kept_for<'a>(state: &'a ClusterState, uid: &str) -> Option<&'a Node> {
    state
        .nodes()
        .iter()
        .find(|node| node.taint_value(TAINT) == Some(uid))
}

#[derive(Debug)]
pub struct Victim {
    pub key: ObjectKey,
    pub uid: Box<str>,
    pub labels: PodLabels,
    pub event: EventSpec,
}

#[derive(Debug)]
pub struct Preemption {
    pub pod: ObjectKey,
    pub uid: Box<str>,
    pub has_toleration: bool,
    pub node: Arc<str>,
    pub victims: Vec<Victim>,
    pub event: EventSpec,
}

#[derive(Debug)]
pub enum Action {
    /// Give the pod the toleration, taint the node, evict the victims, and call
    /// [`Preemptions::record`].
    Preempt(Preemption),
    /// Remove the taint, if it still has this value.
    RemoveTaint { node: Arc<str>, uid: String },
    /// This is repeated for as long as it is true.
    Report(EventSpec),
}

#[derive(Default)]
struct History {
    rounds: u32,
    /// Until when it starts no preemption, and why.
    pause: Option<(Instant, &'static str)>,
    has_room_since: Option<Instant>,
}

impl History {
    fn give_up_for_now(&mut self, now: Instant) {
        let reason =
            "room was made for it, and it was not bound there; it will try again in five minutes";
        *self = Self {
            pause: Some((now + PAUSE_AFTER_FAILURE, reason)),
            ..Self::default()
        };
    }

    fn reason_to_pause(&self, now: Instant) -> Option<&'static str> {
        self.pause
            .filter(|(end, _)| now < *end)
            .map(|(_, reason)| reason)
    }
}

/// What the leader remembers. All keys are UIDs.
#[derive(Default)]
pub struct Preemptions {
    preemptors: HashMap<Box<str>, History>,
    evicted: HashMap<Box<str>, Instant>,
    /// The preemptor of each node that was just tainted, by the node's name.
    tainted: HashMap<Arc<str>, (Box<str>, Instant)>,
    /// Since when each allocated claim has had no bound pod.
    orphans: HashMap<Box<str>, Instant>,
}

impl Preemptions {
    /// `evicted` is the number of victims that are gone, from the first on.
    pub fn record(
        &mut self,
        preemption: &Preemption,
        evicted: usize,
        is_complete: bool,
        now: Instant,
    ) {
        let victims = preemption.victims.iter().take(evicted);
        self.evicted
            .extend(victims.map(|victim| (victim.uid.clone(), now)));
        self.tainted
            .insert(preemption.node.clone(), (preemption.uid.clone(), now));
        let history = self.preemptors.entry(preemption.uid.clone()).or_default();
        history.rounds += u32::from(evicted > 0);
        history.has_room_since = None;
        if history.rounds >= MAX_ROUNDS {
            history.give_up_for_now(now);
        } else if !is_complete {
            let reason = "the API server has refused an eviction or the taint; it will try again";
            history.pause = Some((now + PAUSE_AFTER_REFUSAL, reason));
        }
    }

    /// If preemption is not enabled, this only removes the taints that are left.
    pub fn step(&mut self, state: &ClusterState, is_enabled: bool, now: Now) -> Vec<Action> {
        let mut waiting: Vec<_> = state
            .waiting_pods()
            .filter(|(_, pod, _)| is_enabled && pod.node.is_none())
            .map(|(key, pod, _)| (key, pod))
            .collect();
        let uids: HashSet<&str> = waiting.iter().map(|(_, pod)| &*pod.uid).collect();
        self.preemptors.retain(|uid, _| uids.contains(&**uid));
        self.evicted.retain(|_, time| now.instant - *time < LAG);
        self.tainted.retain(|node, (uid, time)| {
            let is_seen = state.node(node).and_then(|node| node.taint_value(TAINT)) == Some(uid);
            !is_seen && now.instant - *time < LAG && uids.contains(&**uid)
        });

        let mut actions = Vec::new();
        let mut kept = HashMap::new();
        for node in state.nodes() {
            match node.taint_value(TAINT) {
                Some(uid) if uids.contains(uid) && !kept.contains_key(uid) => {
                    kept.insert(uid.to_owned(), node);
                }
                Some(_) => actions.push(remove_taint(node)),
                None => kept.extend(
                    self.tainted
                        .get(&node.name)
                        .map(|(uid, _)| (uid.to_string(), node)),
                ),
            }
        }
        if waiting.is_empty() {
            return actions;
        }
        let bound = state
            .pods()
            .values()
            .filter(|pod| pod.node.is_some() && !pod.claims.is_empty());
        let lowest = bound.map(|pod| pod.priority).min().unwrap_or(i32::MAX);
        waiting.retain(|(key, pod)| {
            kept.contains_key(&*pod.uid)
                || (pod.priority > lowest && is_turned_down(state, key, pod))
        });
        if waiting.is_empty() {
            return actions;
        }
        waiting.sort_by_key(|(_, pod)| {
            (
                !kept.contains_key(&*pod.uid),
                Reverse(pod.priority),
                pod.created,
            )
        });

        let mut pass = Pass {
            bound_pods: self.bound_pods(state, now),
            state,
            now: now.instant,
            actions,
            busy_nodes: Vec::new(),
            obstacles: HashMap::new(),
            starts: 0,
        };
        for (key, pod) in waiting {
            let history = self.preemptors.entry(pod.uid.clone()).or_default();
            match kept.get(&*pod.uid) {
                Some(node) => pass.continue_preemption(key, pod, node, history),
                None if pass.starts < MAX_STARTS_PER_PASS => pass.start(key, pod, history),
                None => {}
            }
        }
        pass.actions
    }

    fn bound_pods<'a>(&mut self, state: &'a ClusterState, now: Now) -> BoundPods<'a> {
        let mut bound_pods =
            BoundPods::new(state, now.timestamp, |uid| self.evicted.contains_key(uid));
        let in_use: HashSet<_> = state
            .pods()
            .iter()
            .filter(|(_, pod)| pod.node.is_some())
            .flat_map(|(key, pod)| state.existing_claims(key, pod))
            .map(std::ptr::from_ref)
            .collect();
        let earlier = std::mem::take(&mut self.orphans);
        for claim in state.claims().values() {
            if claim.is_allocated() && !in_use.contains(&std::ptr::from_ref(claim)) {
                let since = earlier.get(&claim.uid).copied().unwrap_or(now.instant);
                self.orphans.insert(claim.uid.clone(), since);
                if now.instant - since < LAG {
                    bound_pods.add_leaving_claim(claim);
                }
            }
        }
        bound_pods
    }
}

/// A pod that a budget or a gate holds back has not been tried, or lacks a claim.
fn is_turned_down(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> bool {
    let may_preempt = pod.waiting.as_ref().is_some_and(|waiting| {
        waiting.unschedulable
            && !waiting.gated
            && !waiting.held_by_others
            && waiting.preemptor != Preemptor::Never
    });
    may_preempt
        && state
            .pod_claims(key, pod)
            .specs_without_claim()
            .next()
            .is_none()
}

fn remove_taint(node: &Node) -> Action {
    Action::RemoveTaint {
        node: node.name.clone(),
        uid: node.taint_value(TAINT).unwrap_or_default().into(),
    }
}

fn toleration(value: Option<&str>) -> Toleration {
    Toleration {
        key: TAINT.into(),
        value: value.map(Into::into),
        effect: "NoSchedule".into(),
    }
}

fn subject(key: &ObjectKey, pod: &Pod) -> InvolvedObject {
    InvolvedObject::pod(key.namespace(), key.name(), &pod.uid)
}

struct Pass<'a> {
    state: &'a ClusterState,
    bound_pods: BoundPods<'a>,
    now: Instant,
    actions: Vec<Action>,
    /// The nodes that have a preemptor, as they will be once it is bound.
    busy_nodes: Vec<NodeRoom>,
    /// The replicas of a workload meet the same obstacle, which is worked out once.
    obstacles: HashMap<u64, Obstacle>,
    starts: usize,
}

impl<'a> Pass<'a> {
    fn continue_preemption(
        &mut self,
        key: &ObjectKey,
        pod: &'a Pod,
        node: &'a Node,
        history: &mut History,
    ) {
        let mut room = self.bound_pods.without_terminating(node, pod);
        // A claim is allocated just before its pod is bound.
        let is_allocated = self.state.pod_claims(key, pod).open.is_empty();
        if is_allocated
            || requests_of(self.state, key, pod).is_some_and(|requests| room.try_place(&requests))
        {
            if requests_of(self.state, key, pod).is_some_and(|requests| !requests.fit_on(node)) {
                history.has_room_since = None;
            }
            if self.now - *history.has_room_since.get_or_insert(self.now) > BINDING_TIMEOUT {
                history.give_up_for_now(self.now);
                self.actions.push(remove_taint(node));
            }
            return self.busy_nodes.push(room);
        }
        // An earlier leader did not finish the evictions, or another pod has taken the room.
        let choice = choose(self.state, &self.bound_pods, (key, pod), Some(node));
        match choice
            .ok()
            .filter(|_| history.reason_to_pause(self.now).is_none())
        {
            Some(choice) => self.preempt(key, pod, choice),
            None if node.taint_value(TAINT).is_some() => self.actions.push(remove_taint(node)),
            None => {}
        }
    }

    fn start(&mut self, key: &ObjectKey, pod: &'a Pod, history: &History) {
        let (Some(requests), Some(waiting)) = (requests_of(self.state, key, pod), &pod.waiting)
        else {
            return;
        };
        if let Some(reason) = history.reason_to_pause(self.now) {
            return self.report_obstacle(key, pod, reason.into());
        }
        // Another pod's victims may leave enough room for this one too.
        let mut node_constraints: NodeConstraints = waiting.node_constraints.clone();
        node_constraints.tolerations.push(toleration(None));
        if self
            .busy_nodes
            .iter_mut()
            .any(|room| room.node().satisfies(&node_constraints) && room.try_place(&requests))
        {
            return;
        }
        let kind = PodKind::of(pod, waiting, &self.state.pod_claims(key, pod));
        let kind = fingerprint((kind, pod.priority, waiting.preemptor));
        let outcome = match self.obstacles.get(&kind) {
            Some(obstacle) => Err(*obstacle),
            None => choose(self.state, &self.bound_pods, (key, pod), None),
        };
        let obstacle = match outcome {
            Ok(choice) if self.needs_taint(pod, &choice) => {
                return self.preempt(key, pod, choice);
            }
            Ok(_) => Obstacle::NotHelpful,
            Err(obstacle) => obstacle,
        };
        self.obstacles.insert(kind, obstacle);
        if obstacle != Obstacle::NotHelpful {
            self.report_obstacle(key, pod, obstacle.to_string());
        }
    }

    /// A node serves one preemptor at a time. The room of a pod that ends anyway is kept only if
    /// that pod has a lower priority, because its replacement would then have to be evicted.
    fn needs_taint(&self, pod: &Pod, choice: &Choice) -> bool {
        let leaving = self
            .bound_pods
            .on(choice.node)
            .iter()
            .filter(|tenant| tenant.is_leaving_for(pod));
        let lower_is_leaving = leaving
            .flat_map(|tenant| &tenant.pods)
            .any(|(_, other)| other.priority < pod.priority);
        let is_busy = choice.node.taint_value(TAINT).is_some()
            || self
                .busy_nodes
                .iter()
                .any(|room| room.node().name == choice.node.name);
        !is_busy && (lower_is_leaving || !choice.victims.is_empty())
    }

    fn report_obstacle(&mut self, key: &ObjectKey, pod: &Pod, message: String) {
        self.actions.push(Action::Report(EventSpec::warning(
            subject(key, pod),
            "GpuPreemptionBlocked",
            message,
        )));
    }

    fn preempt(&mut self, key: &ObjectKey, pod: &'a Pod, choice: Choice) {
        let node = &choice.node.name;
        let mut room = self.bound_pods.without_terminating(choice.node, pod);
        let is_victim = |tenant: &&PodsOfClaim| {
            tenant
                .to_evict
                .iter()
                .any(|(key, _)| choice.victims.iter().any(|(victim, _)| victim == *key))
        };
        for tenant in self.bound_pods.on(choice.node).iter().filter(is_victim) {
            tenant.remove_from(&mut room);
        }
        if let Some(requests) = requests_of(self.state, key, pod) {
            room.try_place(&requests);
        }
        self.busy_nodes.push(room);
        self.starts += 1;

        let mut victims = Vec::new();
        for (victim_key, victim) in choice.victims {
            self.bound_pods.count_eviction(&victim_key, &victim.labels);
            // The victim's owner may not be allowed to see the other namespace.
            let preemptor = if victim_key.namespace() == key.namespace() {
                key.name()
            } else {
                &pod.uid
            };
            let message = format!(
                "it has priority {}, and was evicted from {node} to make room for the pod {preemptor}, which has priority {}",
                victim.priority, pod.priority
            );
            victims.push(Victim {
                event: EventSpec::warning(subject(&victim_key, &victim), "GpuPreempted", message),
                key: victim_key,
                uid: victim.uid,
                labels: victim.labels,
            });
        }
        let message = match victims.len() {
            0 => format!("{node} is kept for it while a pod of lower priority ends"),
            count => format!(
                "it evicts {} of lower priority from {node}, which is kept for it",
                plural(count, "pod")
            ),
        };
        let own_toleration = toleration(Some(&pod.uid));
        self.actions.push(Action::Preempt(Preemption {
            pod: key.clone(),
            uid: pod.uid.clone(),
            has_toleration: pod.waiting.as_ref().is_some_and(|waiting| {
                waiting
                    .node_constraints
                    .tolerations
                    .contains(&own_toleration)
            }),
            node: node.clone(),
            victims,
            event: EventSpec::normal(subject(key, pod), "GpuPreempting", message),
        }));
    }
}
