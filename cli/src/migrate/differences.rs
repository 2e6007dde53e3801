//! This file finds the workloads and claims that would behave differently under Tranche.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};
use tranche_api::names::NVIDIA_GPU;
use tranche_scheduling::{
    admission::{near_misses, old_stack_warnings},
    advertise::is_kept_label,
    model::resource_names::HAMI_RESOURCES,
    state::ClusterState,
    translate::{self, PodContext, TranslationOptions, nvidia_claims},
};

use super::values::Values;
use crate::{
    chart_values::ChartValues,
    kinds::{WORKLOAD_KINDS, items, kind_of, name_of, pod_template},
    snapshot::Snapshot,
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Difference {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub message: String,
}

pub fn find(snapshot: &Snapshot, workloads: &[Value], values: &Values) -> BTreeSet<Difference> {
    let mut options =
        ChartValues::default().translation(snapshot.state.cluster().consumable_capacity);
    options.replicas = values.sharing.replicas;
    options.naming = values.sharing.naming;

    let mut differences = BTreeSet::new();
    let mut add = |namespace: &str, kind: &str, name: &str, messages: Vec<String>| {
        differences.extend(messages.into_iter().map(|message| Difference {
            namespace: namespace.into(),
            kind: kind.into(),
            name: name.into(),
            message,
        }));
    };
    for object in workloads {
        let owner = &object["metadata"]["ownerReferences"][0];
        let has_ended = matches!(
            object["status"]["phase"].as_str(),
            Some("Succeeded" | "Failed")
        ) || !object["status"]["completionTime"].is_null();
        if has_ended || is_builtin_workload(owner) {
            continue;
        }
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
        let messages = of_workload(&snapshot.state, object, namespace, options, values);
        match owner["name"].as_str() {
            Some(name) => add(namespace, kind_of(owner), name, messages),
            None => add(namespace, kind_of(object), name_of(object), messages),
        }
    }
    for template in snapshot.templates.iter().filter(|_| values.nvidia_claims) {
        let translated = nvidia_claims::translate_devices(
            &mut json!(template.spec.spec.devices),
            options.consumable_capacity,
        );
        let namespace = template.namespace().unwrap_or_default();
        add(
            &namespace,
            "ResourceClaimTemplate",
            &template.name_any(),
            or_refusal(translated),
        );
    }
    for claim in snapshot
        .claims
        .iter()
        .filter(|claim| claim.owner_references().is_empty())
    {
        let spec = tranche_scheduling::model::ClaimSpec::read(&claim.spec);
        if spec
            .sub_requests()
            .any(|request| nvidia_claims::is_nvidia_class(&request.class))
        {
            let message =
                "a stored claim cannot be translated; delete it and apply it again".into();
            add(
                &claim.namespace().unwrap_or_default(),
                "ResourceClaim",
                &claim.name_any(),
                vec![message],
            );
        }
    }
    differences
}

/// Volcano has a kind `Job` too, whose pods have to be looked at one by one.
fn is_builtin_workload(owner: &Value) -> bool {
    let is_builtin = !owner["apiVersion"]
        .as_str()
        .unwrap_or_default()
        .contains('.');
    is_builtin
        && WORKLOAD_KINDS
            .iter()
            .any(|kind| kind.name == kind_of(owner))
}

fn or_refusal(translated: Result<Vec<String>, String>) -> Vec<String> {
    translated.unwrap_or_else(|error| vec![format!("it would be refused: {error}")])
}

fn of_workload(
    state: &ClusterState,
    object: &Value,
    namespace: &str,
    options: TranslationOptions,
    values: &Values,
) -> Vec<String> {
    let written = pod_template(object);
    let is_pod = kind_of(object) == "Pod";
    let mut pod = json!({"metadata": written["metadata"], "spec": written["spec"]});
    if is_pod {
        pod["spec"]["nodeName"] = Value::Null;
    }
    let context = PodContext {
        limits: state.gpu_limits(namespace),
        ..PodContext::default()
    };
    translate::apply_defaults(&mut pod, &context.limits);
    let mut messages = or_refusal(translate::translate_pod(&mut pod, options, &context));
    messages.extend(old_stack_warnings(&pod, options));
    messages.extend(near_misses(state, written, (!is_pod).then_some(object)));

    let spec = &written["spec"];
    if translate::gpu_requests_of(&pod).is_empty() {
        return messages;
    }
    messages.extend(selected_labels(spec).filter(|label| label.starts_with("nvidia.com/") && !is_kept_label(label)).map(|label| {
        format!("it selects nodes by {label}, which Tranche does not set; set that label yourself, or select by another")
    }));
    if is_pod && items(&object["metadata"]["ownerReferences"]).is_empty() {
        messages.push(
            "it has no owner, so kubectl drain stops at it; delete it, and create it again".into(),
        );
    }
    if !values.hami_defaults.is_empty() && items(&spec["containers"]).iter().any(leaves_a_size_open)
    {
        messages.push(format!(
            "Tranche does not apply HAMi's {}; write the size, or give the namespace a LimitRange with that default and with nvidia.com/gpu: 0",
            values.hami_defaults.join(" and ")
        ));
    }
    messages
}

fn leaves_a_size_open(container: &Value) -> bool {
    let has = |name: &str| !container["resources"]["limits"][name].is_null();
    let [memory, percentage, cores, _] = HAMI_RESOURCES.map(has);
    has(NVIDIA_GPU) && !((memory || percentage) && cores)
}

fn selected_labels(spec: &Value) -> impl Iterator<Item = &str> {
    let required =
        &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let requirements = items(&required["nodeSelectorTerms"])
        .iter()
        .flat_map(|term| items(&term["matchExpressions"]));
    let selector = spec["nodeSelector"]
        .as_object()
        .into_iter()
        .flat_map(|labels| labels.keys());
    selector
        .map(String::as_str)
        .chain(requirements.filter_map(|each| each["key"].as_str()))
}
