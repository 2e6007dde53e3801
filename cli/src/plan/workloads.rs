//! This file does to manifests what the API server, our webhook and Kubernetes' controllers would:
//! it admits each object, and works out which pods a workload creates. It does no I/O.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_scheduling::{
    admission, autosize,
    model::{LearnedSize, ObjectKey, ignored_lines},
    state::ClusterState,
    translate::{self, PodContext, TranslationOptions, nvidia_claims},
};

use super::kinds::is_foreign;
use crate::{
    chart_values::ChartValues,
    kinds::{items, kind_of, name_of, pod_template},
};

const MAX_REPLICAS: u64 = 100_000;
/// The fields whose values are maps of quantities.
const QUANTITY_MAPS: [&str; 9] = [
    "limits",
    "requests",
    "hard",
    "overhead",
    "min",
    "max",
    "default",
    "defaultRequest",
    "maxLimitRequestRatio",
];

pub struct Workload {
    pub kind: String,
    pub key: ObjectKey,
    pub replicas: Replicas,
    /// Its pod after translation, without a name.
    pub pod: core::Pod,
    pub manifest: Value,
}

#[derive(Clone, Copy)]
pub enum Replicas {
    Count(u64),
    OnePerNode,
}

#[derive(Default)]
pub struct Loaded {
    pub workloads: Vec<Workload>,
    pub warnings: Vec<String>,
    /// Whether another program's object would create GPU pods.
    pub leaves_pods_out: bool,
}

/// Adds classes, quotas, LimitRanges, claims and templates to `state`, and returns the workloads.
/// `namespace` is for the objects that name none.
pub fn load(
    state: &mut ClusterState,
    objects: Vec<Value>,
    namespace: &str,
    values: &ChartValues,
) -> Result<Loaded> {
    let options = values.translation(state.cluster().consumable_capacity);
    let mut loaded = Loaded::default();
    for mut object in without_repeats(objects, namespace, &mut loaded.warnings) {
        let display_name = display_name(&object);
        let mut warnings = Vec::new();
        if is_foreign(&object) {
            if asks_for_gpus(&object) {
                warnings.push("its pods are left out, because another program creates them".into());
                loaded.leaves_pods_out = true;
            }
        } else {
            if values.nvidia_claims {
                warnings = translate_claim(&mut object, options).context(display_name.clone())?;
            }
            add_to_state(state, &object, namespace).context(display_name.clone())?;
            let workload = Workload::read(state, object, namespace, options, &mut warnings);
            loaded
                .workloads
                .extend(workload.context(display_name.clone())?);
        }
        loaded.warnings.extend(
            warnings
                .iter()
                .map(|warning| format!("{display_name}: {warning}")),
        );
    }
    Ok(loaded)
}

/// The API server would refuse the workload, so none of its pods would run.
fn check_name(object: &Value) -> Result<()> {
    let metadata = &object["metadata"];
    let generated = metadata["generateName"]
        .as_str()
        .map(|prefix| format!("{prefix}x"));
    let name = metadata["name"]
        .as_str()
        .map(Into::into)
        .or(generated)
        .unwrap_or_default();
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
    };
    ensure!(
        name.len() <= 253 && name.split('.').all(is_label),
        "{name:?} is no valid name; write up to 253 lower-case letters, digits, hyphens and dots in metadata.name"
    );
    Ok(())
}

/// By this, the simulation knows a workload's replicas. A DaemonSet has only one on each node.
fn owner_reference(object: &Value, namespace: &str) -> Option<Value> {
    let kind = match kind_of(object) {
        "Pod" | "DaemonSet" => return None,
        "CronJob" => "Job",
        "Deployment" => "ReplicaSet",
        kind => kind,
    };
    Some(json!({
        "apiVersion": object["apiVersion"].as_str().unwrap_or_default(),
        "kind": kind,
        "name": name_of(object),
        "uid": format!("{namespace} {}", display_name(object)),
        "controller": true,
    }))
}

fn display_name(object: &Value) -> String {
    format!("{} {}", kind_of(object), name_of(object))
}

/// As with `kubectl apply`, the last manifest of an object replaces the earlier ones.
fn without_repeats(objects: Vec<Value>, namespace: &str, warnings: &mut Vec<String>) -> Vec<Value> {
    let mut unique: Vec<Value> = Vec::new();
    let mut positions = HashMap::new();
    for object in objects {
        let metadata = &object["metadata"];
        let namespace = metadata["namespace"].as_str().unwrap_or(namespace);
        let identity = (
            is_foreign(&object),
            display_name(&object),
            namespace.to_owned(),
        );
        let position = *positions.entry(identity).or_insert(unique.len());
        if position == unique.len() || metadata["name"].is_null() {
            unique.push(object);
        } else {
            warnings.push(format!(
                "{}: it is given twice, and the last one counts",
                display_name(&object)
            ));
            unique[position] = object;
        }
    }
    unique
}

fn asks_for_gpus(object: &Value) -> bool {
    let text = object["spec"].to_string();
    let gpu_words = ["nvidia.com/", "tranche.dev/", "resourceClaims"];
    // A queue or a node pool names GPUs too, and has no pods.
    let has_pods = text.contains("\"limits\"") && text.contains("\"resources\"")
        || text.contains("\"containers\"");
    has_pods && gpu_words.iter().any(|part| text.contains(part))
}

fn translate_claim(object: &mut Value, options: TranslationOptions) -> Result<Vec<String>> {
    let pointer = match kind_of(object) {
        "ResourceClaim" => "/spec/devices",
        "ResourceClaimTemplate" => "/spec/spec/devices",
        _ => return Ok(Vec::new()),
    };
    let Some(devices) = object.pointer_mut(pointer) else {
        return Ok(Vec::new());
    };
    nvidia_claims::translate_devices(devices, options.consumable_capacity)
        .map_err(|error| anyhow!("it would be refused: {error}"))
}

/// Does nothing for a kind that has no bearing on GPUs.
fn add_to_state(state: &mut ClusterState, object: &Value, namespace: &str) -> Result<()> {
    match kind_of(object) {
        "DeviceClass" => {
            let class: api::DeviceClass = parse(object, None)?;
            state.apply(&class);
        }
        "ResourceQuota" => {
            let quota: core::ResourceQuota = parse(object, Some(namespace))?;
            let ignored = ignored_lines(&quota);
            ensure!(ignored.is_empty(), ignored.join("; also, "));
            state.apply(&quota);
        }
        "LimitRange" => {
            let range: core::LimitRange = parse(object, Some(namespace))?;
            state.apply(&range);
        }
        "ResourceClaimTemplate" => {
            let template: api::ResourceClaimTemplate = parse(object, Some(namespace))?;
            admit_claim(state, &template.spec.spec)?;
            state.apply(&template);
        }
        "ResourceClaim" => {
            let claim: api::ResourceClaim = parse(object, Some(namespace))?;
            admit_claim(state, &claim.spec)?;
            // A claim that exists cannot be changed, and keeps its allocation.
            if !state.claims().contains_key(&ObjectKey::of(&claim)) {
                state.apply(&claim);
            }
        }
        _ => {}
    }
    Ok(())
}

fn admit_claim(state: &ClusterState, spec: &api::ResourceClaimSpec) -> Result<()> {
    let errors = admission::check_claim(state, spec).errors;
    ensure!(
        errors.is_empty(),
        "it would be refused: {}",
        errors.join("; also, ")
    );
    Ok(())
}

impl Workload {
    /// Returns `None` for a kind that creates no pods.
    fn read(
        state: &ClusterState,
        object: Value,
        namespace: &str,
        options: TranslationOptions,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let Some(replicas) = replicas_of(&object)? else {
            return Ok(None);
        };
        check_name(&object)?;
        let namespace = object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(namespace);
        let mut pod = pod_of(&object)?;
        let owner = (kind_of(&object) != "Pod").then_some(&object);
        warnings.extend(admission::near_misses(state, pod_template(&object), owner));

        let context = PodContext {
            limits: state.gpu_limits(namespace),
            gpu_claims: gpu_claims_of(state, namespace, &pod),
            ..PodContext::default()
        };
        translate::apply_defaults(&mut pod, &context.limits);
        let workload = format!("{}/{}", kind_of(&object).to_lowercase(), name_of(&object));
        let learned = state
            .learned_sizes()
            .get(&LearnedSize::key(namespace, &workload));
        if let Some(learned) = learned.filter(|_| autosize::is_wanted(&pod)) {
            let written = pod["spec"].clone();
            autosize::give_sizes(&mut pod, learned, options, &context);
            if pod["spec"] != written {
                warnings.push(format!(
                    "its pods get the sizes that it has learned, which are {}",
                    learned.summary
                ));
            }
        }
        let translated = translate::translate_pod(&mut pod, options, &context);
        warnings.extend(translated.map_err(|error| anyhow!("it would be refused: {error}"))?);
        warnings.extend(admission::old_stack_warnings(&pod, options));
        if let Some(reference) = owner_reference(&object, namespace) {
            pod["metadata"]["ownerReferences"] = json!([reference]);
        }
        Ok(Some(Self {
            kind: kind_of(&object).into(),
            key: ObjectKey::new(namespace, name_of(&object)),
            replicas,
            pod: parse(&pod, Some(namespace))?,
            manifest: object,
        }))
    }

    pub fn owns(&self, pod: &core::Pod) -> bool {
        if pod.namespace().as_deref() != Some(self.key.namespace()) {
            return false;
        }
        let mut owners = pod.owner_references().iter();
        self.is_or_creates("Pod", &pod.name_any())
            || owners.any(|owner| self.is_or_creates(&owner.kind, &owner.name))
    }

    fn is_or_creates(&self, kind: &str, name: &str) -> bool {
        match (self.kind.as_str(), kind) {
            // These name what they create after themselves, and add a suffix.
            ("Deployment", "ReplicaSet") | ("CronJob", "Job") => name
                .rsplit_once('-')
                .is_some_and(|(prefix, _)| prefix == self.key.name()),
            _ => kind == self.kind && name == self.key.name(),
        }
    }
}

/// The entries of a pod's `resourceClaims` that are for Tranche's GPUs.
fn gpu_claims_of(state: &ClusterState, namespace: &str, pod: &Value) -> Vec<String> {
    let ours = items(&pod["spec"]["resourceClaims"])
        .iter()
        .filter_map(|entry| {
            let key = |field: &str| Some(ObjectKey::new(namespace, entry[field].as_str()?));
            let spec = match key("resourceClaimName") {
                Some(claim) => &state.claims().get(&claim)?.spec,
                None => {
                    &state
                        .templates()
                        .get(&key("resourceClaimTemplateName")?)?
                        .spec
                }
            };
            entry["name"]
                .as_str()
                .filter(|_| state.uses_our_classes(spec))
        });
    ours.map(Into::into).collect()
}

/// How many pods run at once. Returns `None` for a kind that creates no pods.
fn replicas_of(object: &Value) -> Result<Option<Replicas>> {
    let count = match kind_of(object) {
        "Pod" => 1,
        "Deployment" | "StatefulSet" | "ReplicaSet" | "ReplicationController" => {
            count_at(object, "/spec/replicas")?.unwrap_or(1)
        }
        "Job" => parallel_pods(object, "/spec")?,
        "CronJob" => parallel_pods(object, "/spec/jobTemplate/spec")?,
        "DaemonSet" => return Ok(Some(Replicas::OnePerNode)),
        _ => return Ok(None),
    };
    Ok(Some(Replicas::Count(count)))
}

/// `job_spec` is the JSON pointer of a JobSpec.
fn parallel_pods(object: &Value, job_spec: &str) -> Result<u64> {
    let parallelism = count_at(object, &format!("{job_spec}/parallelism"))?;
    let completions = count_at(object, &format!("{job_spec}/completions"))?;
    Ok(parallelism
        .unwrap_or(1)
        .min(completions.unwrap_or(u64::MAX)))
}

fn count_at(object: &Value, pointer: &str) -> Result<Option<u64>> {
    let Some(value) = object.pointer(pointer).filter(|value| !value.is_null()) else {
        return Ok(None);
    };
    let count = value.as_u64().filter(|count| *count <= MAX_REPLICAS);
    ensure!(
        count.is_some(),
        "{pointer} is {value}; write a number from 0 to {MAX_REPLICAS}, without quotes"
    );
    Ok(count)
}

/// The pod that a workload creates, with only its annotations, its labels and its spec.
fn pod_of(object: &Value) -> Result<Value> {
    let template = pod_template(object);
    ensure!(
        template["spec"]["containers"].is_array(),
        "it has no containers"
    );
    let mut pod = json!({
        "metadata": {
            "annotations": template["metadata"]["annotations"],
            "labels": template["metadata"]["labels"],
        },
        "spec": template["spec"],
    });
    // A pod that was saved from a cluster names the node that it ran on. It is placed afresh.
    if pod["spec"]["resourceClaims"].is_array() {
        pod["spec"]["nodeName"] = Value::Null;
    }
    Ok(pod)
}

/// `default_namespace` is `None` for a kind that has no namespace.
fn parse<K>(object: &Value, default_namespace: Option<&str>) -> Result<K>
where
    K: DeserializeOwned + Resource,
{
    let mut object = object.clone();
    quote_quantities(&mut object);
    // A saved object has the status of the cluster that it came from.
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    let mut parsed: K = serde_json::from_value(object)?;
    let own_namespace = parsed.meta_mut().namespace.take();
    parsed.meta_mut().namespace =
        default_namespace.map(|default| own_namespace.unwrap_or(default.into()));
    Ok(parsed)
}

/// The API server accepts any number as a quantity, but the client library accepts only some.
fn quote_quantities(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(quote_quantities),
        Value::Object(fields) => {
            for (name, field) in fields {
                if QUANTITY_MAPS.contains(&name.as_str())
                    && let Some(amounts) = field.as_object_mut()
                {
                    for amount in amounts.values_mut().filter(|amount| amount.is_number()) {
                        *amount = amount.to_string().into();
                    }
                }
                quote_quantities(field);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::{
        cluster::Cluster,
        names::{CAPACITY_GATE, GPU_MILLI},
    };

    use super::*;

    #[test]
    fn without_consumable_capacity_a_share_is_refused_and_a_whole_gpu_is_not() {
        let load_pod = |milli: &str| {
            let container = json!({"name": "main", "resources": {"limits": {GPU_MILLI: milli}}});
            let pod = json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [container]}});
            let mut state = ClusterState::new(Cluster::CURRENT);
            state.update_cluster(|cluster| cluster.consumable_capacity = false);
            let workloads = load(&mut state, vec![pod], "default", &ChartValues::default());
            workloads
                .map(|loaded| loaded.workloads.len())
                .map_err(|error| format!("{error:#}"))
        };
        let refusal = load_pod("500").unwrap_err();
        assert!(refusal.contains(CAPACITY_GATE), "{refusal}");
        assert_eq!(load_pod("1000"), Ok(1));
    }
}
