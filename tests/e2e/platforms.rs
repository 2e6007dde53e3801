//! These tests cover nodes that differ from the usual one: other layouts of NVIDIA's driver and of
//! the kubelet, MIG, and GPUs with settings of their own.

use std::fs;

use crate::{chart, prelude::*};

#[test]
fn each_platforms_layout_is_found_with_its_values_and_with_none() {
    for (platform, layout) in [
        ("k3s", "ubuntu"),
        ("microk8s", "debian"),
        ("gke", "gke-cos"),
        ("gke", "gke-ubuntu"),
        ("eks-al2023", "al2023"),
        ("eks-bottlerocket", "bottlerocket"),
        ("aks", "debian"),
        ("talos", "talos"),
        ("gpu-operator", "gpu-operator"),
    ] {
        let values_file = checkout().join(format!("deploy/platforms/{platform}.yaml"));
        let objects = chart::objects(&fs::read_to_string(values_file).unwrap());
        let config = objects
            .iter()
            .find_map(|object| object["data"]["config.yaml"].as_str());
        let root = SimRoot::serve(&["--gpus=t4", "--layout", layout]);
        let found = root.driver(&["discover"], "").json();
        assert_eq!(
            found["devices"][0]["offer"]["sharing"], "mps",
            "{layout}: {found:#}"
        );
        let selftest = root.driver(&["--config=/dev/stdin", "selftest"], config.unwrap());
        assert_has(&selftest.ok(), "PASS  memory limit");
    }
}

#[test]
fn other_paths_and_ports_work_and_doctor_finds_cdi_off_and_a_webhook_out_of_reach() {
    let cluster = TestCluster::dedicated(&[
        "--kubelet-dir=/var/lib/k0s/kubelet",
        "--no-cdi",
        "--set=controller.webhookPort=10250,criticalPodsQuota=true",
    ]);
    let pod = cluster.launch("p", share("1Gi", 0), IDLE).running();
    assert_eq!(
        cluster.list_dir("/var/lib/k0s/kubelet/plugins/gpu.tranche.dev/ledger"),
        [text(&pod.claim()["metadata"]["uid"])]
    );
    let doctor = cluster.kubectl("tranche doctor", "").failed();
    assert_has(&doctor, "the runtime injects no CDI devices");
    assert_has(&doctor, "set enable_cdi = true");
    assert_has(&doctor, "the API server reaches it");

    // The controller's pods stay ready, as they do behind a firewall.
    let closed_port = r#"[{"op":"add","path":"/webhooks/0/clientConfig/service/port","value":9}]"#;
    let patch =
        format!("patch validatingwebhookconfiguration tranche --type=json -p {closed_port}");
    cluster.kubectl(&patch, "").ok();
    wait_text("the API server does not reach it", || {
        cluster.kubectl("tranche doctor --no-probe", "").out
    });
}

#[test]
fn mig_instances_are_offered_and_their_parent_is_not() {
    let gpus = json!([{"model": "a100", "mig": ["1g.5gb", "3g.20gb"]}]);
    let cluster = TestCluster::with_values(gpus, json!({}));
    let summary = |gpu: &Value| {
        let attributes = &gpu["attributes"];
        json!([
            attributes["profile"]["string"],
            attributes["smCount"]["int"],
            gpu["capacity"]["memory"]["value"]
        ])
    };
    wait_eq(
        "devices",
        json!([["1g.5gb", 14, "4864Mi"], ["3g.20gb", 42, "19968Mi"]]),
        || {
            cluster
                .devices("node-a")
                .iter()
                .map(summary)
                .collect::<Value>()
        },
    );
    let request = selecting(
        json!({"deviceClassName": MIG_CLASS}),
        "@.profile == '3g.20gb' && @.parentUUID.startsWith('GPU-')",
    );
    let pod = cluster
        .launch("p", request, "exec gpu-load --memory 16Gi")
        .loaded()
        .running();
    assert_eq!(
        pod.exec("ls /dev/nvidia-caps").ok(),
        "nvidia-cap21\nnvidia-cap22\n"
    );
    cluster
        .launch("share", share("1Gi", 0), IDLE)
        .wait_event("none of 2 GPUs is in class shared.gpu.tranche.dev");
}

#[test]
fn gpus_can_be_left_out_or_have_memory_set_aside_and_a_gb10_takes_a_configured_size() {
    let rules = json!([
        {"node": "node-a", "gpu": 0, "exclude": true},
        {"gpu": 1, "reservedMemory": "2Gi", "sharing": "timeslice"},
        {"node": "another", "exclude": true},
        {"productName": "NVIDIA GB10", "memory": "100Gi"},
    ]);
    let cluster =
        TestCluster::with_values("t4:2,gb10", json!({"driver": {"config": {"gpus": rules}}}));
    let summary = |gpu: &Value| {
        json!([
            gpu["attributes"]["sharing"]["string"],
            gpu["capacity"]["memory"]["value"]
        ])
    };
    wait_eq(
        "devices",
        json!([["timeslice", "12864Mi"], ["mps", "102336Mi"]]),
        || {
            cluster
                .devices("node-a")
                .iter()
                .map(summary)
                .collect::<Value>()
        },
    );
    let pod = cluster.launch("p", share("60Gi", 0), "exec gpu-load --memory 50Gi");
    assert_has(&pod.wait_log("allocated"), "GB10");
}

#[test]
fn a_device_plugin_is_reported_only_if_it_has_a_gpu_that_tranche_offers() {
    let rules = json!([{"gpu": 0, "exclude": true}]);
    let cluster = TestCluster::with_values("t4:2", json!({"driver": {"config": {"gpus": rules}}}));
    cluster.wait_in_service(1);
    let advertise = |count: Value| {
        let gpus = json!({NVIDIA_GPU: count});
        let status = json!({"status": {"capacity": gpus, "allocatable": gpus}});
        cluster.patch("Node", "", "node-a/status", status);
    };

    advertise("2".into());
    wait_text("RivalDevicePlugin", || cluster.node_events());
    assert_has(
        &cluster.kubectl("tranche doctor --no-probe", "").failed(),
        "a device plugin also advertises nvidia.com/gpu",
    );

    advertise("1".into());
    wait_eq("the problems", json!([]), || {
        cluster.driver_status()["problems"].clone()
    });
    advertise(Value::Null);
}

#[test]
fn a_rule_that_matches_nothing_a_sharing_that_waits_and_an_overbooked_gpu_are_reported() {
    let mut cluster = TestCluster::new("t4");
    let device = cluster.tenant("tenant").device();
    let rules = json!([{"sharing": "timeslice"}, {"node": "node-a", "gpu": 3, "exclude": true}, {"productName": "Tesla T44", "shares": 2}]);
    cluster.reconfigure(json!({"driver": {"config": {"gpus": rules}}}));
    wait_text("GpuRuleUnused: driver.config.gpus[1]", || {
        cluster.node_events()
    });
    wait_text("SharingChangePending", || cluster.node_events());

    let doctor = || cluster.kubectl("tranche doctor --no-probe", "");
    let warnings = doctor().ok();
    assert_has(
        &warnings,
        "driver.config.gpus[2] (productName: Tesla T44) matches no GPU",
    );
    assert_has(&warnings, "changes to timeslice");
    assert!(!warnings.contains("gpus[0]"), "{warnings}");

    cluster.add(claim("surplus", one(share("14Gi", 0))));
    cluster.patch(
        "ResourceClaim",
        &cluster.ns,
        "surplus/status",
        allocation("node-a", &device, "14Gi", 0),
    );
    assert_has(&doctor().failed(), &format!("{device} is overbooked: 17Gi"));
}
