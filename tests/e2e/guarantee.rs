//! These tests check that a tenant within its request gets its memory, whatever its neighbours do.

use crate::prelude::*;

fn idle<'a>(cluster: &'a TestCluster, name: &str, limits: Value) -> Pod<'a> {
    cluster.add_pod(pod_with_limits(name, limits)).running()
}

fn burster(cluster: &TestCluster) -> Pod<'_> {
    let limits = json!({GPU_MEMORY: "2Gi", GPU_MEMORY_LIMIT: "14Gi"});
    idle(cluster, "burster", limits)
}

fn tenant(cluster: &TestCluster) -> Pod<'_> {
    idle(cluster, "tenant", json!({GPU_MEMORY: "8Gi"}))
}

fn used(pod: &Pod) -> Vec<u64> {
    pod.metric("claim_memory_used_bytes")
}

#[test]
fn a_burst_that_restarts_at_once_takes_nothing_that_is_booked() {
    let cluster = TestCluster::beside_others();
    let burster = burster(&cluster);
    let supervisor = "while true; do gpu-load --memory 12Gi; sleep 0.1; done";
    assert_has(&burster.start(supervisor), "allocated");
    let tenant = tenant(&cluster);
    for _ in 0..3 {
        tenant.try_allocate("7800Mi").ok();
    }
    // Each successor is refused, so none has to be killed.
    let events = burster.wait_event("GpuBurstEnded");
    assert_eq!(events.matches("GpuBurstEnded").count(), 1, "{events}");
}

#[test]
fn a_request_holds_beside_a_burst_with_the_driver_paused() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4"));
    let (burster, tenant) = (burster(&cluster), tenant(&cluster));
    burster.start("gpu-load --memory 12Gi");
    burster.start("gpu-load --memory 5Gi");
    cluster.while_driver_is_paused(|| {
        tenant.try_allocate("7800Mi").ok();
        burster.start("gpu-load --memory 100Mi --module 6Gi");
        tenant.try_allocate("7800Mi").ok();
    });
}

#[test]
fn a_request_holds_beside_a_burst_that_loads_code() {
    let cluster = TestCluster::beside_others();
    let (burster, tenant) = (burster(&cluster), tenant(&cluster));
    for load in [
        "5Gi --module 2Gi",
        "100Mi --module 12Gi",
        "5Gi --kernel 2Gi",
    ] {
        burster.start(&format!("gpu-load --memory {load}"));
        tenant.try_allocate("7800Mi").ok();
        burster.exec("killall gpu-load");
        wait_eq("the burster's memory", [0], || used(&burster));
    }
}

#[test]
fn a_request_holds_for_a_program_that_draws_beside_a_burst() {
    let cluster = TestCluster::beside_others();
    let (burster, tenant) = (burster(&cluster), tenant(&cluster));
    burster.start("gpu-load --memory 12Gi");
    burster.start("gpu-load --memory 5Gi");
    assert_has(&tenant.start("tranche-sim draw --memory 8Gi"), "allocated");
}

/// Starts four quarters, of which three hold 4.1Gi of their 3.6Gi.
fn sit_in_the_margin<'a>(cluster: &'a TestCluster, last: Value) -> (Vec<Pod<'a>>, Pod<'a>) {
    let quarter = |number| pod_with_limits(&format!("q{number}"), json!({NVIDIA_GPU: "0.25"}));
    let neighbours: Vec<_> = (0..3).map(|n| cluster.add_pod(quarter(n))).collect();
    let neighbours: Vec<_> = neighbours.into_iter().map(Pod::running).collect();
    let last = cluster.add_pod(with(quarter(3), last)).running();
    for (neighbour, excess) in neighbours.iter().zip([
        "gpu-load --memory 400Mi --module 550Mi",
        "gpu-load --memory 400Mi --kernel 550Mi",
        "tranche-sim draw --memory 1050Mi",
    ]) {
        assert_has(&neighbour.start("gpu-load --memory 3000Mi"), "allocated");
        neighbour.start(excess);
    }
    (neighbours, last)
}

#[test]
fn the_margin_is_taken_back_when_a_neighbour_needs_it_and_not_before() {
    let cluster = TestCluster::beside_others();
    let (neighbours, last) = sit_in_the_margin(&cluster, json!({}));
    last.try_allocate("1Gi").ok();
    for neighbour in &neighbours {
        wait_eq("more than 4Gi in use", true, || {
            used(neighbour) > vec![4 << 30]
        });
    }
    wait_text("3608 MiB", || {
        let query = "nvidia-smi --query-gpu=memory.free --format=csv,noheader";
        last.exec(query).out
    });
    last.exec("gpu-load --percent 99 --seconds 0").ok();
    wait_text("another tenant needed that memory", || {
        neighbours.iter().map(Pod::events).collect()
    });
}

#[test]
fn no_margin_is_taken_from_a_tenant_that_has_no_shim_to_ask_for_it() {
    let cluster = TestCluster::beside_others();
    let (_, last) = sit_in_the_margin(&cluster, without_shim(json!({})));
    wait_eq("room for the whole request", Some(0), || {
        last.try_allocate("3600Mi").code
    });
}

#[test]
fn a_limit_costs_no_pod_the_margin_that_it_would_have_without_one() {
    let values = json!({"driver": {"config": {"sharing": "timeslice"}}});
    let cluster = TestCluster::with_values("t4", values);
    let burster = burster(&cluster);
    let rest = pod_with_limits("rest", json!({GPU_MEMORY: "12864Mi"}));
    let rest = cluster.add_pod(without_shim(rest)).running();
    // With its context, this fills the request, and the kernel goes a little beyond.
    assert_has(
        &burster.start("gpu-load --memory 1944Mi --kernel 20Mi"),
        "allocated",
    );
    wait_text("2068 MiB", || {
        let query = "nvidia-smi --query-gpu=memory.used --format=csv,noheader";
        burster.exec(query).out
    });
    // A later sample shows this process, so the driver has decided about the other by then.
    rest.start("tranche-sim draw --memory 12Gi");
    wait_eq("the neighbour's memory", [12 << 30], || used(&rest));
    assert_eq!(used(&burster), [2068 << 20]);
}

#[test]
fn memory_that_a_dead_parents_child_keeps_stays_charged_and_can_be_taken_back() {
    let cluster = TestCluster::beside_others();
    let burster = burster(&cluster);
    assert_has(&burster.start("gpu-load --memory 12Gi --fork"), "forked");
    wait_eq("its memory", true, || used(&burster) > vec![12 << 30]);
    burster
        .exec("kill -9 $(pidof gpu-load | tr ' ' '\\n' | sort -n | head -1)")
        .ok();
    let query = "nvidia-smi --query-gpu=memory.used --format=csv,noheader";
    wait_text("12392 MiB", || burster.exec(query).out);
    assert_eq!(used(&burster), [12392 << 20]);

    tenant(&cluster).try_allocate("7800Mi").ok();
    burster.wait_event("GpuBurstEnded");
}
