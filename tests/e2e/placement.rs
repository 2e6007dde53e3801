//! These tests check the nodes that the controller nominates for pods, mostly on hollow nodes.

use std::collections::BTreeSet;

use crate::prelude::*;

/// A pod for a hollow node that uses the template `quarter`, with `patch` applied.
fn quarter(name: &str, patch: Value) -> Value {
    let hollow = json!({"spec": {"nodeSelector": {"tranche.dev/hollow": "true"}}});
    with(with(pod_from(name, IDLE, "quarter"), hollow), patch)
}

fn placement_gate() -> Value {
    json!({"spec": {"schedulingGates": [{"name": "tranche.dev/placement"}]}})
}

/// Starts a Deployment of [`quarter`] pods, counts the nodes that they land on, and removes them.
fn nodes_used(cluster: &TestCluster, replicas: usize, patch: Value) -> usize {
    cluster.add(template("quarter", one(share("3Gi", 25))));
    cluster.add(workload("Deployment", replicas, quarter("p", patch)));
    cluster.wait_pods(replicas, 0);
    let nodes: BTreeSet<String> = cluster
        .list("Pod", &cluster.ns, "")
        .iter()
        .map(|pod| pod["spec"]["nodeName"].to_string())
        .collect();
    cluster.clear();
    wait_eq("the memory that the controller counts as booked", 0, || {
        let booked = cluster.metric("controller", &["node_memory_booked_bytes"]);
        booked.iter().sum::<u64>()
    });
    nodes.len()
}

#[test]
fn pods_are_packed_or_spread_and_no_nomination_keeps_one_from_starting() {
    let cluster = TestCluster::dedicated(&["--gpus=t4:8", "--hollow-nodes=32"]);
    cluster.wait_gpu_nodes(33);
    let strategy =
        |name: &str| json!({"metadata": {"annotations": {"tranche.dev/placement": name}}});

    // On a busy machine a pod now and then misses its nominated node. So every try has to come
    // close, and one of four has to be exact. Without nominations, 64 pods take all 32 nodes.
    let packs_exactly = (0..4).any(|_| {
        let nodes = nodes_used(&cluster, 64, json!({}));
        assert!(nodes < 10, "{nodes} nodes");
        nodes == 2
    });
    assert!(packs_exactly);
    let spreads_exactly = (0..4).any(|_| {
        let nodes = nodes_used(&cluster, 32, strategy("spread"));
        assert!(nodes > 27, "{nodes} nodes");
        nodes == 32
    });
    assert!(spreads_exactly);
    assert!(nodes_used(&cluster, 32, strategy("off")) > 8);

    // A nomination ignores anti-affinity, so here the scheduler has to overrule it.
    let one_per_node = json!({
        "requiredDuringSchedulingIgnoredDuringExecution": [{
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {"app": "p"}},
        }],
    });
    let apart = json!({"spec": {"affinity": {"podAntiAffinity": one_per_node}}});
    assert_eq!(nodes_used(&cluster, 4, apart), 4);

    cluster
        .launch("too-big", share("40Gi", 0), IDLE)
        .wait_event("cannot allocate all claims");

    // A hollow node refuses a surplus share as a real one does.
    cluster.add(template("quarter", one(share("3Gi", 25))));
    let tenant = cluster.add_pod(quarter("tenant", json!({}))).running();
    cluster.add(claim("surplus", one(share("14Gi", 0))));
    let node = text(&tenant.results()[0]["pool"]).to_owned();
    let status = allocation(&node, &tenant.device(), "14Gi", 0);
    cluster.patch("ResourceClaim", &cluster.ns, "surplus/status", status);
    cluster
        .add_pod(pod_using("surplus", IDLE, "resourceClaimName", "surplus"))
        .wait_event("GpuOverbooked");

    // While no controller runs, pods get no scheduling gate. A controller that returns removes the
    // gates that an earlier one has set.
    cluster.scale_controller(0);
    cluster.add_pod(quarter("ungated", json!({}))).running();
    let gated = cluster.add_pod(quarter("gated", placement_gate()));
    cluster.scale_controller(1);
    gated.running();
}

#[test]
fn a_pod_whose_nomination_cannot_be_written_starts_and_is_not_counted_as_advised() {
    let cluster = TestCluster::new("t4");
    let count = |outcome: &str| {
        cluster
            .metric("controller", &["placements_total", outcome])
            .iter()
            .sum::<u64>()
    };
    let advised = count("advised");
    let failed = count("nomination_failed");
    cluster.add(template("share", one(share("3Gi", 25))));
    cluster.without_access("controller", "patch", "pods/status", || {
        cluster
            .add_pod(with(pod_from("p", IDLE, "share"), placement_gate()))
            .running();
    });
    assert_eq!(count("advised"), advised);
    wait_eq("failed nominations", failed + 1, || {
        count("nomination_failed")
    });
}
