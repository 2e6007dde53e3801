//! The first step of translation reads what a pod or a pod template has written about GPUs.

use std::collections::BTreeMap;

use serde_json::Value;
use tranche_api::{
    names::{GPU_MEMORY, GPU_MEMORY_LIMIT, GPU_SM_LIMIT},
    quantity::Quantity,
    text::clip,
};

use crate::model::{
    CLAIM_PREFIX, GpuRequest, LIMITS_ANNOTATION, REQUESTS_ANNOTATION,
    json::{ContainerPath, about, containers, items, name_of},
    quota_usage::{RecordedLimits, ResourceAmounts, read_recorded_limits},
    read_gpu_requests,
    resource_names::{GPU_RESOURCES, is_gpu_resource},
};

const OUR_PREFIX: &str = "tranche.dev/";

/// The GPU resources of one container, by name.
pub type ResourceLimits = ResourceAmounts;

pub struct WrittenPod<'a> {
    /// Its containers, and then its init containers.
    pub containers: Vec<WrittenContainer<'a>>,
    /// A manifest on disk can have a number or a boolean here.
    pub annotations: &'a Value,
    pub has_node_name: bool,
    pub scheduler_name: Option<&'a str>,
    pub runtime_class: Option<&'a str>,
    pub has_overhead: bool,
    /// What an earlier translation has recorded. Admission can run twice, and a translated pod can
    /// be saved and applied again.
    pub recorded_limits: RecordedLimits,
}

pub struct WrittenContainer<'a> {
    pub path: ContainerPath,
    pub name: &'a str,
    /// Whether it is an init container that keeps running.
    pub is_sidecar: bool,
    pub limits: ResourceLimits,
    /// The entries of the pod's `resourceClaims` that it uses.
    pub claims: Vec<&'a str>,
}

impl<'a> WrittenPod<'a> {
    pub fn read(pod: &'a Value) -> Result<Self, String> {
        let spec = &pod["spec"];
        let annotations = &pod["metadata"]["annotations"];
        let read_container = |(path, container)| WrittenContainer::read(path, container);
        let containers = containers(pod).into_iter().map(read_container);
        Ok(Self {
            containers: containers.collect::<Result<_, _>>()?,
            annotations,
            has_node_name: spec["nodeName"]
                .as_str()
                .is_some_and(|name| !name.is_empty()),
            scheduler_name: spec["schedulerName"].as_str(),
            runtime_class: spec["runtimeClassName"].as_str(),
            has_overhead: !spec["overhead"].is_null(),
            recorded_limits: read_recorded_limits(
                annotations[LIMITS_ANNOTATION].as_str().unwrap_or_default(),
            ),
        })
    }
}

impl<'a> WrittenContainer<'a> {
    fn read(path: ContainerPath, container: &'a Value) -> Result<Self, String> {
        let name = name_of(container);
        let claims = items(&container["resources"]["claims"]);
        Ok(Self {
            path,
            name,
            is_sidecar: path.is_init() && container["restartPolicy"] == "Always",
            limits: read_limits(container).map_err(|error| about(name, &error))?,
            claims: claims.iter().map(name_of).collect(),
        })
    }

    /// Whether it is an init container that ends before the next container starts.
    pub fn runs_to_completion(&self) -> bool {
        self.path.is_init() && !self.is_sidecar
    }

    pub fn has_generated_claim(&self) -> bool {
        self.claims
            .iter()
            .any(|name| name.starts_with(CLAIM_PREFIX))
    }
}

/// The requests that translation has recorded on a pod, by template name.
pub fn gpu_requests_of(pod: &Value) -> BTreeMap<String, GpuRequest> {
    let annotation = pod["metadata"]["annotations"][REQUESTS_ANNOTATION].as_str();
    read_gpu_requests(annotation.unwrap_or_default())
}

/// Reads both the limits and the requests of a container. Where both are set, they have to agree.
pub fn read_limits(container: &Value) -> Result<ResourceLimits, String> {
    let resources = &container["resources"];
    let lists = [
        resources["requests"].as_object(),
        resources["limits"].as_object(),
    ];
    let mut limits = ResourceLimits::new();
    for (name, value) in lists.into_iter().flatten().flatten() {
        if is_gpu_resource(name) {
            let amount = parse_amount(name, value)?;
            let request = limits.insert(name.clone(), amount);
            if request.is_some_and(|request| request != amount) {
                return Err(format!(
                    "the request and the limit of {name} differ; write only the limit, and to use \
                     what is idle, add {GPU_MEMORY_LIMIT} or {GPU_SM_LIMIT}"
                ));
            }
        } else if name.starts_with(OUR_PREFIX) {
            let nearest = nearest_resource(name);
            return Err(format!("there is no resource {name}; write {nearest}"));
        }
    }
    Ok(limits)
}

fn nearest_resource(name: &str) -> &'static str {
    let ours = GPU_RESOURCES
        .into_iter()
        .filter(|known| known.starts_with(OUR_PREFIX));
    ours.min_by_key(|known| (strsim::levenshtein(known, name), *known != GPU_MEMORY))
        .unwrap_or(GPU_MEMORY)
}

pub fn parse_amount(name: &str, value: &Value) -> Result<Quantity, String> {
    let text = match value.as_str() {
        Some(text) => text.trim().to_owned(),
        None => value.to_string(),
    };
    text.parse()
        .map_err(|_| format!("{name}: {:?} is not a number", clip(&text, 40)))
}
