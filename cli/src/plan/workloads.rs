//! What the API server and its controllers would make of some manifests. No I/O.

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tranche_controller::{
    admit,
    translate::{self, Settings, TimesliceClaims},
    world::{Key, Tracked, World},
};

use crate::snapshot::Snapshot;

const MOST_REPLICAS: u64 = 100_000;

pub struct Workload {
    pub kind: String,
    pub key: Key,
    /// `None` for one on each node.
    pub replicas: Option<u64>,
    /// Translated.
    pub pod: core::Pod,
}

fn label(object: &Value) -> String {
    format!(
        "{} {}",
        object["kind"].as_str().unwrap_or_default(),
        name(object)
    )
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"]
        .as_str()
        .or(object["metadata"]["generateName"].as_str())
        .unwrap_or_default()
}

/// The API takes a number for a quantity, and the client library only some numbers.
fn quote_quantities(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(quote_quantities),
        Value::Object(fields) => {
            for (key, field) in fields {
                if ["limits", "requests", "hard", "overhead"].contains(&key.as_str()) {
                    let amounts = field
                        .as_object_mut()
                        .into_iter()
                        .flat_map(|list| list.values_mut());
                    amounts
                        .filter(|amount| amount.is_number())
                        .for_each(|amount| *amount = amount.to_string().into());
                }
                quote_quantities(field);
            }
        }
        _ => {}
    }
}

fn typed<K: DeserializeOwned + kube::Resource>(
    object: &Value,
    namespace: Option<&str>,
) -> Result<K> {
    let mut object = object.clone();
    quote_quantities(&mut object);
    // A saved object brings the status of the cluster that it came from.
    object.as_object_mut().map(|fields| fields.remove("status"));
    let mut typed: K = serde_json::from_value(object)?;
    typed.meta_mut().namespace =
        namespace.map(|default| typed.meta().namespace.clone().unwrap_or(default.into()));
    Ok(typed)
}

fn add<K: Tracked + DeserializeOwned>(
    world: &mut World,
    object: &Value,
    namespace: Option<&str>,
    spec: fn(&K) -> Option<&api::ResourceClaimSpec>,
) -> Result<()> {
    let object: K = typed(object, namespace)?;
    let errors = spec(&object)
        .map(|spec| admit::check_claim(world, spec).errors)
        .unwrap_or_default();
    ensure!(
        errors.is_empty(),
        "it would be refused: {}",
        errors.join("; also, ")
    );
    // A claim that exists cannot be changed, and keeps its allocation.
    if K::kind(&()) != "ResourceClaim" || !world.claims.contains_key(&Key::of(&object)) {
        world.apply(&object);
    }
    Ok(())
}

fn workload(
    object: &Value,
    namespace: &str,
    settings: Settings,
    policy: TimesliceClaims,
) -> Result<Option<Workload>> {
    let count = |pointer: &str| match object.pointer(pointer).filter(|value| !value.is_null()) {
        None => Ok(None),
        Some(value) => value
            .as_u64()
            .filter(|count| *count <= MOST_REPLICAS)
            .map(Some)
            .with_context(|| {
                format!(
                    "{pointer} is {value}; write a number from 0 to {MOST_REPLICAS}, without \
                     quotes"
                )
            }),
    };
    let job = |spec: &str| {
        anyhow::Ok(
            count(&format!("{spec}/parallelism"))?
                .unwrap_or(1)
                .min(count(&format!("{spec}/completions"))?.unwrap_or(u64::MAX)),
        )
    };
    let kind = object["kind"].as_str().unwrap_or_default();
    let replicas = match kind {
        "Pod" => Some(1),
        "Deployment" | "StatefulSet" | "ReplicaSet" | "ReplicationController" => {
            Some(count("/spec/replicas")?.unwrap_or(1))
        }
        "Job" => Some(job("/spec")?),
        "CronJob" => Some(job("/spec/jobTemplate/spec")?),
        "DaemonSet" => None,
        _ => return Ok(None),
    };
    let template = if kind == "Pod" {
        Some(object)
    } else {
        object.pointer(translate::template_pointer(object))
    };
    let template = template
        .filter(|template| template["spec"]["containers"].is_array())
        .context("it has no containers")?;
    let mut pod = json!({"metadata": {"annotations": template["metadata"]["annotations"]}, "spec": template["spec"]});
    if pod["spec"]["resourceClaims"].is_array() {
        pod["spec"]["nodeName"] = Value::Null;
    }
    translate::translate_pod_under(&mut pod, settings, policy)
        .map_err(|error| anyhow!("it would be refused: {error}"))?;
    let key = Key::new(
        object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(namespace),
        name(object),
    );
    Ok(Some(Workload {
        kind: kind.into(),
        pod: typed(&pod, Some(key.namespace()))?,
        key,
        replicas,
    }))
}

/// Puts classes, claims, templates and quotas into `world`, and returns the workloads.
pub fn load(
    world: &mut World,
    objects: &[Value],
    namespace: &str,
    settings: Settings,
    policy: TimesliceClaims,
) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for object in objects {
        match object["kind"].as_str().unwrap_or_default() {
            "DeviceClass" => add::<api::DeviceClass>(world, object, None, |_| None),
            "ResourceQuota" => add::<core::ResourceQuota>(world, object, Some(namespace), |_| None),
            "ResourceClaim" => {
                add::<api::ResourceClaim>(world, object, Some(namespace), |claim| Some(&claim.spec))
            }
            "ResourceClaimTemplate" => {
                add::<api::ResourceClaimTemplate>(world, object, Some(namespace), |template| {
                    Some(&template.spec.spec)
                })
            }
            _ => workload(object, namespace, settings, policy)
                .map(|workload| workloads.extend(workload)),
        }
        .with_context(|| label(object))?;
    }
    Ok(workloads)
}

impl Workload {
    fn owns(&self, pod: &core::Pod) -> bool {
        let by = |kind: &str, name: &str| match (self.kind.as_str(), kind) {
            ("Deployment", "ReplicaSet") | ("CronJob", "Job") => name
                .rsplit_once('-')
                .is_some_and(|(stem, _)| stem == self.key.name()),
            (own, kind) => own == kind && name == self.key.name(),
        };
        pod.namespace().as_deref() == Some(self.key.namespace())
            && (by("Pod", &pod.name_any())
                || pod
                    .owner_references()
                    .iter()
                    .any(|owner| by(&owner.kind, &owner.name)))
    }
}

/// A workload that is already in the cluster is replaced by its manifest, as `apply` would do.
pub fn forget_present(snapshot: &mut Snapshot, workloads: &[Workload]) {
    for pod in snapshot
        .pods
        .iter()
        .filter(|pod| workloads.iter().any(|workload| workload.owns(pod)))
    {
        snapshot.world.delete::<core::Pod>(Key::of(pod));
        let own = snapshot.claims.iter().filter(|claim| {
            claim
                .owner_references()
                .iter()
                .any(|owner| Some(&owner.uid) == pod.metadata.uid.as_ref())
        });
        own.for_each(|claim| snapshot.world.delete::<api::ResourceClaim>(Key::of(claim)));
    }
}
