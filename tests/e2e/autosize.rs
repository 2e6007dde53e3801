//! This test checks that workloads find their own size.

use crate::prelude::*;

fn deployment(name: &str, guess: &str, options: &str) -> Value {
    let pod = pod(
        name,
        &format!("exec gpu-load {options}"),
        json!({"limits": {GPU_MEMORY: guess}}),
    );
    workload(
        "Deployment",
        1,
        annotated(pod, json!({"tranche.dev/autosize": "Recreate"})),
    )
}

/// Waits until the workload's only pod has this size, and holds its memory.
#[track_caller]
fn wait_size<'a>(cluster: &'a TestCluster, app: &str, size: &str) -> Pod<'a> {
    let pod = wait_for(&format!("{app} to have {size}"), || {
        let claims = cluster.list("ResourceClaim", &cluster.ns, "");
        let has_size = |claim: &&Value| {
            claim["status"]["allocation"]["devices"]["results"][0]["consumedCapacity"]["memory"]
                == size
        };
        let mut names = claims
            .iter()
            .filter(has_size)
            .map(|claim| text(&claim["metadata"]["ownerReferences"][0]["name"]));
        names
            .find(|name| name.starts_with(app))
            .map(|name| cluster.pod(name))
            .ok_or_else(|| json!(cluster.list("LearnedSize", &cluster.ns, "")).to_string())
    });
    pod.loaded()
}

#[test]
fn a_small_guess_grows_a_large_one_shrinks_and_a_fixed_part_keeps_its_size() {
    let cluster = TestCluster::with_values("a100", json!({"autosize": {"observeSeconds": 10}}));
    let small = deployment("small", "1Gi", "--memory 5Gi");
    let written = cluster.add(small.clone());
    cluster.add(deployment("fixed", "4Gi", "--percent 90"));
    let fixed = wait_size(&cluster, "fixed", "4Gi");
    let keep_all = json!({"selector": {"matchLabels": {"app": "large"}}, "maxUnavailable": 0});
    cluster.add(
        json!({"kind": "PodDisruptionBudget", "metadata": {"name": "large"}, "spec": keep_all}),
    );
    cluster.add(deployment("large", "12Gi", "--memory 2Gi"));

    let grown = wait_size(&cluster, "small", "6656Mi");
    let why = cluster
        .kubectl(&format!("tranche why {}", grown.name), "")
        .ok();
    assert_has(
        &why,
        "6.5Gi where 1Gi is written, because an allocation was refused",
    );
    wait_size(&cluster, "large", "12Gi").wait_event("until its PodDisruptionBudget allows that");
    cluster.delete("PodDisruptionBudget", &cluster.ns, "large", json!({}));
    wait_size(&cluster, "large", "2816Mi");
    wait_text("takes a fixed part", || {
        cluster.kubectl("tranche why deploy/fixed", "").ok()
    });
    fixed.assert_undisturbed();
    assert_eq!(
        cluster
            .list("Event", &cluster.ns, "fieldSelector=reason=GpuResized")
            .len(),
        2
    );
    assert_eq!(
        cluster.get("Deployment", &cluster.ns, "small")["spec"],
        written["spec"]
    );
    assert_has(
        &cluster.kubectl("tranche plan -f -", &small.to_string()).out,
        "which are main: 6.5Gi",
    );

    // What was learned outlasts the controllers and a rollout, and goes with the workload.
    cluster.scale_controller(0);
    cluster.scale_controller(2);
    cluster.wait_ready();
    cluster.wait_webhook();
    cluster.kubectl("rollout restart deployment/small", "").ok();
    wait_eq("the old pod being there", false, || grown.get().is_object());
    wait_size(&cluster, "small", "6656Mi").assert_undisturbed();
    assert_has(
        &cluster.kubectl("get learnedsizes", "").ok(),
        "deployment.small   main: 6.5Gi",
    );
    cluster.delete("Deployment", &cluster.ns, "small", json!({}));
    wait_eq("learned sizes", 2, || {
        cluster.list("LearnedSize", &cluster.ns, "").len()
    });
}
