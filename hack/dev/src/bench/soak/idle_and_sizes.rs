//! Has idle pods give way within a budget, and workloads find their size, again and again.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tranche_api::names::GPU_MEMORY;
use tranche_tests::{Cluster, manifest::*, text, wait_eq, wait_for};

const IDLE_NAMESPACE: &str = "notebooks";
const SIZED_NAMESPACE: &str = "sized";
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Returns false if `done` was set first. Other pods of the soak may keep every GPU full for long.
fn wait_unless_done(done: &AtomicBool, condition: impl Fn() -> bool) -> bool {
    while !done.load(Ordering::Relaxed) {
        if condition() {
            return true;
        }
        thread::sleep(POLL_INTERVAL);
    }
    false
}

fn events(cluster: &Cluster, namespace: &str, reason: &str) -> Vec<Value> {
    cluster.list(
        "Event",
        namespace,
        &format!("fieldSelector=reason={reason}"),
    )
}

fn clear(cluster: &Cluster, namespace: &str) {
    cluster.delete("Deployment", namespace, "", json!({}));
    wait_eq("pods left", 0, || {
        cluster.delete("Pod", namespace, "", json!({}));
        cluster.list("Pod", namespace, "").len()
    });
}

fn tenant(name: &str, options: &str) -> Value {
    let pod = pod(
        name,
        &format!("exec gpu-load {options}"),
        json!({"limits": {GPU_MEMORY: "512Mi"}}),
    );
    with(pod, json!({"spec": {"restartPolicy": "Always"}}))
}

/// Each newcomer finds the budget full, with one busy pod and the idle newcomer before it. Returns the
/// number of pods that gave way.
pub fn reclaim(cluster: &Cluster, done: &AtomicBool) -> Result<usize> {
    cluster.namespace(IDLE_NAMESPACE, json!({}));
    cluster.create(IDLE_NAMESPACE, &budget("1Gi"));
    let add = |name: &str, options: &str| {
        let pod = annotated(
            tenant(name, options),
            json!({"tranche.dev/idle-after": "10s"}),
        );
        wait_for("admission", || cluster.try_create(IDLE_NAMESPACE, &pod));
        let started = Instant::now();
        let is_overdue = || started.elapsed() > RECLAIM_TIMEOUT;
        let runs = || cluster.pod_in(IDLE_NAMESPACE, name).get()["status"]["phase"] == "Running";
        // A pod that has started during an upgrade of NVIDIA's packages has no shim, and never gives way.
        if wait_unless_done(done, || runs() || is_overdue()) && is_overdue() {
            clear(cluster, IDLE_NAMESPACE);
        }
    };
    let mut number = 0;
    while !done.load(Ordering::Relaxed) {
        if !cluster
            .pods_in(IDLE_NAMESPACE, "")
            .iter()
            .any(|pod| pod.name.starts_with("busy-"))
        {
            add(
                &format!("busy-{number}"),
                "--memory 128Mi --busy 20 --work kernel",
            );
        }
        number += 1;
        add(&format!("idle-{number}"), "--memory 128Mi");
    }
    clear(cluster, IDLE_NAMESPACE);
    let victims = events(cluster, "", "GpuReclaimed");
    let wrong = victims
        .iter()
        .find(|event| !text(&event["involvedObject"]["name"]).starts_with("idle-"));
    ensure!(
        wrong.is_none(),
        "a pod that is not idle has given way: {wrong:?}"
    );
    ensure!(
        !victims.is_empty(),
        "no idle pod has given way; run more pods"
    );
    Ok(victims.len())
}

/// Returns the number of Deployments that have come to run with too small a size written.
pub fn autosize(cluster: &Cluster, done: &AtomicBool) -> Result<usize> {
    cluster.namespace(SIZED_NAMESPACE, json!({}));
    let mut sized = 0;
    while !done.load(Ordering::Relaxed) {
        let name = format!("guess-{sized}");
        let pod = annotated(
            tenant(&name, "--memory 700Mi"),
            json!({"tranche.dev/autosize": "Recreate"}),
        );
        wait_for("admission", || {
            cluster.try_create(SIZED_NAMESPACE, &workload("Deployment", 1, pod.clone()))
        });
        let has_memory = || {
            cluster
                .pods_in(SIZED_NAMESPACE, "")
                .iter()
                .any(|pod| pod.log().contains("allocated"))
        };
        sized += usize::from(wait_unless_done(done, has_memory));
        clear(cluster, SIZED_NAMESPACE);
    }
    wait_eq("learned sizes left", 0, || {
        cluster.list("LearnedSize", SIZED_NAMESPACE, "").len()
    });
    let replaced = events(cluster, SIZED_NAMESPACE, "GpuResized").len();
    ensure!(
        sized > 0 && replaced <= sized + 1,
        "{sized} workloads have found their size, with {replaced} replacements"
    );
    Ok(sized)
}
