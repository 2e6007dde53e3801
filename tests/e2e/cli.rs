//! These tests run the plugin `kubectl tranche`.

use std::process::Command;

use crate::prelude::*;

#[test]
fn top_why_and_doctor_tell_an_administrator_and_a_namespaces_user_what_they_may_know() {
    let cluster = TestCluster::new("t4:2");
    let tenant = cluster.tenant("tenant");
    cluster.launch("whole", whole(1), IDLE).running();
    cluster
        .launch("waiter", share("13Gi", 0), IDLE)
        .wait_event("GpuFull");

    let table = wait_text("1.1Gi / 3Gi ", || cluster.kubectl("tranche top", "").ok());
    assert_has(&table, &format!("{}/tenant", cluster.ns));
    assert!(!table.contains("placeholder"), "{table}");
    assert!(!table.contains('\x1b'), "a pipe got colours: {table}");
    let top = cluster.kubectl("tranche top -o json", "").json();
    assert_eq!(items(&top["gpus"]).len(), 2);
    assert_eq!(top["gpus"][0]["tenants"][0]["pods"], json!(["tenant"]));
    let yaml = cluster.kubectl("tranche top -o yaml", "").ok();
    // The activity changes between the two calls.
    let without_activity = |top: Value| {
        let unknown = json!({"used": {"smPercent": null}, "tenants": {"0": {"activePercent": null, "idleSeconds": null}}});
        with(top, json!({"gpus": {"0": unknown, "1": unknown}}))
    };
    assert_eq!(
        without_activity(serde_saphyr::from_str(&yaml).unwrap()),
        without_activity(top)
    );
    let watched = cluster.sh("grep -m1 GPU- <(kubectl tranche top --watch -o wide 2>/dev/null)");
    assert_has(&watched.out, "GPU-");

    let why = cluster.kubectl("tranche why pod/waiter", "");
    assert_eq!(why.code, Some(1));
    assert_has(&why.out, &tenant.device());
    assert_has(&why.out, "1.5Gi short");
    assert_has(&why.out, "To make it fit: ask for memory: 11.5Gi");
    assert_has(
        &cluster.kubectl("tranche why tenant", "").ok(),
        "does not wait",
    );
    assert_eq!(cluster.kubectl("tranche why nobody", "").code, Some(2));
    wait_text("a probe pod was given its GPU", || {
        let doctor = cluster.kubectl("tranche doctor", "");
        match doctor.code {
            Some(0) => doctor.out,
            _ => String::new(),
        }
    });

    // This user may read only within the test's namespace.
    let role = "create role reader --verb=get,list --resource=pods,events,resourceclaims";
    cluster.kubectl(role, "").ok();
    cluster
        .kubectl("create rolebinding reader --role=reader --user=limited", "")
        .ok();
    let limited_top = wait_for("the role", || {
        let top = cluster.kubectl("tranche top --as limited", "");
        if top.out.contains("/tenant") {
            Ok(top)
        } else {
            Err(top.err)
        }
    });
    assert_has(&limited_top.err, "you may not read the whole cluster");
    assert_has(
        &cluster
            .kubectl("tranche why waiter --as limited", "")
            .failed(),
        "needs 13Gi; the most free",
    );
}

#[test]
fn plan_counts_nodes_with_no_cluster() {
    let plan = |words: &str, input: &str| {
        let mut command = Command::new(built().join("kubectl-tranche"));
        command
            .current_dir(checkout())
            .args(["plan", "--offline", "-o=json"])
            .args(words.split(' '));
        CommandOutput::of(&mut command, input)
    };
    let files = "-f deploy/examples/workers.yaml -f deploy/examples/halves.yaml";
    let result = plan(&format!("{files} --add-node t4:2"), "").json();
    assert_eq!(result["placed"], 23);
    assert_eq!(result["waiting"], 0);
    assert_eq!(result["nodesToAdd"], 3);

    let broken_yaml = plan("-f - --add-node t4", "kind: [");
    assert_eq!(broken_yaml.code, Some(2));
    let unknown_model = plan("-f deploy/examples --add-node k80", "");
    assert_has(&unknown_model.failed(), "unknown GPU model");
}

#[test]
fn plan_does_not_say_that_all_is_well_with_pods_that_it_cannot_see() {
    let plan = |kind: &str, spec: Value| {
        let object = json!({"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec});
        let mut command = Command::new(built().join("kubectl-tranche"));
        command.args(["plan", "-f", "-", "--offline", "--add-node", "t4:2"]);
        CommandOutput::of(&mut command, &object.to_string())
    };
    let pod = pod_with_limits("p", json!({GPU_MILLI: "2000"}));
    let job_set = plan(
        "JobSet",
        json!({"replicatedJobs": [{"template": {"spec": {"template": pod}}}]}),
    );
    assert_eq!(job_set.code, Some(1), "{job_set:?}");
    assert_has(&job_set.out, "There is no plan");
    plan("ClusterQueue", json!({"coveredResources": [GPU_MILLI]})).ok();
}

#[test]
fn plan_refuses_an_empty_file_and_a_name_that_the_api_server_would() {
    let plan = |text: &str| {
        let mut command = Command::new(built().join("kubectl-tranche"));
        command.args(["plan", "-f", "-", "--offline", "--add-node", "t4:2"]);
        CommandOutput::of(&mut command, text)
    };
    let job = |name: &str| {
        let job = workload("Job", 1, pod_with_limits("p", json!({GPU_MILLI: "500"})));
        with(job, json!({"metadata": {"name": name}})).to_string()
    };
    plan(&job("train")).ok();
    for (text, refusal) in [
        (String::new(), "there is no object"),
        (job(""), "no valid name"),
        (job("My_Job"), "no valid name"),
    ] {
        let output = plan(&text);
        assert_ne!(output.code, Some(0), "{output:?}");
        assert_has(&output.err, refusal);
    }
}
