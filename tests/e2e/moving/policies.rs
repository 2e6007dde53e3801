//! These tests check that ResourceQuotas and LimitRanges go on holding.

use super::{in_place_of_the_plugin, one_gpu, with_spec};
use crate::prelude::*;

const GPU_QUOTA: &str = "requests.nvidia.com/gpu";

#[track_caller]
fn wait_used(cluster: &TestCluster, key: &str, amount: &str) {
    wait_eq(key, amount, || {
        cluster.get("ResourceQuota", &cluster.ns, "team")["status"]["used"][key].clone()
    });
}

#[test]
fn an_old_quota_refuses_the_second_pod_and_shows_what_is_used() {
    let cluster = in_place_of_the_plugin();
    cluster.add(quota(json!({GPU_QUOTA: "1"})));
    let work = workload("Deployment", 2, one_gpu("work"));
    assert_has(
        &cluster
            .kubectl("tranche plan -f -", &work.to_string())
            .failed(),
        "exceeded quota: team",
    );
    cluster.add(work);
    cluster.wait_pods(1, 0);
    wait_used(&cluster, GPU_QUOTA, "1");
    wait_text(
        "exceeded quota: team, requested: requests.nvidia.com/gpu=1",
        || cluster.kubectl("tranche why deploy/work", "").out,
    );
    assert_eq!(cluster.pods("work").len(), 1);
    assert_has(
        &cluster.kubectl("tranche doctor --no-probe", "").out,
        "does not cover tranche.dev/gpu-memory",
    );
}

#[test]
fn pods_that_race_for_a_quota_count_as_fractions_and_by_hamis_names() {
    let cluster = in_place_of_the_plugin();
    let hami_quota = "limits.nvidia.com/gpumem";
    cluster.add(quota(json!({GPU_QUOTA: "2", hami_quota: "3000"})));
    let hami =
        |mib: &str| pod_with_limits("hami", json!({NVIDIA_GPU: "1", "nvidia.com/gpumem": mib}));
    assert_has(
        &cluster.try_create(&cluster.ns, &hami("3001")).unwrap_err(),
        hami_quota,
    );
    // Kubernetes refuses this attempt after Tranche has reserved for it. That must not last.
    let on_cpu = json!({"metadata": {"name": "cpu"}});
    cluster.add(with(quota(json!({"limits.cpu": "1"})), on_cpu));
    wait_text("must specify limits.cpu", || {
        format!("{:?}", cluster.dry_run(&cluster.ns, &hami("3000")))
    });
    cluster.try_create(&cluster.ns, &hami("3000")).unwrap_err();
    cluster.delete("ResourceQuota", &cluster.ns, "cpu", json!({}));
    wait_for("that quota to go", || {
        cluster.dry_run(&cluster.ns, &hami("3000"))
    });
    cluster.add(hami("3000"));

    let admitted: Vec<String> = std::thread::scope(|scope| {
        let cluster = &cluster;
        let attempts: Vec<_> = (0..10)
            .map(|number| {
                let pod = pod_with_limits(&format!("p{number}"), json!({NVIDIA_GPU: "0.3"}));
                scope.spawn(move || cluster.try_create(&cluster.ns, &pod))
            })
            .collect();
        let created = attempts
            .into_iter()
            .filter_map(|attempt| attempt.join().unwrap().ok());
        created
            .map(|pod| text(&pod["metadata"]["name"]).into())
            .collect()
    });
    assert_eq!(admitted.len(), 3);
    wait_used(&cluster, GPU_QUOTA, "1900m");
    wait_used(&cluster, hami_quota, "3k");
    cluster.pod(&admitted[0]).delete();
    wait_used(&cluster, GPU_QUOTA, "1600m");
}

#[test]
fn a_limit_range_bounds_what_a_pod_wrote_and_its_default_breaks_nothing() {
    let cluster = in_place_of_the_plugin();
    cluster.add(limit_range(
        json!({"max": {NVIDIA_GPU: "1"}, "default": {NVIDIA_GPU: "0"}}),
    ));
    cluster.add(one_gpu("whole"));
    cluster.add(pod_with_limits("part", json!({GPU_MEMORY: "2Gi"})));
    let plain = cluster.add_pod(pod("plain", IDLE, json!({})));
    let two = pod_with_limits("two", json!({NVIDIA_GPU: "2"}));
    assert_has(
        &cluster.try_create(&cluster.ns, &two).unwrap_err(),
        "maximum nvidia.com/gpu usage per Container is 1",
    );
    cluster.wait_pods(3, 0);
    assert!(plain.get()["spec"]["resourceClaims"].is_null());

    // Every container now has to keep the resource, and a default of 1 is a GPU.
    let strict = cluster.another_namespace(json!({}));
    cluster.create(
        &strict,
        &limit_range(json!({"min": {NVIDIA_GPU: "1"}, "default": {NVIDIA_GPU: "1"}})),
    );
    cluster.pod("whole").delete();
    cluster.create(&strict, &pod("defaulted", HOLD_1GI, json!({})));
    cluster.pod_in(&strict, "defaulted").loaded();
}

#[test]
fn an_admission_policy_still_sees_the_limit_that_was_written() {
    let cluster = in_place_of_the_plugin();
    let name = &cluster.ns;
    let group = "admissionregistration.k8s.io/v1";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let limit = "quantity(object.spec.containers[0].?resources.?limits[?'nvidia.com/gpu'].orValue('0')).asInteger()";
    let validations = json!([
        {"expression": format!("{limit} <= 1"), "message": "one GPU at most"},
        {"expression": format!("{limit} == 0 || object.metadata.name != 'web'"), "message": "no GPU for web"},
        {"expression": "request.userInfo.username == 'admin'", "messageExpression": "object.metadata.name + ' is only for admin'"},
    ]);
    let namespaces = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": group, "kind": "ValidatingAdmissionPolicy", "metadata": {"name": name},
         "spec": {"matchConstraints": {"resourceRules": [rule], "namespaceSelector": namespaces}, "validations": validations}},
        {"apiVersion": group, "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": name},
         "spec": {"policyName": name, "validationActions": ["Deny"]}},
    ]});
    cluster.kubectl("create -f -", &objects.to_string()).ok();
    for (pod, limits, refusal) in [
        ("big", json!({NVIDIA_GPU: "2"}), "one GPU at most"),
        ("web", json!({NVIDIA_GPU: "1"}), "no GPU for web"),
        ("web", json!({NVIDIA_GPU: "0.5"}), "no GPU for web"),
        ("web", json!({GPU_MILLI: "500"}), "no GPU for web"),
        (
            "web",
            json!({"nvidia.com/gpumem-percentage": "50"}),
            "no GPU for web",
        ),
        (
            "web",
            json!({NVIDIA_GPU: "1", "nvidia.com/gpumem": "600"}),
            "no GPU for web",
        ),
    ] {
        let pod = pod_with_limits(pod, limits);
        wait_text(refusal, || format!("{:?}", cluster.dry_run(name, &pod)));
    }
    // Only translation would make this pod valid, and no policy is asked about an invalid one.
    let limited = container("main", IDLE, json!({"limits": {NVIDIA_GPU: "2"}}));
    let borrower = container(
        "other",
        IDLE,
        json!({"claims": [{"name": "tranche-gpu-0"}]}),
    );
    let invalid = with_spec(
        one_gpu("invalid"),
        json!({"containers": [limited, borrower]}),
    );
    assert_has(&cluster.dry_run(name, &invalid).unwrap_err(), "is invalid");
    let generated = with(
        one_gpu(""),
        json!({"metadata": {"generateName": "allowed-"}}),
    );
    cluster.add_pod(generated).running();
    cluster.kubectl("delete -f -", &objects.to_string()).ok();

    let elsewhere = cluster.another_namespace(json!({}));
    let as_controller = format!(
        "kubectl run p --image x -n {elsewhere} --as system:serviceaccount:{SYSTEM_NAMESPACE}:tranche-controller"
    );
    assert_has(&cluster.sh(&as_controller).failed(), "only in a dry run");
}
