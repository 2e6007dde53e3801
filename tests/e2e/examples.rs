//! These tests apply the files in `deploy/examples` as they are. `kubectl tranche plan` has to
//! predict each outcome.

use std::collections::BTreeMap;

use crate::prelude::*;

/// Applies an example, and checks that its pods land on the GPUs that the plan has named.
fn apply(cluster: &TestCluster, name: &str, running: usize, waiting: usize) {
    let file = format!("deploy/examples/{name}.yaml");
    let plan = cluster
        .kubectl(&format!("tranche plan -o json -f {file}"), "")
        .json();
    assert_eq!([&plan["placed"], &plan["waiting"]], [running, waiting]);
    cluster.kubectl(&format!("apply -f {file}"), "").ok();
    cluster.wait_pods(running, waiting);
    let mut planned = BTreeMap::new();
    for pod in items(&plan["pods"]) {
        if let Some(node) = pod["node"].as_str() {
            let device = format!("{node}/{}", text(&pod["gpus"][0]));
            *planned.entry(device).or_insert(0) += 1;
        }
    }
    wait_eq("tenants of each GPU", planned, || {
        cluster.allocations_by_device(&cluster.ns)
    });
}

#[test]
fn four_quarters_run_and_the_fifth_starts_when_one_leaves() {
    let cluster = TestCluster::new("t4");
    apply(&cluster, "quarters", 4, 1);
    let waiting = cluster.pods_in_phase("Pending").remove(0);
    waiting.wait_event(
        "GpuFull: needs 3Gi and 25% of the SMs; the most free on a matching GPU is 2.5Gi",
    );
    cluster.pods_in_phase("Running")[0].delete();
    waiting.loaded();
}

#[test]
fn two_halves_run_on_an_m4000_and_a_third_waits() {
    let cluster = TestCluster::new("m4000");
    apply(&cluster, "halves", 2, 1);
    for pod in cluster.pods_in_phase("Running") {
        pod.loaded();
    }
}

#[test]
fn sixteen_unchanged_pods_run_on_one_t4() {
    let cluster = TestCluster::with_values("t4", json!({"translate": {"replicas": 16}}));
    apply(&cluster, "sixteen-on-one", 16, 0);
    for pod in cluster.pods("sixteen") {
        assert_has(&pod.wait_log("allocated"), "40 SMs");
    }
}

#[test]
fn forty_run_on_four_gpus_and_the_next_waits() {
    let cluster = TestCluster::with_values("t4:4", json!({"translate": {"replicas": 10}}));
    apply(&cluster, "forty-on-four", 40, 1);
}

#[test]
fn twenty_workers_each_see_cuda_0_and_of_fifty_only_those_that_fit_run() {
    let cluster = TestCluster::new("a6000:2");
    apply(&cluster, "workers", 20, 0);
    assert_eq!(cluster.allocation_counts(&cluster.ns), [10, 10]);
    cluster
        .kubectl("scale statefulset workers --replicas 50", "")
        .ok();
    cluster.wait_pods(46, 4);
    for pod in cluster.pods_in_phase("Running") {
        assert_has(&pod.wait_log("allocated"), "cuda:0 of 1: NVIDIA RTX A6000");
    }
    cluster
        .pod("workers-0")
        .running()
        .exec_in("monitor", "ls /dev/nvidiactl")
        .failed();
}

#[test]
fn vllm_a_pytorch_job_and_a_notebook_are_admitted_and_placed_on_one_l4() {
    // These images cannot be pulled here, so the pods go to a hollow node, which pulls none.
    let cluster = TestCluster::dedicated(&["--gpus=l4", "--hollow-nodes=1"]);
    let cordon = json!({"spec": {"unschedulable": true}});
    cluster.patch("Node", "", "node-a", cordon);
    for name in ["vllm", "pytorch-job", "notebook"] {
        let apply = format!("apply --validate=strict -f deploy/examples/{name}.yaml");
        let applied = cluster.kubectl(&apply, "");
        assert_eq!(applied.err, "");
        applied.ok();
    }
    cluster.wait_pods(3, 0);
    let memory = |pod: &Pod| pod.results()[0]["consumedCapacity"]["memory"].clone();
    let sizes: Vec<_> = cluster
        .pods_in(&cluster.ns, "")
        .iter()
        .map(memory)
        .collect();
    assert_eq!(sizes, ["4Gi", "5615Mi", "8Gi"]);
    assert_eq!(cluster.allocation_counts(&cluster.ns), [3]);
}
