//! A Deployment that fills 32 hollow nodes exactly, through the real scheduler.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;
use tranche_tests::{Cluster, manifest::*, wait_eq};

use super::report::Report;

const FEW: usize = 64;
const PODS: usize = 1024;

/// The seconds until all run, and the surplus pods that were replaced on the way.
fn burst(report: &mut Report, placement: &str) -> Result<(f64, u64)> {
    let c = Cluster::up(&[
        "--gpus=t4:8",
        "--hollow-nodes=32",
        &format!("--set=placement={placement}"),
    ]);
    c.wait_settled();
    c.create("default", &template("quarter", one(share("3Gi", 25))));
    wait_eq("nodes that the controller knows", 33, || {
        c.metric("controller", &["node_memory_free_bytes"]).len()
    });
    let pod = with(
        pod_from("p", IDLE, "quarter"),
        json!({"spec": {"nodeSelector": {crate::hollow::LABEL: "true"}}}),
    );
    c.create("default", &workload("Deployment", FEW, pod.clone()));
    wait_eq("(running, refused)", (FEW, 0), || c.census("default"));
    let nodes: BTreeSet<_> = c
        .list("Pod", "default", "")
        .iter()
        .map(|pod| pod["spec"]["nodeName"].to_string())
        .collect();
    report.add(
        format!("nodes that {FEW} pods use, with {placement}"),
        nodes.len() as f64,
        "",
    );
    c.delete(
        "Deployment",
        "default",
        "p",
        json!({"propagationPolicy": "Background"}),
    );
    wait_eq("claims left", 0, || {
        c.list("ResourceClaim", "default", "").len()
    });

    let started = Instant::now();
    c.create("default", &workload("Deployment", PODS, pod));
    while c.get("Deployment", "default", "p")["status"]["readyReplicas"] != PODS {
        ensure!(
            started.elapsed().as_secs() < 600,
            "with {placement}, (running, refused) is {:?}",
            c.census("default")
        );
        std::thread::sleep(Duration::from_millis(250));
    }
    let took = started.elapsed().as_secs_f64();
    wait_eq("tenants of each GPU", vec![4; PODS / 4], || {
        c.tenancy("default").into_values().collect::<Vec<_>>()
    });
    Ok((
        took,
        c.metric("controller", &["repairs_total"]).iter().sum(),
    ))
}

pub fn run(report: &mut Report) -> Result<()> {
    let (off, pack) = (burst(report, "off")?, burst(report, "pack")?);
    report
        .add("1,024 pods running, with pack", pack.0, "s")
        .floor(off.0, "with off");
    report.add("pack over off", pack.0 / off.0, "x");
    report.add("surplus pods replaced, with pack", pack.1 as f64, "");
    report.add("surplus pods replaced, with off", off.1 as f64, "");
    Ok(())
}
