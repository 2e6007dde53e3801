//! This file keeps LimitRanges on GPU resources in force for pods that are translated.
//!
//! Kubernetes fills in a LimitRange's defaults before our webhook runs, and checks its bounds
//! afterwards. So we check the bounds on what the pod wrote, and leave an amount in each container
//! that passes Kubernetes' own check.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::Value;
use tranche_api::{
    names::{GPU_MEMORY_LIMIT, GPU_SM_LIMIT, GPU_SM_PERCENT},
    quantity::Quantity,
};

use super::{
    options::TranslationOptions,
    read::{ResourceLimits, WrittenContainer, WrittenPod, read_limits},
    syntax::{Input, hami, kai, parse_request},
};
use crate::model::{
    GpuLimit,
    json::{ContainerPath, about, annotate, containers, name_of, set_resource},
    quota_usage::{format_amount, pod_total, with_fraction_as_gpus},
};

/// Kubernetes lists here which defaults it has filled in.
const DEFAULTS_ANNOTATION: &str = "kubernetes.io/limit-ranger";
const DEFAULTS_PREFIX: &str = "LimitRanger plugin set: ";

/// Whether the API server has filled in a default of any LimitRange.
pub fn has_defaults(pod: &Value) -> bool {
    !pod["metadata"]["annotations"][DEFAULTS_ANNOTATION].is_null()
}

/// How the annotation's entry for a container's limits ends.
fn entry_ending(path: ContainerPath, container: &str) -> String {
    let kind = if path.is_init() {
        "init container"
    } else {
        "container"
    };
    format!(" limit for {kind} {container}")
}

/// Fills in defaults as the API server would, for a pod that has not been through it.
pub fn apply_defaults(pod: &mut Value, limits: &[GpuLimit]) {
    let mut entries = Vec::new();
    let paths: Vec<_> = containers(pod).into_iter().map(|(path, _)| path).collect();
    for path in paths {
        let container = path.get_mut(pod);
        for limit in limits {
            let has_it =
                read_limits(container).map_or(true, |own| own.contains_key(&limit.resource));
            if let Some(default) = limit.default.filter(|_| !has_it) {
                set_resource(container, &limit.resource, default);
                entries.push(limit.resource.clone() + &entry_ending(path, name_of(container)));
            }
        }
    }
    if !entries.is_empty() {
        let text = format!("{DEFAULTS_PREFIX}{}", entries.join("; "));
        annotate(pod, DEFAULTS_ANNOTATION, text);
    }
}

/// These say nothing without the size of a share beside them.
const NEED_A_SHARE: [&str; 3] = [GPU_SM_PERCENT, GPU_MEMORY_LIMIT, GPU_SM_LIMIT];

/// Returns the defaults that contradict how a container asks for its GPU. `gpu_claims` names those
/// of the pod's own claims that are for Tranche's GPUs.
pub fn contradicting_defaults(
    (pod, container): (&WrittenPod, &WrittenContainer),
    options: TranslationOptions,
    gpu_claims: &[String],
    limit_ranges: &[GpuLimit],
) -> ResourceLimits {
    let Some(annotation) = pod.annotations[DEFAULTS_ANNOTATION].as_str() else {
        return ResourceLimits::new();
    };
    let ending = entry_ending(container.path, container.name);
    let entries = annotation.trim_start_matches(DEFAULTS_PREFIX).split("; ");
    let lists = entries.filter_map(|entry| entry.strip_suffix(&ending));
    let names: Vec<&str> = lists.flat_map(|list| list.split(", ")).collect();
    let is_default = |(name, amount): &(String, Quantity)| {
        // Each LimitRange overwrites the annotation, so it may lack the defaults of an earlier one.
        let sets_it = |limit: &GpuLimit| limit.resource == *name && limit.default == Some(*amount);
        names.contains(&name.as_str()) || limit_ranges.iter().any(sets_it)
    };
    let (defaults, written): (ResourceLimits, _) =
        container.limits.clone().into_iter().partition(is_default);

    let has_gpu_claim = container.has_generated_claim()
        || gpu_claims
            .iter()
            .any(|own| container.claims.contains(&own.as_str()));
    if has_gpu_claim {
        return defaults;
    }
    let mut dropped = defaults.clone();
    if hami::understands(&written) && !kai::gives_size_to(pod, container) {
        dropped = hami::contradicting_defaults(dropped, &written, limit_ranges);
    }
    // A maximum is also a default, and one on bursts must not make every pod burst.
    dropped.remove(GPU_SM_PERCENT);
    let mut kept = container.limits.clone();
    kept.retain(|name, _| {
        !(dropped.contains_key(name)
            || (defaults.contains_key(name) && NEED_A_SHARE.contains(&name.as_str())))
    });
    for name in NEED_A_SHARE {
        let Some(amount) = defaults.get(name).filter(|_| !dropped.contains_key(name)) else {
            continue;
        };
        kept.insert(name.into(), *amount);
        let input = Input {
            pod,
            container,
            limits: &kept,
            options,
        };
        if !matches!(parse_request(input), Ok(Some(_))) {
            dropped.extend(kept.remove_entry(name));
        }
    }
    dropped
}

/// Checks the amounts that a pod wrote. A resource that it does not name is left to Kubernetes.
/// `own_limits` has the limits of each container, without the defaults that contradict them.
pub fn check_bounds(
    pod: &WrittenPod,
    own_limits: Vec<ResourceLimits>,
    limits: &[GpuLimit],
) -> Result<(), String> {
    if limits.is_empty() {
        return Ok(());
    }
    let mut by_name = pod.recorded_limits.clone();
    let mut spec = PodSpec::default();
    for (container, own) in pod.containers.iter().zip(own_limits) {
        let own = by_name.entry(container.name.into()).or_insert(own);
        for limit in limits.iter().filter(|limit| !limit.is_per_pod) {
            check_bound(limit, own, &with_fraction_as_gpus(own.clone()))
                .map_err(|error| about(container.name, &error))?;
        }
        let list = if container.path.is_init() {
            spec.init_containers.get_or_insert_default()
        } else {
            &mut spec.containers
        };
        list.push(Container {
            name: container.name.into(),
            restart_policy: container.is_sidecar.then(|| "Always".into()),
            ..Container::default()
        });
    }
    let written = pod_total(&spec, |container| by_name[&container.name].clone());
    let counted = pod_total(&spec, |container| {
        with_fraction_as_gpus(by_name[&container.name].clone())
    });
    let mut per_pod = limits.iter().filter(|limit| limit.is_per_pod);
    per_pod.try_for_each(|limit| check_bound(limit, &written, &counted))
}

/// `counted` also has what the pod asks for under another name, which no minimum applies to.
fn check_bound(
    limit: &GpuLimit,
    written: &ResourceLimits,
    counted: &ResourceLimits,
) -> Result<(), String> {
    let name = &limit.resource;
    let (word, bound, amount) = match (
        limit.min.zip(written.get(name)),
        limit.max.zip(counted.get(name)),
    ) {
        (Some((min, &amount)), _) if amount < min => ("minimum", min, amount),
        (_, Some((max, &amount))) if amount > max => ("maximum", max, amount),
        _ => return Ok(()),
    };
    let scope = if limit.is_per_pod { "Pod" } else { "Container" };
    Err(format!(
        "{word} {name} usage per {scope} is {}, but limit is {}; change the limit, or the \
         LimitRange {}",
        format_amount(bound),
        format_amount(amount),
        limit.limit_range
    ))
}

/// What has to stay in a container in place of the amounts in `removed`. Kubernetes would otherwise
/// fill in a default again, or refuse the pod for having no limit.
pub fn amounts_to_leave(removed: &ResourceLimits, limits: &[GpuLimit]) -> ResourceLimits {
    let mut left = ResourceLimits::new();
    for limit in limits {
        let amount = removed.get(&limit.resource).copied().unwrap_or_default();
        let entry = left.entry(limit.resource.clone()).or_default();
        if limit.needs_positive_amount {
            *entry = amount.round_up(Quantity::ZERO, Quantity::whole(1));
        }
    }
    left
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::names::NVIDIA_GPU;

    use super::*;
    use crate::{
        model::resource_names::{HAMI_MEMORY, HAMI_PERCENTAGE},
        state::fixtures::parse,
        translate::{PodContext, gpu_requests_of, translate_pod},
    };

    /// Admits a pod as the API server does, which fills in defaults and calls the webhook twice.
    /// Returns the start of its template's name, and the limits that its container is left with.
    fn admit(entry: &Value, resources: &Value) -> Result<(String, Value), String> {
        let mut pod = admitted_pod(entry, resources)?;
        let name = gpu_requests_of(&pod).into_keys().next().unwrap_or_default();
        let (amount, _) = name
            .trim_start_matches("tranche-")
            .rsplit_once('-')
            .unwrap_or_default();
        Ok((
            amount.into(),
            pod["spec"]["containers"][0]["resources"]["limits"].take(),
        ))
    }

    fn admitted_pod(entry: &Value, resources: &Value) -> Result<Value, String> {
        let range = json!({"metadata": {"name": "r"}, "spec": {"limits": [entry]}});
        let context = PodContext {
            limits: GpuLimit::read_all(&parse(range)),
            gpu_claims: vec!["own".into()],
            ..PodContext::default()
        };
        let mut pod = json!({"spec": {"containers": [{"name": "a", "resources": resources}]}});
        for _ in 0..2 {
            apply_defaults(&mut pod, &context.limits);
            if entry["beforeAnother"] == true {
                annotate(
                    &mut pod,
                    DEFAULTS_ANNOTATION,
                    "cpu limit for container a".into(),
                );
            }
            let options = TranslationOptions {
                replicas: 1,
                ..Default::default()
            };
            translate_pod(&mut pod, options, &context)?;
        }
        Ok(pod)
    }

    fn per_container(field: &str, name: &str, amount: &str) -> Value {
        json!({"type": "Container", field: {name: amount}})
    }

    #[test]
    fn a_default_that_needs_a_share_applies_only_beside_one() {
        let admit = |name: &str, amount: &str, limits: Value| {
            let pod = admitted_pod(
                &per_container("default", name, amount),
                &json!({"limits": limits}),
            );
            gpu_requests_of(&pod.unwrap()).into_values().next()
        };
        let memory = json!({"tranche.dev/gpu-memory": "2Gi"});
        assert_eq!(
            admit(GPU_SM_PERCENT, "10", memory.clone())
                .unwrap()
                .sm_percent,
            10
        );
        assert_eq!(
            admit(GPU_MEMORY_LIMIT, "8Gi", memory).unwrap().memory_limit,
            None
        );
        for (name, amount) in [
            (GPU_SM_PERCENT, "10"),
            (GPU_SM_LIMIT, "50"),
            (GPU_MEMORY_LIMIT, "8Gi"),
        ] {
            for limits in [
                json!({"cpu": "1"}),
                json!({NVIDIA_GPU: "1"}),
                json!({NVIDIA_GPU: "0.5"}),
            ] {
                assert_eq!(
                    admit(name, amount, limits.clone()),
                    admit("cpu", "1", limits),
                    "{name}"
                );
            }
        }
    }

    #[test]
    fn a_default_applies_unless_the_pod_asks_in_another_way() {
        let limits = |name: &str, amount: &str| json!({"limits": {name: amount}});
        let ours = limits("tranche.dev/gpu-memory", "2Gi");
        for (name, default, resources, expected) in [
            (NVIDIA_GPU, "0", ours.clone(), "2gi"),
            (NVIDIA_GPU, "2", ours.clone(), "2gi"),
            (NVIDIA_GPU, "1", json!({}), "1-gpu"),
            (NVIDIA_GPU, "1", json!({"claims": [{"name": "own"}]}), ""),
            (
                NVIDIA_GPU,
                "1",
                json!({"claims": [{"name": "nic"}]}),
                "1-gpu",
            ),
            (
                NVIDIA_GPU,
                "1",
                limits("nvidia.com/mig-1g.5gb", "2"),
                "2-gpu",
            ),
            (NVIDIA_GPU, "0", limits(HAMI_MEMORY, "1000"), "1000mi"),
            (HAMI_MEMORY, "1000", limits(NVIDIA_GPU, "1"), "1000mi"),
            (
                HAMI_MEMORY,
                "1000",
                limits(NVIDIA_GPU, "0.5"),
                "500-of-1000",
            ),
            (
                HAMI_MEMORY,
                "1000",
                limits(HAMI_PERCENTAGE, "50"),
                "50-of-100",
            ),
            (HAMI_MEMORY, "1000", limits(NVIDIA_GPU, "0"), ""),
            ("nvidia.com/gpucores", "30", ours, "2gi"),
        ] {
            let admitted = admit(&per_container("default", name, default), &resources);
            assert_eq!(
                admitted,
                Ok((expected.into(), json!({name: "0"}))),
                "{name}: {resources}"
            );
        }
    }

    #[test]
    fn bounds_hold_for_what_the_pod_wrote() {
        let per_pod = json!({"type": "Pod", "max": {NVIDIA_GPU: "1"}});
        let max = per_container("max", NVIDIA_GPU, "1");
        let min = per_container("min", NVIDIA_GPU, "1");
        for (entry, name, amount, expected) in [
            (&max, NVIDIA_GPU, "0.5", Ok("0")),
            (
                &max,
                NVIDIA_GPU,
                "2",
                Err("maximum nvidia.com/gpu usage per Container is 1"),
            ),
            (&max, "tranche.dev/gpu-milli", "2000", Err("but limit is 2")),
            (&per_pod, NVIDIA_GPU, "2", Err("per Pod is 1")),
            (&per_pod, "tranche.dev/gpu-memory", "1Gi", Ok("0")),
            (&min, NVIDIA_GPU, "2", Ok("2")),
            (&min, NVIDIA_GPU, "0.5", Err("minimum")),
        ] {
            match (admit(entry, &json!({"limits": {name: amount}})), expected) {
                (Ok((_, left)), Ok(expected)) => assert_eq!(left, json!({NVIDIA_GPU: expected})),
                (Err(error), Err(hint)) => assert!(error.contains(hint), "{error}"),
                (outcome, _) => panic!("{name}: {amount} under {entry} gave {outcome:?}"),
            }
        }
    }

    #[test]
    fn defaults_are_told_from_what_was_written_beside_other_limit_ranges_and_maximums() {
        let ours = "tranche.dev/gpu-memory";
        let for_hami = json!({"default": {NVIDIA_GPU: "0", HAMI_MEMORY: "2000"}});
        let overwritten = json!({"default": {NVIDIA_GPU: "0"}, "beforeAnother": true});
        for (mut entry, limits, expected) in [
            (overwritten.clone(), json!({HAMI_MEMORY: "3000"}), "3000mi"),
            (overwritten, json!({ours: "2Gi"}), "2gi"),
            (for_hami.clone(), json!({}), ""),
            (for_hami, json!({NVIDIA_GPU: "1"}), "2000mi"),
            (json!({"default": {ours: "0"}}), json!({}), ""),
            (
                json!({"default": {HAMI_MEMORY: "0"}}),
                json!({NVIDIA_GPU: "1"}),
                "1-gpu",
            ),
            (
                json!({"max": {HAMI_MEMORY: "4000"}}),
                json!({HAMI_PERCENTAGE: "100"}),
                "4000mi",
            ),
        ] {
            entry["type"] = "Container".into();
            let (amount, _) = admit(&entry, &json!({"limits": limits})).unwrap();
            assert_eq!(amount, expected, "{entry}: {limits}");
        }
    }
}
