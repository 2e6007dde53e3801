//! This benchmark times a Deployment that fills 32 hollow nodes exactly, through the real
//! scheduler. It runs once with Tranche's placement and once without.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tranche_tests::{Cluster, manifest::*, wait_eq};

use super::report::Report;
use crate::hollow;

/// This many quarters of a GPU fit on two nodes, if they are packed.
const FEW_PODS: usize = 64;
const PODS: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(600);

struct Outcome {
    seconds_until_running: f64,
    /// The pods that were put on a GPU without room, and that the controller had to replace.
    replaced_pods: u64,
}

pub fn run(report: &mut Report) -> Result<()> {
    let off = burst(report, "off")?;
    let pack = burst(report, "pack")?;
    report
        .add(
            "1,024 pods running, with pack",
            pack.seconds_until_running,
            "s",
        )
        .floor(off.seconds_until_running, "with off");
    let ratio = pack.seconds_until_running / off.seconds_until_running;
    report.add("pack over off", ratio, "x");
    report.add_count(
        "surplus pods replaced, with pack",
        pack.replaced_pods as usize,
    );
    report.add_count(
        "surplus pods replaced, with off",
        off.replaced_pods as usize,
    );
    Ok(())
}

fn burst(report: &mut Report, placement: &str) -> Result<Outcome> {
    let set_placement = format!("--set=placement={placement}");
    // With `pack`, the order of the GPUs never has to change for pods that have no gate.
    let gpu_placement = if placement == "off" { "pack" } else { "auto" };
    let set_gpu_placement = format!("--set=gpuPlacement={gpu_placement}");
    let cluster = Cluster::up(&[
        "--gpus=t4:8",
        "--hollow-nodes=32",
        &set_placement,
        &set_gpu_placement,
    ]);
    cluster.wait_ready();
    cluster.create("default", &template("quarter", one(share("3Gi", 25))));
    cluster.wait_gpu_nodes(33);
    let on_hollow_nodes = json!({"spec": {"nodeSelector": {hollow::LABEL: "true"}}});
    let pod = with(pod_from("p", IDLE, "quarter"), on_hollow_nodes);
    report.add_count(
        format!("nodes that {FEW_PODS} pods use, with {placement}"),
        nodes_used_by_few_pods(&cluster, pod.clone()),
    );

    let started = Instant::now();
    cluster.create("default", &workload("Deployment", PODS, pod));
    while cluster.get("Deployment", "default", "p")["status"]["readyReplicas"] != PODS {
        ensure!(
            started.elapsed() < TIMEOUT,
            "with {placement}, the pods are stuck at {:?}",
            cluster.count_pods("default")
        );
        std::thread::sleep(Duration::from_millis(250));
    }
    let seconds_until_running = started.elapsed().as_secs_f64();
    wait_eq("tenants of each GPU", vec![4; PODS / 4], || {
        cluster.allocation_counts("default")
    });
    Ok(Outcome {
        seconds_until_running,
        replaced_pods: cluster
            .metric("controller", &["repairs_total"])
            .iter()
            .sum(),
    })
}

/// Starts a few pods, counts their nodes, and removes the pods again.
fn nodes_used_by_few_pods(cluster: &Cluster, pod: Value) -> usize {
    cluster.create("default", &workload("Deployment", FEW_PODS, pod));
    cluster.wait_pods_in("default", FEW_PODS, 0);
    let nodes: BTreeSet<_> = cluster
        .list("Pod", "default", "")
        .iter()
        .map(|pod| pod["spec"]["nodeName"].to_string())
        .collect();
    let with_its_pods = json!({"propagationPolicy": "Background"});
    cluster.delete("Deployment", "default", "p", with_its_pods);
    wait_eq("claims left", 0, || {
        cluster.list("ResourceClaim", "default", "").len()
    });
    nodes.len()
}
