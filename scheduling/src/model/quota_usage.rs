//! This file works out what a pod counts for in a ResourceQuota on GPU resources.
//!
//! Translation takes those resources out of the pod, so that Kubernetes no longer counts them. It
//! records them in an annotation instead.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use tranche_api::{
    names::{GPU_MEMORY, GPU_MILLI, NVIDIA_GPU},
    quantity::Quantity,
};

use super::{
    annotations::LIMITS_ANNOTATION,
    capacity::parse_quantity,
    resource_names::{HAMI_CORES, HAMI_MEMORY, HAMI_PERCENTAGE, is_gpu_resource},
};

/// Amounts by the name of a resource, or by a key of a ResourceQuota.
pub type ResourceAmounts = BTreeMap<String, Quantity>;

/// The GPU limits that translated containers had, by container name.
pub type RecordedLimits = BTreeMap<String, ResourceAmounts>;

/// The only entry in a claim's annotation, which has no containers.
pub const CLAIM_ENTRY: &str = "devices";
/// How the key of a quota on a DeviceClass ends.
pub const CLASS_KEY_SUFFIX: &str = ".deviceclass.resource.k8s.io/devices";

pub fn read_recorded_limits(annotation: &str) -> RecordedLimits {
    let stored: BTreeMap<String, BTreeMap<String, String>> =
        serde_json::from_str(annotation).unwrap_or_default();
    let read = |(name, amount): (String, String)| {
        // Anyone can write the annotation, and a negative amount would free quota for other pods.
        Some((name, amount.parse::<Quantity>().ok()?.max(Quantity::ZERO)))
    };
    stored
        .into_iter()
        .map(|(container, limits)| (container, limits.into_iter().filter_map(read).collect()))
        .collect()
}

/// Writes an amount as Kubernetes does, to the nearest thousandth.
pub fn format_amount(amount: Quantity) -> String {
    match amount.as_integer() {
        Some(whole) => whole.to_string(),
        None => format!("{}m", amount.milli()),
    }
}

/// Adds `nvidia.com/gpu` for `tranche.dev/gpu-milli`, which is how a workload stores a fraction.
pub fn with_fraction_as_gpus(mut limits: ResourceAmounts) -> ResourceAmounts {
    let fraction = limits.get(GPU_MILLI).and_then(|milli| {
        let milli = milli.as_integer()?;
        format!("{milli}m").parse::<Quantity>().ok()
    });
    if let Some(fraction) = fraction {
        let gpus = limits.entry(NVIDIA_GPU.into()).or_default();
        *gpus = fraction.max(*gpus);
    }
    limits
}

/// The most that a pod has of each resource at any one time, as Kubernetes adds it up.
pub fn pod_total(
    spec: &core::PodSpec,
    amounts_of: impl Fn(&core::Container) -> ResourceAmounts,
) -> ResourceAmounts {
    let combine = |mut left: ResourceAmounts, right, operation: fn(_, _) -> _| {
        let right: ResourceAmounts = right;
        for (name, amount) in right {
            let entry = left.entry(name).or_default();
            *entry = operation(*entry, amount);
        }
        left
    };
    let mut sidecars = ResourceAmounts::new();
    let mut peak_during_init = ResourceAmounts::new();
    for container in spec.init_containers.iter().flatten() {
        let running = combine(sidecars.clone(), amounts_of(container), Quantity::plus);
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars.clone_from(&running);
        }
        peak_during_init = combine(peak_during_init, running, Quantity::max);
    }
    let containers = spec.containers.iter().map(&amounts_of);
    let after_init = containers.fold(sidecars, |sum, each| combine(sum, each, Quantity::plus));
    combine(after_init, peak_during_init, Quantity::max)
}

/// The limits of a container that are above zero and whose names pass `filter`.
pub fn limits_of(container: &core::Container, filter: fn(&str) -> bool) -> ResourceAmounts {
    let resources = container.resources.iter();
    let lists = resources.flat_map(|resources| [&resources.requests, &resources.limits]);
    lists
        .flatten()
        .flatten()
        .filter(|(name, _)| filter(name))
        .map(|(name, amount)| (name.clone(), parse_quantity(amount)))
        .filter(|(_, amount)| *amount > Quantity::ZERO)
        .collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct QuotaUsage {
    /// By the key of a quota, such as `requests.nvidia.com/gpu`.
    pub amounts: ResourceAmounts,
    pub scopes: PodScopes,
}

impl QuotaUsage {
    /// Returns `None` for a pod that names no GPU resource, and never has.
    pub fn read(pod: &core::Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let annotations = pod.metadata.annotations.as_ref();
        let recorded = annotations
            .and_then(|all| all.get(LIMITS_ANNOTATION))
            .map(|text| read_recorded_limits(text))
            .unwrap_or_default();
        let amounts = pod_total(spec, |container| {
            let limits = recorded.get(&container.name).cloned();
            by_quota_key(limits.unwrap_or_else(|| limits_of(container, is_gpu_resource)))
        });
        (!amounts.is_empty()).then(|| Self {
            amounts,
            scopes: PodScopes::read(spec),
        })
    }

    /// What a claim for NVIDIA's DRA driver counted for before it was translated.
    pub fn of_claim(metadata: &ObjectMeta) -> Option<Self> {
        let annotation = metadata.annotations.as_ref()?.get(LIMITS_ANNOTATION)?;
        Some(Self {
            amounts: read_recorded_limits(annotation).remove(CLAIM_ENTRY)?,
            scopes: PodScopes::default(),
        })
    }
}

/// HAMi adds one GPU to a size that has no count.
pub fn with_implied_gpu(mut limits: ResourceAmounts) -> ResourceAmounts {
    if [HAMI_MEMORY, HAMI_PERCENTAGE]
        .iter()
        .any(|name| limits.contains_key(*name))
        || limits.keys().eq([HAMI_CORES])
    {
        limits
            .entry(NVIDIA_GPU.into())
            .or_insert(Quantity::whole(1));
    }
    limits
}

fn by_quota_key(limits: ResourceAmounts) -> ResourceAmounts {
    let limits = with_implied_gpu(limits);
    let gpus = limits
        .get(NVIDIA_GPU)
        .map_or(1, |count| count.ceil().max(1));
    let mut amounts = ResourceAmounts::new();
    // `tranche.dev/gpu-memory` is the name of a budget, which counts claims.
    let counted = with_fraction_as_gpus(limits).into_iter();
    for (name, amount) in counted.filter(|(name, _)| name != GPU_MEMORY) {
        // HAMi's sizes are for each GPU, and its own quotas on `limits.` count all of them.
        let limit = match name.as_str() {
            HAMI_MEMORY | HAMI_CORES => {
                let total = amount.ceil().saturating_mul(gpus);
                Quantity::whole(total.try_into().unwrap_or(i64::MAX))
            }
            _ => amount,
        };
        amounts.insert(format!("requests.{name}"), amount);
        amounts.insert(format!("limits.{name}"), limit);
    }
    amounts
}

/// What the scopes of a ResourceQuota can select a pod by.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodScopes {
    pub has_deadline: bool,
    pub is_best_effort: bool,
    pub has_cross_namespace_affinity: bool,
    pub priority_class: Option<String>,
}

impl PodScopes {
    fn read(spec: &core::PodSpec) -> Self {
        let mut containers = spec
            .containers
            .iter()
            .chain(spec.init_containers.iter().flatten());
        let is_cpu_or_memory = |name: &str| matches!(name, "cpu" | "memory");
        Self {
            has_deadline: spec.active_deadline_seconds.is_some(),
            is_best_effort: spec.resources.is_none()
                && containers.all(|container| limits_of(container, is_cpu_or_memory).is_empty()),
            has_cross_namespace_affinity: spec.affinity.as_ref().is_some_and(names_namespaces),
            priority_class: spec
                .priority_class_name
                .clone()
                .filter(|name| !name.is_empty()),
        }
    }
}

fn names_namespaces(affinity: &core::Affinity) -> bool {
    let together = affinity.pod_affinity.iter().map(|rules| {
        (
            &rules.required_during_scheduling_ignored_during_execution,
            &rules.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let apart = affinity.pod_anti_affinity.iter().map(|rules| {
        (
            &rules.required_during_scheduling_ignored_during_execution,
            &rules.preferred_during_scheduling_ignored_during_execution,
        )
    });
    together.chain(apart).any(|(required, preferred)| {
        let preferred = preferred
            .iter()
            .flatten()
            .map(|term| &term.pod_affinity_term);
        required.iter().flatten().chain(preferred).any(|term| {
            term.namespace_selector.is_some() || term.namespaces.iter().flatten().next().is_some()
        })
    })
}
