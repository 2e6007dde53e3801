//! Life without the controller, or without its leader.

use crate::prelude::*;

#[test]
fn with_no_controller_plain_claims_and_ordinary_pods_start() {
    let c = Lease::of("t4");
    c.scale_controller(0);
    c.add_pod(pod("ordinary", IDLE, json!({}))).running();
    c.tenant("plain");
    // This one would start without its GPU, so it is turned away.
    let translated = pod("translated", IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}}));
    assert_has(
        &c.try_create(&c.ns, &translated).unwrap_err(),
        "translate-pods.tranche.dev",
    );
    c.scale_controller(2);
}

#[test]
fn killing_the_leader_loses_nothing() {
    let c = Lease::of("t4");
    let explained = c.launch("explained", share("20Gi", 0), IDLE);
    explained.wait_event("GpuTooSmall");
    let leader =
        c.get("Lease", "tranche-system", "tranche-controller")["spec"]["holderIdentity"].clone();
    let named = |pid: &u32| {
        let environment = std::fs::read_to_string(c.file(&format!("/proc/{pid}/environ"))).unwrap();
        environment.contains(&format!("POD_NAME={}", text(&leader)))
    };
    let pids: Vec<u32> = c
        .pids(|command| command.starts_with("tranche-controller run"))
        .into_iter()
        .filter(named)
        .collect();
    assert_eq!(pids.len(), 1);
    c.signal("KILL", &pids);

    c.launch("late", share("30Gi", 0), IDLE)
        .wait_event("GpuTooSmall");
    let translated = pod("translated", IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}}));
    wait_for("a webhook", || c.try_create(&c.ns, &translated));
    c.pod("translated").running();
    assert_eq!(explained.events().matches("GpuTooSmall").count(), 1);
}

#[test]
fn certificates_are_replaced_with_no_failed_call() {
    let c = Lease::own(&["--set=controller.certificateSeconds=30"]);
    let bundle = || {
        c.run(&[
            "kubectl",
            "get",
            "mutatingwebhookconfiguration/tranche",
            "-o=jsonpath={.webhooks[0].clientConfig.caBundle}",
        ])
        .ok()
    };
    let (translated, mut seen) = (
        pod("p", IDLE, json!({"limits": {GPU_MEMORY: "1Gi"}})),
        vec![bundle()],
    );
    // The first alone, two, then the second alone: by then the first has expired.
    wait_eq("bundles seen", 3, || {
        c.dry_run(&c.ns, &translated).unwrap();
        seen.push(bundle());
        seen.dedup();
        seen.len()
    });
    c.dry_run(&c.ns, &translated).unwrap();
}
