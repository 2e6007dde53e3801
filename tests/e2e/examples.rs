//! The files in `deploy/examples`, applied as they are. `plan` has to foretell each outcome.

use crate::prelude::*;

fn apply(c: &Lease, name: &str, running: usize, waiting: usize) {
    let file = format!("deploy/examples/{name}.yaml");
    let plan = c
        .kubectl(&format!("tranche plan -o json -f {file}"), "")
        .json();
    assert_eq!([&plan["placed"], &plan["waiting"]], [running, waiting]);
    c.kubectl(&format!("apply -f {file}"), "").ok();
    c.wait_census(running, waiting);
    let mut planned = std::collections::BTreeMap::new();
    for pod in items(&plan["pods"])
        .iter()
        .filter(|pod| pod["node"].is_string())
    {
        *planned
            .entry(format!("{}/{}", text(&pod["node"]), text(&pod["gpus"][0])))
            .or_insert(0) += 1;
    }
    wait_eq("tenants of each GPU", planned, || c.tenancy(&c.ns));
}

#[test]
fn four_quarters_run_and_the_fifth_starts_when_one_leaves() {
    let c = Lease::of("t4");
    apply(&c, "quarters", 4, 1);
    let waiting = c
        .pods_in(&c.ns, "fieldSelector=status.phase=Pending")
        .remove(0);
    waiting.wait_event(
        "GpuFull: needs 3Gi and 25% of the SMs; the most free on a matching GPU is 2.5Gi",
    );
    c.pods_in(&c.ns, "fieldSelector=status.phase=Running")[0].delete();
    waiting.loaded();
}

#[test]
fn two_halves_run_on_an_m4000_and_a_third_waits() {
    let c = Lease::of("m4000");
    apply(&c, "halves", 2, 1);
    c.pods_in(&c.ns, "fieldSelector=status.phase=Running")
        .iter()
        .for_each(|pod| drop(pod.wait_log("allocated")));
}

#[test]
fn sixteen_unchanged_pods_run_on_one_t4() {
    let c = Lease::with("t4", json!({"translate": {"replicas": 16}}));
    apply(&c, "sixteen-on-one", 16, 0);
    c.pods("sixteen")
        .iter()
        .for_each(|pod| assert_has(&pod.wait_log("allocated"), "40 SMs"));
}

#[test]
fn forty_run_on_four_gpus_and_the_next_waits() {
    apply(
        &Lease::with("t4:4", json!({"translate": {"replicas": 10}})),
        "forty-on-four",
        40,
        1,
    );
}

#[test]
fn twenty_workers_each_see_cuda_0_and_of_fifty_only_those_that_fit_run() {
    let c = Lease::of("a6000:2");
    apply(&c, "workers", 20, 0);
    c.kubectl("scale statefulset workers --replicas 50", "")
        .ok();
    c.wait_census(46, 4);
    for pod in c.pods_in(&c.ns, "fieldSelector=status.phase=Running") {
        assert_has(&pod.wait_log("allocated"), "cuda:0 of 1: NVIDIA RTX A6000");
    }
    c.pod("workers-0")
        .running()
        .exec_in("monitor", "ls /dev/nvidiactl")
        .failed();
}

#[test]
fn vllm_a_pytorch_job_and_a_notebook_are_admitted_and_placed_on_one_l4() {
    // A hollow node pulls no image.
    let c = Lease::own(&["--gpus=l4", "--hollow-nodes=1"]);
    c.patch(
        "Node",
        "",
        "node-a",
        json!({"spec": {"unschedulable": true}}),
    );
    for name in ["vllm", "pytorch-job", "notebook"] {
        let applied = c.kubectl(
            &format!("apply --validate=strict -f deploy/examples/{name}.yaml"),
            "",
        );
        assert_eq!((applied.code, applied.err.as_str()), (Some(0), ""));
    }
    c.wait_census(3, 0);
    let memory = |pod: &Pod| pod.results()[0]["consumedCapacity"]["memory"].clone();
    assert_eq!(
        c.pods_in(&c.ns, "").iter().map(memory).collect::<Vec<_>>(),
        ["4Gi", "5615Mi", "8Gi"]
    );
    assert_eq!(c.tenancy(&c.ns).into_values().collect::<Vec<_>>(), [3]);
}
