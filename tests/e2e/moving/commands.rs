//! These tests check what `why` and `plan` say about the troubles of existing workloads.

use super::{in_place_of_the_plugin, with_spec};
use crate::prelude::*;

#[test]
fn why_names_another_scheduler_a_taint_rule_and_a_crash_at_the_limit() {
    let cluster = in_place_of_the_plugin();
    let why = |subject: &str| cluster.kubectl(&format!("tranche why {subject}"), "").out;
    let half = |name| pod_with_limits(name, json!({NVIDIA_GPU: "0.5"}));
    cluster.add(with_spec(
        half("queued"),
        json!({"schedulerName": "batch-scheduler"}),
    ));
    assert_has(
        &why("queued"),
        "waits for the scheduler batch-scheduler, which has to support Dynamic Resource",
    );

    // This is all that a scheduler without DRA does.
    let bound = cluster.add_pod(with_spec(
        half("bound"),
        json!({"schedulerName": "old-scheduler"}),
    ));
    let binding =
        json!({"kind": "Binding", "metadata": {"name": "bound"}, "target": {"name": "node-a"}});
    cluster.add(binding);
    assert_has(
        &why("bound"),
        "old-scheduler has bound it to node-a without allocating its GPU",
    );

    let greedy = pod(
        "greedy",
        "exec gpu-load --memory 3Gi",
        json!({"limits": {GPU_MEMORY: "1Gi"}}),
    );
    cluster.add(workload("Deployment", 1, greedy));
    wait_text("at its GPU limit of 1Gi: its log says", || {
        why("deployment.apps/greedy")
    });
    assert_eq!(
        cluster.kubectl("tranche why deploy/nobody", "").code,
        Some(2)
    );

    bound.wait_event("OtherScheduler: the scheduler old-scheduler has bound it");
    cluster
        .pod("queued")
        .wait_event("OtherScheduler: it waits for the scheduler batch-scheduler");

    cluster.create("", &json!({
        "kind": "DeviceTaintRule",
        "metadata": {"name": "firmware"},
        "spec": {"deviceSelector": {"driver": DRIVER}, "taint": {"key": "example.com/update", "effect": "NoSchedule"}},
    }));
    // The scheduler's view of the rule can lag, and a pod that it has placed by then stays.
    let mut attempts = 0..;
    let tainted = wait_for("a pod that the rule keeps waiting", || {
        let name = format!("tainted-{}", attempts.next().unwrap());
        let pod = cluster.add_pod(pod_with_limits(&name, json!({GPU_MEMORY: "128Mi"})));
        let events = pod.wait_event("Schedul");
        if events.contains("FailedScheduling") {
            Ok(pod)
        } else {
            Err(events)
        }
    });
    tainted.wait_event("DeviceTaintRule firmware");
    assert_has(&why(&tainted.name), "DeviceTaintRule firmware");
    cluster.delete("DeviceTaintRule", "", "firmware", json!({}));
    tainted.running();
}

#[test]
fn plan_sees_a_rollout_that_cannot_finish_and_a_resource_that_no_node_has() {
    let cluster = TestCluster::beside_others();
    let plan = |manifest: &Value| cluster.kubectl("tranche plan -f -", &manifest.to_string());
    let server = cluster.restrict(workload(
        "Deployment",
        1,
        pod_with_limits("server", json!({GPU_MEMORY: "10Gi"})),
    ));
    cluster.kubectl("apply -f -", &server.to_string()).ok();
    cluster.wait_pods(1, 0);
    plan(&server).ok();

    let environment = json!({"containers": {"0": {"env": [{"name": "A", "value": "b"}]}}});
    let changed = with(server, json!({"spec": {"template": {"spec": environment}}}));
    let stuck = plan(&changed).failed();
    for part in ["wait for good", "maxSurge: 0", "Recreate"] {
        assert_has(&stuck, part);
    }
    plan(&with_spec(
        changed.clone(),
        json!({"strategy": {"type": "Recreate"}}),
    ))
    .ok();
    cluster.kubectl("apply -f -", &changed.to_string()).ok();
    cluster.wait_pods(1, 1);

    let small = pod_with_limits("small", json!({GPU_MEMORY: "1Gi"}));
    let with_nic = pod_with_limits("nic", json!({GPU_MEMORY: "1Gi", "example.com/nic": "1"}));
    assert_has(&plan(&with_nic).failed(), "no node has example.com/nic");
    let volcano = json!({"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "spec": {"tasks": [{"template": small}]}});
    let report = plan(&json!([small, volcano, small])).failed();
    for part in [
        "given twice",
        "another program creates them",
        "1 of 1 pod would run",
    ] {
        assert_has(&report, part);
    }
}

#[test]
fn what_relied_on_the_old_stack_gets_a_warning_and_an_event() {
    let cluster = in_place_of_the_plugin();
    let variable =
        json!({"containers": {"0": {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}}});
    let reader = pod(
        "reader",
        "echo $NVIDIA_VISIBLE_DEVICES",
        json!({"limits": {NVIDIA_GPU: "1"}}),
    );
    let plain = |name, spec| with_spec(pod(name, IDLE, json!({})), spec);
    wait_eq("the RuntimeClass", false, || {
        cluster.get("RuntimeClass", "", "nvidia").is_null()
    });
    for (pod, expected) in [
        (
            plain("variable", variable),
            "NVIDIA_VISIBLE_DEVICES gets no GPU",
        ),
        (
            plain("runtime", json!({"runtimeClassName": "nvidia"})),
            "nvidia gets no GPU",
        ),
        (
            plain("scheduler", json!({"schedulerName": "kai-scheduler"})),
            "waits for good",
        ),
        (reader, "it reads NVIDIA_VISIBLE_DEVICES"),
    ] {
        // These pods need not start.
        let pod = with_spec(pod, json!({"nodeSelector": {"no": "node"}}));
        let name = text(&pod["metadata"]["name"]).to_owned();
        assert_has(
            &cluster
                .kubectl("create -f -", &workload("Deployment", 1, pod).to_string())
                .err,
            expected,
        );
        let pod = wait_for("its pod", || cluster.pods(&name).pop().ok_or(String::new()));
        assert_has(&pod.wait_event("GpuSettingIgnored"), expected);
    }
}
