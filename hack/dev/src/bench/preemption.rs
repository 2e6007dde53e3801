//! This benchmark races a preemptor against a Deployment whose replicas wait for the same room,
//! on the real scheduler and the real node.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tranche_api::names::GPU_MEMORY;
use tranche_tests::{Cluster, manifest::*, text, wait_eq};

use super::report::Report;

const NAMESPACE: &str = "default";
const RACES: usize = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(report: &mut Report) -> Result<()> {
    let cluster = Cluster::up(&["--gpus=t4:2"]);
    cluster.create(
        "",
        &json!({"kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 1000}),
    );
    // The victims of one preemptor end at different times.
    let script = "trap 'sleep $((RANDOM % 3 + 1)); exit' TERM; sleep inf & wait";
    let filler = pod("filler", script, json!({"limits": {GPU_MEMORY: "7Gi"}}));
    let filler = with(
        filler,
        json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
    );
    cluster.create(NAMESPACE, &workload("Deployment", 6, filler));

    let mut won = 0;
    let mut slowest = Duration::ZERO;
    for race in 0..RACES {
        cluster.wait_pods_in(NAMESPACE, 4, 2);
        let victims = 1 + race % 2;
        let before = victims_so_far(&cluster);
        let name = format!("urgent-{race}");
        let urgent = pod_with_limits(&name, json!({GPU_MEMORY: format!("{}Gi", 7 * victims)}));
        cluster.create(
            NAMESPACE,
            &with(urgent, json!({"spec": {"priorityClassName": "urgent"}})),
        );
        slowest = slowest.max(time_to_bind(&cluster, &name, race % 4 >= 2)?);
        // A preemptor that loses its room has to evict again.
        won += usize::from(victims_so_far(&cluster) - before == victims);
        cluster.pod_in(NAMESPACE, &name).running().delete();
        wait_eq("room being kept", false, || cluster.keeps_room("node-a"));
    }
    report.add_count(format!("races won, of {RACES}"), won);
    report.add(
        "from the victims' end to the binding, slowest",
        slowest.as_secs_f64(),
        "s",
    );
    Ok(())
}

fn victims_so_far(cluster: &Cluster) -> usize {
    cluster
        .list("Event", NAMESPACE, "fieldSelector=reason=GpuPreempted")
        .len()
}

/// With `back_off`, changes to the node make the pod fail again and again while it waits.
fn time_to_bind(cluster: &Cluster, name: &str, back_off: bool) -> Result<Duration> {
    let started = Instant::now();
    let mut victim_last_seen = started;
    loop {
        let pods = cluster.list("Pod", NAMESPACE, "");
        let is_bound = |pod: &Value| pod["spec"]["nodeName"].is_string();
        if pods
            .iter()
            .any(|pod| pod["metadata"]["name"] == name && is_bound(pod))
        {
            return Ok(victim_last_seen.elapsed());
        }
        ensure!(started.elapsed() < TIMEOUT, "{name} was not bound");
        let is_ending = |pod: &Value| {
            pod["metadata"]["deletionTimestamp"].is_string()
                && text(&pod["status"]["phase"]) == "Running"
        };
        if pods.iter().any(is_ending) {
            victim_last_seen = Instant::now();
            if back_off {
                let label = json!({"metadata": {"labels": {"changed": started.elapsed().as_millis().to_string()}}});
                cluster.patch("Node", "", "node-a", label);
            }
        }
        thread::sleep(POLL_INTERVAL);
    }
}
