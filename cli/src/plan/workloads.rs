//! This file does to manifests what the API server, our webhook and Kubernetes' controllers would:
//! it admits each object, and works out which pods a workload creates. It does no I/O.

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_scheduling::{
    admission,
    model::ObjectKey,
    state::ClusterState,
    translate::{self, TranslationOptions},
};

use crate::snapshot::Snapshot;

const MAX_REPLICAS: u64 = 100_000;
/// The fields whose values are maps of quantities.
const QUANTITY_MAPS: [&str; 4] = ["limits", "requests", "hard", "overhead"];

pub struct Workload {
    pub kind: String,
    pub key: ObjectKey,
    pub replicas: Replicas,
    /// Its pod after translation, without a name.
    pub pod: core::Pod,
}

#[derive(Clone, Copy)]
pub enum Replicas {
    Count(u64),
    OnePerNode,
}

/// Adds classes, quotas, claims and templates to `state`, and returns the workloads. `namespace` is
/// for the objects that name none.
pub fn load(
    state: &mut ClusterState,
    objects: &[Value],
    namespace: &str,
    options: TranslationOptions,
) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for object in objects {
        let label = || format!("{} {}", kind_of(object), name_of(object));
        add_to_state(state, object, namespace).with_context(label)?;
        let workload = Workload::read(object, namespace, options).with_context(label)?;
        workloads.extend(workload);
    }
    Ok(workloads)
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
            state.apply(&quota);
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
            if !state.claims.contains_key(&ObjectKey::of(&claim)) {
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
    fn read(object: &Value, namespace: &str, options: TranslationOptions) -> Result<Option<Self>> {
        let Some(replicas) = replicas_of(object)? else {
            return Ok(None);
        };
        let mut pod = pod_of(object)?;
        translate::translate_pod(&mut pod, options)
            .map_err(|error| anyhow!("it would be refused: {error}"))?;
        let namespace = object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(namespace);
        Ok(Some(Self {
            kind: kind_of(object).into(),
            key: ObjectKey::new(namespace, name_of(object)),
            replicas,
            pod: parse(&pod, Some(namespace))?,
        }))
    }

    fn owns(&self, pod: &core::Pod) -> bool {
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

/// Frees what the workloads already hold in the cluster, because their manifests replace them.
pub fn remove_existing_pods(snapshot: &mut Snapshot, workloads: &[Workload]) {
    for pod in &snapshot.pods {
        if !workloads.iter().any(|workload| workload.owns(pod)) {
            continue;
        }
        snapshot.state.delete::<core::Pod>(ObjectKey::of(pod));
        for claim in &snapshot.claims {
            let mut owners = claim.owner_references().iter();
            if owners.any(|owner| Some(&owner.uid) == pod.metadata.uid.as_ref()) {
                snapshot
                    .state
                    .delete::<api::ResourceClaim>(ObjectKey::of(claim));
            }
        }
    }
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

/// The pod that a workload creates, with only its annotations and its spec.
fn pod_of(object: &Value) -> Result<Value> {
    let template = match kind_of(object) {
        "Pod" => Some(object),
        _ => object.pointer(translate::template_pointer(object)),
    };
    let template = template
        .filter(|template| template["spec"]["containers"].is_array())
        .context("it has no containers")?;
    let mut pod = json!({
        "metadata": {"annotations": template["metadata"]["annotations"]},
        "spec": template["spec"],
    });
    // A pod that was saved from a cluster names the node that it ran on. It is placed afresh.
    if pod["spec"]["resourceClaims"].is_array() {
        pod["spec"]["nodeName"] = Value::Null;
    }
    Ok(pod)
}

fn kind_of(object: &Value) -> &str {
    object["kind"].as_str().unwrap_or_default()
}

fn name_of(object: &Value) -> &str {
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str();
    name.or(metadata["generateName"].as_str())
        .unwrap_or_default()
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
    use tranche_scheduling::translate::{Settings, TimesliceClaims};

    use super::*;

    #[test]
    fn without_consumable_capacity_a_share_is_refused_and_a_whole_gpu_is_not() {
        let options = TranslationOptions {
            settings: Settings {
                replicas: 0,
                max_devices: 8,
            },
            timeslice_claims: TimesliceClaims::Allowed,
            consumable_capacity: false,
        };
        let load_pod = |milli: &str| {
            let container = json!({"name": "main", "resources": {"limits": {GPU_MILLI: milli}}});
            let pod = json!({"kind": "Pod", "spec": {"containers": [container]}});
            let mut state = ClusterState::new(Cluster::CURRENT);
            let workloads = load(&mut state, &[pod], "default", options);
            workloads
                .map(|all| all.len())
                .map_err(|error| format!("{error:#}"))
        };
        let refusal = load_pod("500").unwrap_err();
        assert!(refusal.contains(CAPACITY_GATE), "{refusal}");
        assert_eq!(load_pod("1000"), Ok(1));
    }
}
