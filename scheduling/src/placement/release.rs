//! This file takes a gated pod from its arrival to its release, and ends its nomination.
//!
//! Each step takes the cluster's state and the time, and returns [`Action`]s. The steps are
//! separate functions so that the controller can unlock the state between them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{
    planner::{PendingPod, Planner},
    queue::ReleaseQueue,
};
use crate::{
    budget,
    model::{ClaimSpec, Now, ObjectKey, Pod, Strategy},
    state::{ClusterState, Nomination},
};

/// How long a pod waits for a missing claim or template before it is released without a nomination.
const TEMPLATE_TIMEOUT: Duration = Duration::from_secs(2);
/// After this, a replica that does not lead releases a pod without a nomination, if none leads.
const NO_LEADER_TIMEOUT: Duration = Duration::from_secs(20);
/// A leader that holds its Lease is probably just busy, so it gets this long.
const BUSY_LEADER_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a pod keeps its nomination if the scheduler or its budget has turned it down.
const STUCK_POD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long any pod keeps its nomination.
const NOMINATION_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub enum Action {
    /// Store this nomination in the cluster's state.
    Reserve {
        pod: ObjectKey,
        nomination: Nomination,
    },
    /// Remove the pod's nomination from the cluster's state, which frees its room.
    Unreserve(ObjectKey),
    /// Write to the pod, and pass the result to [`after_release`].
    Release(Release),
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
pub struct GatedPods {
    default_strategy: Strategy,
    has_free_gpu_taint: bool,
    /// `None` until this replica leads.
    planner: Option<Planner>,
    /// The UID of each gated pod that has been decided on.
    decided: HashMap<ObjectKey, Box<str>>,
    queue: ReleaseQueue,
}

impl GatedPods {
    pub fn new(default_strategy: Strategy, has_free_gpu_taint: bool) -> Self {
        Self {
            default_strategy,
            has_free_gpu_taint,
            planner: None,
            decided: HashMap::new(),
            queue: ReleaseQueue::default(),
        }
    }

    /// The gated pods to call [`Self::decide`] on, oldest first.
    pub fn undecided(&mut self, state: &ClusterState) -> Vec<ObjectKey> {
        self.decided.retain(|key, uid| {
            state
                .pods()
                .get(key)
                .is_some_and(|pod| pod.uid == *uid && pod.is_gated())
        });
        let mut by_age = Vec::new();
        for (key, pod, waiting) in state.waiting_pods() {
            if waiting.gated && !self.decided.contains_key(key) {
                by_age.push((pod.created, key));
            }
        }
        by_age.sort();
        by_age.into_iter().map(|(_, key)| key.clone()).collect()
    }

    /// Chooses a node for a pod and queues the pod. The action has to be carried out before the
    /// next pod is decided on.
    pub fn decide(&mut self, state: &ClusterState, key: &ObjectKey, now: Now) -> Option<Action> {
        let pod = state.pods().get(key)?;
        let waiting = pod.waiting.as_ref()?;
        let claims = state.pod_claims(key, pod);
        // The watch may not have brought a generated template yet, but the pod says what it has.
        let generated = claims
            .missing
            .iter()
            .filter_map(|name| waiting.gpu_requests.get(*name));
        let generated: Vec<Arc<ClaimSpec>> = generated
            .filter_map(|request| {
                request
                    .claim_spec(&state.sizes_for_fractions())
                    .map(Arc::new)
            })
            .collect();
        let lacks_template = claims.missing.len() > generated.len();
        if lacks_template && pod.age(now.timestamp) <= TEMPLATE_TIMEOUT {
            return None;
        }
        self.decided.insert(key.clone(), pod.uid.clone());
        self.queue.push(key.clone());

        let pending = PendingPod {
            specs: claims
                .specs()
                .chain(&generated)
                .filter(|spec| state.uses_our_classes(spec))
                .collect(),
            resources: pod.resources,
            node_constraints: &waiting.node_constraints,
            strategy: waiting.strategy.unwrap_or(self.default_strategy),
        };
        let has_choice = !lacks_template && claims.tied_to.is_none() && !pending.specs.is_empty();
        // Another gate may hold the pod for hours, and room cannot be reserved for that long.
        if !has_choice || pending.strategy == Strategy::Off || waiting.held_by_others {
            return None;
        }
        let planner = self
            .planner
            .get_or_insert_with(|| planner_for_bound_pods(state, self.has_free_gpu_taint));
        planner.learn(&pending.specs, pending.resources);
        let Some(mut nomination) = planner.nominate(state, &pending) else {
            return Some(Action::Count(Outcome::NoFit));
        };
        nomination.chosen_at = Some(now.instant);
        Some(Action::Reserve {
            pod: key.clone(),
            nomination,
        })
    }

    /// Releases the queued pods whose turn has come.
    pub fn release_due(&mut self, state: &ClusterState, now: Now) -> Vec<Action> {
        let mut actions = Vec::new();
        for pod in self.queue.take_due(state, now.instant) {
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

    /// The step of a replica that does not lead. Returns the pods that the leader has left waiting,
    /// whose gates have to be removed.
    pub fn stand_by(&mut self, state: &ClusterState, has_leader: bool, now: Now) -> Vec<ObjectKey> {
        // The history would be stale by the time this replica leads again.
        self.planner = None;
        let timeout = if has_leader {
            BUSY_LEADER_TIMEOUT
        } else {
            NO_LEADER_TIMEOUT
        };
        gated_for(state, timeout, now)
    }
}

/// A new leader has seen no arrivals, so it takes the bound pods as its history.
fn planner_for_bound_pods(state: &ClusterState, has_free_gpu_taint: bool) -> Planner {
    let mut planner = Planner::new(has_free_gpu_taint);
    for (key, pod) in state.pods().iter().filter(|(_, pod)| pod.node.is_some()) {
        let specs = state.existing_claims(key, pod).map(|claim| &claim.spec);
        let ours: Vec<_> = specs.filter(|spec| state.uses_our_classes(spec)).collect();
        if !ours.is_empty() {
            planner.learn(&ours, pod.resources);
        }
    }
    planner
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

/// Ends the nominations of pods that the scheduler has placed, has turned down, or has not got to.
pub fn retire_nominations(state: &ClusterState, now: Now) -> Vec<Action> {
    let nominations = state.nominations().iter();
    nominations
        .filter(|(key, nomination)| is_over(state, key, nomination, now))
        .map(|(key, _)| Action::Unreserve(key.clone()))
        .collect()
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
    age > STUCK_POD_TIMEOUT && is_turned_down(state, key, pod)
}

/// A claim that is merely late does not count, because Kubernetes creates only 20 in a second.
fn is_turned_down(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> bool {
    pod.waiting
        .as_ref()
        .is_none_or(|waiting| waiting.unschedulable)
        || budget::check_pod(state, key, pod).is_err()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Waiting, state::fixtures::*};

    type Change = fn(&mut Pod);

    fn waiting(pod: &mut Pod) -> &mut Waiting {
        pod.waiting.as_mut().unwrap()
    }

    /// A cluster with one T4, and the gated pod `p0`.
    fn with_gated_pod(memory: &str) -> ClusterState {
        let mut state = cluster(&["t4"]);
        state.add_pending_pod(share_of(memory));
        waiting(the_pod(&mut state)).gated = true;
        state
    }

    fn the_pod(state: &mut ClusterState) -> &mut Pod {
        state.pod_mut(&key("p0"))
    }

    fn describe(actions: &[Action]) -> String {
        let describe_one = |action: &Action| match action {
            Action::Reserve { nomination, .. } => format!("reserve {}", nomination.node),
            Action::Unreserve(_) => "unreserve".into(),
            Action::Release(Release {
                node: Some(node), ..
            }) => format!("release to {node}"),
            Action::Release(_) => "release".into(),
            Action::Count(outcome) => format!("count {outcome:?}"),
        };
        actions
            .iter()
            .map(describe_one)
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// One pass of the leader.
    fn lead(gated: &mut GatedPods, state: &mut ClusterState, now: Now) -> Vec<Action> {
        let mut actions = Vec::new();
        for key in gated.undecided(state) {
            let action = gated.decide(state, &key, now);
            if let Some(Action::Reserve { pod, nomination }) = &action {
                state.set_nomination(pod, Some(nomination.clone()));
            }
            actions.extend(action);
        }
        actions.extend(gated.release_due(state, now));
        actions
    }

    #[test]
    fn a_gated_pod_is_released_once_and_with_a_node_if_that_can_help() {
        let unchanged: Change = |_| {};
        let placement_off: Change = |pod| waiting(pod).strategy = Some(Strategy::Off);
        let other_gate: Change = |pod| waiting(pod).held_by_others = true;
        let no_claim: Change = |pod| pod.claims[0].claim = Some("missing".into());
        for (memory, change, seconds, expected) in [
            ("1Gi", unchanged, 0, "reserve n0, release to n0"),
            ("99Gi", unchanged, 0, "count NoFit, release"),
            ("1Gi", placement_off, 0, "release"),
            ("1Gi", other_gate, 0, "release"),
            ("1Gi", no_claim, 2, ""),
            ("1Gi", no_claim, 3, "release"),
        ] {
            let mut state = with_gated_pod(memory);
            change(the_pod(&mut state));
            let mut gated = GatedPods::new(Strategy::Pack, true);
            let now = start_time().plus_seconds(seconds);
            assert_eq!(describe(&lead(&mut gated, &mut state, now)), expected);
            assert_eq!(describe(&lead(&mut gated, &mut state, now)), "");
        }
    }

    #[test]
    fn a_failed_nomination_is_retried_once_and_each_pod_is_counted_once() {
        let no_node = Err(ReleaseError::Nomination);
        let gate_kept = Err(ReleaseError::Gate);
        for (results, expected) in [
            (vec![Ok(())], "count Nominated"),
            (vec![no_node, Ok(())], "release to n0; count Nominated"),
            (
                vec![no_node, no_node, Ok(())],
                "release to n0; unreserve, count NominationFailed, release; ",
            ),
            (
                vec![gate_kept, gate_kept, Ok(())],
                "count Nominated, release; release; ",
            ),
        ] {
            let mut state = with_gated_pod("1Gi");
            let mut actions = lead(
                &mut GatedPods::new(Strategy::Pack, true),
                &mut state,
                start_time(),
            );
            let mut steps = Vec::new();
            for result in results {
                let Some(Action::Release(release)) = actions.pop() else {
                    panic!("no release is under way after {steps:?}");
                };
                actions = after_release(&state, release, result);
                steps.push(describe(&actions));
            }
            assert_eq!(steps.join("; "), expected);
        }
    }

    #[test]
    fn a_nomination_ends_when_the_pod_goes_or_has_waited_too_long() {
        let unchanged: Change = |_| {};
        let bound: Change = |pod| pod.node = Some("n0".into());
        let deleting: Change = |pod| pod.is_terminating = true;
        let unschedulable: Change = |pod| waiting(pod).unschedulable = true;
        for (change, seconds, expected) in [
            (unchanged, 120, ""),
            (unchanged, 121, "unreserve"),
            (bound, 120, ""),
            (deleting, 0, "unreserve"),
            (unschedulable, 10, ""),
            (unschedulable, 11, "unreserve"),
        ] {
            let mut state = with_gated_pod("1Gi");
            let start = start_time();
            lead(&mut GatedPods::new(Strategy::Pack, true), &mut state, start);
            change(the_pod(&mut state));
            let actions = retire_nominations(&state, start.plus_seconds(seconds));
            assert_eq!(describe(&actions), expected, "after {seconds} s");
        }
    }

    #[test]
    fn a_standby_releases_only_the_pods_that_the_leader_has_left_waiting() {
        let state = with_gated_pod("1Gi");
        let mut gated = GatedPods::new(Strategy::Pack, true);
        for (has_leader, seconds, expected) in [
            (false, 19, vec![]),
            (false, 20, vec![key("p0")]),
            (true, 299, vec![]),
            (true, 300, vec![key("p0")]),
        ] {
            assert_eq!(
                gated.stand_by(&state, has_leader, start_time().plus_seconds(seconds)),
                expected
            );
        }
    }
}
