//! These tests check what still works while the controller is down, loses its leader, or replaces
//! its webhook's certificate.

use crate::prelude::*;

#[test]
fn with_no_controller_plain_claims_and_ordinary_pods_start() {
    let cluster = TestCluster::new("t4");
    cluster.scale_controller(0);
    cluster.add_pod(pod("ordinary", IDLE, json!({}))).running();
    cluster.tenant("plain");
    // Without translation this pod would start with no GPU, so it has to be refused.
    let translated = pod("translated", IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}}));
    assert_has(
        &cluster.try_create(&cluster.ns, &translated).unwrap_err(),
        "translate-pods.tranche.dev",
    );
    cluster.scale_controller(2);
}

#[test]
fn killing_the_leader_loses_nothing() {
    let cluster = TestCluster::new("t4");
    let explained = cluster.launch("explained", share("20Gi", 0), IDLE);
    explained.wait_event("GpuTooSmall");
    let holder = || {
        let lease = cluster.get("Lease", SYSTEM_NAMESPACE, "tranche-controller");
        text(&lease["spec"]["holderIdentity"]).to_owned()
    };
    let leader = holder();
    let mut pids = cluster.pids_of("tranche-controller run");
    pids.retain(|pid| {
        let environment =
            std::fs::read_to_string(cluster.file(&format!("/proc/{pid}/environ"))).unwrap();
        environment.contains(&format!("POD_NAME={leader}"))
    });
    assert_eq!(pids.len(), 1);
    // Its container would come back under the same name, and could keep the Lease.
    cluster.signal("STOP", &pids);
    wait_eq("another leader", true, || {
        ![leader.as_str(), ""].contains(&holder().as_str())
    });
    cluster.signal("KILL", &pids);
    cluster.wait_ready();

    cluster
        .launch("late", share("30Gi", 0), IDLE)
        .wait_event("GpuTooSmall");
    let translated = pod("translated", IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}}));
    wait_for("a webhook", || cluster.try_create(&cluster.ns, &translated));
    cluster.pod("translated").running();
    assert_eq!(explained.events().matches("GpuTooSmall").count(), 1);
}

#[test]
fn certificates_are_replaced_with_no_failed_call() {
    let cluster = TestCluster::dedicated(&["--set=controller.certificateSeconds=30"]);
    let translated = pod("p", IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}}));
    let mut seen = vec![cluster.webhook_ca_bundle()];
    // The bundle holds the first certificate, then both, and then only the second. By that time
    // the first has expired.
    wait_eq("bundles seen", 3, || {
        cluster.dry_run(&cluster.ns, &translated).unwrap();
        seen.push(cluster.webhook_ca_bundle());
        seen.dedup();
        seen.len()
    });
    cluster.dry_run(&cluster.ns, &translated).unwrap();
}

#[test]
fn the_controllers_deleted_objects_come_back_and_the_certificate_stays() {
    let cluster = TestCluster::new("t4");
    let objects = [
        ("ConfigMap", "tranche-budgets"),
        ("ConfigMap", "tranche-quotas"),
        ("Secret", "tranche-webhook"),
        ("Lease", "tranche-controller"),
    ];
    let certificates =
        || cluster.get("Secret", SYSTEM_NAMESPACE, "tranche-webhook")["data"].clone();
    let before = certificates();
    for (kind, name) in objects {
        cluster.delete(kind, SYSTEM_NAMESPACE, name, json!({}));
    }
    for (kind, name) in objects {
        wait_eq(name, true, || {
            cluster.get(kind, SYSTEM_NAMESPACE, name).is_object()
        });
    }
    wait_eq("the certificates", before, certificates);
    cluster.add(budget("3Gi"));
    cluster.add(claim("c", one(share("3Gi", 0))));
}
