//! These tests check what a pod that runs is told about its GPU.

use crate::prelude::*;

fn with_2gi(name: &str, script: &str) -> Value {
    pod(name, script, json!({"limits": {GPU_MEMORY: "2Gi"}}))
}

#[test]
fn a_refused_allocation_is_told_once_although_the_program_survives_and_tries_again() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pod = cluster.add_pod(with_2gi(
        "survivor",
        &format!("for try in 1 2 3; do gpu-load --memory 3Gi; done; {IDLE}"),
    ));
    let told = "was refused 3Gi more; tranche.dev/gpu-memory: 3200Mi would have been enough";
    assert_has(&pod.wait_event("GpuOutOfMemory"), told);
    wait_eq("refusals", [3], || {
        cluster.metric("driver", &["claim_allocations_refused_total"])
    });
    cluster.restart_driver();
    wait_eq("refusals", [3], || {
        cluster.metric("driver", &["claim_allocations_refused_total"])
    });
    let why = wait_text("3 allocations failed", || {
        cluster.kubectl("tranche why survivor", "").ok()
    });
    assert_has(&why, "Next step: ask for more GPU memory");
    assert_eq!(pod.events().matches("GpuOutOfMemory").count(), 1);
}

#[test]
fn why_names_a_lost_gpu_and_its_service_moves_to_one_that_has_room() {
    let cluster = with_quick_recovery(Node::Reused("t4:2"));
    let node = &cluster.node;
    cluster.add(workload(
        "Deployment",
        1,
        with_2gi(
            "critical",
            "exec gpu-load --memory 1Gi --busy 30 --work kernel",
        ),
    ));
    cluster.wait_pods(1, 0);
    let first = cluster.pods("critical").remove(0).loaded();
    let device = first.device();
    let devices = cluster.devices(&cluster.node);
    let index = devices
        .iter()
        .position(|gpu| gpu["name"] == *device)
        .unwrap();
    cluster.inject(&format!("xid {index} 79"));
    first.wait_event("or 30 s if another GPU has room");
    let why = cluster.kubectl("tranche why deploy/critical", "").out;
    assert_has(&why, &format!("its GPU {node}/{device} no longer answers"));
    assert!(!why.contains("blame"), "{why}");
    wait_eq("the charge", [0], || {
        cluster.metric("driver", &["claim_charged_bytes"])
    });
    let doctor = cluster
        .kubectl(&format!("tranche doctor --no-probe --node {node}"), "")
        .failed();
    assert_has(&doctor, "Fix for GPUs: it does not come back by itself");

    let second = wait_for("a replacement", || {
        cluster
            .pods("critical")
            .into_iter()
            .find(|pod| pod.name != first.name)
            .ok_or_else(|| first.events())
    });
    assert_ne!(second.loaded().device(), device);
    cluster.inject(&format!("recover {index}"));
    cluster.wait_in_service(2);
}
