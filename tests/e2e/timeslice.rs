//! These tests cover claims that are time-sliced although their GPU has MPS.

use crate::prelude::*;

fn pod_with_two_gpus() -> Value {
    let limits = json!({NVIDIA_GPU: "2", "nvidia.com/gpumem": "4000"});
    pod("two-cards", IDLE, json!({"limits": limits}))
}

/// Creates an object with kubectl, and returns the warnings that kubectl prints.
fn create_with_warnings(cluster: &TestCluster, object: &Value) -> String {
    let output = cluster.kubectl("create -f -", &object.to_string());
    assert_eq!(output.code, Some(0), "{output:?}");
    output.err
}

#[test]
fn a_time_sliced_claim_runs_beside_a_tenant_of_mps() {
    let cluster = TestCluster::beside_others();
    let other = cluster.tenant("other");
    assert_eq!(other.compute_mode(), "Exclusive_Process");

    let devices = with_config(one(share("2Gi", 25)), json!({"sharing": "timeslice"}));
    cluster.add(template("plain", devices));
    let plain = cluster.add_pod(pod_from("plain", IDLE, "plain")).running();
    assert_has(&plain.try_allocate("1Gi").ok(), "40 SMs");
    assert_has(&plain.try_allocate("2Gi").failed(), "out of memory");
    assert_has(&other.try_allocate("1Gi").ok(), "10 SMs");
    assert_eq!(other.compute_mode(), "Default");

    plain.delete();
    wait_eq("the compute mode", "Exclusive_Process", || {
        other.compute_mode()
    });
    other.assert_undisturbed();
}

#[test]
fn a_container_has_a_share_of_each_of_two_gpus_and_mps_starts_beside_it() {
    let cluster = TestCluster::with_values("t4:2", json!({"translate": {"replicas": 1}}));
    assert_has(
        &create_with_warnings(&cluster, &pod_with_two_gpus()),
        "it has a share of each of 2 GPUs",
    );
    let pod = cluster.pod("two-cards").running();
    let totals = pod.exec("nvidia-smi --query-gpu=memory.total --format=csv,noheader");
    assert_eq!(totals.ok(), "4000 MiB\n4000 MiB\n");
    let load_both = "gpu-load --device 0 --memory 3Gi >/tmp/0 2>&1 & \
                     gpu-load --device 1 --memory 1Gi >/tmp/1 2>&1 &";
    pod.exec(load_both).ok();
    wait_eq("loaded processes", 2, || {
        let logs = pod.exec("cat /tmp/0 /tmp/1").out;
        logs.matches("allocated").count()
    });
    let too_much = pod.exec("gpu-load --device 0 --memory 2Gi --seconds 0");
    assert_has(&too_much.failed(), "out of memory");
    pod.exec("gpu-load --device 1 --memory 2Gi --seconds 0")
        .ok();

    assert_has(&cluster.tenant("later").wait_log("allocated"), "10 SMs");
    assert_eq!(cluster.compute_modes(), ["Default"; 2]);
}

#[test]
fn a_claim_can_ask_for_time_slicing_unless_the_administrator_forbids_it() {
    let mut cluster = TestCluster::with_values("t4:2", json!({"translate": {"replicas": 1}}));
    let devices = with_config(one(share("2Gi", 25)), json!({"sharing": "timeslice"}));
    cluster.add(template("plain", devices.clone()));
    let log = cluster
        .add_pod(pod_from("p", HOLD_1GI, "plain"))
        .wait_log("allocated");
    assert_has(&log, "40 SMs");
    assert_eq!(cluster.mps_pids(), [0; 0]);

    cluster.reconfigure(json!({"driver": {"config": {"allowTimesliceClaims": false}}}));
    for object in [claim("plain", devices), pod_with_two_gpus()] {
        wait_text("allowTimesliceClaims", || {
            cluster
                .dry_run(&cluster.ns, &object)
                .err()
                .unwrap_or_default()
        });
    }
    cluster.pod("p").assert_undisturbed();
}
