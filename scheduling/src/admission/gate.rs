//! This file decides which new pods get our scheduling gate.

use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    model::{
        FREE_GPU_TAINT, GpuStrategy, NodeConstraints, ObjectKey, PLACEMENT_ANNOTATION,
        POD_GROUP_ANNOTATION, Preferences, REQUESTS_ANNOTATION, SCHEDULING_GATE, Strategy,
        json::{annotate, items, push},
    },
    state::ClusterState,
};

pub fn record_pod_group(pod: &mut Value) {
    if let Some(name) = group_name(&pod["spec"]).map(String::from) {
        annotate(pod, POD_GROUP_ANNOTATION, name);
    }
}

fn group_name(spec: &Value) -> Option<&str> {
    spec["schedulingGroup"]["podGroupName"].as_str()
}

/// A gang's pods are bound together, so they cannot be released one after the other. In Kubernetes
/// 1.35, a pod names its gang in `workloadRef`.
fn may_be_in_gang(state: &ClusterState, namespace: &str, spec: &Value) -> bool {
    !spec["workloadRef"].is_null()
        || group_name(spec)
            .is_some_and(|name| !state.is_group_without_gang(&ObjectKey::new(namespace, name)))
}

/// Gates a pod for which a node or a GPU can be chosen. Returns a warning if the pod's own choice of
/// a GPU cannot be followed, and fails if it names an unknown strategy.
pub fn add_gate(
    state: &ClusterState,
    namespace: &str,
    pod: &mut Value,
    default_strategy: Strategy,
) -> Result<Option<String>, String> {
    let strategy = match pod["metadata"]["annotations"][PLACEMENT_ANNOTATION].as_str() {
        Some(text) => text.parse()?,
        None => default_strategy,
    };
    let gpu_strategy = GpuStrategy::of_pod(|name| pod["metadata"]["annotations"][name].as_str())?;
    let spec = PodSpec::deserialize(&pod["spec"]).ok().filter(|spec| {
        strategy != Strategy::Off
            && !may_be_in_gang(state, namespace, &pod["spec"])
            && spec.node_name.as_deref().is_none_or(str::is_empty)
            && spec
                .scheduler_name
                .as_deref()
                .is_none_or(|name| name == "default-scheduler")
    });
    let accepts_nomination = spec.as_ref().is_some_and(|spec| {
        !state.preferences_matter(&Preferences::read(spec), &NodeConstraints::read(spec))
    });
    let has_a_choice = match accepts_nomination {
        true => has_several_gpus(state),
        false => spec.is_some() && state.nodes().iter().any(|node| node.gpu_count() > 1),
    };
    let gates = items(&pod["spec"]["schedulingGates"]);
    let is_gated = gates.iter().any(|gate| gate["name"] == SCHEDULING_GATE);
    if !is_gated && has_a_choice && may_use_our_devices(state, namespace, pod) {
        push(
            &mut pod["spec"],
            "schedulingGates",
            json!({"name": SCHEDULING_GATE}),
        );
    }
    // The taint is not meant for GPU pods, and would outweigh the preferences of one that the
    // scheduler places by itself.
    let toleration = json!({"key": FREE_GPU_TAINT, "operator": "Exists"});
    if !accepts_nomination
        && state
            .nodes()
            .iter()
            .any(|node| node.taint_value(FREE_GPU_TAINT).is_some())
        && !items(&pod["spec"]["tolerations"]).contains(&toleration)
    {
        push(&mut pod["spec"], "tolerations", toleration);
    }
    Ok(gpu_strategy.filter(|_| !accepts_nomination).map(|_| {
        "its own choice of a GPU has no effect, because the scheduler chooses its node; remove its \
         preferences for nodes, or set the chart value gpuPlacement"
            .into()
    }))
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

fn has_several_gpus(state: &ClusterState) -> bool {
    let mut gpus = state.nodes().iter().flat_map(|node| node.real_gpus());
    gpus.nth(1).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::fixtures::cluster;

    #[test]
    fn a_pod_with_preferences_of_its_own_is_not_gated() {
        let preferring = |preference: Value| {
            let terms = json!([{"weight": 1, "preference": preference}]);
            json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}})
        };
        let one_of =
            |key: &str, values: &[&str]| json!([{"key": key, "operator": "In", "values": values}]);
        for (spec, expected) in [
            (
                preferring(
                    json!({"matchExpressions": one_of("hub.jupyter.org/node-purpose", &["user"])}),
                ),
                true,
            ),
            (
                preferring(json!({"matchFields": one_of("metadata.name", &["n0", "n1"])})),
                true,
            ),
            (
                preferring(json!({"matchFields": one_of("metadata.name", &["n1"])})),
                false,
            ),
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

    #[test]
    fn on_one_node_a_pod_is_gated_for_the_choice_of_its_gpu_whatever_it_prefers() {
        let pod = |annotation: &str| {
            json!({
                "metadata": {"annotations": {REQUESTS_ANNOTATION: "{}", "tranche.dev/gpu-placement": annotation}},
                "spec": {"topologySpreadConstraints": [{}]},
            })
        };
        for (gpus, expected) in [("t4", false), ("t4:2", true)] {
            let mut pod = pod("spread");
            add_gate(&cluster(&[gpus]), "ns", &mut pod, Strategy::Pack).unwrap();
            assert_eq!(pod["spec"]["schedulingGates"].is_array(), expected);
        }
        let error = add_gate(&cluster(&[]), "ns", &mut pod("binpack"), Strategy::Pack);
        assert!(error.unwrap_err().ends_with("write auto, spread or pack"));
    }

    #[test]
    fn a_pod_with_preferences_takes_turns_for_gpus_and_is_told_that_its_own_choice_is_lost() {
        let mut pod = json!({
            "metadata": {"annotations": {REQUESTS_ANNOTATION: "{}", "tranche.dev/gpu-placement": "pack"}},
            "spec": {"topologySpreadConstraints": [{}]},
        });
        let warning = add_gate(&cluster(&["t4:2", "t4"]), "ns", &mut pod, Strategy::Pack);
        assert!(warning.unwrap().unwrap().contains("has no effect"));
        assert!(pod["spec"]["schedulingGates"].is_array());
    }
}
