//! These tests check that what manifests select on and ask for is still there.

use super::{in_place_of_the_plugin, one_gpu, wait_allocatable, with_spec};
use crate::prelude::*;

fn booked_memory(pod: &Pod) -> Value {
    pod.results()[0]["consumedCapacity"]["memory"].clone()
}

#[test]
fn node_labels_and_the_runtime_class_exist_and_no_pod_starts_without_its_gpu() {
    let cluster = in_place_of_the_plugin();
    let selector = json!({"nvidia.com/gpu.present": "true", "nvidia.com/gpu.family": "turing",
        "nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.memory": "15360"});
    let picky = cluster.add_pod(with_spec(
        one_gpu("picky"),
        json!({"nodeSelector": selector}),
    ));
    let events = picky.running().events();
    assert!(!events.contains("FailedResourceClaimCreation"), "{events}");

    cluster.delete("RuntimeClass", "", "nvidia", json!({}));
    let classy = with_spec(one_gpu("classy"), json!({"runtimeClassName": "nvidia"}));
    wait_for("the class to be back", || {
        cluster.try_create(&cluster.ns, &classy)
    });
    cluster.pod("classy").running().exec("nvidia-smi -L").ok();

    // The node's two nvidia.com/gpu look unused to the scheduler.
    let opted_out = cluster.another_namespace(json!({"tranche.dev/translate": "false"}));
    cluster.create(&opted_out, &one_gpu("untranslated"));
    cluster.wait_pods_in(&opted_out, 0, 1);
}

#[test]
fn another_programs_label_is_left_alone_and_ours_go_when_they_are_not_wanted() {
    let mut cluster = in_place_of_the_plugin();
    let product = "nvidia.com/gpu.product";
    let label_node = |cluster: &TestCluster, value: Value| {
        cluster.patch(
            "Node",
            "",
            "node-a",
            json!({"metadata": {"labels": {product: value}}}),
        );
    };
    label_node(&cluster, "theirs".into());
    cluster.reconfigure(json!({"translate": {"replicas": 0, "nvidiaClaims": false}}));
    wait_allocatable(&cluster, NVIDIA_GPU, Value::Null);
    let labels = cluster.get("Node", "", "node-a")["metadata"]["labels"].clone();
    let mut nvidias = labels.as_object().unwrap().clone();
    nvidias.retain(|name, _| name.starts_with("nvidia.com/"));
    assert_eq!(Value::Object(nvidias), json!({product: "theirs"}));
    wait_eq("RuntimeClasses", 0, || {
        cluster.list("RuntimeClass", "", "").len()
    });
    label_node(&cluster, Value::Null);

    let cloud_label = |value: Value| {
        let patch = json!({"metadata": {"labels": {"k8s.amazonaws.com/accelerator": value}}});
        cluster.patch("Node", "", "node-a", patch);
    };
    cloud_label("nvidia-t4".into());
    let doctor = cluster.kubectl("tranche doctor --no-probe", "").out;
    cloud_label(Value::Null);
    assert_has(&doctor, "Cluster Autoscaler never counts it as ready");

    cluster.add_pod(one_gpu("stranded"));
    let why = cluster.kubectl("tranche why stranded", "").failed();
    assert_has(&why, "set the chart value translate.replicas");
    assert_has(
        &cluster.kubectl("tranche doctor --no-probe", "").out,
        "nothing serves the GPU limit of 1 waiting pod",
    );
}

#[test]
fn the_plugins_renamed_resource_is_a_replica() {
    let cluster = TestCluster::with_values("t4:8", json!({"translate": {"replicas": 4}}));
    let pod = cluster.add_pod(pod_with_limits(
        "renamed",
        json!({"nvidia.com/gpu.shared": "1"}),
    ));
    assert_eq!(booked_memory(&pod.running()), "3712Mi");
    wait_allocatable(&cluster, NVIDIA_GPU, "32");
}

#[test]
fn sixty_replicas_run_on_one_gpu_and_a_mig_name_gets_its_instance() {
    let gpus = json!([{"model": "t4"}, {"model": "a100", "mig": ["1g.5gb", "3g.20gb"]}]);
    let cluster = TestCluster::with_values(gpus, json!({"translate": {"replicas": 100}}));
    wait_allocatable(&cluster, NVIDIA_GPU, "100");
    wait_allocatable(&cluster, "nvidia.com/mig-1g.5gb", "1");
    let sliced = cluster.add_pod(pod_with_limits(
        "sliced",
        json!({"nvidia.com/mig-1g.5gb": "1"}),
    ));
    cluster.add(workload("Deployment", 60, one_gpu("small")));
    cluster.wait_pods(61, 0);
    let devices = cluster.devices("node-a");
    let instance = devices
        .iter()
        .find(|device| device["name"] == sliced.device())
        .unwrap();
    assert_eq!(instance["attributes"]["profile"]["string"], "1g.5gb");
}

#[test]
fn a_template_for_nvidias_dra_driver_gets_a_gpu_of_tranche() {
    let cluster = in_place_of_the_plugin();
    let expression = "device.attributes['gpu.nvidia.com'].productName == 'Tesla T4' && \
                      device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('15Gi')) >= 0";
    let request = json!({"deviceClassName": "gpu.nvidia.com", "selectors": [{"cel": {"expression": expression}}]});
    let parameters = json!({
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "GpuConfig",
        "sharing": {"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": "2Gi"}},
    });
    let config =
        json!({"config": [{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]});
    cluster.add(template("mps", with(one(request.clone()), config)));
    let pod = cluster.add_pod(pod_from("mps", HOLD_1GI, "mps")).loaded();
    pod.try_allocate("1Gi").ok();
    pod.try_allocate("3Gi").failed();

    cluster.add(quota(
        json!({"gpu.nvidia.com.deviceclass.resource.k8s.io/devices": "2"}),
    ));
    let plain = claim("plain", one(request.clone())).to_string();
    cluster.kubectl("apply -f -", &plain).ok();
    cluster
        .add_pod(pod_using("plain", HOLD_1GI, "resourceClaimName", "plain"))
        .loaded();
    cluster.kubectl("apply -f -", &plain).ok();
    let third = cluster.try_create(&cluster.ns, &claim("third", one(request)));
    assert_has(&third.unwrap_err(), "exceeded quota: team");
}

#[test]
fn a_near_miss_gets_a_warning_or_a_refusal_with_the_right_line() {
    let cluster = in_place_of_the_plugin();
    let apply =
        |object: Value| cluster.kubectl("create --dry-run=server -f -", &object.to_string());
    for kind in ["Pod", "Deployment", "CronJob"] {
        let misplaced = annotated(one_gpu("p"), json!({"nvidia.com/gpumem": "3000"}));
        let warned = apply(workload(kind, 1, misplaced));
        assert_eq!(warned.code, Some(0));
        assert_has(&warned.err, "belongs in a container's resources.limits");
        let misspelt = pod_with_limits("p", json!({"nvidia.com/gpu-mem": "3000"}));
        assert_has(
            &apply(workload(kind, 1, misspelt)).err,
            "write nvidia.com/gpumem: 3",
        );
        let milli = pod_with_limits("p", json!({NVIDIA_GPU: "1", "nvidia.com/gpumem": "3000m"}));
        let refusal = apply(workload(kind, 1, milli)).failed();
        assert_has(&refusal, "3000m as 3");
        assert_has(&refusal, "MiB");
        assert_eq!(apply(workload(kind, 1, one_gpu("p"))).err, "");
    }
}

#[test]
fn a_users_template_is_not_taken_for_a_generated_one() {
    let cluster = TestCluster::beside_others();
    let small = cluster.restrict(pod_with_limits("small", json!({GPU_MEMORY: "1Gi"})));
    let admitted = cluster.dry_run(&cluster.ns, &small).unwrap();
    let name = text(&admitted["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]);
    let label = json!({"metadata": {"labels": {MANAGED_BY_LABEL: "tranche"}}});
    for name in [name, "copied"] {
        let own = with(template(name, one(share("5Gi", 0))), label.clone());
        cluster.kubectl("apply -f -", &own.to_string()).ok();
    }
    let pod = cluster.add_pod(small);
    assert_eq!(booked_memory(&pod), "1Gi");
    pod.delete();
    // The generated template goes last, so the user's would have gone by then.
    wait_eq("templates", ["copied", name], || {
        let templates = cluster.list("ResourceClaimTemplate", &cluster.ns, "");
        templates
            .iter()
            .map(|each| each["metadata"]["name"].clone())
            .collect::<Vec<_>>()
    });
}

/// Each has what is particular about the published manifests of the program that it is named after.
#[test]
fn workloads_like_the_published_ones_run_with_only_a_size_changed() {
    let cluster = in_place_of_the_plugin();
    let quarter = json!({"limits": {NVIDIA_GPU: 0.25}});
    let like = |name: &str, resources: &Value, spec| {
        with_spec(pod(name, HOLD_1GI, resources.clone()), spec)
    };
    let in_bytes = json!({GPU_MEMORY: "3221225472"});
    let toleration = json!({"key": NVIDIA_GPU, "operator": "Exists", "effect": "NoSchedule"});
    let locked_down = json!({"readOnlyRootFilesystem": true, "runAsUser": 1000, "capabilities": {"drop": ["ALL"]}});
    let pods = [
        like(
            "vllm",
            &json!({"requests": in_bytes, "limits": in_bytes}),
            json!({}),
        ),
        like(
            "ollama",
            &with(quarter.clone(), json!({"requests": {}})),
            json!({"tolerations": [toleration]}),
        ),
        like(
            "triton",
            &quarter,
            json!({"securityContext": {"runAsUser": 1000, "fsGroup": 1000}}),
        ),
        like("localai", &quarter, json!({"runtimeClassName": "nvidia"})),
        like(
            "tgi",
            &quarter,
            json!({
                "initContainers": [container("download", "true", json!({}))],
                "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
                "containers": {"0": {
                    "securityContext": locked_down,
                    "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
                }},
            }),
        ),
    ];
    for pod in pods {
        cluster
            .kubectl("apply -f -", &workload("Deployment", 1, pod).to_string())
            .ok();
    }
    cluster.wait_pods(5, 0);
    for pod in cluster.pods_in_phase("Running") {
        pod.loaded();
    }
}
