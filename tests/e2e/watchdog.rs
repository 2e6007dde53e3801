//! These tests check that the watchdog keeps working when a process, the node or the API server
//! makes that hard.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use crate::prelude::*;

/// Starts `program` in the background with 3000Mi, past the limit that MPS would set.
fn exceed_limit(pod: &Pod, program: &str) {
    let start = format!(
        "cp /usr/bin/gpu-load /tmp/{program}; /tmp/{program} --memory 3000Mi >/tmp/log 2>&1 &"
    );
    pod.exec(&format!("unset CUDA_MPS_PINNED_DEVICE_MEM_LIMIT; {start}"))
        .ok();
    wait_text("allocated", || pod.exec("cat /tmp/log").out);
}

/// Starts an idle pod with a share of 2Gi and no shim, so that only the watchdog holds it to that.
fn unguarded_pod(cluster: &TestCluster) -> Pod<'_> {
    let manifest = pod("tenant", IDLE, json!({"limits": {GPU_MEMORY: "2Gi"}}));
    cluster.add_pod(without_shim(manifest)).running()
}

#[test]
fn a_process_whose_pod_is_known_late_is_not_reported_as_unclaimed_and_is_still_stopped() {
    let cluster = TestCluster::new("m4000");
    let pod = unguarded_pod(&cluster);
    let unclaimed = || cluster.node_events().matches("UnclaimedGpuProcess").count();
    cluster.without_access("driver", "list", "pods", || {
        cluster.restart_driver();
        exceed_limit(&pod, "tenant");

        // This process starts later and so is reported later. Once it has its Event, the tenant's
        // process would have had one too.
        let host_process = cluster.spawn_host_gpu_process();
        let report = format!("process {} uses", cluster.wait_host_gpu_pid());
        wait_text(&report, || cluster.node_events());
        cluster.stop_host_gpu_process(host_process);
    });
    pod.wait_event("was stopped");
    assert_eq!(unclaimed(), 1);
}

#[test]
fn a_process_whose_name_the_kernel_cuts_within_a_character_is_stopped() {
    let cluster = TestCluster::beside_others();
    let pod = unguarded_pod(&cluster);
    exceed_limit(&pod, "обучениемодели");
    pod.wait_event("was stopped");
}

#[test]
fn a_write_that_holds_the_ledger_lock_stalls_neither_the_watchdog_nor_the_metrics() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pod = unguarded_pod(&cluster);
    let lock = File::open(cluster.file("/run/tranche/ledger.lock")).unwrap();
    lock.lock().unwrap();
    exceed_limit(&pod, "tenant");
    pod.wait_event("was stopped");
    assert_eq!(cluster.metric("driver", &["gpu_tenants"]), [1]);
}

#[test]
fn an_excluded_gpu_takes_no_new_pod_and_its_tenants_are_still_watched() {
    let mut cluster = TestCluster::new("t4");
    unguarded_pod(&cluster);
    cluster.reconfigure(json!({"driver": {"config": {"gpus": [{"exclude": true}]}}}));
    wait_eq("published GPUs", 0, || cluster.devices("node-a").len());
    let pod = cluster.pod("tenant");
    exceed_limit(&pod, "tenant");
    pod.wait_event("was stopped");
}

#[test]
fn a_process_that_nvml_shows_a_little_over_its_limit_is_left_alone_and_one_that_draws_is_not() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    cluster.inject("skew 16Mi");
    // With its context of 104Mi, this fills the MPS limit exactly.
    let manifest = pod(
        "full",
        "exec gpu-load --memory 1944Mi",
        json!({"limits": {GPU_MEMORY: "2Gi"}}),
    );
    let full = cluster.add_pod(without_shim(manifest)).loaded().running();

    // This one starts later. Once it has been stopped, the other would have been too.
    let renderer = cluster.launch("renderer", share("2Gi", 0), "tranche-sim draw --memory 3Gi");
    renderer.wait_event("was stopped");
    full.assert_undisturbed();
    assert_eq!(
        cluster.metric("driver", &["claim_violations_total", "pod=\"full\""]),
        [0]
    );
    cluster.inject("clear");
}

#[test]
fn where_nvml_gives_no_figures_the_node_and_the_claim_say_that_the_watchdog_is_blind() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let pod = cluster.tenant("p");
    let held_by = || pod.limits()["memory"]["heldBy"].clone();
    let used = || cluster.metric("driver", &["claim_memory_used_bytes"]);
    for field in ["process-memory", "processes"] {
        cluster.inject(&format!("unsupported {field}"));
        wait_eq("what holds it", json!(["shim", "mps-environment"]), held_by);
        assert_eq!(
            cluster.metric("driver", &["node_problem", "WatchdogBlind"]),
            [1]
        );
        assert_eq!(used(), [0; 0]);

        cluster.inject("clear");
        wait_eq(
            "what holds it",
            json!(["shim", "mps-environment", "watchdog"]),
            held_by,
        );
        wait_eq("its memory", [1128 << 20], used);
    }
}

#[test]
fn a_desktop_is_reported_only_when_it_uses_more_than_was_reserved_for_it() {
    let rules = json!([{"reservedMemory": "2Gi"}]);
    let cluster = TestCluster::with_values("m4000", json!({"driver": {"config": {"gpus": rules}}}));
    wait_eq("published GPUs", 1, || cluster.devices("node-a").len());
    let start_desktop = |memory: &str| {
        cluster
            .sh(&format!(
                "tranche-sim draw --memory {memory} >/dev/null 2>&1 &"
            ))
            .ok();
    };
    let unclaimed = || cluster.metric("driver", &["gpu_memory_unclaimed_used_bytes"]);
    start_desktop("1536Mi");
    wait_eq("unclaimed memory", [1536 << 20], unclaimed);

    // A process is reported after 10 s, so the absence of an Event means something only later.
    let seen = Instant::now();
    wait_eq("that time being over", true, || {
        seen.elapsed() > Duration::from_secs(13)
    });
    assert!(!cluster.node_events().contains("UnclaimedGpuProcess"));

    start_desktop("1Gi");
    wait_text("2.5Gi in all, and reservedMemory is 2Gi", || {
        cluster.node_events()
    });
    cluster.signal("TERM", &cluster.pids_of("tranche-sim draw"));
    wait_eq("unclaimed memory", [0], unclaimed);
}
