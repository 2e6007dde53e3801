//! These tests check that the watchdog keeps working when a process, the node or the API server
//! makes that hard.

use std::fs::File;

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
    let cluster = TestCluster::new("t4");
    let pod = unguarded_pod(&cluster);
    exceed_limit(&pod, "обучениемодели");
    pod.wait_event("was stopped");
}

#[test]
fn a_write_that_holds_the_ledger_lock_stalls_neither_the_watchdog_nor_the_metrics() {
    let cluster = TestCluster::new("t4");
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
