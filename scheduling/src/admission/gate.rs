//! This file decides which new pods get our scheduling gate.

use serde_json::{Value, json};

use crate::{
    model::{
        FREE_GPU_TAINT, ObjectKey, PLACEMENT_ANNOTATION, REQUESTS_ANNOTATION, SCHEDULING_GATE,
        Strategy,
        json::{items, push},
    },
    state::ClusterState,
};

/// The scheduler takes a nominated node without scoring, which would override these.
const PREFERENCES: [&str; 4] = [
    "/topologySpreadConstraints/0",
    "/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution/0",
    "/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution/0",
    "/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution/0",
];

/// Gates a pod that a nomination can help. Fails if the pod names an unknown strategy.
pub fn add_gate(
    state: &ClusterState,
    namespace: &str,
    pod: &mut Value,
    default_strategy: Strategy,
) -> Result<(), String> {
    let strategy = match pod["metadata"]["annotations"][PLACEMENT_ANNOTATION].as_str() {
        Some(text) => text.parse()?,
        None => default_strategy,
    };
    let gates = items(&pod["spec"]["schedulingGates"]);
    let is_gated = gates.iter().any(|gate| gate["name"] == SCHEDULING_GATE);
    if !is_gated
        && strategy != Strategy::Off
        && accepts_nomination(&pod["spec"])
        && may_use_our_devices(state, namespace, pod)
        && has_several_gpu_nodes(state)
    {
        push(
            &mut pod["spec"],
            "schedulingGates",
            json!({"name": SCHEDULING_GATE}),
        );
    }
    // The taint is not meant for GPU pods, and would outweigh the preferences of one that the
    // scheduler places by itself.
    let toleration = json!({"key": FREE_GPU_TAINT, "operator": "Exists"});
    if (strategy == Strategy::Off || !accepts_nomination(&pod["spec"]))
        && state
            .nodes()
            .iter()
            .any(|node| node.taint_value(FREE_GPU_TAINT).is_some())
        && !items(&pod["spec"]["tolerations"]).contains(&toleration)
    {
        push(&mut pod["spec"], "tolerations", toleration);
    }
    Ok(())
}

fn accepts_nomination(spec: &Value) -> bool {
    spec["nodeName"].as_str().is_none_or(str::is_empty)
        && spec["schedulerName"]
            .as_str()
            .is_none_or(|name| name == "default-scheduler")
        && PREFERENCES
            .iter()
            .all(|pointer| spec.pointer(pointer).is_none())
}

fn may_use_our_devices(state: &ClusterState, namespace: &str, pod: &Value) -> bool {
    let is_translated = pod["metadata"]["annotations"][REQUESTS_ANNOTATION].is_string();
    let references = items(&pod["spec"]["resourceClaims"]);
    is_translated
        || references
            .iter()
            .any(|reference| may_be_ours(state, namespace, reference))
}

fn may_be_ours(state: &ClusterState, namespace: &str, reference: &Value) -> bool {
    if let Some(name) = reference["resourceClaimTemplateName"].as_str() {
        // A template that came in the same file as the pod may not have been seen yet.
        let template = state.templates().get(&ObjectKey::new(namespace, name));
        return template.is_none_or(|template| state.uses_our_classes(&template.spec));
    }
    let name = reference["resourceClaimName"].as_str().unwrap_or_default();
    let claim = state.claims().get(&ObjectKey::new(namespace, name));
    claim.is_some_and(|claim| !claim.is_allocated() && state.uses_our_classes(&claim.spec))
}

fn has_several_gpu_nodes(state: &ClusterState) -> bool {
    let mut gpu_nodes = state.nodes().iter().filter(|node| !node.gpus.is_empty());
    gpu_nodes.nth(1).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::fixtures::cluster;

    #[test]
    fn a_pod_with_preferences_of_its_own_is_not_gated() {
        for (spec, expected) in [
            (json!({}), true),
            (json!({"topologySpreadConstraints": [{}]}), false),
            (json!({"nodeName": "n0"}), false),
        ] {
            let mut pod = json!({
                "metadata": {"annotations": {REQUESTS_ANNOTATION: "{}"}},
                "spec": spec,
            });
            add_gate(&cluster(&["t4", "t4"]), "ns", &mut pod, Strategy::Pack).unwrap();
            assert_eq!(pod["spec"]["schedulingGates"].is_array(), expected, "{pod}");
        }
    }
}
