//! Namespaces' budgets of GPU memory.

use crate::prelude::*;

fn budget(c: &Lease, namespace: &str, limit: &str) {
    c.create(
        namespace,
        &json!({"kind": "ResourceQuota", "metadata": {"name": "gpu"}, "spec": {"hard": {BUDGET: limit}}}),
    );
    wait_eq("budgets seen", 1, || {
        c.metric("controller", &["budget_limit_bytes", namespace])
            .len()
    });
}

#[test]
fn a_burst_of_50_pods_stays_within_the_budget() {
    let c = Lease::of("t4");
    c.kubectl("apply -f deploy/examples/budget.yaml", "").ok();
    let pending = || c.pods_in(&c.ns, "fieldSelector=status.phase=Pending");
    wait_eq("running and pending pods", (3, 47), || {
        (c.census(&c.ns).0, pending().len())
    });
    let refusal =
        "exceeded quota gpu: requests.tranche.dev/gpu-memory asked: 2Gi, used: 6Gi, limit: 6Gi";
    pending()[0].wait_event(&format!("GpuBudgetExceeded: {refusal}"));
    assert_eq!(c.list("ResourceClaim", &c.ns, "").len(), 3);
    assert_has(
        &c.try_create(&c.ns, &claim("by-hand", one(share("2Gi", 0))))
            .unwrap_err(),
        refusal,
    );

    c.patch(
        "ResourceQuota",
        &c.ns,
        "gpu",
        json!({"spec": {"hard": {BUDGET: "8Gi"}}}),
    );
    wait_eq("running and pending pods", (4, 46), || {
        (c.census(&c.ns).0, pending().len())
    });
}

#[test]
fn claims_written_at_once_never_exceed_it_and_dry_runs_take_nothing() {
    let c = Lease::of("t4");
    budget(&c, &c.ns, "10Gi");
    let object = |n: u32| claim(&format!("c{n}"), one(share("1Gi", 0)));
    (0..12).for_each(|n| drop(c.dry_run(&c.ns, &object(n)).unwrap()));
    assert_has(
        &c.dry_run(&c.ns, &claim("whole", one(whole(1))))
            .unwrap_err(),
        "asked: 14.5Gi",
    );
    std::thread::scope(|scope| {
        for n in 0..30 {
            let c = &c;
            scope.spawn(move || c.try_create(&c.ns, &object(n)));
        }
    });
    assert_eq!(c.list("ResourceClaim", &c.ns, "").len(), 10);
}

#[test]
fn a_strict_budget_holds_with_no_controller() {
    let c = Lease::of("t4");
    let strict = c.another_namespace(json!({"tranche.dev/budget": "strict"}));
    budget(&c, &strict, "1Gi");
    c.scale_controller(0);
    assert_has(
        &c.try_create(&strict, &claim("c", one(share("2Gi", 0))))
            .unwrap_err(),
        "strict-budgets.tranche.dev",
    );
    c.scale_controller(2);
}
