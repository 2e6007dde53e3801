//! This file reads a PodDisruptionBudget, and matches it with the labels of pods.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    api::{core::v1::PodStatus, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube_core::{Selector, SelectorExt};

use super::key::ObjectKey;

/// A pod's labels as `key=value,...`, which takes a tenth of the memory of a map. No label can
/// contain either separator.
#[derive(Clone, Debug, Default)]
pub struct PodLabels(pub(super) Arc<str>);

impl PodLabels {
    pub fn new(labels: Option<&BTreeMap<String, String>>) -> Self {
        let pairs = labels.into_iter().flatten();
        let pairs: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        Self(pairs.join(",").into())
    }

    /// An invalid selector matches nothing.
    pub fn match_selector(&self, selector: &LabelSelector) -> bool {
        Selector::try_from(selector.clone()).is_ok_and(|selector| self.matches(&selector))
    }

    fn matches(&self, selector: &Selector) -> bool {
        let pairs = self.0.split(',').filter_map(|pair| pair.split_once('='));
        let labels = pairs.map(|(key, value)| (key.into(), value.into()));
        selector.matches(&labels.collect())
    }
}

/// What the API server looks at when it is asked to evict a pod.
#[derive(Clone, Debug, Default)]
pub struct Disruption {
    pub labels: PodLabels,
    readiness: Readiness,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Readiness {
    Pending,
    NotReady,
    #[default]
    Ready,
}

impl Disruption {
    pub(super) fn read(labels: PodLabels, status: &PodStatus) -> Self {
        let mut conditions = status.conditions.iter().flatten();
        let readiness = if status.phase.as_deref() == Some("Pending") {
            Readiness::Pending
        } else if conditions.any(|each| each.type_ == "Ready" && each.status != "True") {
            Readiness::NotReady
        } else {
            Readiness::Ready
        };
        Self { labels, readiness }
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    /// No budget applies to a pod that has not started.
    pub fn ignores_budgets(&self) -> bool {
        self.readiness == Readiness::Pending
    }
}

#[derive(Clone, Debug)]
pub struct DisruptionBudget {
    selector: Option<Selector>,
    /// How many of its pods the API server would evict now.
    pub allowed: usize,
    /// Whether it would evict those that are not ready, beyond that number.
    lets_unready_go: bool,
}

impl DisruptionBudget {
    pub fn read(budget: &PodDisruptionBudget) -> Self {
        // The API server refuses every eviction while the status is behind the spec.
        let status = budget
            .status
            .as_ref()
            .filter(|status| status.observed_generation >= budget.metadata.generation);
        let policy = budget
            .spec
            .as_ref()
            .and_then(|spec| spec.unhealthy_pod_eviction_policy.as_deref());
        Self {
            lets_unready_go: policy == Some("AlwaysAllow")
                || status.is_some_and(|status| {
                    (1..=status.current_healthy).contains(&status.desired_healthy)
                }),
            selector: budget
                .spec
                .as_ref()
                .and_then(|spec| spec.selector.clone()?.try_into().ok()),
            allowed: status.map_or(0, |status| status.disruptions_allowed.max(0) as usize),
        }
    }

    /// Takes one from what each budget allows that covers an evicted pod.
    pub fn count_eviction(
        budgets: &mut BTreeMap<ObjectKey, Self>,
        pod: &ObjectKey,
        disruption: &Disruption,
    ) {
        for (key, budget) in budgets {
            if key.namespace() == pod.namespace()
                && budget.covers(&disruption.labels)
                && budget.counts(disruption)
            {
                budget.allowed = budget.allowed.saturating_sub(1);
            }
        }
    }

    /// Whether the eviction of a pod that it covers needs one of those that it allows.
    pub fn counts(&self, pod: &Disruption) -> bool {
        match pod.readiness {
            Readiness::Pending => false,
            Readiness::NotReady => !self.lets_unready_go,
            Readiness::Ready => true,
        }
    }

    /// An empty selector covers every pod of the namespace, and a missing one covers none.
    pub fn covers(&self, labels: &PodLabels) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| labels.matches(selector))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::state::fixtures::parse;

    #[test]
    fn a_pod_that_is_not_ready_counts_only_where_the_api_server_would_keep_it() {
        let unready =
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]});
        for (policy, healthy, status, counts) in [
            ("IfHealthyBudget", 2, unready.clone(), false),
            ("IfHealthyBudget", 1, unready.clone(), true),
            ("AlwaysAllow", 1, unready, false),
            ("AlwaysAllow", 2, json!({"phase": "Running"}), true),
            ("IfHealthyBudget", 1, json!({"phase": "Pending"}), false),
        ] {
            let budget = DisruptionBudget::read(&parse(json!({
                "spec": {"unhealthyPodEvictionPolicy": policy},
                "status": {"currentHealthy": healthy, "desiredHealthy": 2, "disruptionsAllowed": 0, "expectedPods": 3},
            })));
            let pod = Disruption::read(PodLabels::default(), &parse(status));
            assert_eq!(budget.counts(&pod), counts, "{policy} {healthy} {pod:?}");
        }
    }
}
