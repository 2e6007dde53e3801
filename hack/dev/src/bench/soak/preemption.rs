//! Keeps pods of low priority on the GPUs and in a budget, and has urgent pods preempt them.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tranche_api::names::GPU_MEMORY;
use tranche_tests::{Cluster, manifest::*, text, wait_eq, wait_for};

const NAMESPACE: &str = "preempted";
const FILLERS: usize = 2;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

fn of_class(class: &str, name: &str) -> Value {
    let pod = pod_with_limits(name, json!({GPU_MEMORY: "1Gi"}));
    with(pod, json!({"spec": {"priorityClassName": class}}))
}

/// The fillers are lower than all other pods of the soak, which preempt them for room.
pub fn start(cluster: &Cluster) {
    for (name, value, policy) in [
        ("filler", -10, "Never"),
        ("urgent", -5, "PreemptLowerPriority"),
    ] {
        let class = json!({"kind": "PriorityClass", "metadata": {"name": name}, "value": value, "preemptionPolicy": policy});
        cluster.create("", &class);
    }
    cluster.namespace(NAMESPACE, json!({}));
    cluster.create(NAMESPACE, &budget(&format!("{FILLERS}Gi")));
    cluster.create(
        NAMESPACE,
        &workload("Deployment", FILLERS + 1, of_class("filler", "filler")),
    );
}

/// Until `done` is set, lets one urgent pod after the other preempt a filler for its budget. Returns
/// the numbers of urgent pods that were bound, and of all victims.
pub fn run(cluster: &Cluster, done: &AtomicBool) -> Result<(usize, usize)> {
    let unless_done = |condition: &dyn Fn() -> bool| {
        // Other pods of the soak may keep every GPU full for long.
        while !condition() && !done.load(Ordering::Relaxed) {
            thread::sleep(POLL_INTERVAL);
        }
    };
    let mut bound = 0;
    while !done.load(Ordering::Relaxed) {
        unless_done(&|| cluster.count_pods(NAMESPACE).running == FILLERS);
        let name = format!("urgent-{}", fastrand::u32(..));
        wait_for("admission", || {
            cluster.try_create(NAMESPACE, &of_class("urgent", &name))
        });
        let pod = cluster.pod_in(NAMESPACE, &name);
        let is_bound = || pod.get()["spec"]["nodeName"].is_string();
        unless_done(&|| is_bound() || pod.get().is_null());
        bound += usize::from(is_bound());
        pod.delete();
    }
    cluster.delete("Deployment", NAMESPACE, "filler", json!({}));
    wait_eq("pods left", 0, || cluster.list("Pod", NAMESPACE, "").len());
    wait_eq("room being kept", false, || cluster.keeps_room("node-a"));

    let victims = cluster.list("Event", "", "fieldSelector=reason=GpuPreempted");
    let other = victims
        .iter()
        .find(|event| text(&event["metadata"]["namespace"]) != NAMESPACE);
    ensure!(
        other.is_none(),
        "a pod that is no lower than any other was preempted: {other:?}"
    );
    ensure!(
        bound > 0 && !victims.is_empty(),
        "no preemption has taken place; run more pods"
    );
    Ok((bound, victims.len()))
}
