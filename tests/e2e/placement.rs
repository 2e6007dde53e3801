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
    let nodes = nodes_of(cluster.list("Pod", &cluster.ns, ""));
    clear(cluster);
    nodes.len()
}

fn nodes_of(pods: Vec<Value>) -> BTreeSet<String> {
    pods.iter()
        .map(|pod| text(&pod["spec"]["nodeName"]).into())
        .collect()
}

fn clear(cluster: &TestCluster) {
    cluster.clear();
    wait_eq("the memory that the controller counts as booked", 0, || {
        let booked = cluster.metric("controller", &["node_memory_booked_bytes"]);
        booked.iter().sum::<u64>()
    });
}

fn on_hollow_nodes(name: &str, replicas: usize, resources: Value) -> Value {
    let hollow = json!({"spec": {"nodeSelector": {"tranche.dev/hollow": "true"}}});
    workload(
        "Deployment",
        replicas,
        with(pod(name, IDLE, resources), hollow),
    )
}

fn two_sizes_are_packed_and_the_rest_can_be_consolidated(cluster: &TestCluster) {
    cluster.add(on_hollow_nodes(
        "halves",
        16,
        json!({"limits": {NVIDIA_GPU: "0.5"}}),
    ));
    cluster.wait_pods(16, 0);
    cluster.add(on_hollow_nodes(
        "quarters",
        32,
        json!({"limits": {NVIDIA_GPU: "0.25"}}),
    ));
    cluster.wait_pods(48, 0);
    assert_eq!(nodes_of(cluster.list("Pod", &cluster.ns, "")).len(), 2);

    let emptied = || {
        cluster
            .kubectl("tranche plan --consolidate -o json", "")
            .json()["emptied"]
            .clone()
    };
    assert_eq!(emptied(), json!([]));
    for (name, replicas) in [("halves", 8), ("quarters", 2)] {
        cluster.patch(
            "Deployment",
            &cluster.ns,
            name,
            json!({"spec": {"replicas": replicas}}),
        );
    }
    wait_eq("claims", 10, || {
        cluster.list("ResourceClaim", &cluster.ns, "").len()
    });
    let emptied = emptied();
    assert_eq!(items(&emptied).len(), 1);
    assert_eq!(items(&emptied[0]["moves"]).len(), 2);
    assert_has(text(&emptied[0]["moves"][0]["pod"]), "quarters");
    clear(cluster);
}

/// The real node learns its links from NVML and sysfs.
fn a_pair_of_gpus_has_a_bridge(cluster: &TestCluster) {
    let numa_nodes = cluster.device_fields("/attributes/resource.kubernetes.io~1numaNode/int");
    assert_eq!(numa_nodes, [0, 0, 0, 0, 1, 1, 1, 1]);
    let groups = cluster.device_fields("/attributes/nvlinkGroup/string");
    assert_eq!(
        groups,
        cluster.device_fields("/attributes/pcieSwitch/string")
    );
    let sizes: Vec<_> = groups
        .chunk_by(|left, right| left == right)
        .map(<[_]>::len)
        .collect();
    assert_eq!(sizes, [2; 4]);

    let on_one_node = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "hollow-0000"}}});
    let devices = cluster.devices("hollow-0000");
    for (name, milli, expected) in [("one", 1000, &[0][..]), ("two", 2000, &[2, 3])] {
        let pod = with(
            pod_with_limits(name, json!({GPU_MILLI: milli})),
            on_one_node.clone(),
        );
        let results = cluster.add_pod(pod).running().results();
        let index = |result: &Value| {
            devices
                .iter()
                .position(|device| device["name"] == result["device"])
                .unwrap()
        };
        assert_eq!(results.iter().map(index).collect::<Vec<_>>(), expected);
    }
    clear(cluster);
}

fn pods_without_a_gpu_are_steered_away_from_free_gpus(cluster: &TestCluster) {
    let nodes =
        |app: &str| nodes_of(cluster.list("Pod", &cluster.ns, &format!("labelSelector=app={app}")));
    let tainted = || {
        let all = cluster.list("Node", "", "");
        all.iter()
            .filter(|node| node["spec"]["taints"][0]["key"] == "tranche.dev/free-gpu")
            .count()
    };
    let cpu = json!({"requests": {"cpu": "10"}});
    cluster.add(on_hollow_nodes(
        "full",
        4,
        json!({"requests": {"cpu": "30"}, "limits": {GPU_MILLI: "8000"}}),
    ));
    cluster.wait_pods(4, 0);
    assert_eq!(tainted(), 0);
    cluster.add(on_hollow_nodes("early", 4, cpu.clone()));
    wait_eq("tainted nodes", 29, tainted);
    cluster.add(on_hollow_nodes("late", 8, cpu));
    cluster.add(on_hollow_nodes(
        "large",
        1,
        json!({"requests": {"cpu": "80"}}),
    ));
    cluster.wait_pods(17, 0);
    assert!(nodes("late").is_subset(&nodes("full")));
    assert!(nodes("large").is_disjoint(&nodes("full")));
    clear(cluster);
    wait_eq("tainted nodes", 0, tainted);
}

#[test]
fn pods_are_packed_or_spread_and_no_nomination_keeps_one_from_starting() {
    let cluster = TestCluster::dedicated(&["--gpus=t4:8", "--nvlink=bridges", "--hollow-nodes=32"]);
    cluster.wait_gpu_nodes(33);
    let strategy =
        |name: &str| json!({"metadata": {"annotations": {"tranche.dev/placement": name}}});

    // Without nominations, 64 pods take all 32 nodes.
    assert_eq!(nodes_used(&cluster, 64, json!({})), 2);
    assert_eq!(nodes_used(&cluster, 32, strategy("spread")), 32);
    two_sizes_are_packed_and_the_rest_can_be_consolidated(&cluster);
    a_pair_of_gpus_has_a_bridge(&cluster);
    pods_without_a_gpu_are_steered_away_from_free_gpus(&cluster);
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
