//! These tests check that each claim is held to its memory and its SMs, and that stopping one
//! tenant's process does not harm the other tenants.

use crate::prelude::*;

/// Each of these processes fits in a share of 3Gi, but both together do not.
const TWO_PROCESSES: &str =
    "gpu-load --memory 2Gi & gpu-load --memory 2Gi & trap exit TERM; sleep inf & wait";

/// In front of a command, this makes it load NVIDIA's library in place of the shim.
const AROUND_THE_SHIM: &str =
    "ln -sf /usr/lib/tranche/libcuda.real.so /tmp/libcuda.so.1; LD_LIBRARY_PATH=/tmp";

fn gpu_processes(pod: &Pod) -> usize {
    pod.exec("nvidia-smi --query-compute-apps=pid --format=csv,noheader")
        .ok()
        .lines()
        .count()
}

#[test]
fn without_the_shim_a_claim_over_its_total_loses_a_process_and_its_neighbours_run_on() {
    let cluster =
        TestCluster::with_values("t4,m4000", json!({"driver": {"config": {"shim": "off"}}}));
    let cases = [
        ("T4", json!(["mps-environment", "watchdog"])),
        ("M4000", json!(["watchdog"])),
    ];
    side_by_side(cases, |(model, held_by)| {
        let selector = format!("@.productName.contains('{model}')");
        let request = |memory| selecting(share(memory, 25), &selector);
        let name = |what: &str| format!("{what}-{}", model.to_lowercase());
        let script = "exec gpu-load --memory 512Mi";
        let neighbour = cluster
            .launch(&name("neighbour"), request("1Gi"), script)
            .loaded()
            .running();

        let double = cluster.launch(&name("double"), request("3Gi"), TWO_PROCESSES);
        assert_has(&double.wait_event("was stopped"), "over its limit of 3Gi");
        wait_eq("its processes", 1, || gpu_processes(&double));
        wait_eq("violations", [1], || {
            cluster.metric("driver", &["claim_violations_total", &name("double")])
        });
        double.delete();

        let script = "unset CUDA_MPS_PINNED_DEVICE_MEM_LIMIT; exec gpu-load --memory 5Gi";
        cluster
            .launch(&name("unset"), request("3Gi"), script)
            .loaded()
            .phase("Failed")
            .wait_event("GpuMemoryExceeded");
        neighbour.assert_undisturbed();
        assert_eq!(
            neighbour.limits()["memory"],
            json!({"request": "1Gi", "limit": "1Gi", "heldBy": held_by})
        );
    });
}

#[test]
fn the_watchdog_stops_a_process_that_goes_around_the_shim() {
    let cluster = TestCluster::on_own_node(Node::Reused("m4000"));
    let script = format!("{AROUND_THE_SHIM} exec gpu-load --memory 5Gi");
    cluster
        .launch("p", share("3Gi", 0), &script)
        .loaded()
        .phase("Failed")
        .wait_event("GpuMemoryExceeded");
}

#[test]
fn in_warn_mode_nothing_is_stopped_and_a_host_process_is_only_reported() {
    let cluster = TestCluster::with_values(
        "m4000",
        json!({"driver": {"config": {"shim": "off", "watchdog": {"mode": "warn"}}}}),
    );
    let mut host_process = cluster.spawn_host_gpu_process();
    let double = cluster.launch("double", share("3Gi", 0), TWO_PROCESSES);
    double.wait_event("nothing was stopped, because the watchdog only warns");
    wait_text("outside any claim, and is left alone", || {
        cluster.node_events()
    });
    assert_eq!(gpu_processes(&double), 2);
    assert_eq!(host_process.try_wait().unwrap(), None);
    cluster.stop_host_gpu_process(host_process);
}

#[test]
fn from_driver_615_the_cgroup_and_the_mps_server_hold_the_limit() {
    let pool = json!({"pools": {"default": {"driverVersion": "615.71.09"}}});
    let cluster = TestCluster::with_values(
        "t4",
        json!({"simulator": pool, "driver": {"config": {"mpsProtocol": 3}}}),
    );
    wait_eq("the driver's version", ["615.71.9"], || {
        cluster.device_fields("/attributes/driverVersion/version")
    });
    let pod = cluster
        .launch("p", share("3Gi", 25), "exec gpu-load --memory 2Gi")
        .loaded()
        .running();
    let without_shim = format!("{AROUND_THE_SHIM} gpu-load --memory 2Gi --seconds 0");
    assert_has(&pod.exec(&without_shim).failed(), "out of memory");
    let without_sm_cap =
        "unset CUDA_MPS_ACTIVE_THREAD_PERCENTAGE; gpu-load --memory 1Mi --seconds 0";
    assert_has(&pod.exec(without_sm_cap).ok(), "10 SMs");
    wait_eq(
        "what holds it",
        json!(["shim", "cgroup", "mps-namespace", "watchdog"]),
        || pod.limits()["memory"]["heldBy"].clone(),
    );
    pod.assert_undisturbed();
}

#[test]
fn where_protocol_3_is_missing_the_status_gives_the_reason() {
    let cluster = TestCluster::with_values("t4", json!({"driver": {"config": {"mpsProtocol": 3}}}));
    let pod = cluster.tenant("p");
    let notes = wait_text("protocol 3 is not available", || {
        pod.limits()["notes"].to_string()
    });
    assert_has(&notes, "that needs 615");
    assert_eq!(
        pod.limits()["smPercent"],
        json!({"request": 25, "limit": 25, "heldBy": ["mps-environment"]})
    );
}

#[test]
fn a_deleted_pods_clients_are_terminated_before_the_kubelet_kills_them() {
    // The driver has two seconds for this, which it could miss beside other tests.
    let cluster = TestCluster::new("t4");
    let neighbour = cluster.tenant("neighbour");
    // The shell ignores SIGTERM, and does not pass it on to gpu-load.
    let script = "gpu-load --memory 1Gi; sleep inf";
    let stubborn = cluster
        .launch("stubborn", share("3Gi", 25), script)
        .loaded()
        .running();
    cluster.delete(
        "Pod",
        &cluster.ns,
        "stubborn",
        json!({"gracePeriodSeconds": 8}),
    );
    let log = cluster.kubectl("logs --follow stubborn", "").ok();
    // This is CUDA_ERROR_MPS_CLIENT_TERMINATED.
    assert_has(&log, "810");
    stubborn.delete();
    neighbour.assert_undisturbed();
}

#[test]
fn so_are_the_clients_of_a_pod_that_is_deleted_by_force() {
    // The kubelet would take a minute to unprepare such a pod's claim for the next test.
    let cluster = TestCluster::on_own_node(Node::Fresh("t4"));
    let neighbour = cluster.tenant("neighbour");
    let load = "gpu-load --memory 999Mi";
    let script = format!("{load}; sleep inf");
    cluster.launch("p", share("3Gi", 25), &script).loaded();
    // Only the driver can end the process now.
    cluster.stop("kubelet");
    cluster.delete("Pod", &cluster.ns, "p", json!({"gracePeriodSeconds": 0}));
    wait_eq("its processes", 0, || cluster.pids_of(load).len());
    cluster.start("kubelet");
    wait_eq("the kubelet", Some(0), || neighbour.exec("true").code);
    neighbour.assert_undisturbed();
}

#[test]
fn a_dead_daemon_a_stuck_server_and_a_killed_keeper_come_back_and_the_pods_are_told() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pod = cluster.launch("p", share("3Gi", 25), IDLE).running();
    let assert_share_works = || {
        wait_text("10 SMs", || pod.try_allocate("2Gi").out);
        assert_has(&pod.try_allocate("4Gi").failed(), "out of memory");
    };
    let daemon = cluster.pids(|command| command.contains("nvidia-cuda-mps-control -f"));
    cluster.signal("KILL", &daemon);
    pod.wait_event("because the MPS control daemon died");
    assert_share_works();
    cluster.inject("mps-fault 0");
    pod.wait_event("because the MPS server was stuck in FAULT");
    assert_share_works();
    cluster.signal("KILL", &cluster.pids_of("tranche-driver keeper "));
    pod.wait_event("because the MPS keeper was restarted");
    assert_has(
        &cluster
            .kubectl(&format!("tranche why {}", pod.name), "")
            .ok(),
        "Next step: restart the pod",
    );
    assert_share_works();
    wait_eq("MPS processes", 2, || cluster.mps_pids().len());
}
