//! This file keeps track of whether any admission policy or webhook of others validates new pods.

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingWebhookConfiguration,
};

use super::{
    cluster::ClusterState,
    updates::{WatchedResource, store},
};
use crate::model::ObjectKey;

/// The chart's own policies for pods.
const OWN_POLICIES: [&str; 2] = ["tranche-untranslated", "tranche-dry-runs"];
const OWN_WEBHOOKS: &str = "tranche";

impl ClusterState {
    pub fn has_policies_for_pods(&self) -> bool {
        !self.pod_policies.is_empty() || !self.pod_webhooks.is_empty()
    }
}

fn names_pods(resources: &Option<Vec<String>>) -> bool {
    resources
        .iter()
        .flatten()
        .any(|name| matches!(name.as_str(), "pods" | "pods/*" | "*" | "*/*"))
}

impl WatchedResource for ValidatingAdmissionPolicy {
    fn set(state: &mut ClusterState, key: ObjectKey, policy: Option<&Self>) {
        let rules = policy.and_then(|policy| {
            policy
                .spec
                .as_ref()?
                .match_constraints
                .as_ref()?
                .resource_rules
                .as_ref()
        });
        let sees_pods = rules
            .into_iter()
            .flatten()
            .any(|rule| names_pods(&rule.resources));
        store(
            &mut state.pod_policies,
            &key,
            (sees_pods && !OWN_POLICIES.contains(&key.name())).then_some(()),
        );
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.pod_policies.keys().cloned().collect()
    }
}

impl WatchedResource for ValidatingWebhookConfiguration {
    fn set(state: &mut ClusterState, key: ObjectKey, configuration: Option<&Self>) {
        let webhooks = configuration.and_then(|each| each.webhooks.as_ref());
        let mut rules = webhooks
            .into_iter()
            .flatten()
            .flat_map(|webhook| webhook.rules.iter().flatten());
        let sees_pods = rules.any(|rule| names_pods(&rule.resources));
        store(
            &mut state.pod_webhooks,
            &key,
            (sees_pods && key.name() != OWN_WEBHOOKS).then_some(()),
        );
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.pod_webhooks.keys().cloned().collect()
    }
}
