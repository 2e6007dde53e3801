//! The third step of translation writes the decision into the pod. It edits JSON, so that unknown
//! fields survive.

use serde_json::{Value, json};
use tranche_api::{names::NVIDIA_GPU, quantity::Quantity};

use super::{decide::Translation, read::gpu_requests_of};
use crate::model::{
    CLAIM_PREFIX, LIMITS_ANNOTATION, REQUESTS_ANNOTATION,
    json::{annotate, items, push, remove_resource, set, set_resource},
    quota_usage::{RecordedLimits, format_amount},
};

impl Translation {
    /// `pod` has to be the one that was read.
    pub fn write_to(&self, pod: &mut Value) {
        for change in &self.limit_changes {
            let container = change.container.get_mut(pod);
            for name in change.removed.keys() {
                remove_resource(container, name);
            }
            for (name, amount) in &change.left {
                set_resource(container, name, *amount);
            }
        }
        if self.claims.is_empty() {
            return;
        }
        self.add_claims(pod);
        annotate(
            pod,
            LIMITS_ANNOTATION,
            limits_annotation(&self.recorded_limits),
        );

        let spec = &mut pod["spec"];
        // Managed clusters add this toleration only to pods that still name the resource.
        let toleration = json!({"key": NVIDIA_GPU, "operator": "Exists", "effect": "NoSchedule"});
        if !items(&spec["tolerations"]).contains(&toleration) {
            push(spec, "tolerations", toleration);
        }
        if self.replaces_scheduler {
            spec["schedulerName"] = "default-scheduler".into();
        }
        if let Some(fields) = spec.as_object_mut().filter(|_| self.drops_runtime_class) {
            fields.remove("runtimeClassName");
        }
    }

    fn add_claims(&self, pod: &mut Value) {
        let mut requests = gpu_requests_of(pod);
        for claim in &self.claims {
            let template = claim.request.template_name();
            let name = format!(
                "{CLAIM_PREFIX}{}",
                items(&pod["spec"]["resourceClaims"]).len()
            );
            let entry = json!({"name": name, "resourceClaimTemplateName": template});
            push(&mut pod["spec"], "resourceClaims", entry);
            for user in &claim.users {
                push(
                    &mut user.get_mut(pod)["resources"],
                    "claims",
                    json!({"name": name}),
                );
            }
            requests.insert(template, claim.request.clone());
        }
        annotate(pod, REQUESTS_ANNOTATION, json!(requests).to_string());
    }
}

fn limits_annotation(recorded: &RecordedLimits) -> String {
    let mut stored = json!({});
    for (container, limits) in recorded {
        for (name, amount) in limits
            .iter()
            .filter(|(_, amount)| **amount > Quantity::ZERO)
        {
            set(&mut stored[container], name, format_amount(*amount).into());
        }
    }
    stored.to_string()
}
