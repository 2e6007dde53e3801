//! These tests check that a pod of higher priority gets the room of lower ones, and keeps it.

use crate::prelude::*;

fn urgent_class() -> Value {
    json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 1000})
}

fn urgent(name: &str, limits: Value) -> Value {
    with(
        pod_with_limits(name, limits),
        json!({"spec": {"priorityClassName": "urgent"}}),
    )
}

/// The class stays when a test ends, and another test may be using it.
fn with_class(cluster: TestCluster) -> TestCluster {
    if let Err(error) = cluster.try_create("", &urgent_class()) {
        assert_has(&error, "already exists");
    }
    cluster
}

/// A pod that ends only once it has the file `/dev/shm/go`.
fn slow(name: &str, memory: &str) -> Value {
    let ends_when_told = "trap '' TERM; until [ -e /dev/shm/go ]; do sleep 0.1; done";
    let pod = pod(
        name,
        ends_when_told,
        json!({"limits": {GPU_MEMORY: memory}}),
    );
    with(
        pod,
        json!({"spec": {"terminationGracePeriodSeconds": 3600}}),
    )
}

fn victims(cluster: &TestCluster) -> usize {
    cluster
        .list("Event", &cluster.ns, "fieldSelector=reason=GpuPreempted")
        .len()
}

#[test]
fn the_room_goes_to_the_preemptor_and_only_as_many_go_as_it_needs() {
    let cluster = with_class(TestCluster::beside_others());
    let filler = pod_with_limits("filler", json!({GPU_MEMORY: "3500Mi"}));
    let tolerates_all = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    cluster.add(workload("Deployment", 6, with(filler, tolerates_all)));
    cluster.wait_pods(4, 2);
    let small = cluster.restrict(urgent("small", json!({GPU_MEMORY: "3Gi"})));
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
    wait_eq("room being kept", false, || cluster.keeps_room("node-a"));
}

#[test]
fn a_new_leader_keeps_the_room_for_a_pod_with_a_host_port_and_then_frees_the_node() {
    let cluster = with_class(TestCluster::new("t4"));
    let slow = cluster.add_pod(slow("slow", "10Gi")).running();
    cluster.add(pod_with_limits("rival", json!({GPU_MEMORY: "10Gi"})));
    let port = json!({"spec": {"containers": {"0": {"ports": [{"containerPort": 80, "hostPort": 8099}]}}}});
    let whole = cluster.add_pod(with(urgent("whole", json!({GPU_MILLI: "1000"})), port));
    slow.wait_event("GpuPreempted: it has priority 0, and was evicted from node-a to make room for the pod whole");
    assert_has(
        &cluster.kubectl("tranche why whole", "").out,
        "room on node-a is kept for it until these have ended",
    );

    // Tranche's own pods start on that node as on any other.
    let old = cluster
        .component_pods("controller")
        .into_iter()
        .chain(cluster.component_pods("driver"));
    for pod in old {
        cluster.delete(
            "Pod",
            SYSTEM_NAMESPACE,
            text(&pod["metadata"]["name"]),
            json!({}),
        );
    }
    cluster.wait_ready();
    cluster.wait_webhook();
    assert!(cluster.keeps_room("node-a"));
    slow.exec("touch /dev/shm/go");
    whole.running();
    cluster.pod("rival").assert_waits();
    assert_eq!(victims(&cluster), 1);
    wait_eq("room being kept", false, || cluster.keeps_room("node-a"));
}

#[test]
fn a_job_loses_no_try_when_its_node_refuses_its_pod() {
    let cluster = TestCluster::on_own_node(Node::Reused("t4:2"));
    let tenant = cluster.tenant("tenant");
    cluster.add(claim("surplus", one(share("14Gi", 0))));
    let status = allocation(&cluster.node, &tenant.device(), "14Gi", 0);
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

#[test]
fn while_a_victim_ends_its_nodes_other_gpu_and_cpu_stay_open_and_its_grace_is_bounded() {
    let cluster = with_class(TestCluster::on_own_node(Node::Reused("t4:2")));
    let victim = cluster.add_pod(slow("victim", "10Gi")).running();
    let neighbour = cluster
        .add_pod(urgent("neighbour", json!({GPU_MEMORY: "10Gi"})))
        .running();
    let whole = cluster.add_pod(urgent("whole", json!({GPU_MILLI: "1000"})));
    victim.wait_event("it has 600 s to end");
    assert_eq!(victim.get()["metadata"]["deletionGracePeriodSeconds"], 600);

    // The victim's GPU comes first, and has room for this pod too.
    let small = cluster.add_pod(pod_with_limits("small", json!({GPU_MEMORY: "2Gi"})));
    cluster.add_pod(pod("no-gpu", IDLE, json!({}))).running();
    assert_eq!(small.running().device(), neighbour.device());
    victim.exec("touch /dev/shm/go");
    whole.running();
    assert_eq!(victims(&cluster), 1);
}

#[test]
fn the_scheduler_is_refused_the_kept_room_for_a_rival_and_comes_back_for_the_preemptor() {
    let cluster = with_class(TestCluster::beside_others());
    let victim = cluster.add_pod(slow("victim", "10Gi")).running();
    let rival = pod_with_limits("rival", json!({GPU_MEMORY: "4Gi"}));
    let whole = cluster.add_pod(urgent("whole", json!({GPU_MILLI: "1000"})));
    victim.wait_event("GpuPreempted");
    let tolerates_all = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    cluster.add(workload("Deployment", 12, with(rival, tolerates_all)));
    wait_text("is kept for a pod that is ahead in the queue", || {
        json!(cluster.list(
            "Event",
            &cluster.ns,
            "fieldSelector=reason=FailedScheduling"
        ))
        .to_string()
    });
    victim.exec("touch /dev/shm/go");
    whole.running();
    assert_eq!(victims(&cluster), 1);
}

#[test]
fn a_preempted_pod_costs_its_job_no_try() {
    let cluster = with_class(TestCluster::beside_others());
    let job = workload(
        "Job",
        2,
        pod_with_limits("train", json!({GPU_MEMORY: "7Gi"})),
    );
    cluster.add(with(
        job,
        json!({"spec": {"completions": 2, "backoffLimit": 0}}),
    ));
    cluster.wait_pods(2, 0);
    let urgent = cluster
        .add_pod(urgent("urgent", json!({GPU_MEMORY: "7Gi"})))
        .running();
    cluster.wait_pods(2, 1);
    urgent.delete();
    cluster.wait_pods(2, 0);
    assert_eq!(
        cluster.get("Job", &cluster.ns, "train")["status"]["failed"],
        Value::Null
    );
}

#[test]
fn a_pod_that_its_budget_holds_back_preempts_its_own_teams_sweep_and_gets_the_budget() {
    let cluster = with_class(TestCluster::beside_others());
    cluster.add(budget("4Gi"));
    cluster.add(pod_with_limits("too-large", json!({GPU_MEMORY: "60Gi"})));
    cluster.add(workload(
        "Deployment",
        5,
        pod_with_limits("sweep", json!({GPU_MEMORY: "2Gi"})),
    ));
    cluster.wait_pods(2, 0);
    let urgent = cluster
        .add_pod(urgent("urgent", json!({GPU_MEMORY: "2Gi"})))
        .running();
    assert_eq!(victims(&cluster), 1);
    urgent.delete();
    cluster.wait_pods(2, 0);
}

#[test]
fn a_pod_preempts_where_its_volume_is_and_held_pods_are_not_nominated() {
    let cluster = TestCluster::dedicated(&["--gpus=t4", "--hollow-nodes=3", "--runtime=crun"]);
    cluster.create("", &urgent_class());
    let on_node = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "hollow-0001"}}});
    let low = with(pod_with_limits("low", json!({GPU_MEMORY: "7Gi"})), on_node);
    cluster.add(workload("Deployment", 2, low));
    let by_name =
        json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["hollow-0001"]});
    let size = json!({"storage": "1Gi"});
    let volume = json!({
        "capacity": size,
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": "/tmp"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [by_name]}]}},
    });
    cluster.create(
        "",
        &json!({"kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": volume}),
    );
    let claim = json!({"accessModes": ["ReadWriteOnce"], "volumeName": "data", "resources": {"requests": size}});
    cluster
        .add(json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim}));
    cluster.wait_pods(2, 0);
    let volumes = json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}});
    let [plain, urgent] = [
        pod_with_limits("plain", json!({GPU_MEMORY: "7Gi"})),
        urgent("urgent", json!({GPU_MEMORY: "7Gi"})),
    ]
    .map(|pod| cluster.add_pod(with(pod, volumes.clone())));
    assert_eq!(urgent.running().get()["spec"]["nodeName"], "hollow-0001");
    assert_eq!(victims(&cluster), 1);
    plain.wait_event("GpuFull");
    assert_has(
        &cluster.kubectl("tranche why plain", "").out,
        "the node is ruled out by a volume",
    );

    let team = cluster.another_namespace(json!({}));
    cluster.create(&team, &budget("2Gi"));
    cluster.create(
        &team,
        &workload(
            "Deployment",
            4,
            pod_with_limits("sweep", json!({GPU_MEMORY: "2Gi"})),
        ),
    );
    cluster.wait_pods_in(&team, 1, 0);
    let held = cluster.pods_in(&team, "fieldSelector=status.phase=Pending");
    for pod in &held {
        pod.wait_event("GpuBudgetExceeded");
        assert_eq!(pod.get()["status"]["nominatedNodeName"], Value::Null);
    }
    // The last release has left such nominations.
    let left = json!({"status": {"nominatedNodeName": "hollow-0000"}});
    cluster.patch("Pod", &team, &format!("{}/status", held[0].name), left);
    wait_eq("the nomination", Value::Null, || {
        held[0].get()["status"]["nominatedNodeName"].clone()
    });
}
