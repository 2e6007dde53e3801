//! This file rewrites a pod so that it uses claims in place of its GPU resource limits.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tranche_api::names::NVIDIA_GPU;

use super::{
    assign::{CLAIM_PREFIX, PlannedClaim, plan_claims},
    json::{items, push, remove_resource, set},
    options::{Settings, TranslationOptions},
    resource_limits::GPU_RESOURCES,
};
use crate::model::{Amount, GpuRequest, REQUESTS_ANNOTATION, read_gpu_requests};

/// Pods written for these schedulers would wait for ever once the scheduler is uninstalled.
const REPLACED_SCHEDULERS: [&str; 2] = ["kai-scheduler", "hami-scheduler"];

/// Returns warnings for the user, or the message to refuse the pod with.
pub fn translate_pod(pod: &mut Value, options: TranslationOptions) -> Result<Vec<String>, String> {
    let translation = plan_claims(pod, options)?;
    if translation.claims.is_empty() {
        return Ok(Vec::new());
    }
    if pod["spec"]["nodeName"]
        .as_str()
        .is_some_and(|name| !name.is_empty())
    {
        return Err(
            "a pod with nodeName skips the scheduler, which is what allocates GPUs; use \
                    nodeSelector: {kubernetes.io/hostname: NODE}"
                .into(),
        );
    }
    let mut warnings = translation.warnings;
    let mut requests = gpu_requests_of(pod);
    for claim in translation.claims {
        add_claim(pod, &claim);
        warnings.extend(replicas_warning(&claim.request, options.settings));
        requests.insert(claim.request.template_name(), claim.request);
    }
    annotate(pod, REQUESTS_ANNOTATION, json!(requests).to_string());
    tolerate_gpu_nodes(pod);
    if REPLACED_SCHEDULERS
        .iter()
        .any(|name| pod["spec"]["schedulerName"] == *name)
    {
        pod["spec"]["schedulerName"] = "default-scheduler".into();
    }
    Ok(warnings)
}

/// The requests that translation has recorded on a pod, by template name.
pub fn gpu_requests_of(pod: &Value) -> BTreeMap<String, GpuRequest> {
    let annotation = pod["metadata"]["annotations"][REQUESTS_ANNOTATION].as_str();
    read_gpu_requests(annotation.unwrap_or_default())
}

fn add_claim(pod: &mut Value, claim: &PlannedClaim) {
    let number = items(&pod["spec"]["resourceClaims"]).len();
    let name = format!("{CLAIM_PREFIX}{number}");
    let entry = json!({"name": name, "resourceClaimTemplateName": claim.request.template_name()});
    push(&mut pod["spec"], "resourceClaims", entry);
    for path in &claim.users {
        let container = path.get_mut(pod);
        for resource in GPU_RESOURCES {
            remove_resource(container, resource);
        }
        push(&mut container["resources"], "claims", json!({"name": name}));
    }
}

/// Someone who writes `nvidia.com/gpu: 2` may expect two GPUs rather than two replicas of one.
fn replicas_warning(request: &GpuRequest, settings: Settings) -> Option<String> {
    let Amount::Fraction(count, replicas) = request.amount else {
        return None;
    };
    let counts_replicas =
        replicas == settings.replicas && request.sm_percent == 0 && request.gpus == 1;
    (counts_replicas && count > 1).then(|| {
        format!("{NVIDIA_GPU}: {count} means {count}/{replicas} of one GPU here, not {count} GPUs")
    })
}

fn annotate(pod: &mut Value, name: &str, value: String) {
    if !pod["metadata"].is_object() {
        pod["metadata"] = json!({});
    }
    set(&mut pod["metadata"]["annotations"], name, value.into());
}

/// Managed clusters add this toleration only to pods that still name the resource.
fn tolerate_gpu_nodes(pod: &mut Value) {
    let toleration = json!({"key": NVIDIA_GPU, "operator": "Exists", "effect": "NoSchedule"});
    if !items(&pod["spec"]["tolerations"]).contains(&toleration) {
        push(&mut pod["spec"], "tolerations", toleration);
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::names::{CAPACITY_GATE, GPU_MEMORY, GPU_MILLI};

    use super::*;

    fn options() -> TranslationOptions {
        Settings {
            replicas: 0,
            max_devices: 8,
        }
        .into()
    }

    fn container(name: &str, memory: &str) -> Value {
        json!({"name": name, "resources": {"limits": {"cpu": "1", GPU_MEMORY: memory}}})
    }

    #[test]
    fn an_init_container_borrows_a_claim_and_a_container_without_limits_gets_none() {
        let mut pod = json!({"spec": {
            "initContainers": [container("init", "4Gi")],
            "containers": [{"name": "side"}, container("a", "1Gi"), container("b", "6Gi")],
        }});
        translate_pod(&mut pod, options()).unwrap();

        let spec = &pod["spec"];
        assert_eq!(items(&spec["resourceClaims"]).len(), 2);
        assert_eq!(
            spec["initContainers"][0]["resources"],
            json!({"limits": {"cpu": "1"}, "claims": [{"name": "tranche-gpu-1"}]})
        );
        assert_eq!(spec["containers"][0], json!({"name": "side"}));
    }

    #[test]
    fn a_larger_init_container_enlarges_the_claim() {
        let mut pod = json!({"spec": {
            "initContainers": [container("init", "4Gi")],
            "containers": [container("a", "1Gi")],
        }});
        translate_pod(&mut pod, options()).unwrap();

        let template = &pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"];
        assert!(template.as_str().unwrap().starts_with("tranche-4gi-"));
    }

    #[test]
    fn translating_twice_changes_nothing() {
        let mut pod = json!({
            "metadata": {"annotations": {"gpu-fraction": "0.5"}},
            "spec": {"schedulerName": "kai-scheduler", "containers": [{"name": "a"}]},
        });
        translate_pod(&mut pod, options()).unwrap();
        assert_eq!(pod["spec"]["schedulerName"], "default-scheduler");

        let translated_once = pod.clone();
        translate_pod(&mut pod, options()).unwrap();
        assert_eq!(pod, translated_once);
    }

    #[test]
    fn without_consumable_capacity_a_share_is_refused_and_a_whole_gpu_is_not() {
        let gate_off = TranslationOptions {
            consumable_capacity: false,
            ..options()
        };
        let translate = |limits: Value| {
            let container = json!({"name": "a", "resources": {"limits": limits}});
            translate_pod(&mut json!({"spec": {"containers": [container]}}), gate_off)
        };
        for share in [json!({NVIDIA_GPU: "500m"}), json!({GPU_MEMORY: "2Gi"})] {
            let error = translate(share).unwrap_err();
            assert!(error.contains(CAPACITY_GATE), "{error}");
        }
        assert_eq!(translate(json!({GPU_MILLI: "1000"})), Ok(Vec::new()));
    }
}
