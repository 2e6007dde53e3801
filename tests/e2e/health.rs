//! These tests check how the driver reacts to XID errors, and to an NVML or an MPS that misbehaves.

use crate::prelude::*;

/// Returns the value of each GPU's first taint, which is empty for a healthy GPU.
fn taints(cluster: &TestCluster) -> Vec<String> {
    cluster
        .devices(&cluster.node)
        .iter()
        .map(|gpu| text(&gpu["taints"][0]["value"]).into())
        .collect()
}

#[test]
fn a_hardware_fault_keeps_pods_off_until_recovery_and_an_application_fault_changes_nothing() {
    let config = json!({"health": {"recoverSeconds": 1, "applicationXids": [48]}});
    let cluster = TestCluster::with_values("t4:3", json!({"driver": {"config": config}}));
    let share_on = |index| on_gpu(index, share("1Gi", 0));
    // The 1.34 kubelet shows health only for a claim that has the same name as the pod's
    // reference to it.
    cluster.add(claim("gpu", one(share_on(2))));
    let tenant = cluster
        .add_pod(pod_using("tenant", IDLE, "resourceClaimName", "gpu"))
        .running();
    // XIDs arrive in order, so the taint for the last one shows that the driver has seen all.
    for fault in ["xid 0 31", "xid 1 48", "xid 2 79"] {
        cluster.inject(fault);
    }
    wait_eq("taints", ["", "", "xid-79"], || taints(&cluster));
    let health = || {
        let container = &tenant.get()["status"]["containerStatuses"][0];
        container["allocatedResourcesStatus"][0]["resources"][0]["health"].clone()
    };
    wait_eq("the kubelet's report", "Unhealthy", health);
    assert_eq!(
        cluster.metric("driver", &["gpu_healthy", &tenant.device()]),
        [0]
    );

    let kept_off = cluster.launch("kept-off", share_on(2), "exec gpu-load --memory 512Mi");
    kept_off.wait_event("matches, but is unhealthy (xid-79)");
    cluster.launch("welcome", share_on(0), IDLE).running();
    cluster.inject("recover 2");
    kept_off.loaded();
    wait_eq("the kubelet's report", "Healthy", health);
}

#[test]
fn an_xid_that_comes_while_the_driver_is_down_is_not_missed() {
    let config = json!({"health": {"recoverSeconds": 3600}});
    let cluster = TestCluster::with_values("t4:2", json!({"driver": {"config": config}}));
    let driver = cluster.driver_pids();
    cluster.signal("STOP", &driver);
    cluster.inject("xid 1 62");
    cluster.signal("KILL", &driver);
    wait_eq("taints", ["", "xid-62"], || taints(&cluster));
    cluster.reboot();
    cluster.wait_in_service(2);
}

#[test]
fn a_gpu_is_not_taken_for_lost_when_nvidias_driver_is_replaced_during_a_snapshot() {
    let config = json!({"health": {"recoverSeconds": 3600}});
    let mut cluster = TestCluster::with_values("t4:2", json!({"driver": {"config": config}}));
    let driver = cluster.driver_pids();
    cluster.arm_fail_point("monitor-stops-before-snapshot");
    let status = format!("cat /proc/{}/status", driver[0]);
    wait_text("T (stopped)", || cluster.sh(&status).ok());
    // The snapshot then waits for its first GPU until the simulator has gone.
    cluster.inject("hang");
    cluster.signal("CONT", &driver);

    let one_gpu = json!({"default": {"gpus": [{"model": "t4"}]}});
    cluster.reconfigure(json!({"simulator": {"pools": one_gpu}}));
    cluster.wait_in_service(1);
}

#[test]
fn without_nvml_the_driver_registers_unprepares_and_says_why() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pod = cluster.launch("p", whole(1), IDLE).running();
    cluster.inject("hang");
    cluster.restart_driver();
    wait_text("NvmlHanging", || cluster.node_events());
    cluster.wait_in_service(0);
    pod.delete();
    assert_eq!(cluster.list_dir(LEDGER), [""; 0]);
    cluster.inject("clear");
    cluster.wait_in_service(1);

    let pod = cluster.launch("q", whole(1), IDLE).running();
    cluster.while_operator_pauses(|| cluster.inject_when_unused("uninstall"));
    wait_text("NoNvidiaDriver", || cluster.node_events());
    cluster.wait_in_service(0);
    pod.delete();
    assert_eq!(cluster.list_dir(LEDGER), [""; 0]);
    cluster.inject("driver 580.65.06");
    cluster.wait_in_service(1);
    cluster.tenant("afterwards");
}

#[test]
fn a_gpu_whose_optional_fields_are_all_missing_still_works() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    for field in ["brand", "cores", "minor", "pci", "utilization"] {
        cluster.inject(&format!("unsupported {field}"));
    }
    let sm_count = || cluster.device_fields("/attributes/smCount/int");
    wait_eq("its SM count", [0], sm_count);
    cluster.tenant("p");
    cluster.inject("clear");
    wait_eq("its SM count", [40], sm_count);
}

#[test]
fn an_xid_is_noticed_while_sampling_takes_longer_than_its_interval() {
    let cluster = with_quick_recovery(Node::Reused("t4:2"));
    let pod = cluster.launch("p", on_gpu(0, whole(1)), IDLE).running();
    cluster.inject("slow 150");
    // The sample that shows this process was taken after NVML became slow.
    pod.exec("gpu-load --memory 1Gi >/dev/null 2>&1 &").ok();
    wait_eq("its usage being seen", true, || {
        cluster.metric("driver", &["claim_memory_used_bytes"]) > vec![1 << 30]
    });
    cluster.inject("xid 1 79");
    wait_eq("taints", ["", "xid-79"], || taints(&cluster));
    cluster.inject("clear");
    cluster.inject("recover 1");
    wait_eq("taints", ["", ""], || taints(&cluster));
}

#[test]
fn an_mps_daemon_that_fails_to_start_once_is_tried_again() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let tool = format!("{SIM_ROOT}/usr/bin/nvidia-cuda-mps-control");
    let gpu = || cluster.driver_status()["devices"][0].clone();
    cluster
        .sh(&format!("mv {tool} {tool}.good; touch {tool}"))
        .ok();
    cluster.restart_driver();
    wait_eq("its sharing", "timeslice", || {
        gpu()["offer"]["sharing"].clone()
    });
    let reason = gpu()["sharingReason"].to_string();
    cluster.sh(&format!("mv {tool}.good {tool}")).ok();
    wait_eq("its sharing", ["mps"], || {
        cluster.device_fields("/attributes/sharing/string")
    });
    assert!(
        !reason.contains("555"),
        "the driver's version is blamed: {reason}"
    );
}
