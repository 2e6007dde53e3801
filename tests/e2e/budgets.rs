//! These tests check that the claims of a namespace never exceed its budget of GPU memory.

use crate::prelude::*;

/// Gives a namespace a budget, and waits until the controller knows of it.
fn set_budget(cluster: &TestCluster, namespace: &str, limit: &str) {
    cluster.create(namespace, &budget(limit));
    wait_eq("budgets seen", 1, || {
        cluster
            .metric("controller", &["budget_limit_bytes", namespace])
            .len()
    });
}

#[test]
fn a_burst_of_50_pods_stays_within_the_budget() {
    let cluster = TestCluster::new("t4");
    cluster
        .kubectl("apply -f deploy/examples/budget.yaml", "")
        .ok();
    let running = || cluster.count_pods(&cluster.ns).running;
    let pending = || cluster.pods_in_phase("Pending");
    wait_eq("running and pending pods", (3, 47), || {
        (running(), pending().len())
    });
    let refusal =
        "exceeded quota gpu: requests.tranche.dev/gpu-memory asked: 2Gi, used: 6Gi, limit: 6Gi";
    pending()[0].wait_event(&format!("GpuBudgetExceeded: {refusal}"));
    assert_eq!(cluster.list("ResourceClaim", &cluster.ns, "").len(), 3);
    let by_hand = claim("by-hand", one(share("2Gi", 0)));
    assert_has(
        &cluster.try_create(&cluster.ns, &by_hand).unwrap_err(),
        refusal,
    );

    let raise = json!({"spec": {"hard": {BUDGET: "8Gi"}}});
    cluster.patch("ResourceQuota", &cluster.ns, "gpu", raise);
    wait_eq("running and pending pods", (4, 46), || {
        (running(), pending().len())
    });
}

#[test]
fn claims_written_at_once_never_exceed_it_and_dry_runs_take_nothing() {
    let cluster = TestCluster::new("t4");
    set_budget(&cluster, &cluster.ns, "10Gi");
    let one_gib = |n: u32| claim(&format!("c{n}"), one(share("1Gi", 0)));
    for n in 0..12 {
        cluster.dry_run(&cluster.ns, &one_gib(n)).unwrap();
    }
    let refusal = cluster
        .dry_run(&cluster.ns, &claim("whole", one(whole(1))))
        .unwrap_err();
    assert_has(&refusal, "asked: 14.5Gi");

    std::thread::scope(|scope| {
        for n in 0..30 {
            let cluster = &cluster;
            scope.spawn(move || cluster.try_create(&cluster.ns, &one_gib(n)));
        }
    });
    assert_eq!(cluster.list("ResourceClaim", &cluster.ns, "").len(), 10);
}

#[test]
fn a_strict_budget_holds_with_no_controller() {
    let cluster = TestCluster::new("t4");
    let strict = cluster.another_namespace(json!({"tranche.dev/budget": "strict"}));
    set_budget(&cluster, &strict, "1Gi");
    cluster.scale_controller(0);
    let too_large = claim("c", one(share("2Gi", 0)));
    let refusal = cluster.try_create(&strict, &too_large).unwrap_err();
    assert_has(&refusal, "strict-budgets.tranche.dev");
    cluster.scale_controller(2);
}
