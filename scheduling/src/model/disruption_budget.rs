//! This file reads a PodDisruptionBudget, and matches it with the labels of pods.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::policy::v1::PodDisruptionBudget, apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube_core::{Selector, SelectorExt};

use super::key::ObjectKey;

/// A pod's labels as `key=value,...`, which takes a tenth of the memory of a map. No label can
/// contain either separator.
#[derive(Clone, Debug, Default)]
pub struct PodLabels(Box<str>);

impl PodLabels {
    pub fn new(labels: Option<&BTreeMap<String, String>>) -> Self {
        let pairs = labels.into_iter().flatten();
        let pairs: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        Self(pairs.join(",").into())
    }

    /// An invalid selector matches nothing.
    pub(super) fn match_selector(&self, selector: &LabelSelector) -> bool {
        Selector::try_from(selector.clone()).is_ok_and(|selector| self.matches(&selector))
    }

    fn matches(&self, selector: &Selector) -> bool {
        let pairs = self.0.split(',').filter_map(|pair| pair.split_once('='));
        let labels = pairs.map(|(key, value)| (key.into(), value.into()));
        selector.matches(&labels.collect())
    }
}

#[derive(Clone, Debug)]
pub struct DisruptionBudget {
    selector: Option<Selector>,
    /// How many of its pods the API server would evict now.
    pub allowed: usize,
}

impl DisruptionBudget {
    pub fn read(budget: &PodDisruptionBudget) -> Self {
        // The API server refuses every eviction while the status is behind the spec.
        let status = budget
            .status
            .as_ref()
            .filter(|status| status.observed_generation >= budget.metadata.generation);
        Self {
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
        labels: &PodLabels,
    ) {
        for (key, budget) in budgets {
            if key.namespace() == pod.namespace() && budget.covers(labels) {
                budget.allowed = budget.allowed.saturating_sub(1);
            }
        }
    }

    /// An empty selector covers every pod of the namespace, and a missing one covers none.
    pub fn covers(&self, labels: &PodLabels) -> bool {
        self.selector
            .as_ref()
            .is_some_and(|selector| labels.matches(selector))
    }
}
