//! This file turns the verdicts into Events, and into totals for metrics.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    units::Bytes,
};

use super::verdict::{Outcome, Verdict, Verdicts};
use crate::{
    explain::{OtherScheduler, Reason},
    model::{ObjectKey, Pod, read_ahead, touch_text, touch_waiting_pod},
    state::ClusterState,
};

/// How long another scheduler gets to give a pod the GPU that is free for it.
const OTHER_SCHEDULERS_TIME: Duration = Duration::from_secs(10);

/// The pods that wait for one reason, and the GPU memory that they wait for.
#[derive(Clone, Copy, Debug, Default)]
pub struct UnmetDemand {
    pub pods: u64,
    pub memory: Bytes,
}

#[derive(Default)]
pub struct Report {
    pub events: Vec<EventSpec>,
    pub unmet: BTreeMap<Reason, UnmetDemand>,
}

impl Report {
    /// It leaves out the pods that have only just come.
    pub fn of(state: &ClusterState, verdicts: &Verdicts, now: Timestamp) -> Self {
        let mut report = Self {
            events: Vec::with_capacity(verdicts.len()),
            unmet: BTreeMap::new(),
        };
        let pods = read_ahead(state.waiting_pods(), |(key, pod, _)| {
            touch_waiting_pod(key, pod);
            touch_text(&pod.uid);
        });
        for (key, pod, waiting) in pods {
            let verdict = verdicts.get(key);
            if let Some(verdict) = verdict {
                report.add(state, (key, pod), verdict, now);
            }
            let has_room =
                verdict.is_some_and(|verdict| matches!(verdict.outcome, Outcome::GoesTo(_)));
            // The watch of claims may bring an allocation later than that of pods brings the binding.
            let since = || waiting.start_time.unwrap_or(pod.created);
            if (pod.node.is_some() || has_room)
                && since() + OTHER_SCHEDULERS_TIME < now
                && let Some(OtherScheduler { message, remedy }) =
                    OtherScheduler::of(state, key, pod)
            {
                let subject = InvolvedObject::pod(key.namespace(), key.name(), &pod.uid);
                report.events.push(EventSpec::warning(
                    subject,
                    OtherScheduler::REASON,
                    format!("{message}; {remedy}"),
                ));
            }
        }
        report
    }

    fn add(
        &mut self,
        state: &ClusterState,
        (key, pod): (&ObjectKey, &Pod),
        verdict: &Verdict,
        now: Timestamp,
    ) {
        let is_held = matches!(verdict.outcome, Outcome::HeldByBudget);
        if !pod.is_stuck(is_held || state.pod_claims(key, pod).lacks_any(), now) {
            return;
        }
        let subject = || InvolvedObject::pod(key.namespace(), key.name(), &pod.uid);
        if let Some(explanation) = &verdict.explanation {
            let unmet = self.unmet.entry(explanation.reason).or_default();
            unmet.pods += 1;
            unmet.memory = unmet.memory + explanation.memory;
            // A preemptor gets its Event when it evicts.
            if !matches!(verdict.outcome, Outcome::Preempts(..)) {
                let objects = our_claims(state, key, pod).into_iter().chain([subject()]);
                let reason = explanation.reason.as_str();
                self.events.extend(
                    objects.map(|object| EventSpec::warning(object, reason, &explanation.message)),
                );
            }
        }
        if let Some(obstacle) = verdict.obstacle {
            self.events.push(EventSpec::warning(
                subject(),
                "GpuPreemptionBlocked",
                obstacle.to_string(),
            ));
        }
    }
}

/// The unallocated claims that get the Event too. A pod's only claim always does, since it may
/// name a misspelt class.
fn our_claims(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Vec<InvolvedObject> {
    let mut objects = Vec::new();
    if state.existing_claims(key, pod).next().is_none() {
        return objects;
    }
    let claims = state.pod_claims(key, pod);
    for (spec, claim) in &claims.open {
        if let Some((key, claim)) = claim
            && (claims.open.len() == 1 || state.uses_our_classes(spec))
        {
            objects.push(InvolvedObject::claim(
                key.namespace(),
                key.name(),
                &claim.uid,
            ));
        }
    }
    objects
}
