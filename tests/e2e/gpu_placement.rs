//! This test checks which GPUs of a node pods get, and that pods are moved to make room.

use std::collections::BTreeSet;

use crate::prelude::*;

fn on_nodes(pod: Value, nodes: &[&str]) -> Value {
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}]});
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    with(
        pod,
        json!({"spec": {"affinity": {"nodeAffinity": required}}}),
    )
}

/// A pod for the hollow node `hollow-0000`.
fn hollow(name: &str, limits: Value) -> Value {
    on_nodes(pod_with_limits(name, limits), &["hollow-0000"])
}

/// The number of tenants of each GPU of a node, by index.
fn tenants(cluster: &TestCluster, node: &str) -> Vec<usize> {
    let counts = cluster.allocations_by_device(&cluster.ns);
    let count = |device: &Value| {
        counts
            .get(&format!("{node}/{}", text(&device["name"])))
            .copied()
            .unwrap_or(0)
    };
    cluster.devices(node).iter().map(count).collect()
}

fn clear(cluster: &TestCluster) {
    cluster.clear();
    wait_eq("the memory that the controller counts as booked", 0, || {
        cluster
            .metric("controller", &["node_memory_booked_bytes"])
            .iter()
            .sum::<u64>()
    });
}

fn place_of(pod: &Pod) -> String {
    format!("{}/{}", text(&pod.get()["spec"]["nodeName"]), pod.device())
}

fn pods_that_arrive_together_are_spread_unless_they_ask_to_be_packed(cluster: &TestCluster) {
    let worker = pod_with_limits("workers", json!({GPU_MEMORY: "2100Mi"}));
    let annotations = json!({"tranche.dev/placement": "spread", "nvidia.com/use-gputype": "A100"});
    let worker = on_nodes(
        annotated(worker, annotations),
        &["hollow-0001", "hollow-0002"],
    );
    cluster.add(workload("Deployment", 20, worker));
    let notebook = hollow(
        "notebooks",
        json!({GPU_MEMORY: "2Gi", GPU_MEMORY_LIMIT: "10Gi"}),
    );
    cluster.add(workload("Deployment", 20, notebook));
    cluster.add(template("own", one(share("2Gi", 0))));
    let packed = annotated(
        pod_from("packed", IDLE, "own"),
        json!({"hami.io/gpu-scheduler-policy": "binpack"}),
    );
    cluster.add(workload(
        "Deployment",
        3,
        on_nodes(packed, &["hollow-0003"]),
    ));
    cluster.wait_pods(43, 0);
    assert_eq!(tenants(cluster, "hollow-0000"), [6, 6, 4, 4]);
    assert_eq!(tenants(cluster, "hollow-0001"), [5, 5, 0, 0]);
    assert_eq!(tenants(cluster, "hollow-0002"), [5, 5, 0, 0]);
    assert_eq!(tenants(cluster, "hollow-0003"), [3, 0, 0, 0]);
    clear(cluster);
}

fn replicas_whose_nodes_the_scheduler_chooses_use_all_gpus_too(cluster: &TestCluster) {
    let constraint = json!({
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    });
    let nodes = ["hollow-0001", "hollow-0002"];
    let web = on_nodes(pod_with_limits("web", json!({GPU_MEMORY: "2Gi"})), &nodes);
    cluster.add(workload(
        "Deployment",
        8,
        with(
            web,
            json!({"spec": {"topologySpreadConstraints": [constraint]}}),
        ),
    ));
    cluster.wait_pods(8, 0);
    assert_eq!(nodes.map(|node| tenants(cluster, node)), [[1; 4]; 2]);
    clear(cluster);
}

fn replicas_are_apart_and_a_pod_without_sms_yields(cluster: &TestCluster) {
    let real = |name, limits| on_nodes(pod_with_limits(name, limits), &["node-a"]);
    let critical = real("critical", json!({GPU_MEMORY: "4Gi", GPU_SM_PERCENT: 50}));
    cluster.add(workload(
        "Deployment",
        2,
        annotated(critical, json!({"tranche.dev/placement": "spread"})),
    ));
    cluster.wait_pods(2, 0);
    let noisy = cluster
        .add_pod(real("noisy", json!({GPU_MEMORY: "10Gi"})))
        .running();
    assert_eq!(tenants(cluster, "node-a"), [1, 1, 1, 0]);
    let priority = |pod: &Pod| pod.exec("echo $CUDA_MPS_CLIENT_PRIORITY").ok();
    assert_eq!(priority(&noisy).trim(), "1");
    assert_eq!(priority(&cluster.pods("critical")[0]).trim(), "0");
    assert_has(
        &cluster.kubectl("tranche why noisy", "").ok(),
        &format!("It has {}.", place_of(&noisy)),
    );
    clear(cluster);
}

fn a_container_gets_gpus_of_one_model_or_waits(cluster: &TestCluster) {
    cluster
        .add_pod(hollow("small", json!({GPU_MEMORY: "20Gi"})))
        .running();
    cluster.add_pod(hollow("three", json!({GPU_MILLI: 3000})));
    cluster.add_pod(hollow("train", json!({GPU_MILLI: 2000})));
    // These machines do not tell their PCIe roots.
    for (name, kind) in [
        ("matching", "matchAttribute"),
        ("distinct", "distinctAttribute"),
    ] {
        let constraints = json!({"constraints": [{kind: PCIE_ROOT}]});
        cluster.add(template(name, with(one(whole(2)), constraints)));
        cluster.add_pod(on_nodes(pod_from(name, IDLE, name), &["hollow-0001"]));
    }
    cluster
        .pod("matching")
        .wait_event("cannot allocate all claims");
    cluster
        .pod("three")
        .wait_event("such as being of one model");
    cluster
        .pod("distinct")
        .wait_event("they may not be distinct");
    cluster.pod("train").running();
    assert_eq!(tenants(cluster, "hollow-0000"), [1, 0, 1, 1]);
    clear(cluster);
}

fn a_plan_counts_on_no_pod_that_the_scheduler_places_alone(cluster: &TestCluster) {
    let small = |name, node| on_nodes(pod_with_limits(name, json!({GPU_MEMORY: "3Gi"})), node);
    cluster.add_pod(small("base", &["hollow-0000"])).running();
    let alone = annotated(
        small("alone", &["hollow-0000", "hollow-0001"]),
        json!({"tranche.dev/placement": "off"}),
    );
    cluster.patch(
        "Node",
        "",
        "hollow-0000",
        json!({"spec": {"unschedulable": true}}),
    );
    cluster.add(workload("Deployment", 1, alone));
    cluster.wait_pods(2, 0);
    cluster.patch(
        "Node",
        "",
        "hollow-0000",
        json!({"spec": {"unschedulable": false}}),
    );
    let plan = cluster
        .kubectl("tranche plan --consolidate -o json", "")
        .json();
    assert_eq!(plan["emptied"], json!([]));
    assert_has(&plan["kept"].to_string(), "might go to an empty node");
    clear(cluster);
}

/// Five quarters on four GPUs leave none whole, and one move is enough.
fn a_whole_gpu_pod_starts_after_the_move_that_was_shown(cluster: &TestCluster) {
    let quarter = |name| {
        let spread = json!({"tranche.dev/gpu-placement": "spread"});
        annotated(hollow(name, json!({GPU_MEMORY: "3Gi"})), spread)
    };
    cluster.add(workload("StatefulSet", 5, quarter("quarters")));
    cluster.wait_pods(5, 0);
    assert_eq!(tenants(cluster, "hollow-0000"), [2, 1, 1, 1]);
    let uids = || -> BTreeSet<String> {
        let pods = cluster.list("Pod", &cluster.ns, "labelSelector=app=quarters");
        pods.iter()
            .map(|pod| text(&pod["metadata"]["uid"]).into())
            .collect()
    };
    let before = uids();

    // The pod gets its claim, and then waits with no controller while the plan is read.
    let whole = hollow("whole", json!({GPU_MILLI: 1000}));
    let whole = with(
        whole,
        json!({"spec": {"schedulingGates": [{"name": "example.com/held"}]}}),
    );
    let whole = cluster.add_pod(whole);
    whole.claim();
    cluster.scale_controller(0);
    cluster.patch(
        "Pod",
        &cluster.ns,
        "whole",
        json!({"spec": {"schedulingGates": null}}),
    );
    cluster.wait_pods(5, 1);
    let plan = cluster
        .kubectl("tranche plan --consolidate -o json", "")
        .json();
    let [planned] = items(&plan["unblocked"][0]["moves"]) else {
        panic!("not one move: {plan}");
    };
    let destination = format!("{}/{}", text(&planned["to"]), text(&planned["gpus"][0]));
    let moved = cluster.pod(text(&planned["pod"]));
    let from = place_of(&moved);
    let why = cluster.kubectl("tranche why whole", "").out;
    assert_has(
        &why,
        &format!("{} has moved to {destination}", text(&planned["pod"])),
    );

    cluster.scale_controller(1);
    cluster.wait_pods(6, 0);
    assert_eq!(place_of(&whole), from);
    assert_eq!(place_of(&moved), destination);
    assert_eq!(uids().difference(&before).count(), 1);
    whole.wait_event("GpuMovingPods");
    wait_eq("the mark", json!(from), || {
        moved.get()["metadata"]["annotations"]["tranche.dev/moved-from"].clone()
    });
    wait_eq("records left", false, || {
        cluster.get("Node", "", "hollow-0000")["metadata"]["annotations"]
            .to_string()
            .contains(".tranche.dev/")
    });
    assert_eq!(cluster.metric("controller", &["moves_total"]), [1]);
}

fn the_controller_may_change_only_the_order_of_a_slice(cluster: &TestCluster) {
    let token = cluster.run(&[
        "kubectl",
        "create",
        "token",
        "tranche-controller",
        "-n",
        "tranche-system",
    ]);
    let client = cluster.client_with_token(token.ok().trim().into());
    let name = "hollow-0003-gpu.tranche.dev-0";
    let write = |devices: &[Value]| {
        let path = format!("/apis/resource.k8s.io/v1/resourceslices/{name}?dryRun=All");
        cluster.request_as(
            &client,
            "PATCH",
            &path,
            &json!({"spec": {"devices": devices}}),
        )
    };
    let mut devices = items(&cluster.get("ResourceSlice", "", name)["spec"]["devices"]).to_vec();
    devices.swap(0, 1);
    write(&devices).unwrap();
    assert_has(&write(&devices[1..]).unwrap_err(), "only the order");
    devices[0]["attributes"]["index"]["int"] = 9.into();
    assert_has(&write(&devices).unwrap_err(), "only the order");
}

#[test]
fn all_gpus_of_a_node_work_and_pods_move_to_bring_free_memory_together() {
    let cluster = TestCluster::dedicated(&[
        "--gpus=a100:2,t4:2",
        "--hollow-nodes=4",
        "--runtime=crun",
        "--set=consolidation=whenBlocked",
        "--set=controller.replicas=1",
    ]);
    cluster.wait_gpu_nodes(5);
    // The cases with whole GPUs come last, because room is kept for the sizes of recent pods.
    pods_that_arrive_together_are_spread_unless_they_ask_to_be_packed(&cluster);
    replicas_whose_nodes_the_scheduler_chooses_use_all_gpus_too(&cluster);
    replicas_are_apart_and_a_pod_without_sms_yields(&cluster);
    a_plan_counts_on_no_pod_that_the_scheduler_places_alone(&cluster);
    a_container_gets_gpus_of_one_model_or_waits(&cluster);
    the_controller_may_change_only_the_order_of_a_slice(&cluster);
    a_whole_gpu_pod_starts_after_the_move_that_was_shown(&cluster);
}
