//! These tests check Jobs whose pods have to start together.

use crate::prelude::*;

/// Its pods need not start, so they are not given an image that exists.
fn job(name: &str, pods: usize, spec: Value) -> Value {
    let spec = with(
        spec,
        json!({"containers": {"0": {"image": "localhost/none", "imagePullPolicy": "Never"}}}),
    );
    let pod = pod_with_limits(name, json!({GPU_MEMORY: "7Gi"}));
    workload("Job", pods, with(pod, json!({"spec": spec})))
}

fn bound_pods(cluster: &TestCluster, job: &str) -> usize {
    let query = format!("labelSelector=app={job}&fieldSelector=spec.nodeName=node-a");
    cluster.list("Pod", &cluster.ns, &query).len()
}

#[test]
fn of_two_gangs_one_gets_the_budget_and_then_the_gpus_and_nobody_is_evicted_in_vain() {
    if kubernetes_minor() < 36 {
        return say_not_run("PodGroups need Kubernetes 1.36");
    }
    let cluster = TestCluster::new("t4:2");
    let low = json!({"kind": "PriorityClass", "metadata": {"name": cluster.ns}, "value": -5});
    cluster.create("", &low);
    let elsewhere = cluster.another_namespace(json!({}));
    let bystander = pod_with_limits("low", json!({GPU_MEMORY: "7Gi"}));
    cluster.create(
        &elsewhere,
        &with(
            bystander,
            json!({"spec": {"priorityClassName": cluster.ns}}),
        ),
    );
    let bystander = cluster.pod_in(&elsewhere, "low").running();
    cluster.add(budget("35Gi"));
    for name in ["a", "b"] {
        let spec = json!({"schedulingPolicy": {"gang": {"minCount": 3}}});
        cluster.add(json!({"kind": "PodGroup", "metadata": {"name": name}, "spec": spec}));
    }
    for name in ["a", "b"] {
        cluster.add(job(
            name,
            3,
            json!({"schedulingGroup": {"podGroupName": name}}),
        ));
    }
    let (first, second) = wait_for("one whole gang", || {
        match ["a", "b"].map(|name| bound_pods(&cluster, name)) {
            [3, 0] => Ok(("a", "b")),
            [0, 3] => Ok(("b", "a")),
            other => Err(format!("{other:?}")),
        }
    });
    let waiting = wait_for("its pod", || {
        cluster.pods(second).pop().ok_or(String::new())
    });
    waiting.wait_event("asked: 21Gi");
    wait_eq("claims", 3, || {
        cluster.list("ResourceClaim", &cluster.ns, "").len()
    });

    // Evicting the bystander would make room for one pod of three.
    let raise = json!({"spec": {"hard": {MEMORY_BUDGET_KEY: "42Gi"}}});
    cluster.patch("ResourceQuota", &cluster.ns, "gpu", raise);
    waiting.wait_event("GpuFull");
    waiting.wait_event("the rest of its gang might still not fit");
    let why = cluster
        .kubectl(&format!("tranche why {}", waiting.name), "")
        .failed();
    assert_has(
        &why,
        &format!("its gang {second} starts only when 3 pods fit together"),
    );
    assert_eq!(bound_pods(&cluster, second), 0);

    cluster.delete(
        "Job",
        &cluster.ns,
        first,
        json!({"propagationPolicy": "Background"}),
    );
    wait_eq("the second gang", 3, || bound_pods(&cluster, second));
    bystander.assert_undisturbed();
    cluster.delete("PriorityClass", "", &cluster.ns, json!({}));
}

#[test]
fn plan_and_why_say_when_jobs_can_hold_each_other_up() {
    let cluster = TestCluster::new("t4:2");
    let jobs = json!([job("a", 3, json!({})), job("b", 3, json!({}))]);
    let plan = cluster
        .kubectl("tranche plan -f -", &jobs.to_string())
        .failed();
    assert_has(&plan, "the Jobs a and b can hold each other up");

    for name in ["a", "b"] {
        cluster.add(job(name, 2, json!({})));
        wait_eq("bound pods", 2, || bound_pods(&cluster, name));
    }
    for name in ["a", "b"] {
        cluster.patch(
            "Job",
            &cluster.ns,
            name,
            json!({"spec": {"parallelism": 3}}),
        );
    }
    let expected = format!(
        "its Job and the Job {}/b each hold GPUs for only some of their pods",
        cluster.ns
    );
    wait_text(&expected, || cluster.kubectl("tranche why job/a", "").out);
}
