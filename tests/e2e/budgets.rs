//! These tests check that the claims of a namespace never exceed its budget.

use crate::prelude::*;

/// Gives a namespace a budget, and waits until the controller knows of it.
fn set_budget(cluster: &TestCluster, namespace: &str, limit: &str) {
    cluster.create(namespace, &budget(limit));
    let label = format!("namespace=\"{namespace}\"");
    wait_eq("budgets seen", 1, || {
        cluster
            .metric("controller", &["budget_limit_bytes", &label])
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

    let raise = json!({"spec": {"hard": {MEMORY_BUDGET_KEY: "8Gi"}}});
    cluster.patch("ResourceQuota", &cluster.ns, "gpu", raise);
    wait_eq("running and pending pods", (4, 46), || {
        (running(), pending().len())
    });
}

#[test]
fn claims_written_at_once_never_exceed_it_and_dry_runs_take_nothing() {
    let cluster = TestCluster::beside_others();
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
fn with_no_controller_only_a_namespace_that_has_a_budget_waits_unless_it_opts_out() {
    let cluster = TestCluster::new("t4");
    let strict = cluster.another_namespace(json!({"tranche.dev/budget": "strict"}));
    let opted_out = cluster.another_namespace(json!({"tranche.dev/budget": "best-effort"}));
    let no_budget = cluster.another_namespace(json!({}));
    cluster.scale_controller(0);
    for namespace in [&cluster.ns, &strict, &opted_out] {
        cluster.create(namespace, &budget("1Gi"));
    }
    let too_large = claim("c", one(share("2Gi", 0)));
    wait_text("no Tranche controller has answered", || {
        cluster
            .dry_run(&cluster.ns, &too_large)
            .err()
            .unwrap_or_default()
    });
    // The mark only leads to a webhook that fails closed.
    let marked = annotated(too_large.clone(), json!({"tranche.dev/has-budget": "true"}));
    assert_has(
        &cluster.try_create(&cluster.ns, &marked).unwrap_err(),
        "budgets.tranche.dev",
    );
    assert_has(
        &cluster.try_create(&strict, &too_large).unwrap_err(),
        "strict-budgets.tranche.dev",
    );
    cluster.create(&no_budget, &too_large);
    cluster.create(&opted_out, &too_large);
    cluster.create(&opted_out, &pod_using("p", IDLE, "resourceClaimName", "c"));

    cluster.scale_controller(2);
    wait_text("GpuBudgetOverrun: the namespace's claims hold 2Gi", || {
        cluster.events(&opted_out, "gpu")
    });
    wait_eq("the overrun's metric", [1], || {
        cluster.metric("controller", &["budget_overrun", &opted_out])
    });
}

#[test]
fn a_claim_is_refused_when_the_webhook_times_out() {
    let cluster = TestCluster::new("t4");
    set_budget(&cluster, &cluster.ns, "1Gi");
    let controllers = cluster.pids_of("tranche-controller run");
    cluster.signal("STOP", &controllers);
    let result = cluster.try_create(&cluster.ns, &claim("c", one(share("2Gi", 0))));
    cluster.signal("CONT", &controllers);
    assert_has(&result.unwrap_err(), "no Tranche controller has answered");
}

#[test]
fn the_claims_of_a_pod_are_admitted_together() {
    let cluster = TestCluster::beside_others();
    let hard = json!({MEMORY_BUDGET_KEY: "5Gi", "requests.tranche.dev/sm-percent": "50", "requests.tranche.dev/whole-gpus": "0"});
    cluster.add(quota(hard));
    let containers = [("a", "2Gi"), ("b", "1Gi")]
        .map(|(name, size)| container(name, IDLE, json!({"limits": {GPU_MEMORY: size}})));
    cluster.add(workload(
        "Deployment",
        3,
        with(
            pod("pairs", "", json!({})),
            json!({"spec": {"containers": containers}}),
        ),
    ));
    cluster.wait_pods(1, 0);
    wait_eq("pods", 3, || cluster.pods("pairs").len());
    for pod in cluster.pods_in_phase("Pending") {
        pod.wait_event("GpuBudgetExceeded: exceeded quota team: requests.tranche.dev/gpu-memory asked: 3Gi, used: 3Gi");
    }
    assert_eq!(cluster.list("ResourceClaim", &cluster.ns, "").len(), 2);

    let report: Value =
        serde_json::from_str(&cluster.kubectl("tranche budgets -o json", "").out).unwrap();
    assert_eq!(report["budgets"][0]["used"], 3_u64 << 30);
    assert_eq!(
        (
            items(&report["budgets"]).len(),
            items(&report["waiting"]).len()
        ),
        (3, 2)
    );
    let refusal = cluster.dry_run(&cluster.ns, &claim("c", one(share("1Gi", 60))));
    assert_has(
        &refusal.unwrap_err(),
        "sm-percent asked: 60, used: 0, limit: 50",
    );

    cluster.pods_in_phase("Running")[0].delete();
    cluster.wait_pods(1, 0);
}

#[test]
fn a_quota_that_would_limit_nothing_is_refused_with_the_right_line() {
    let cluster = TestCluster::beside_others();
    let refusal = |quota| cluster.try_create(&cluster.ns, &quota).unwrap_err();
    assert_has(
        &refusal(quota(json!({GPU_MEMORY: "10Gi"}))),
        "write requests.tranche.dev/gpu-memory: 10Gi",
    );
    assert_has(
        &refusal(with(
            budget("10Gi"),
            json!({"spec": {"scopes": ["Terminating"]}}),
        )),
        "without scopes",
    );
}

#[test]
fn claims_that_no_pod_can_use_give_their_budget_to_a_pod_that_can_run() {
    let cluster = TestCluster::beside_others();
    cluster.add(template("three", one(share("3Gi", 0))));
    let nowhere = json!({"spec": {"nodeSelector": {"pool": "none"}}});
    let stranded = cluster.add_pod(with(pod_from("stranded", IDLE, "three"), nowhere));
    stranded.claim();
    let restored = json!({"metadata": {
        "annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"},
        "finalizers": ["resource.kubernetes.io/delete-protection"],
    }});
    cluster.add(with(claim("restored", one(share("3Gi", 0))), restored));
    set_budget(&cluster, &cluster.ns, "5Gi");

    let notebook = cluster
        .add_pod(pod_from("notebook", IDLE, "three"))
        .running();
    assert_eq!(cluster.list("ResourceClaim", &cluster.ns, "").len(), 1);
    notebook.delete();
    stranded.claim();
}

#[test]
fn plan_and_why_name_the_budget_that_a_rollout_is_stuck_on() {
    let cluster = TestCluster::beside_others();
    cluster.add(budget("2Gi"));
    let version = |seconds| {
        cluster
            .restrict(workload(
                "Deployment",
                1,
                pod(
                    "model",
                    &format!("exec gpu-load --memory 1Gi --seconds {seconds}"),
                    json!({"limits": {GPU_MEMORY: "2Gi"}}),
                ),
            ))
            .to_string()
    };
    cluster.kubectl("apply -f -", &version(1000)).ok();
    cluster.wait_pods(1, 0);
    let plan = cluster
        .kubectl("tranche plan -f -", &version(2000))
        .failed();
    cluster.kubectl("apply -f -", &version(2000)).ok();
    let why = wait_text("rollout", || {
        cluster.kubectl("tranche why deploy/model", "").out
    });
    for answer in [plan, why] {
        assert_has(&answer, "exceeded quota gpu");
        assert_has(&answer, "maxSurge: 0");
    }
}
