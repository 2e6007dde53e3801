//! GPU lines in `resources.limits`.

use crate::prelude::*;

const KINDS: [&str; 7] = [
    "Pod",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "ReplicaSet",
    "Job",
    "CronJob",
];

fn limited(name: &str, limits: Value) -> Value {
    pod(name, IDLE, json!({"limits": limits}))
}

fn annotated(pod: Value, annotations: Value) -> Value {
    with(pod, json!({"metadata": {"annotations": annotations}}))
}

/// The memory in MiB and the SMs that a pod's first claim consumes.
fn consumed(pod: &Pod) -> (u64, u64) {
    let amounts = &pod.results()[0]["consumedCapacity"];
    let memory: tranche_api::units::Bytes = text(&amounts["memory"]).parse().unwrap();
    (
        memory.floor_mib(),
        text(&amounts["smPercent"]).parse().unwrap(),
    )
}

#[test]
fn every_syntax_works_in_every_kind() {
    let c = Lease::with("t4:8", json!({"translate": {"replicas": 4}}));
    let kai = |annotations| {
        with(
            annotated(limited("", json!({})), annotations),
            json!({"spec": {"schedulerName": "kai-scheduler"}}),
        )
    };
    let rows = [
        (limited("", json!({NVIDIA_GPU: "0.125"})), (1856, 12)),
        (limited("", json!({GPU_MILLI: "100"})), (1484, 10)),
        (
            limited("", json!({GPU_MEMORY: "2100Mi", GPU_SM_PERCENT: "5"})),
            (2100, 5),
        ),
        (limited("", json!({NVIDIA_GPU: "1"})), (3712, 0)),
        (
            limited(
                "",
                json!({NVIDIA_GPU: "1", "nvidia.com/gpumem": "600", "nvidia.com/gpucores": "3"}),
            ),
            (600, 3),
        ),
        (
            limited(
                "",
                json!({NVIDIA_GPU: "1", "nvidia.com/gpumem-percentage": "5"}),
            ),
            (742, 0),
        ),
        (kai(json!({"gpu-fraction": "0.05"})), (742, 0)),
        (kai(json!({"gpu-memory": "700"})), (700, 0)),
    ];
    let mut expected = Vec::new();
    for (n, (pod, amounts)) in rows.iter().enumerate() {
        for kind in KINDS {
            let name = format!("{}-{n}", kind.to_lowercase());
            c.add(workload(
                kind,
                1,
                with(pod.clone(), json!({"metadata": {"name": name}})),
            ));
            if kind == "CronJob" {
                c.kubectl(&format!("create job {name} --from cronjob/{name}"), "")
                    .ok();
            }
            expected.push((name, *amounts));
        }
    }
    c.wait_census(expected.len(), 0);
    for (name, amounts) in expected {
        let pod = c
            .pods_in(
                &c.ns,
                &format!("labelSelector=app={name}&fieldSelector=status.phase=Running"),
            )
            .remove(0);
        assert_eq!(consumed(&pod), amounts, "{name}");
        assert!(
            items(&pod.get()["spec"]["tolerations"])
                .iter()
                .any(|toleration| toleration["key"] == NVIDIA_GPU)
        );
    }
    assert_eq!(c.list("ResourceClaimTemplate", &c.ns, "").len(), rows.len());
}

#[test]
fn a_fraction_is_of_whichever_gpu_it_lands_on_and_hamis_filters_choose_it() {
    let c = Lease::with("t4,a100", json!({"translate": {"replicas": 1}}));
    let uuid = c.devices("node-a")[0]["attributes"]["uuid"]["string"].clone();
    let third = |name, filter| {
        c.add_pod(annotated(
            limited(name, json!({NVIDIA_GPU: "0.333"})),
            filter,
        ))
    };
    let large = third("large", json!({"nvidia.com/use-gputype": "a100,\"),x"}));
    let small = ["a", "b", "c"].map(|name| third(name, json!({"nvidia.com/use-gpuuuid": uuid})));
    assert_eq!(consumed(&large), (13445, 33));
    small
        .into_iter()
        .for_each(|pod| assert_eq!(consumed(&pod.running()), (4944, 33)));

    let both = c.add_pod(limited("both", json!({NVIDIA_GPU: "2"})));
    both.wait_event("needs 2 whole GPUs");
    ["large", "a", "b", "c"]
        .into_iter()
        .for_each(|name| c.pod(name).delete());
    assert_eq!(both.running().exec("nvidia-smi -L").ok().lines().count(), 2);
}

#[test]
fn applying_the_same_file_again_causes_no_rollout_and_an_edit_takes_effect() {
    let c = Lease::of("t4");
    for (name, apply) in [
        ("client", "apply -f -"),
        ("server", "apply --server-side -f -"),
    ] {
        let file = |amount: f64| {
            workload("Deployment", 0, limited(name, json!({NVIDIA_GPU: amount}))).to_string()
        };
        let template = || c.get("Deployment", &c.ns, name)["spec"]["template"].clone();
        c.kubectl(apply, &file(0.5)).ok();
        let first = template();
        c.kubectl(apply, &file(0.5)).ok();
        assert_eq!(template(), first);
        assert_eq!(
            c.get("Deployment", &c.ns, name)["metadata"]["generation"],
            1
        );
        c.kubectl(apply, &file(0.25)).ok();
        assert_eq!(
            template()["spec"]["containers"][0]["resources"]["limits"],
            json!({GPU_MILLI: "250"})
        );
    }
}

#[test]
fn an_init_container_books_nothing_twice_and_templates_come_and_go_with_their_pods() {
    let c = Lease::of("t4");
    let init = container(
        "init",
        "gpu-load --memory 9Gi --seconds 0",
        json!({"limits": {GPU_MEMORY: "10Gi"}}),
    );
    let object = with(
        limited("p", json!({GPU_MEMORY: "10Gi"})),
        json!({"spec": {"initContainers": [init]}}),
    );
    c.dry_run(&c.ns, &limited("dry", json!({GPU_MEMORY: "1Gi"})))
        .unwrap();
    let pod = c.add_pod(object).running();
    assert_eq!(
        ["ResourceClaim", "ResourceClaimTemplate"].map(|kind| c.list(kind, &c.ns, "").len()),
        [1, 1]
    );
    pod.delete();
    wait_eq("templates", 0, || {
        c.list("ResourceClaimTemplate", &c.ns, "").len()
    });
}

#[test]
fn a_pod_made_before_any_gpu_starts_when_one_joins_and_follows_a_new_model() {
    let mut c = Lease::with(json!([]), json!({}));
    c.add_pod(limited("early", json!({NVIDIA_GPU: "0.75"})))
        .wait_event("no node has a GPU of Tranche yet");
    c.reconfigure(json!({"simulator": {"pools": {"default": {"gpus": [{"model": "t4"}]}}}}));
    assert_eq!(consumed(&c.pod("early").running()), (11136, 75));
    c.add_pod(limited("next", json!({NVIDIA_GPU: "0.75"})))
        .wait_event("GpuFull");
    c.pod("early").exec("true").ok();
    c.reconfigure(
        json!({"simulator": {"pools": {"default": {"gpus": [{"model": "t4"}, {"model": "l4"}]}}}}),
    );
    assert_eq!(consumed(&c.pod("next").running()), (16845, 75));
}

#[test]
fn nonsense_is_refused_and_what_is_not_ours_is_left_alone() {
    let mut c = Lease::of("t4");
    for (limits, advice) in [
        (
            json!({NVIDIA_GPU: "1.5"}),
            "write nvidia.com/gpu: 0.5, or tranche.dev/gpu-milli: 2000",
        ),
        (
            json!({NVIDIA_GPU: "0.5", GPU_MEMORY: "1Gi"}),
            "write only one",
        ),
        (
            json!({GPU_MEMORY: "2100"}),
            "write tranche.dev/gpu-memory: 2100Mi",
        ),
    ] {
        for kind in KINDS {
            assert_has(
                &c.dry_run(&c.ns, &workload(kind, 1, limited("p", limits.clone())))
                    .unwrap_err(),
                advice,
            );
        }
    }
    let has_claims = |c: &Lease, namespace: &str, limits| {
        c.dry_run(namespace, &limited("p", limits)).unwrap()["spec"]["resourceClaims"].is_array()
    };
    assert!(has_claims(&c, &c.ns, json!({GPU_MILLI: "500"})));
    assert!(!has_claims(&c, &c.ns, json!({NVIDIA_GPU: "1"})));
    assert!(!has_claims(
        &c,
        &c.another_namespace(json!({"tranche.dev/translate": "false"})),
        json!({GPU_MILLI: "500"})
    ));
    c.reconfigure(json!({"translate": {"enabled": false}}));
    wait_eq("being translated", false, || {
        has_claims(&c, &c.ns, json!({GPU_MILLI: "500"}))
    });
}
