//! This file hands gated pods to the scheduler, and ends their nominations.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    gpu_order::{GpuOrders, Reorder},
    pacing::ReleaseQueue,
    turns::Turns,
};
use crate::{
    model::{GpuStrategy, Now, ObjectKey, Pod, Waiting},
    state::{ClusterState, Nomination, UnboundPod},
};

/// After this, a replica that does not lead releases a pod without a nomination, if none leads.
const NO_LEADER_TIMEOUT: Duration = Duration::from_secs(20);
/// A leader that holds its Lease is probably just busy, so it gets this long.
const BUSY_LEADER_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a pod keeps its nomination if the scheduler has turned it down.
const STUCK_POD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long any pod keeps its nomination.
const NOMINATION_TIMEOUT: Duration = Duration::from_secs(120);
/// A nominated node that is still there this long after it was cleared is cleared again.
const CLEAR_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Action {
    /// Store this nomination in the cluster's state.
    Reserve {
        pod: ObjectKey,
        nomination: Nomination,
    },
    /// Remove the pod's nomination from the cluster's state, which frees its room.
    Unreserve(ObjectKey),
    /// Remove the pod's `nominatedNodeName`, if it still has this value.
    Clear {
        pod: ObjectKey,
        node: Box<str>,
    },
    /// Write to the pod, and pass the result to [`after_release`].
    Release(Release),
    /// Write to the slice, and call [`GatedPods::record_failed_reorder`] if that fails.
    Reorder(Reorder),
    Count(Outcome),
}

/// The writes that hand a pod to the scheduler: first its nominated node, then no gate.
#[derive(Clone, Debug)]
pub struct Release {
    pub pod: ObjectKey,
    pub node: Option<Arc<str>>,
    /// Whether writing the node has failed before.
    is_retry: bool,
}

impl Release {
    fn without_node(pod: ObjectKey) -> Self {
        Self {
            pod,
            node: None,
            is_retry: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReleaseError {
    /// The nominated node could not be written, so the gate was left in place.
    Nomination,
    /// The gate could not be removed.
    Gate,
}

/// How the placement of a pod ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Nominated,
    NoFit,
    NominationFailed,
}

/// What the leader remembers about gated pods.
#[derive(Default)]
pub struct GatedPods {
    /// The UID of each gated pod that has been decided on.
    decided: HashMap<ObjectKey, Box<str>>,
    queue: ReleaseQueue,
    turns: Turns,
    orders: GpuOrders,
    cleared_at: HashMap<ObjectKey, Instant>,
}

impl GatedPods {
    /// Whether the pod has our gate, and has not been queued for its release.
    pub fn is_undecided(&self, pod: &UnboundPod) -> bool {
        pod.waiting.gated && self.decided.get(pod.key) != Some(&pod.pod.uid)
    }

    /// Queues a pod for its release. Its nomination has to be in the state by the time that
    /// [`Self::release_due`] is called.
    pub fn decide(&mut self, key: &ObjectKey, pod: &Pod) {
        self.decided.insert(key.clone(), pod.uid.clone());
        self.queue.push(key.clone());
    }

    /// Like [`Self::decide`], for a pod whose node the scheduler chooses.
    pub fn let_take_turns(&mut self, key: &ObjectKey, pod: &Pod, now: Instant) {
        self.decided.insert(key.clone(), pod.uid.clone());
        self.turns.push(key.clone(), pod.owner, now);
    }

    /// Ends the nominations of pods that the scheduler has placed, has turned down, or has not got
    /// to.
    ///
    /// The scheduler keeps CPU free for a nominated pod, and Cluster Autoscaler stops altogether
    /// while one lacks a claim. So the field is cleared wherever the scheduler would leave it.
    pub fn retire_nominations(&mut self, state: &ClusterState, now: Now) -> Vec<Action> {
        self.decided.retain(|key, uid| {
            state
                .pods()
                .get(key)
                .is_some_and(|pod| pod.uid == *uid && pod.is_gated())
        });
        self.cleared_at
            .retain(|_, time| now.instant - *time < CLEAR_INTERVAL);
        let mut actions = Vec::new();
        for (key, nomination) in state.nominations() {
            if is_over(state, key, nomination, now) {
                actions.push(Action::Unreserve(key.clone()));
                let pod = state.pods().get(key).filter(|pod| pod.node.is_none());
                let written = pod.and_then(|pod| pod.waiting.as_ref()?.nominated_node.as_deref());
                if written == Some(&nomination.node) {
                    actions.extend(self.clear(key, &nomination.node, now));
                }
            }
        }
        for (key, pod, waiting) in state.waiting_pods() {
            if let (Some(node), None) = (&waiting.nominated_node, &pod.node)
                && !state.nominations().contains_key(key)
                && is_left_nominated(state, key, pod, waiting)
            {
                actions.extend(self.clear(key, node, now));
            }
        }
        actions
    }

    fn clear(&mut self, pod: &ObjectKey, node: &str, now: Now) -> Option<Action> {
        if self.cleared_at.contains_key(pod) {
            return None;
        }
        self.cleared_at.insert(pod.clone(), now.instant);
        Some(Action::Clear {
            pod: pod.clone(),
            node: node.into(),
        })
    }

    pub fn record_failed_reorder(&mut self, node: Arc<str>, now: Instant) {
        self.orders.record_failure(node, now);
    }

    /// Releases the queued pods whose turn has come, and orders the GPUs for the next ones.
    pub fn release_due(
        &mut self,
        state: &ClusterState,
        default: GpuStrategy,
        now: Now,
    ) -> Vec<Action> {
        self.orders.observe(state, now.instant);
        let mut due = self.queue.take_due(state, &mut self.orders, now.instant);
        let reorders = self.orders.finish_pass(state, default, now.instant);
        due.extend(self.turns.take_due(state, &self.orders, now.instant));
        let mut actions: Vec<_> = reorders.into_iter().map(Action::Reorder).collect();
        for pod in due {
            let node = state
                .nominations()
                .get(&pod)
                .map(|nomination| nomination.node.clone());
            actions.push(Action::Release(Release {
                pod,
                node,
                is_retry: false,
            }));
        }
        actions
    }
}

/// The scheduler never tries a pod that lacks a claim. After a failed try, it replaces the field only
/// for a pod that may preempt.
fn is_left_nominated(state: &ClusterState, key: &ObjectKey, pod: &Pod, waiting: &Waiting) -> bool {
    let claims = state.pod_claims(key, pod);
    let is_ours =
        !waiting.gpu_requests.is_empty() || claims.specs().any(|spec| state.uses_our_classes(spec));
    let nominated = waiting
        .nominated_node
        .as_deref()
        .and_then(|name| state.node(name));
    let has_room_kept = nominated.is_some_and(|node| {
        node.kept_rooms()
            .iter()
            .any(|room| room.pod.uid == *pod.uid)
    });
    is_ours
        && (claims.lacks_any()
            || (waiting.unschedulable && !waiting.preemptor.may_evict && !has_room_kept))
}

/// The step of a replica that does not lead. Returns the pods that the leader has left waiting,
/// whose gates have to be removed.
pub fn overdue_pods(state: &ClusterState, has_leader: bool, now: Now) -> Vec<ObjectKey> {
    if !has_leader {
        return gated_for(state, NO_LEADER_TIMEOUT, now);
    }
    let mut overdue = gated_for(state, BUSY_LEADER_TIMEOUT, now);
    overdue.retain(|key| !state.pod_claims(key, &state.pods()[key]).lacks_any());
    overdue
}

/// The gated pods that are at least `min_age` old.
pub fn gated_for(state: &ClusterState, min_age: Duration, now: Now) -> Vec<ObjectKey> {
    state
        .waiting_pods()
        .filter(|(_, pod, waiting)| waiting.gated && pod.age(now.timestamp) >= min_age)
        .map(|(key, ..)| key.clone())
        .collect()
}

/// Counts a finished release, or tries it again.
///
/// A nomination is only a hint, so after one retry the pod goes without. A gate keeps the pod from
/// running, so its removal is retried for as long as it is there.
pub fn after_release(
    state: &ClusterState,
    release: Release,
    result: Result<(), ReleaseError>,
) -> Vec<Action> {
    let mut actions = Vec::new();
    let pod = release.pod.clone();
    if result == Err(ReleaseError::Nomination) {
        if !release.is_retry {
            return vec![Action::Release(Release {
                is_retry: true,
                ..release
            })];
        }
        actions.push(Action::Unreserve(pod.clone()));
        actions.push(Action::Count(Outcome::NominationFailed));
    } else if release.node.is_some() {
        actions.push(Action::Count(Outcome::Nominated));
    }
    if result.is_err() && state.pods().get(&pod).is_some_and(Pod::is_gated) {
        actions.push(Action::Release(Release::without_node(pod)));
    }
    actions
}

fn is_over(state: &ClusterState, key: &ObjectKey, nomination: &Nomination, now: Now) -> bool {
    let Some(pod) = state.pods().get(key).filter(|pod| !pod.is_terminating) else {
        return true;
    };
    let age = now.instant - nomination.chosen_at.unwrap_or(now.instant);
    if age > NOMINATION_TIMEOUT {
        return true;
    }
    // Until the claim's own watch brings the allocation, only the nomination counts its room.
    if pod.node.is_some() {
        return nomination.devices.is_empty();
    }
    let is_turned_down = pod
        .waiting
        .as_ref()
        .is_none_or(|waiting| waiting.unschedulable);
    (age > STUCK_POD_TIMEOUT && is_turned_down) || state.pod_claims(key, pod).lacks_any()
}
