//! This file turns the explanations of all stuck pods into Events and into totals for metrics.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    units::Bytes,
};

use super::{
    explanation::{Explanation, Reason},
    pod::explain,
};
use crate::{
    model::{ObjectKey, fingerprint},
    state::{ClusterState, PodClaims, PodKind},
};

/// The pods that wait for one reason, and the GPU memory that they wait for.
#[derive(Clone, Copy, Debug, Default)]
pub struct UnmetDemand {
    pub pods: u64,
    pub memory: Bytes,
}

/// The result of one pass over the waiting pods.
#[derive(Default)]
pub struct StuckPods {
    pub events: Vec<EventSpec>,
    pub unmet: BTreeMap<Reason, UnmetDemand>,
    /// The replicas of a workload wait for the same reason, which is worked out once.
    cache: HashMap<u64, Option<Explanation>>,
}

impl StuckPods {
    /// Adds a pod, if it is stuck and GPUs are the obstacle.
    pub fn examine(&mut self, state: &ClusterState, key: &ObjectKey, now: Timestamp) {
        let Some(pod) = state.pods().get(key).filter(|pod| pod.is_stuck(now)) else {
            return;
        };
        let Some(waiting) = &pod.waiting else {
            return;
        };
        let claims = state.pod_claims(key, pod);
        let kind = PodKind::of(pod, waiting, &claims);
        let cached = self.cache.entry(cache_key(key, kind, &claims));
        let Some(explanation) = cached.or_insert_with(|| explain(state, key, pod)) else {
            return;
        };
        let unmet = self.unmet.entry(explanation.reason).or_default();
        unmet.pods += 1;
        unmet.memory = unmet.memory + explanation.memory;

        let mut objects = our_claims(state, &claims);
        objects.push(InvolvedObject::pod(key.namespace(), key.name(), &pod.uid));
        for object in objects {
            let reason = explanation.reason.as_str();
            self.events
                .push(EventSpec::warning(object, reason, &explanation.message));
        }
    }
}

/// A pod that lacks a claim may be waiting for its namespace's budget.
fn cache_key(key: &ObjectKey, kind: PodKind, claims: &PodClaims) -> u64 {
    let exist: Vec<_> = claims
        .open
        .iter()
        .map(|(_, claim)| claim.is_some())
        .collect();
    fingerprint((kind, key.namespace(), exist, &claims.missing))
}

/// The unallocated claims that get the Event too. A pod's only claim always does, since it may
/// name a misspelt class.
fn our_claims(state: &ClusterState, claims: &PodClaims) -> Vec<InvolvedObject> {
    let mut objects = Vec::new();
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
