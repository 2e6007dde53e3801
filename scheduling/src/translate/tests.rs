use serde_json::json;
use tranche_api::config::ClaimSharing;
use tranche_api::names::{CAPACITY_GATE, GPU_MEMORY, GPU_MILLI, NVIDIA_GPU};

use super::*;
use crate::model::json::items;

fn container(name: &str, memory: &str) -> Value {
    json!({"name": name, "resources": {"limits": {"cpu": "1", GPU_MEMORY: memory}}})
}

#[test]
fn an_init_container_borrows_a_claim_and_a_container_without_limits_gets_none() {
    let mut pod = json!({"spec": {
        "initContainers": [container("init", "4Gi")],
        "containers": [{"name": "side"}, container("a", "1Gi"), container("b", "6Gi")],
    }});
    translate_pod(
        &mut pod,
        TranslationOptions::default(),
        &PodContext::default(),
    )
    .unwrap();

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
    translate_pod(
        &mut pod,
        TranslationOptions::default(),
        &PodContext::default(),
    )
    .unwrap();

    let template = &pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"];
    assert!(template.as_str().unwrap().starts_with("tranche-4gi-"));
}

#[test]
fn a_name_that_another_template_has_is_not_used() {
    let template_name = |context: &PodContext| {
        let mut pod = json!({"spec": {"containers": [container("a", "1Gi")]}});
        translate_pod(&mut pod, TranslationOptions::default(), context).unwrap();
        gpu_requests_of(&pod).into_keys().next().unwrap()
    };
    let mut context = PodContext::default();
    let usual = template_name(&context);
    context.taken_names.insert(usual.clone());
    assert_ne!(template_name(&context), usual);
}

#[test]
fn translating_twice_changes_nothing() {
    let mut pod = json!({
        "metadata": {"annotations": {"gpu-fraction": "0.5"}},
        "spec": {"schedulerName": "kai-scheduler", "containers": [{"name": "a"}]},
    });
    translate_pod(
        &mut pod,
        TranslationOptions::default(),
        &PodContext::default(),
    )
    .unwrap();
    assert_eq!(pod["spec"]["schedulerName"], "default-scheduler");

    let translated_once = pod.clone();
    translate_pod(
        &mut pod,
        TranslationOptions::default(),
        &PodContext::default(),
    )
    .unwrap();
    assert_eq!(pod, translated_once);
}

#[test]
fn without_consumable_capacity_a_share_is_refused_and_a_whole_gpu_is_not() {
    let gate_off = TranslationOptions {
        consumable_capacity: false,
        ..TranslationOptions::default()
    };
    let translate = |limits: Value| {
        let container = json!({"name": "a", "resources": {"limits": limits}});
        translate_pod(
            &mut json!({"spec": {"containers": [container]}}),
            gate_off,
            &PodContext::default(),
        )
    };
    for share in [json!({NVIDIA_GPU: "500m"}), json!({GPU_MEMORY: "2Gi"})] {
        let error = translate(share).unwrap_err();
        assert!(error.contains(CAPACITY_GATE), "{error}");
    }
    assert_eq!(translate(json!({GPU_MILLI: "1000"})), Ok(Vec::new()));
}

#[test]
fn shares_of_two_gpus_are_time_sliced_with_a_warning_or_refused() {
    let translate = |gpus: &str, timeslice_claims| {
        let limits = json!({NVIDIA_GPU: gpus, GPU_MEMORY: "1Gi"});
        let mut pod =
            json!({"spec": {"containers": [{"name": "a", "resources": {"limits": limits}}]}});
        let options = TranslationOptions {
            timeslice_claims,
            ..Default::default()
        };
        let warnings = translate_pod(&mut pod, options, &PodContext::default())?;
        let request = gpu_requests_of(&pod).into_values().next().unwrap();
        Ok::<_, String>((request.sharing, warnings.len()))
    };
    assert_eq!(
        translate("1", TimesliceClaims::Forbidden),
        Ok((ClaimSharing::Auto, 0))
    );
    assert_eq!(
        translate("2", TimesliceClaims::Allowed),
        Ok((ClaimSharing::Timeslice, 1))
    );
    let error = translate("2", TimesliceClaims::Forbidden).unwrap_err();
    assert!(error.contains("allowTimesliceClaims"), "{error}");
}

#[test]
fn a_workload_gets_the_warnings_and_the_refusals_of_its_pods() {
    let options = TranslationOptions {
        replicas: 4,
        ..Default::default()
    };
    let container = json!({"name": "a", "resources": {"limits": {NVIDIA_GPU: "2"}}});
    for (field, value, count) in [
        ("runtimeClassName", "nvidia", Some(2)),
        ("nodeName", "n", None),
    ] {
        let mut pod = json!({"spec": {"containers": [container], field: value}});
        let of_workload =
            translate_workload(&mut json!({"spec": {"template": pod}}), None, "", options);
        assert_eq!(
            of_workload,
            translate_pod(&mut pod, options, &PodContext::default())
        );
        assert_eq!(of_workload.ok().map(|warnings| warnings.len()), count);
    }
}

#[test]
fn a_pod_that_could_never_get_its_claims_is_refused() {
    let translate = |containers: usize, annotation: &str, entries: usize| {
        let list: Vec<_> = (0..entries)
            .map(|number| format!("GPU-{number:036}"))
            .collect();
        let containers = (0..containers).map(|number| container(&format!("c{number}"), "1Gi"));
        let mut pod = json!({
            "metadata": {"annotations": {annotation: list.join(",")}},
            "spec": {"containers": containers.collect::<Value>()},
        });
        translate_pod(
            &mut pod,
            TranslationOptions::default(),
            &PodContext::default(),
        )
    };
    assert!(translate(128, "nvidia.com/nouse-gpuuuid", 230).is_ok());
    for (containers, annotation, entries, expected) in [
        (1, "nvidia.com/nouse-gpuuuid", 300, "list of 300 GPU UUIDs"),
        (1, "nvidia.com/use-gputype", 200, "list of 200 GPU types"),
        (129, "note", 0, "129 of its containers have GPU limits"),
    ] {
        let refusal = translate(containers, annotation, entries).unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
    }
}
