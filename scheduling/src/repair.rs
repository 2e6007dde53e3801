//! This module decides what to do about pods that their node refused, or that only need a retry.
//!
//! The scheduler can allocate more of a GPU than it has. The node then refuses the surplus claim,
//! and its pod would stay bound there for ever. Only the node knows which claim is the surplus one,
//! so a pod that it has accepted is never touched.
//!
//! To nudge a pod is to change one of its annotations. The kubelet and Kubernetes' claim controller
//! then retry at once instead of after their back-off.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use crate::{
    model::{AllocatedDevice, Amounts, Claim, Deletion, Gpu, Now, ObjectKey, Pod, Waiting},
    state::ClusterState,
};

const FIRST_NUDGE_DELAY: Duration = Duration::from_secs(1);
const MAX_NUDGE_DELAY: Duration = Duration::from_secs(600);
/// A node that still refuses a pod after so many nudges sees a conflict that we cannot.
const MAX_NUDGES_OF_REFUSED_POD: u32 = 5;

/// What a pod needs. The messages are for its Event.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Its owner will create another pod, which the scheduler places afresh.
    Evict(String),
    /// Evicting it would not help, so the user is only told.
    Report(String),
    /// What it waited for is there now.
    Nudge,
}

/// What a bound pod needs according to the cluster's state alone. [`Repairs`] adds the timing.
fn assess(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Option<Step> {
    let (claim, refusal) = refused_claim(state, key, pod)?;
    // A replacement would get the same allocation, and be refused in turn.
    if overbooks_by_itself(state, key, pod) {
        return Some(Step::Report(format!(
            "{refusal}; its own requests overlap, so write a count in place of allocationMode: All"
        )));
    }
    let mut gpus = claim
        .allocated_devices()
        .iter()
        .filter_map(|device| state.gpu(device));
    if gpus.any(Gpu::is_overbooked) {
        Some(evict_or_report(refusal, pod))
    } else {
        Some(Step::Nudge)
    }
}

/// The first claim that the pod's node has refused, with the node's message.
fn refused_claim<'a>(
    state: &'a ClusterState,
    key: &ObjectKey,
    pod: &Pod,
) -> Option<(&'a Claim, &'a str)> {
    pod.node.as_ref()?;
    state
        .existing_claims(key, pod)
        .find_map(|claim| Some((claim, claim.refusal.as_deref()?)))
}

fn overbooks_by_itself(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> bool {
    let claims = state.existing_claims(key, pod);
    let devices: Vec<&AllocatedDevice> = claims.flat_map(Claim::allocated_devices).collect();
    devices.iter().any(|device| {
        let mut total = Amounts::default();
        for same in devices.iter().filter(|other| other.device == device.device) {
            total = total + same.used.amounts;
        }
        state
            .gpu(device)
            .is_some_and(|gpu| !total.fits_in(gpu.model.total))
    })
}

fn evict_or_report(refusal: &str, pod: &Pod) -> Step {
    if pod.owner.is_some() && pod.deletion == Deletion::MayFailOwner {
        return Step::Report(format!(
            "{refusal}; its owner might count an eviction as a failure, so it waits; delete it to \
             have it placed elsewhere"
        ));
    }
    if pod.owner.is_some() {
        return Step::Evict(format!(
            "{refusal}; it is being replaced, so that it can land elsewhere"
        ));
    }
    Step::Report(format!(
        "{refusal}; it has no owner to replace it, so it waits; recreate it to have it placed \
         elsewhere"
    ))
}

/// A step to carry out now.
#[derive(Clone, Debug)]
pub struct Repair {
    pub step: Step,
    pub pod: ObjectKey,
    pub uid: Box<str>,
    /// The version of the pod that was assessed. A later one may have started.
    pub resource_version: String,
    pub deletion: Deletion,
}

#[derive(Clone, Copy)]
struct Backoff {
    next_nudge: Instant,
    delay: Duration,
    nudges: u32,
}

impl Backoff {
    fn new(now: Instant) -> Self {
        Self {
            next_nudge: now + FIRST_NUDGE_DELAY,
            delay: FIRST_NUDGE_DELAY,
            nudges: 0,
        }
    }

    fn record_nudge(&mut self, now: Instant) {
        self.nudges += 1;
        self.delay = (2 * self.delay).min(MAX_NUDGE_DELAY);
        self.next_nudge = now + self.delay;
    }

    /// The last nudge counts as failed only once the next is due, so that it has time to work.
    fn is_exhausted(&self, now: Instant) -> bool {
        let failed_nudges = if self.next_nudge <= now {
            self.nudges
        } else {
            self.nudges.saturating_sub(1)
        };
        failed_nudges >= MAX_NUDGES_OF_REFUSED_POD
    }
}

/// Nudges made before a pod was bound were for its claim, and do not count against its node.
#[derive(PartialEq, Eq, Hash)]
struct BackoffKey {
    pod_uid: Box<str>,
    is_bound: bool,
}

/// Spaces out the nudges of each pod, and gives up on a node that keeps refusing.
#[derive(Default)]
pub struct Repairs {
    backoffs: HashMap<BackoffKey, Backoff>,
}

impl Repairs {
    /// `may_create_claims` are the pods whose budgets would admit the claims that they lack.
    pub fn step(
        &mut self,
        state: &ClusterState,
        may_create_claims: &BTreeSet<ObjectKey>,
        now: Now,
    ) -> Vec<Repair> {
        let mut repairs = Vec::new();
        let mut previous = std::mem::take(&mut self.backoffs);
        let bound = state
            .waiting_pods()
            .filter(|(_, pod, _)| pod.node.is_some());
        let unbound = may_create_claims
            .iter()
            .filter_map(|key| state.waiting_pod(key))
            .filter(|(_, pod, _)| pod.node.is_none());
        for (key, pod, waiting) in bound.chain(unbound) {
            let needed = match pod.node {
                Some(_) => assess(state, key, pod),
                None => Some(Step::Nudge),
            };
            let mut steps = match needed {
                None => continue,
                Some(Step::Nudge) => {
                    let id = BackoffKey {
                        pod_uid: pod.uid.clone(),
                        is_bound: pod.node.is_some(),
                    };
                    let backoff = previous.remove(&id).unwrap_or(Backoff::new(now.instant));
                    let backoff = self.backoffs.entry(id).or_insert(backoff);
                    let refusal = refused_claim(state, key, pod).map(|(_, refusal)| refusal);
                    nudge_or_give_up(backoff, refusal, pod, now.instant)
                }
                Some(step) => vec![step],
            };
            steps.retain(|step| !matches!(step, Step::Evict(_)) || can_be_ended(pod, waiting, now));
            repairs.extend(steps.into_iter().map(|step| Repair {
                step,
                pod: key.clone(),
                uid: pod.uid.clone(),
                resource_version: waiting.version.clone(),
                deletion: pod.deletion,
            }));
        }
        repairs
    }
}

/// A Job's pod is ended by a deadline of one second, which has to be over by then.
fn can_be_ended(pod: &Pod, waiting: &Waiting, now: Now) -> bool {
    pod.deletion != Deletion::CountedByJob
        || waiting
            .start_time
            .is_none_or(|start| start + Duration::from_secs(1) < now.timestamp)
}

fn nudge_or_give_up(
    backoff: &mut Backoff,
    refusal: Option<&str>,
    pod: &Pod,
    now: Instant,
) -> Vec<Step> {
    let mut steps = Vec::new();
    if let Some(refusal) = refusal
        && backoff.is_exhausted(now)
    {
        steps.push(evict_or_report(refusal, pod));
        if matches!(steps[..], [Step::Evict(_)]) {
            return steps;
        }
    }
    if backoff.next_nudge <= now {
        backoff.record_nudge(now);
        steps.push(Step::Nudge);
    }
    steps
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1 as core, resource::v1::ResourceClaim};
    use serde_json::json;

    use super::*;
    use crate::{
        model::{Amount, GpuRequest},
        queue::{Queue, Settings},
        state::fixtures::*,
    };

    #[derive(Clone, Copy)]
    enum Owner {
        ReplicaSet,
        Job,
        Workflow,
        Nobody,
    }

    /// Adds or replaces the pod `p`, which is bound to `n0` and uses `claim`.
    fn bind_pod(state: &mut ClusterState, claim: &ObjectKey, owner: Owner, phase: &str) {
        let owners = match owner {
            Owner::ReplicaSet => json!([{"kind": "ReplicaSet", "controller": true}]),
            Owner::Job => json!([{"apiVersion": "batch/v1", "kind": "Job", "controller": true}]),
            Owner::Workflow => json!([{"kind": "Workflow", "controller": true}]),
            Owner::Nobody => json!([]),
        };
        let restart_policy = if matches!(owner, Owner::ReplicaSet) {
            "Always"
        } else {
            "Never"
        };
        state.apply::<core::Pod>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "p", "ownerReferences": owners},
            "spec": {
                "nodeName": "n0",
                "restartPolicy": restart_policy,
                "containers": [],
                "resourceClaims": [{"name": "gpu", "resourceClaimName": claim.name()}],
            },
            "status": {"phase": phase},
        })));
    }

    fn refused_share(state: &mut ClusterState, memory: &str) -> ObjectKey {
        let claim = state.allocate("n0", "g0", memory, 0);
        state.claim_mut(&claim).refusal = Some("no room".into());
        claim
    }

    fn describe(step: &Step) -> &'static str {
        match step {
            Step::Evict(_) => "evict",
            Step::Report(_) => "tell",
            Step::Nudge => "nudge",
        }
    }

    fn assessment(state: &ClusterState) -> Option<&'static str> {
        let (key, pod, _) = state.waiting_pods().next()?;
        assess(state, key, pod).as_ref().map(describe)
    }

    #[test]
    fn only_a_refused_pod_that_has_an_owner_and_has_not_started_is_evicted() {
        let mut state = cluster(&["t4"]);
        let accepted = state.allocate("n0", "g0", "10Gi", 0);
        let refused = refused_share(&mut state, "10Gi");
        for (claim, owner, phase, expected) in [
            (&refused, Owner::ReplicaSet, "Pending", Some("evict")),
            (&refused, Owner::Job, "Pending", Some("evict")),
            (&refused, Owner::Workflow, "Pending", Some("tell")),
            (&refused, Owner::Nobody, "Pending", Some("tell")),
            (&refused, Owner::ReplicaSet, "Running", None),
            (&accepted, Owner::ReplicaSet, "Pending", None),
        ] {
            bind_pod(&mut state, claim, owner, phase);
            assert_eq!(assessment(&state), expected);
        }

        state.delete::<ResourceClaim>(accepted);
        bind_pod(&mut state, &refused, Owner::ReplicaSet, "Pending");
        assert_eq!(assessment(&state), Some("nudge"));
    }

    #[test]
    fn a_pod_that_is_too_large_by_itself_is_not_evicted() {
        let mut state = cluster(&["t4"]);
        let claim = refused_share(&mut state, "20Gi");
        bind_pod(&mut state, &claim, Owner::ReplicaSet, "Pending");
        assert_eq!(assessment(&state), Some("tell"));
    }

    #[test]
    fn a_share_on_a_gpu_that_has_grown_under_an_exclusive_claim_is_evicted() {
        let mut state = cluster(&["t4"]);
        state.allocate_exclusive("n0", "g0", "12Gi");
        let claim = refused_share(&mut state, "1Gi");
        bind_pod(&mut state, &claim, Owner::ReplicaSet, "Pending");
        assert_eq!(assessment(&state), Some("evict"));
    }

    /// Checks the first five nudges, and then the rows of seconds since the start and steps.
    fn assert_after_five_nudges(state: &ClusterState, rows: &[(u64, &str)]) {
        let five_nudges = [1, 3, 7, 15, 31].map(|second| [(second - 1, ""), (second, "nudge")]);
        let mut repairs = Repairs::default();
        let start = start_time();
        let decisions = Queue::new(Settings::default()).step(state, None, start);
        for &(seconds, expected) in five_nudges.as_flattened().iter().chain(rows) {
            let due = repairs.step(
                state,
                &decisions.may_create_claims,
                start.plus_seconds(seconds),
            );
            let steps: Vec<_> = due.iter().map(|repair| describe(&repair.step)).collect();
            assert_eq!(steps.join(", "), expected, "after {seconds} s");
        }
    }

    #[test]
    fn a_refused_pod_is_evicted_or_told_after_five_nudges_in_vain() {
        let mut state = cluster(&["t4"]);
        let claim = refused_share(&mut state, "1Gi");

        bind_pod(&mut state, &claim, Owner::ReplicaSet, "Pending");
        assert_after_five_nudges(&state, &[(62, ""), (63, "evict"), (64, "evict")]);

        bind_pod(&mut state, &claim, Owner::Nobody, "Pending");
        let rows = [
            (62, ""),
            (63, "tell, nudge"),
            (64, "tell"),
            (127, "tell, nudge"),
        ];
        assert_after_five_nudges(&state, &rows);
    }

    #[test]
    fn a_pod_that_waits_for_its_claim_is_only_ever_nudged() {
        let mut state = cluster(&["t4"]);
        let request = GpuRequest::new(Amount::Gpus(1), 0);
        state.add_generated_template(&request);
        let key = state.add_translated_pod(&request);
        state.pod_mut(&key).owner = Some(crate::model::OwnerId::of_uid("owner"));
        assert_after_five_nudges(&state, &[(63, "nudge"), (64, ""), (127, "nudge")]);
    }
}
