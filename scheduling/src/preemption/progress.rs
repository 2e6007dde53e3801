//! This file takes each preemption from the choice of its victims to the removal of its record.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::SignedDuration;
use tranche_api::kept_room::{KeptRoom, Move, PodReference};

use super::{
    bound_pods::{BoundPods, KeyedPod, OVERDUE},
    choice::Obstacle,
    evictions::Preemption,
    reclaims,
    room::{BINDING_TIMEOUT, in_whole_seconds},
    stage::Stage,
};
use crate::{
    allocator::PodRequests,
    model::{Node, Now, OLD_TAINT, ObjectKey, Pod},
    placement::nomination_for,
    state::{ClusterState, Nomination, UnboundPod},
};

/// The pauses before each change of the [`crate::model::WAKE_LABEL`]. The last is repeated. It outlasts the scheduler's
/// longest back-off, so that the preemptor is then tried before its rivals.
const WAKE_PAUSES: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(3),
    Duration::from_secs(11),
];

/// How long the watches may take to show an eviction.
const LAG: Duration = Duration::from_secs(10);
/// How long after its claim's allocation a pod may show as bound.
const BINDING_LAG: Duration = Duration::from_secs(2);
/// How long a room stays closed before anyone is evicted. A replica that has not seen the record yet
/// can let a rival in, and the leader then needs time to see that rival's claim.
const RIVALS_LAG: Duration = Duration::from_secs(4);
/// A write whose effect has not been seen after this long is made again.
const REPEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A pod that has evicted so often and still waits is kept out by something that we cannot see.
const MAX_ROUNDS: u32 = 3;
/// This doubles with each failure.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(300);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Action {
    /// Write this annotation of the node, or remove it.
    Annotate {
        node: Arc<str>,
        key: String,
        text: Option<String>,
    },
    /// Write the pod's [`crate::model::MOVED_FROM_ANNOTATION`].
    MarkMoved {
        pod: ObjectKey,
        from: String,
    },
    /// Evict all the victims or none, and call [`Preemptions::record`].
    Evict(Preemption),
    /// Write the pod's nominated node, so that the scheduler tries its own room first.
    Nominate {
        pod: ObjectKey,
        node: Arc<str>,
    },
    /// Set or remove the node's [`crate::model::WAKE_LABEL`].
    Wake {
        node: Arc<str>,
        is_set: bool,
    },
    RemoveOldTaint(Arc<str>),
}

/// How a preemption stands.
pub enum Progress {
    /// With what the pod is going to take.
    UnderWay(Option<Nomination>),
    Blocked(Obstacle),
    /// Its room has gone to a pod of higher priority, or is no longer there.
    Lost,
}

/// The parts of a record by which the webhook keeps rivals out.
#[derive(PartialEq)]
struct Closed {
    node: Arc<str>,
    gpus: Vec<String>,
    needs_free_room: bool,
}

#[derive(Default)]
struct History {
    rounds: u32,
    failures: u32,
    /// Until when it starts no preemption, and why.
    pause: Option<(Instant, Obstacle)>,
    /// While its room is free: how often the scheduler was woken for it, and since when it was not.
    wakes: Option<(usize, Instant)>,
    /// Since when it has not fitted into its room.
    crowded_since: Option<Instant>,
    /// What its record closes, and since when.
    closed: Option<(Closed, Instant)>,
}

impl History {
    /// A pod that has slipped into the room shows as a claim first, and can be a victim only once it
    /// shows as bound. A search before that would leave the room, and those evicted for it, behind.
    fn may_wait_for_intruder(&mut self, is_crowded: bool, now: Instant) -> bool {
        let since = self.crowded_since.unwrap_or(now);
        let may_wait = is_crowded && now - since < BINDING_LAG;
        self.crowded_since = may_wait.then_some(since);
        may_wait
    }

    /// For how long the node has shown a record that closes this room.
    fn time_closed(&mut self, node: &Node, room: &KeptRoom, now: Instant) -> Duration {
        let closed_by = |room: &KeptRoom| Closed {
            node: node.name.clone(),
            gpus: room.gpus.clone(),
            needs_free_room: room.needs_free_room,
        };
        let wanted = closed_by(room);
        let mut records = node.kept_rooms().iter();
        let is_shown = records.any(|record| record.pod == room.pod && closed_by(record) == wanted);
        let earlier = self.closed.take().filter(|(closed, _)| *closed == wanted);
        let since = earlier.filter(|_| is_shown).map_or(now, |(_, since)| since);
        self.closed = is_shown.then_some((wanted, since));
        now - since
    }

    fn is_wake_due(&mut self, has_room: bool, now: Instant) -> bool {
        let (count, since) = self.wakes.unwrap_or((0, now));
        let is_due = has_room && now - since >= WAKE_PAUSES[count.min(WAKE_PAUSES.len() - 1)];
        self.wakes = has_room.then_some(if is_due {
            (count + 1, now)
        } else {
            (count, since)
        });
        is_due
    }

    fn give_up_for_now(&mut self, now: Instant) {
        let pause = PAUSE_AFTER_FAILURE * 2_u32.pow(self.failures.min(8));
        self.pause = Some((now + pause, Obstacle::NotBound));
        self.failures += 1;
        self.rounds = 0;
    }
}

/// What the leader remembers. The records on the nodes follow it.
#[derive(Default)]
pub struct Preemptions {
    /// By the preemptor's UID. It is `None` until the records of earlier leaders have been read.
    rooms: Option<BTreeMap<String, (Arc<str>, KeptRoom)>>,
    histories: HashMap<String, (PodReference, History)>,
    /// When each victim's eviction was asked for, by its UID.
    evicted: HashMap<Box<str>, (ObjectKey, Instant)>,
    /// When each write that may be repeated was last asked for.
    asked: HashMap<String, Instant>,
    actions: Vec<Action>,
}

fn is_unbound(state: &ClusterState, pod: &PodReference) -> bool {
    state
        .pod(pod)
        .is_some_and(|(_, pod)| pod.node.is_none() && !pod.is_terminating)
}

/// Whether any pod but the preemptor waits, or has just come to the node. Our gate holds a new pod
/// until the leader has seen it.
fn may_have_rival(state: &ClusterState, node: &Node) -> bool {
    let mut bound = node
        .pods_with_claims
        .iter()
        .filter_map(|pod| state.pods().get_key_value(&pod.key));
    state.waiting_pods().nth(1).is_some()
        || bound.any(|(key, pod)| !state.pod_claims(key, pod).open.is_empty())
}

/// A record also names the pods that end anyway, or for a pod that is ahead in the queue.
fn may_evict(bound_pods: &BoundPods, room: &KeptRoom, victim: &Pod) -> bool {
    let has_woken = room.is_idle_victim(&victim.uid)
        && !victim.is_terminating
        && bound_pods.idle_since(victim).is_none();
    room.is_own_victim(&victim.uid) && !has_woken
}

impl Preemptions {
    /// Forgets what is over, and counts the pods that have been evicted as ending.
    pub fn start_pass<'a>(
        &mut self,
        bound_pods: &mut BoundPods<'a>,
        is_enabled: impl Fn(&KeptRoom) -> bool,
        now: Now,
    ) {
        let state = bound_pods.state;
        if self.rooms.is_none() {
            self.take_over(state);
        }
        let rooms = self.rooms.get_or_insert_default();
        rooms.retain(|_, (_, room)| is_enabled(room) && is_unbound(state, &room.pod));
        self.histories.retain(|uid, (pod, history)| {
            history.closed.take_if(|_| !rooms.contains_key(uid));
            is_unbound(state, pod)
        });
        self.evicted
            .retain(|_, (_, time)| now.instant - *time < LAG);
        self.asked
            .retain(|_, time| now.instant - *time < REPEAT_INTERVAL);
        // The watch may not show that yet.
        for (uid, (key, _)) in &self.evicted {
            let victim = state
                .pods()
                .get_key_value(key)
                .filter(|(_, pod)| pod.uid == *uid);
            victim
                .into_iter()
                .for_each(|victim| bound_pods.add_victim(victim));
        }
    }

    /// Reads the records of earlier leaders.
    fn take_over(&mut self, state: &ClusterState) {
        for node in state.marked_nodes() {
            for room in node.kept_rooms() {
                self.keep(node.name.clone(), room.clone());
            }
        }
    }

    /// Counts those that the pod is going to evict as ending. Only the pods behind it in the queue
    /// may rely on that, or they would take the room and make it call the eviction off.
    /// Returns those that did not count as ending before.
    pub fn count_victims_of<'a>(
        &self,
        pod: &Pod,
        bound_pods: &mut BoundPods<'a>,
    ) -> Vec<KeyedPod<'a>> {
        let Some((_, room)) = self.room_of(pod) else {
            return Vec::new();
        };
        let state = bound_pods.state;
        let mut victims: Vec<_> = room
            .victims
            .iter()
            .filter_map(|victim| state.pod(victim))
            .collect();
        victims.retain(|(_, victim)| {
            !bound_pods.is_ending(victim) && may_evict(bound_pods, room, victim)
        });
        victims
            .iter()
            .for_each(|victim| bound_pods.add_victim(*victim));
        victims
    }

    pub fn stage_of(&self, state: &ClusterState, pod: &Pod) -> Stage {
        self.stage_in(state, self.room_of(pod).map(|(_, room)| room))
    }

    fn stage_in(&self, state: &ClusterState, room: Option<&KeptRoom>) -> Stage {
        Stage::of(room, |victim| self.is_untouched(state, victim))
    }

    /// The node and the record of each preemption that is under way.
    pub fn rooms(&self) -> impl Iterator<Item = &(Arc<str>, KeptRoom)> {
        self.rooms.iter().flat_map(BTreeMap::values)
    }

    pub fn room_of(&self, pod: &Pod) -> Option<&(Arc<str>, KeptRoom)> {
        self.rooms.as_ref()?.get(&*pod.uid)
    }

    /// Gives up the room that is kept for a pod.
    pub fn end(&mut self, uid: &str) {
        self.rooms.get_or_insert_default().remove(uid);
    }

    /// Whether nobody has been evicted yet for a preemption that needs victims.
    pub fn is_yet_to_evict(&self, state: &ClusterState, room: &KeptRoom) -> bool {
        !room.victims.is_empty()
            && room
                .victims
                .iter()
                .all(|victim| self.is_untouched(state, victim))
    }

    /// Whether a pod is there, and neither ends nor has been evicted.
    pub fn is_untouched(&self, state: &ClusterState, pod: &PodReference) -> bool {
        state
            .pod(pod)
            .is_some_and(|(_, pod)| !pod.is_terminating && !self.evicted.contains_key(&pod.uid))
    }

    pub fn pause_of(&self, pod: &Pod, now: Instant) -> Option<Obstacle> {
        let (end, obstacle) = self.histories.get(&*pod.uid)?.1.pause?;
        (now < end).then_some(obstacle)
    }

    fn history(&mut self, pod: &PodReference) -> &mut History {
        let entry = self.histories.entry(pod.uid.clone());
        &mut entry.or_insert_with(|| (pod.clone(), History::default())).1
    }

    /// `evicted` is the number of victims that are gone, from the first on.
    pub fn record(
        &mut self,
        state: &ClusterState,
        preemption: &Preemption,
        evicted: usize,
        now: Instant,
    ) {
        for (position, victim) in preemption.victims.iter().enumerate() {
            if position < evicted {
                self.evicted
                    .insert(victim.uid.clone(), (victim.key.clone(), now));
            } else {
                self.evicted.remove(&victim.uid);
            }
        }
        let history = self.history(&preemption.pod);
        history.rounds += u32::from(evicted > 0);
        if history.rounds >= MAX_ROUNDS {
            history.give_up_for_now(now);
        } else if evicted == 0 {
            history.pause = Some((now + PAUSE_AFTER_REFUSAL, Obstacle::EvictionRefused));
            let uid = &preemption.pod.uid;
            let room = self.rooms.as_ref().and_then(|rooms| rooms.get(uid));
            if room.is_some_and(|(_, room)| self.is_yet_to_evict(state, room)) {
                self.end(uid);
            }
        }
    }

    pub fn keep(&mut self, node: Arc<str>, room: KeptRoom) {
        self.rooms
            .get_or_insert_default()
            .insert(room.pod.uid.clone(), (node, room));
    }

    /// Takes the next step for a pod that has room kept. The room is given up unless the preemption
    /// is under way or waits for a victim.
    pub fn carry_on<'a>(
        &mut self,
        bound_pods: &mut BoundPods<'a>,
        pod: &UnboundPod<'a>,
        now: Now,
    ) -> Progress {
        let state = bound_pods.state;
        let Some((name, mut room)) = self.rooms.get_or_insert_default().remove(&*pod.pod.uid)
        else {
            return Progress::Lost;
        };
        let victims: Vec<_> = room
            .victims
            .iter()
            .filter_map(|victim| state.pod(victim))
            .collect();
        if victims.is_empty() && !room.victims.is_empty() {
            room.victims.clear();
            room.until = in_whole_seconds(now.timestamp + BINDING_TIMEOUT);
        }
        if victims
            .iter()
            .any(|(_, victim)| bound_pods.is_overdue(victim))
        {
            if self.stage_in(state, Some(&room)) != Stage::HasEvicted {
                return Progress::Lost;
            }
            self.keep(name, room);
            return Progress::Blocked(Obstacle::VictimDoesNotEnd);
        }
        if victims
            .iter()
            .any(|(_, victim)| !bound_pods.is_ending(victim))
        {
            return Progress::Lost;
        }
        let ending = victims
            .iter()
            .filter(|(_, victim)| bound_pods.is_terminating_soon(victim));
        if let Some(last) = ending.filter_map(|(_, victim)| victim.deadline()).max() {
            room.until = room.until.max(in_whole_seconds(
                last + OVERDUE + SignedDuration::from_secs(1),
            ));
        }
        if now.timestamp > room.until.0 {
            self.history(&room.pod).give_up_for_now(now.instant);
            return Progress::Blocked(Obstacle::NotBound);
        }
        // A claim is allocated just before its pod is bound.
        if pod.claims.open.is_empty() {
            self.keep(name, room);
            return Progress::UnderWay(None);
        }
        let Some(node) = state
            .node(&name)
            .filter(|node| node.satisfies(&pod.node_constraints))
        else {
            return Progress::Lost;
        };
        let mut future = bound_pods.future_room(node, pod.pod);
        future.keep_only(&room.gpus);
        let requests = PodRequests::of(state, pod);
        let results = requests.allocation_on(future.node());
        let has_intruder =
            results.is_none() && self.stage_in(state, Some(&room)) == Stage::HasEvicted && {
                let mut alone = bound_pods.without_leaving_pods(node, pod.pod);
                alone.keep_only(&room.gpus);
                !requests.fit_on(alone.node())
            };
        let may_wait = self
            .history(&room.pod)
            .may_wait_for_intruder(has_intruder, now.instant);
        let Some(results) = results else {
            if may_wait {
                self.keep(name, room);
                return Progress::UnderWay(None);
            }
            return Progress::Lost;
        };
        let is_recorded =
            node.kept_rooms().contains(&room) && self.record_reclaims(bound_pods, node, &room, now);
        let time_closed = self
            .history(&room.pod)
            .time_closed(node, &room, now.instant);
        let is_safe = time_closed >= RIVALS_LAG || !may_have_rival(state, node);
        let has_destination = |each: &Move| {
            let mut recorded = state
                .node(&each.node)
                .into_iter()
                .flat_map(Node::destinations);
            !self.is_untouched(state, &each.pod)
                || recorded.any(|destination| destination.pod == each.pod)
        };
        if is_recorded && is_safe && room.moves.iter().all(has_destination) {
            let (own, of_others): (Vec<KeyedPod>, Vec<_>) = victims
                .iter()
                .partition(|(_, victim)| may_evict(bound_pods, &room, victim));
            // Another preemptor may yet have to spare its victims.
            if of_others.iter().all(|(_, victim)| victim.is_terminating) {
                self.evict(bound_pods, pod, (&name, &room), own, now.instant);
            }
        }
        let has_room = pod.is_turned_down() && requests.fit_on(node);
        if self.history(&room.pod).is_wake_due(has_room, now.instant) {
            self.actions.push(Action::Nominate {
                pod: pod.key.clone(),
                node: name.clone(),
            });
            if self.is_due(format!("wake {name}"), now.instant) {
                self.actions.push(Action::Wake {
                    node: name.clone(),
                    is_set: !node.has_wake_label(),
                });
            }
        }
        self.keep(name, room);
        Progress::UnderWay(Some(nomination_for(node, &results, pod.pod.resources)))
    }

    /// Returns whether the node has the records of all idle victims that are yet to be evicted.
    fn record_reclaims(
        &mut self,
        bound_pods: &BoundPods,
        node: &Node,
        room: &KeptRoom,
        now: Now,
    ) -> bool {
        let state = bound_pods.state;
        let victims = room
            .victims
            .iter()
            .filter(|victim| room.is_idle_victim(&victim.uid) && self.is_untouched(state, victim));
        let missing: Vec<_> = victims
            .filter_map(|victim| {
                reclaims::missing(
                    node,
                    state.pod(victim)?,
                    bound_pods.max_grace,
                    now.timestamp,
                )
            })
            .collect();
        for reclaim in &missing {
            let text = Some(serde_json::json!(reclaim).to_string());
            self.ask(
                Action::Annotate {
                    node: node.name.clone(),
                    key: reclaim.annotation_key(),
                    text,
                },
                now.instant,
            );
        }
        missing.is_empty()
    }

    fn evict(
        &mut self,
        bound_pods: &BoundPods,
        pod: &UnboundPod,
        (node, room): (&str, &KeptRoom),
        mut victims: Vec<KeyedPod>,
        now: Instant,
    ) {
        victims.retain(|(_, victim)| {
            !bound_pods.is_terminating_soon(victim) && !self.evicted.contains_key(&victim.uid)
        });
        if victims.is_empty() || !self.is_due(format!("evict {}", pod.pod.uid), now) {
            return;
        }
        self.evicted.extend(
            victims
                .iter()
                .map(|(key, victim)| (victim.uid.clone(), ((*key).clone(), now))),
        );
        let preemption = Preemption::new(bound_pods, pod, (node, room), &victims);
        self.actions.push(Action::Evict(preemption));
    }

    /// Adds a write to those of this pass, unless it has just been made.
    pub fn ask(&mut self, action: Action, now: Instant) {
        if self.is_due(format!("{action:?}"), now) {
            self.actions.push(action);
        }
    }

    fn is_due(&mut self, write: String, now: Instant) -> bool {
        let is_due = !self.asked.contains_key(&write);
        self.asked.entry(write).or_insert(now);
        is_due
    }

    /// Returns the writes of this pass, with those that make the nodes' records match ours.
    pub fn finish_pass(&mut self, state: &ClusterState, now: Now) -> Vec<Action> {
        let outdated = reclaims::outdated(state, now.timestamp).into_iter();
        let mut annotations: Vec<_> = outdated.map(|(node, key)| (node, key, None)).collect();
        let now = now.instant;
        for (node, room) in self.rooms() {
            if state
                .node(node)
                .is_some_and(|node| !node.kept_rooms().contains(room))
            {
                annotations.push((node.clone(), room.annotation_key(), Some(room.clone())));
            }
        }
        for node in state.marked_nodes() {
            for room in node.kept_rooms() {
                let ours = self
                    .rooms
                    .as_ref()
                    .and_then(|rooms| rooms.get(&room.pod.uid));
                if ours.is_none_or(|(name, _)| *name != node.name) {
                    annotations.push((node.name.clone(), room.annotation_key(), None));
                }
            }
            if node.has_wake_label()
                && node.kept_rooms().is_empty()
                && self.is_due(format!("unlabel {}", node.name), now)
            {
                self.actions.push(Action::Wake {
                    node: node.name.clone(),
                    is_set: false,
                });
            }
            if node.taint_value(OLD_TAINT).is_some()
                && self.is_due(format!("untaint {}", node.name), now)
            {
                self.actions.push(Action::RemoveOldTaint(node.name.clone()));
            }
        }
        for (node, key, room) in annotations {
            let text = room.map(|room| serde_json::json!(room).to_string());
            self.ask(Action::Annotate { node, key, text }, now);
        }
        std::mem::take(&mut self.actions)
    }
}
