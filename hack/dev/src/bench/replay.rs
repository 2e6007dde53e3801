//! Checks the packing model: the same arrivals through the real scheduler, on hollow nodes.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tranche_tests::{Cluster, items, wait_eq};

use super::{
    packing::{FIRST_SEED, Policy, simulate},
    report::Report,
    trace::{self, Task},
};
use crate::hollow::{self, Machine};

fn replay(machines: &[Machine], arrivals: &[&Task], placement: &str) -> Result<f64> {
    // The real node has no GPU, so that the trace's models are the only ones.
    let c = Cluster::up(&["--no-install"]);
    c.helm(&[
        "--set=driver.config.gpus[0].exclude=true",
        &format!("--set=placement={placement}"),
    ])
    .ok();
    c.wait_settled();
    c.spawn(hollow::run(c.client.clone(), machines.to_vec()));
    wait_eq("nodes that the controller knows", machines.len(), || {
        c.metric("controller", &["node_memory_free_bytes"]).len()
    });
    let mut allocated = 0;
    for (n, task) in arrivals.iter().enumerate() {
        let (name, started) = (format!("p{n}"), Instant::now());
        c.create("default", &task.pod(&name));
        loop {
            let pod = c.get("Pod", "default", &name);
            if pod["status"]["phase"] == "Running" {
                allocated += task.gpu_milli;
                break;
            }
            // As in the model, a pod that does not fit is not tried again.
            if items(&pod["status"]["conditions"])
                .iter()
                .any(|condition| condition["reason"] == "Unschedulable")
            {
                c.delete("Pod", "default", &name, serde_json::json!({}));
                break;
            }
            ensure!(started.elapsed().as_secs() < 120, "no verdict on {pod}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(100.0 * allocated as f64 / trace::gpu_milli(machines) as f64)
}

pub fn run(report: &mut Report, dir: &Path, name: &str, scale: usize) -> Result<()> {
    let (machines, tasks): (Vec<_>, _) = (
        trace::machines(dir)?.into_iter().step_by(scale).collect(),
        trace::tasks(dir, name)?,
    );
    let arrivals = trace::arrivals(&tasks, &machines, FIRST_SEED);
    report.add("nodes", machines.len() as f64, "");
    report.add("pods", arrivals.len() as f64, "");
    for (placement, policy) in [("off", Policy::Stock), ("pack", Policy::PackGpuPods)] {
        report.add(
            format!("{name}, {placement}: modelled"),
            simulate(&machines, &arrivals, policy, FIRST_SEED)?,
            "%",
        );
        report.add(
            format!("{name}, {placement}: real scheduler"),
            replay(&machines, &arrivals, placement)?,
            "%",
        );
    }
    Ok(())
}
