//! These tests check that the webhook turns the GPU lines in a pod's `resources.limits` and
//! annotations into claims.

use tranche_api::units::Bytes;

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

#[derive(Clone, Copy, Debug, PartialEq)]
struct Consumed {
    memory_mib: u64,
    sm_percent: u64,
}

fn mib_and_percent(memory_mib: u64, sm_percent: u64) -> Consumed {
    Consumed {
        memory_mib,
        sm_percent,
    }
}

/// Returns what a pod's first claim takes of its GPU.
fn consumed(pod: &Pod) -> Consumed {
    let capacity = &pod.results()[0]["consumedCapacity"];
    let memory: Bytes = text(&capacity["memory"]).parse().unwrap();
    Consumed {
        memory_mib: memory.floor_mib(),
        sm_percent: text(&capacity["smPercent"]).parse().unwrap(),
    }
}

#[test]
fn every_syntax_works_in_every_kind() {
    let cluster = TestCluster::with_values("t4:8", json!({"translate": {"replicas": 4}}));
    let limits = |limits| pod_with_limits("", limits);
    // The KAI scheduler's users ask for a GPU in annotations.
    let kai = |annotations| {
        let scheduler = json!({"spec": {"schedulerName": "kai-scheduler"}});
        with(annotated(limits(json!({})), annotations), scheduler)
    };
    let ours = json!({GPU_MEMORY: "2100Mi", GPU_SM_PERCENT: "5"});
    let hami_size =
        json!({NVIDIA_GPU: "1", "nvidia.com/gpumem": "600", "nvidia.com/gpucores": "3"});
    let hami_percent = json!({NVIDIA_GPU: "1", "nvidia.com/gpumem-percentage": "5"});
    let cases = [
        (
            limits(json!({NVIDIA_GPU: "0.125"})),
            mib_and_percent(1856, 12),
        ),
        (limits(json!({GPU_MILLI: "100"})), mib_and_percent(1484, 10)),
        (limits(ours), mib_and_percent(2100, 5)),
        (limits(json!({NVIDIA_GPU: "1"})), mib_and_percent(3712, 0)),
        (limits(hami_size), mib_and_percent(600, 3)),
        (limits(hami_percent), mib_and_percent(742, 0)),
        (
            kai(json!({"gpu-fraction": "0.05"})),
            mib_and_percent(742, 0),
        ),
        (kai(json!({"gpu-memory": "700"})), mib_and_percent(700, 0)),
    ];
    // Each syntax and each kind runs. The other pairs are held at a gate, because starting them all
    // takes long, and have to be translated exactly like the pod that runs.
    let running_kind = |number: usize| KINDS[number % KINDS.len()];
    let name = |kind: &str, number: usize| format!("{}-{number}", kind.to_lowercase());
    let gate = json!({"spec": {"schedulingGates": [{"name": "example.com/held"}]}});
    for (number, (pod, _)) in cases.iter().enumerate() {
        for kind in KINDS {
            let name = name(kind, number);
            let mut pod = with(pod.clone(), json!({"metadata": {"name": name}}));
            if kind != running_kind(number) {
                pod = with(pod, gate.clone());
            }
            cluster.add(workload(kind, 1, pod));
            if kind == "CronJob" {
                let run_now = format!("create job {name} --from cronjob/{name}");
                cluster.kubectl(&run_now, "").ok();
            }
        }
    }
    cluster.wait_pods(cases.len(), 0);
    let pod_of = |app: &str| wait_for(app, || cluster.pods(app).pop().ok_or("no pod".into()));
    let translation = |pod: &Pod| {
        let spec = &pod.get()["spec"];
        let is_for_gpus = |toleration: &Value| toleration["key"] == NVIDIA_GPU;
        assert!(
            items(&spec["tolerations"]).iter().any(is_for_gpus),
            "{}",
            pod.name
        );
        let container = &spec["containers"][0];
        json!([
            spec["resourceClaims"],
            spec["schedulerName"],
            container["resources"],
            container["env"]
        ])
    };
    for (number, (_, amounts)) in cases.iter().enumerate() {
        let running = pod_of(&name(running_kind(number), number));
        assert_eq!(consumed(&running), *amounts, "{}", running.name);
        let expected = translation(&running);
        for kind in KINDS {
            let pod = pod_of(&name(kind, number));
            assert_eq!(translation(&pod), expected, "{}", pod.name);
        }
    }
    // Pods that ask for the same have one template in common.
    let templates = cluster.list("ResourceClaimTemplate", &cluster.ns, "");
    assert_eq!(templates.len(), cases.len());
}

#[test]
fn a_fraction_is_of_whichever_gpu_it_lands_on_and_hamis_filters_choose_it() {
    let cluster = TestCluster::with_values("t4,a100:2", json!({"translate": {"replicas": 1}}));
    let uuid = cluster.devices("node-a")[0]["attributes"]["uuid"]["string"].clone();
    let third = |name, filter| {
        let pod = pod_with_limits(name, json!({NVIDIA_GPU: "0.333"}));
        cluster.add_pod(annotated(pod, filter))
    };
    let large = third("large", json!({"nvidia.com/use-gputype": "a100,\"),x"}));
    let small = ["a", "b", "c"].map(|name| third(name, json!({"nvidia.com/use-gpuuuid": uuid})));
    assert_eq!(consumed(&large), mib_and_percent(13445, 33));
    for pod in small {
        assert_eq!(consumed(&pod.running()), mib_and_percent(4944, 33));
    }

    let both = cluster.add_pod(pod_with_limits("both", json!({NVIDIA_GPU: "2"})));
    both.wait_event("needs 2 whole GPUs");
    for name in ["large", "a", "b", "c"] {
        cluster.pod(name).delete();
    }
    assert_eq!(
        both.running()
            .exec("nvidia-smi -L")
            .ok()
            .matches("A100")
            .count(),
        2
    );
}

#[test]
fn applying_the_same_file_again_causes_no_rollout_and_an_edit_takes_effect() {
    let cluster = TestCluster::beside_others();
    for (name, apply) in [
        ("client", "apply -f -"),
        ("server", "apply --server-side -f -"),
    ] {
        let file = |amount: f64| {
            workload(
                "Deployment",
                0,
                pod_with_limits(name, json!({NVIDIA_GPU: amount})),
            )
            .to_string()
        };
        let template = || cluster.get("Deployment", &cluster.ns, name)["spec"]["template"].clone();
        cluster.kubectl(apply, &file(0.5)).ok();
        let first = template();
        cluster.kubectl(apply, &file(0.5)).ok();
        assert_eq!(template(), first);
        assert_eq!(
            cluster.get("Deployment", &cluster.ns, name)["metadata"]["generation"],
            1
        );
        cluster.kubectl(apply, &file(0.25)).ok();
        assert_eq!(
            template()["spec"]["containers"][0]["resources"]["limits"],
            json!({GPU_MILLI: "250"})
        );
    }
}

#[test]
fn an_init_container_books_nothing_twice_and_templates_come_and_go_with_their_pods() {
    let cluster = TestCluster::beside_others();
    let init = container(
        "init",
        "gpu-load --memory 9Gi --seconds 0",
        json!({"limits": {GPU_MEMORY: "10Gi"}}),
    );
    let object = with(
        pod_with_limits("p", json!({GPU_MEMORY: "10Gi"})),
        json!({"spec": {"initContainers": [init]}}),
    );
    cluster
        .dry_run(
            &cluster.ns,
            &pod_with_limits("dry", json!({GPU_MEMORY: "1Gi"})),
        )
        .unwrap();
    let pod = cluster.add_pod(object).running();
    assert_eq!(cluster.list("ResourceClaim", &cluster.ns, "").len(), 1);
    assert_eq!(
        cluster.list("ResourceClaimTemplate", &cluster.ns, "").len(),
        1
    );
    pod.delete();
    wait_eq("templates", 0, || {
        cluster.list("ResourceClaimTemplate", &cluster.ns, "").len()
    });
}

#[test]
fn a_pod_made_before_any_gpu_starts_when_one_joins_and_follows_a_new_model() {
    let mut cluster = TestCluster::with_values(json!([]), json!({}));
    cluster
        .add_pod(pod_with_limits("early", json!({NVIDIA_GPU: "0.75"})))
        .wait_event("no node has a GPU of Tranche yet");
    cluster.reconfigure(json!({"simulator": {"pools": {"default": {"gpus": [{"model": "t4"}]}}}}));
    assert_eq!(
        consumed(&cluster.pod("early").running()),
        mib_and_percent(11136, 75)
    );
    cluster
        .add_pod(pod_with_limits("next", json!({NVIDIA_GPU: "0.75"})))
        .wait_event("GpuFull");
    cluster.pod("early").exec("true").ok();
    let gpus = json!([{"model": "t4"}, {"model": "l4"}]);
    cluster.reconfigure(json!({"simulator": {"pools": {"default": {"gpus": gpus}}}}));
    assert_eq!(
        consumed(&cluster.pod("next").running()),
        mib_and_percent(16845, 75)
    );
}

#[test]
fn nonsense_is_refused_and_what_is_not_ours_is_left_alone() {
    let mut cluster = TestCluster::new("t4");
    for (limits, correction) in [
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
            let object = workload(kind, 1, pod_with_limits("p", limits.clone()));
            let refusal = cluster.dry_run(&cluster.ns, &object).unwrap_err();
            assert_has(&refusal, correction);
        }
    }
    let has_claims = |cluster: &TestCluster, namespace: &str, limits| {
        let admitted = cluster.dry_run(namespace, &pod_with_limits("p", limits));
        admitted.unwrap()["spec"]["resourceClaims"].is_array()
    };
    assert!(has_claims(&cluster, &cluster.ns, json!({GPU_MILLI: "500"})));
    assert!(!has_claims(&cluster, &cluster.ns, json!({NVIDIA_GPU: "1"})));
    let opted_out = cluster.another_namespace(json!({"tranche.dev/translate": "false"}));
    assert!(!has_claims(&cluster, &opted_out, json!({GPU_MILLI: "500"})));
    cluster.reconfigure(json!({"translate": {"enabled": false}}));
    wait_eq("being translated", false, || {
        has_claims(&cluster, &cluster.ns, json!({GPU_MILLI: "500"}))
    });
}

#[test]
fn a_pod_can_be_applied_again_and_shows_no_difference() {
    let cluster = TestCluster::with_values("t4:8", json!({"translate": {"replicas": 4}}));
    // These pods need not start.
    let waiting = json!({"spec": {"nodeSelector": {"no": "node"}}});
    let own_lines = json!({"spec": {
        "tolerations": [{"key": "team", "operator": "Exists"}],
        "schedulerName": "kai-scheduler",
        "runtimeClassName": "nvidia",
    }});
    wait_eq("the RuntimeClass", false, || {
        cluster.get("RuntimeClass", "", "nvidia").is_null()
    });
    for (way, flag) in [("client", ""), ("server", " --server-side")] {
        let file = |name: &str, limits| {
            with(
                pod_with_limits(&format!("{way}-{name}"), limits),
                waiting.clone(),
            )
        };
        let apply = |pod: &Value| cluster.kubectl(&format!("apply{flag} -f -"), &pod.to_string());
        for pod in [
            file("count", json!({NVIDIA_GPU: 1})),
            file("fraction", json!({NVIDIA_GPU: 0.5, "cpu": "10m"})),
            with(
                annotated(
                    file("kai", json!({"cpu": "10m"})),
                    json!({"gpu-fraction": "0.5"}),
                ),
                own_lines.clone(),
            ),
        ] {
            let spec = || cluster.pod(text(&pod["metadata"]["name"])).get()["spec"].clone();
            apply(&pod).ok();
            wait_eq("its gate", Value::Null, || {
                spec()["schedulingGates"].clone()
            });
            let first = spec();
            assert_eq!(
                cluster
                    .kubectl(&format!("diff{flag} -f -"), &pod.to_string())
                    .ok(),
                ""
            );
            apply(&pod).ok();
            assert_eq!(spec(), first);
        }
        let larger = apply(&file("count", json!({NVIDIA_GPU: 2}))).failed();
        assert_has(&larger, "nvidia.com/gpu cannot change from 1 to 2");
    }
}

#[test]
fn helm_changes_and_removes_a_fraction_with_either_kind_of_apply() {
    let cluster = TestCluster::beside_others();
    let chart = tempfile::tempdir().unwrap();
    let write = |name: &str, content: Value| {
        std::fs::write(chart.path().join(name), content.to_string()).unwrap()
    };
    std::fs::create_dir(chart.path().join("templates")).unwrap();
    write(
        "Chart.yaml",
        json!({"apiVersion": "v2", "name": "web", "version": "0.1.0"}),
    );
    let upgrade = |limits: Value, server_side: bool| {
        let limits = with(limits, json!({"cpu": "1"}));
        write(
            "templates/web.yaml",
            workload("Deployment", 0, pod_with_limits("web", limits)),
        );
        let (path, namespace) = (chart.path().display(), &cluster.ns);
        let options = format!("--server-side={server_side} --disable-openapi-validation");
        cluster
            .sh(&format!(
                "helm upgrade --install web {path} -n {namespace} {options}"
            ))
            .ok();
    };
    let stored = || {
        let web = cluster.get("Deployment", &cluster.ns, "web");
        let limits = &web["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"];
        limits[GPU_MILLI]
            .as_str()
            .map(|text| text.parse::<f64>().unwrap() as u32)
    };
    let half = json!({NVIDIA_GPU: 0.5});
    for (limits, server_side, expected) in [
        (&half, false, Some(500)),
        (&half, false, Some(500)),
        (&json!({}), false, None),
        (&half, false, Some(500)),
        (&json!({GPU_MILLI: "500"}), false, Some(500)),
        (&json!({GPU_MILLI: "500"}), false, Some(500)),
        (&json!({NVIDIA_GPU: 0.25}), false, Some(250)),
        (&half, true, Some(500)),
        (&json!({}), true, None),
    ] {
        upgrade(limits.clone(), server_side);
        // Another program's write takes nothing away.
        cluster
            .kubectl("annotate deployment web --overwrite edited=true", "")
            .ok();
        assert_eq!(stored(), expected, "{limits} {server_side}");
    }
}

#[test]
fn a_resize_that_kubernetes_refuses_is_explained() {
    let cluster = TestCluster::beside_others();
    let pod = pod_with_limits("p", json!({GPU_MEMORY: "1Gi", "cpu": "1"}));
    cluster.add(with(pod, json!({"spec": {"nodeSelector": {"no": "node"}}})));
    let patch = json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "30m"}}}]}});
    let output = cluster.kubectl(&format!("patch pod p --subresource resize -p {patch}"), "");
    assert_has(&output.err, "its GPU limit has become a claim");
    assert!(
        kubernetes_minor() > 36 || output.code != Some(0),
        "{output:?}"
    );
}
