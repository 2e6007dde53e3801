//! Advice to the scheduler, on hollow nodes.

use std::collections::BTreeSet;

use crate::prelude::*;

fn quarter(name: &str, patch: Value) -> Value {
    let hollow = json!({"spec": {"nodeSelector": {"tranche.dev/hollow": "true"}}});
    with(with(pod_from(name, IDLE, "quarter"), hollow), patch)
}

#[test]
fn pods_are_packed_or_spread_and_advice_strands_none() {
    let c = Lease::own(&["--gpus=t4:8", "--hollow-nodes=32"]);
    wait_eq("nodes that the controller knows", 33, || {
        c.metric("controller", &["node_memory_free_bytes"]).len()
    });
    let nodes_used = |replicas: usize, patch: Value| {
        c.add(template("quarter", one(share("3Gi", 25))));
        c.add(workload("Deployment", replicas, quarter("p", patch)));
        c.wait_census(replicas, 0);
        let nodes: BTreeSet<String> = c
            .list("Pod", &c.ns, "")
            .iter()
            .map(|pod| pod["spec"]["nodeName"].to_string())
            .collect();
        c.clear();
        wait_eq("what the controller takes for booked", 0, || {
            c.metric("controller", &["node_memory_booked_bytes"])
                .iter()
                .sum::<u64>()
        });
        nodes.len()
    };
    let strategy =
        |name: &str| json!({"metadata": {"annotations": {"tranche.dev/placement": name}}});
    // On a starved machine a pod now and then lands elsewhere. Without advice, 64 pods take all 32 nodes.
    let bursts = (0..4).map(|_| nodes_used(64, json!({})));
    assert!(
        bursts
            .inspect(|nodes| assert!(*nodes < 10, "{nodes} nodes"))
            .any(|nodes| nodes == 2)
    );
    let bursts = (0..4).map(|_| nodes_used(32, strategy("spread")));
    assert!(
        bursts
            .inspect(|nodes| assert!(*nodes > 27, "{nodes} nodes"))
            .any(|nodes| nodes == 32)
    );
    assert!(nodes_used(32, strategy("off")) > 8);
    // The advice ignores anti-affinity, so here it is always wrong.
    let apart = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "p"}}}]);
    assert_eq!(
        nodes_used(
            4,
            json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}})
        ),
        4
    );

    c.launch("too-big", share("40Gi", 0), IDLE)
        .wait_event("cannot allocate all claims");

    // A hollow node refuses a surplus share as a real one does.
    c.add(template("quarter", one(share("3Gi", 25))));
    let tenant = c.add_pod(quarter("tenant", json!({}))).running();
    c.add(claim("surplus", one(share("14Gi", 0))));
    c.patch(
        "ResourceClaim",
        &c.ns,
        "surplus/status",
        allocation(
            text(&tenant.results()[0]["pool"]),
            &tenant.device(),
            "14Gi",
            0,
        ),
    );
    c.add_pod(pod_using("surplus", IDLE, "resourceClaimName", "surplus"))
        .wait_event("GpuOverbooked");

    // A controller that is down gates nothing, and one that returns releases what an earlier one held.
    c.scale_controller(0);
    c.add_pod(quarter("unadvised", json!({}))).running();
    let held = c.add_pod(quarter(
        "held",
        json!({"spec": {"schedulingGates": [{"name": "tranche.dev/placement"}]}}),
    ));
    c.scale_controller(1);
    held.running();
}

#[test]
fn a_pod_whose_nomination_cannot_be_written_starts_and_is_not_counted_as_advised() {
    let c = Lease::of("t4");
    let count = |outcome: &str| {
        c.metric("controller", &["placements_total", outcome])
            .iter()
            .sum::<u64>()
    };
    let (advised, failed) = (count("advised"), count("nomination_failed"));
    c.add(template("share", one(share("3Gi", 25))));
    let gate = json!({"spec": {"schedulingGates": [{"name": "tranche.dev/placement"}]}});
    c.without_access("controller", "patch", "pods/status", || {
        c.add_pod(with(pod_from("p", IDLE, "share"), gate))
            .running();
    });
    assert_eq!(count("advised"), advised);
    wait_eq("failed nominations", failed + 1, || {
        count("nomination_failed")
    });
}
