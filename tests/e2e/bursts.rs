//! These tests check that a share can use what is idle, and that no neighbour pays for it.

use crate::prelude::*;

fn bursting(name: &str, memory: &str) -> Value {
    let limits = json!({GPU_MEMORY: "2Gi", GPU_MEMORY_LIMIT: "12Gi"});
    pod(
        name,
        &format!("exec gpu-load --memory {memory}"),
        json!({"limits": limits}),
    )
}

fn check_that_a_burst_ends_when_its_memory_is_needed(cluster: &TestCluster) {
    let burst = cluster
        .add_pod(bursting("burst", "10Gi"))
        .loaded()
        .running();
    assert_has(
        &burst
            .exec("nvidia-smi --query-gpu=memory.total --format=csv")
            .ok(),
        "12288",
    );
    assert_eq!(burst.try_allocate("3Gi").code, Some(1));
    wait_text("10.1Gi / 2Gi, limit 12Gi", || {
        cluster.kubectl("tranche top", "").out
    });

    // Booking what is still free disturbs nobody.
    let small = cluster
        .add_pod(pod_with_limits("small", json!({GPU_MEMORY: "2Gi"})))
        .running();
    small.try_allocate("1900Mi").ok();
    burst.assert_undisturbed();
    small.delete();

    // The burst has ended by the time the owner starts.
    let owner = pod(
        "owner",
        "exec gpu-load --memory 9Gi",
        json!({"limits": {GPU_MEMORY: "10Gi"}}),
    );
    let owner = cluster.add_pod(owner).loaded();
    let burst = burst.phase("Failed");
    burst.wait_event("GpuBurstEnded: claim");
    assert_has(
        &cluster
            .kubectl(&format!("tranche why {}", burst.name), "")
            .ok(),
        "Next step: raise its request",
    );
    owner.delete();

    // That needs no shim in the owner's pod, and memory that is booked and idle is not lent.
    let second = cluster.add_pod(bursting("second", "11Gi")).loaded();
    let plain = pod_with_limits("plain", json!({GPU_MEMORY: "10Gi"}));
    let plain = cluster.add_pod(without_shim(plain)).running();
    plain.try_allocate("9Gi").ok();
    second.phase("Failed");
    cluster
        .add_pod(bursting("last", "10Gi"))
        .phase("Failed")
        .wait_log("out of memory");
}

#[test]
fn under_mps_a_burst_ends_when_its_memory_is_needed() {
    check_that_a_burst_ends_when_its_memory_is_needed(&TestCluster::beside_others());
}

#[test]
fn without_mps_a_burst_ends_when_its_memory_is_needed() {
    let values = json!({"driver": {"config": {"sharing": "timeslice"}}});
    check_that_a_burst_ends_when_its_memory_is_needed(&TestCluster::with_values("t4", values));
}

#[test]
fn an_sm_limit_books_nothing_and_a_limit_that_cannot_be_kept_says_why() {
    let cluster = TestCluster::beside_others();
    let limits = json!({GPU_MILLI: "250", GPU_SM_LIMIT: "100", GPU_MEMORY_LIMIT: "12Gi"});
    let pod = cluster
        .add_pod(without_shim(pod_with_limits("p", limits)))
        .running();
    assert_eq!(pod.results()[0]["consumedCapacity"]["smPercent"], "25");
    let environment = pod.exec("env").ok();
    assert_has(&environment, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100");
    assert_has(&environment, "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=3712M");
    wait_text(
        "the memory limit is the request, because the claim has no shim",
        || pod.limits()["notes"].to_string(),
    );
    assert_eq!(pod.limits()["memory"]["limit"], "3712Mi");
    assert_eq!(pod.limits()["smPercent"]["limit"], 100);
}
