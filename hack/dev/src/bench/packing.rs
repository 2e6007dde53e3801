//! This benchmark runs the controller's placement code on a trace of a real cluster, and reports
//! how much of the GPUs it gets allocated. Pods arrive one at a time. None of them leaves, and one
//! that does not fit is not tried again.

use std::{fs, path::Path, thread};

use anyhow::{Context, Result};

use super::{
    model::{ARRIVALS_PER_OBSERVATION, ModelCluster, Policy},
    plot::{self, Dot, Group},
    report::Report,
    trace::{self, Task},
};
use crate::hollow::HollowNode;

pub const FIRST_SEED: u64 = 42;

/// Returns the percentage of the GPUs that Fragmentation Gradient Descent allocates at 130% load.
/// The figures are from its authors' result files.
fn published_percent(trace: &str) -> Option<f64> {
    match trace {
        "default" => Some(95.39),
        "multigpu50" => Some(97.18),
        "gpushare100" => Some(86.90),
        "gpuspec33" => Some(94.55),
        _ => None,
    }
}

pub fn run(report: &mut Report, dir: &Path, seeds: u64, picture: Option<&Path>) -> Result<()> {
    let nodes = trace::nodes(dir)?;
    let mut groups = Vec::new();
    for trace in trace::names(dir)? {
        let tasks = trace::tasks(dir, &trace)?;
        let mean = |policy| mean_over_seeds(&nodes, &tasks, policy, seeds).map(Some);
        let dot = |label, percent| Dot { label, percent };
        let dots = [
            dot("stock scheduler, modelled", mean(Policy::SchedulerOnly)?),
            dot("FGD, published", published_percent(&trace)),
            dot("pack, placing GPU pods", mean(Policy::Pack)?),
            dot("pack, without its taint", mean(Policy::PackWithoutTaint)?),
        ];
        // No installation places all pods, so the picture leaves this one out.
        let as_in_the_paper = dot("pack, placing all pods", mean(Policy::PackAll)?);
        for Dot { label, percent } in dots.into_iter().chain([as_in_the_paper]) {
            if let Some(percent) = percent {
                report.add(format!("{trace}: {label}"), percent, "%");
            }
        }
        groups.push(Group { trace, dots });
    }
    if let Some(path) = picture {
        fs::write(path, plot::svg(&groups)).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

fn mean_over_seeds(
    nodes: &[HollowNode],
    tasks: &[Task],
    policy: Policy,
    seeds: u64,
) -> Result<f64> {
    let run_with = |seed| simulate(nodes, &trace::arrivals(tasks, nodes, seed), policy, seed);
    thread::scope(|scope| {
        let runs: Vec<_> = (FIRST_SEED..FIRST_SEED + seeds)
            .map(|seed| scope.spawn(move || run_with(seed)))
            .collect();
        let mut mean = 0.0;
        for run in runs {
            let percent = run.join().ok().context("a run failed")??;
            mean += percent / seeds as f64;
        }
        Ok(mean)
    })
}

/// Places the pods in order, and returns the percentage of the GPUs that is allocated in the end.
pub fn simulate(
    nodes: &[HollowNode],
    arrivals: &[&Task],
    policy: Policy,
    seed: u64,
) -> Result<f64> {
    let mut cluster = ModelCluster::new(nodes, policy, seed)?;
    let mut allocated_milli = 0;
    for (number, task) in arrivals.iter().enumerate() {
        if number % ARRIVALS_PER_OBSERVATION == 0 {
            cluster.observe_sizes(Default::default());
        }
        if cluster.add_pod(number, task)?.is_some() {
            allocated_milli += task.gpu_milli;
        }
    }
    Ok(trace::percent_of_gpus(allocated_milli, nodes))
}
