//! These tests check that a pod of higher priority gets the room of lower ones, and keeps it.

use crate::prelude::*;

const TAINT: &str = "status-taint.cluster-autoscaler.kubernetes.io/tranche-preemption";

fn urgent_class() -> Value {
    json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 1000})
}

fn urgent(name: &str, limits: Value) -> Value {
    with(
        pod_with_limits(name, limits),
        json!({"spec": {"priorityClassName": "urgent"}}),
    )
}

fn cluster_with_class(gpus: &str) -> TestCluster {
    let cluster = TestCluster::new(gpus);
    cluster.delete("PriorityClass", "", "urgent", json!({}));
    cluster.create("", &urgent_class());
    cluster
}

fn is_kept(cluster: &Cluster) -> bool {
    cluster.get("Node", "", "node-a")["spec"]["taints"]
        .to_string()
        .contains(TAINT)
}

fn victims(cluster: &TestCluster) -> usize {
    cluster
        .list("Event", &cluster.ns, "fieldSelector=reason=GpuPreempted")
        .len()
}

#[test]
fn the_room_goes_to_the_preemptor_and_only_as_many_go_as_it_needs() {
    let cluster = cluster_with_class("t4");
    cluster.add(workload(
        "Deployment",
        6,
        pod_with_limits("filler", json!({GPU_MEMORY: "3500Mi"})),
    ));
    cluster.wait_pods(4, 2);
    let small = urgent("small", json!({GPU_MEMORY: "3Gi"}));
    let plan = cluster
        .kubectl("tranche plan -f - -o json", &small.to_string())
        .ok();
    assert_eq!(
        items(&serde_json::from_str::<Value>(&plan).unwrap()["preempted"]).len(),
        1
    );

    // These two would get nothing from an eviction.
    cluster.add(urgent("too-large", json!({GPU_MEMORY: "20Gi"})));
    let nowhere = json!({"spec": {"nodeSelector": {"pool": "none"}}});
    cluster.add(with(urgent("nowhere", json!({GPU_MEMORY: "3Gi"})), nowhere));
    cluster.wait_pods(4, 4);

    let small = cluster.add_pod(small).running();
    small.wait_event("GpuPreempting: it evicts 1 pod of lower priority from node-a");
    cluster.wait_pods(4, 5);
    assert_eq!(victims(&cluster), 1);

    // A disruption budget has to allow both victims.
    let budget = json!({"selector": {"matchLabels": {"app": "filler"}}, "minAvailable": 2});
    cluster.add(
        json!({"kind": "PodDisruptionBudget", "metadata": {"name": "filler"}, "spec": budget}),
    );
    wait_eq("allowed disruptions", 1, || {
        cluster.get("PodDisruptionBudget", &cluster.ns, "filler")["status"]["disruptionsAllowed"]
            .clone()
    });
    let large = cluster.add_pod(urgent("large", json!({GPU_MEMORY: "7Gi"})));
    large.wait_event("GpuPreemptionBlocked");
    assert_has(
        &cluster.kubectl("tranche why large", "").out,
        "a PodDisruptionBudget does not allow",
    );
    assert_eq!(victims(&cluster), 1);
    cluster.patch(
        "PodDisruptionBudget",
        &cluster.ns,
        "filler",
        json!({"spec": {"minAvailable": 1}}),
    );
    large.running();
    assert_eq!(victims(&cluster), 3);
    small.assert_undisturbed();
    wait_eq("the node being kept", false, || is_kept(&cluster));
}

#[test]
fn a_new_leader_keeps_the_room_for_a_pod_with_a_host_port_and_then_frees_the_node() {
    let cluster = cluster_with_class("t4");
    let ends_when_told = "trap '' TERM; until [ -e /dev/shm/go ]; do sleep 0.1; done";
    let slow = pod(
        "slow",
        ends_when_told,
        json!({"limits": {GPU_MEMORY: "10Gi"}}),
    );
    let slow = cluster
        .add_pod(with(
            slow,
            json!({"spec": {"terminationGracePeriodSeconds": 600}}),
        ))
        .running();
    cluster.add(pod_with_limits("rival", json!({GPU_MEMORY: "10Gi"})));
    let port = json!({"spec": {"containers": {"0": {"ports": [{"containerPort": 80, "hostPort": 8099}]}}}});
    let whole = cluster.add_pod(with(urgent("whole", json!({GPU_MILLI: "1000"})), port));
    slow.wait_event("GpuPreempted: it has priority 0, and was evicted from node-a to make room for the pod whole");
    assert_has(
        &cluster.kubectl("tranche why whole", "").out,
        "node-a is kept for it until these have ended",
    );

    cluster.signal("KILL", &cluster.pids_of("tranche-controller run"));
    wait_eq("a new leader", true, || {
        cluster
            .metric("controller", &["tranche_controller_leader"])
            .contains(&1)
    });
    assert!(is_kept(&cluster));
    slow.exec("touch /dev/shm/go");
    whole.running();
    cluster.pod("rival").assert_waits();
    wait_eq("the node being kept", false, || is_kept(&cluster));
}

#[test]
fn a_job_loses_no_try_when_its_node_refuses_its_pod() {
    let cluster = TestCluster::new("t4:2");
    let tenant = cluster.tenant("tenant");
    cluster.add(claim("surplus", one(share("14Gi", 0))));
    let status = allocation("node-a", &tenant.device(), "14Gi", 0);
    cluster.patch("ResourceClaim", &cluster.ns, "surplus/status", status);
    let job = workload(
        "Job",
        1,
        pod_using("job", "true", "resourceClaimName", "surplus"),
    );
    cluster.add(with(job, json!({"spec": {"backoffLimit": 0}})));
    wait_eq("repairs", true, || {
        !cluster
            .list("Event", &cluster.ns, "fieldSelector=reason=GpuOverbooked")
            .is_empty()
    });

    tenant.delete();
    let status = || cluster.get("Job", &cluster.ns, "job")["status"].clone();
    wait_eq("successes", 1, || status()["succeeded"].clone());
    assert_eq!(status()["failed"], Value::Null);
}
