//! This benchmark runs the controller's placement code on a trace of a real cluster, and reports
//! how much of the GPUs it gets allocated. Pods arrive one at a time. None of them leaves, and one
//! that does not fit is not tried again.

use std::{collections::HashMap, fs, path::Path, sync::Arc, thread};

use anyhow::{Context, Result, anyhow};
use fastrand::Rng;
use tranche_scheduling::{
    allocator::{Against, Allocator, Fit},
    model::{self, ClaimSpec, GpuSizes, NodeConstraints, ObjectKey, Resources, Strategy},
    placement::{PendingPod, Planner, nomination_for},
    state::{ClusterState, Nomination},
    translate::{Settings, translate_pod},
};

use super::{
    plot::{self, Dot, Group},
    report::Report,
    trace::{self, Task},
};
use crate::hollow::{self, HollowNode};

pub const FIRST_SEED: u64 = 42;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// A model of kube-scheduler places every pod.
    SchedulerOnly,
    /// Tranche places the pods that ask for a GPU, as it does once installed.
    PackGpuPods,
    /// Tranche places every pod, as the policy does in the paper that the traces come from.
    PackAll,
}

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
            dot("pack, placing all pods", mean(Policy::PackAll)?),
            dot("pack, placing GPU pods", mean(Policy::PackGpuPods)?),
        ];
        for Dot { label, percent } in dots {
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
    let mut state = hollow::cluster_state(nodes)?;
    let mut planner = Planner::default();
    let mut rng = Rng::with_seed(seed);
    let sizes = state.gpu_sizes();
    let mut translated = HashMap::new();
    let mut allocated_milli = 0;
    for (number, task) in arrivals.iter().enumerate() {
        if !translated.contains_key(task) {
            translated.insert(task, translate(task, &sizes)?);
        }
        let Requests { claim, resources } = &translated[task];
        let pod = PendingPod {
            demands: claim.iter().collect(),
            resources: *resources,
            reach: &NodeConstraints::default(),
            strategy: Strategy::Pack,
        };
        let left_to_scheduler = match policy {
            Policy::SchedulerOnly => true,
            Policy::PackGpuPods => claim.is_none(),
            Policy::PackAll => false,
        };
        let nomination = if left_to_scheduler {
            least_allocated(&state, &pod, &mut rng)
        } else {
            if let Some(claim) = claim {
                planner.learn(&[claim], *resources);
            }
            planner.nominate(&state, &pod)
        };
        if nomination.is_some() {
            allocated_milli += task.gpu_milli;
        }
        state.set_nomination(&ObjectKey::new("", &number.to_string()), nomination);
    }
    Ok(trace::percent_of_gpus(allocated_milli, nodes))
}

/// What a pod asks for once the webhook has translated it.
struct Requests {
    claim: Option<Arc<ClaimSpec>>,
    resources: Resources,
}

fn translate(task: &Task, sizes: &GpuSizes) -> Result<Requests> {
    let settings = Settings {
        replicas: 0,
        max_devices: 8,
    };
    let mut manifest = task.pod("p");
    translate_pod(&mut manifest, settings.into()).map_err(|error| anyhow!(error))?;
    let pod = model::Pod::read(&serde_json::from_value(manifest)?).context("no pod")?;
    let claim = pod
        .waiting
        .and_then(|waiting| waiting.asks.values().next()?.claim_spec(sizes));
    Ok(Requests {
        claim: claim.map(Arc::new),
        resources: pod.resources,
    })
}

/// Models kube-scheduler's default scoring. It picks the node with the most CPU and memory left,
/// in whole percent, and breaks ties at random.
fn least_allocated(state: &ClusterState, pod: &PendingPod, rng: &mut Rng) -> Option<Nomination> {
    let claims = pod.demands.iter().map(|claim| Arc::as_ref(claim)).collect();
    let allocator = Allocator::new(state, claims).ok()?;
    let mut best = None;
    let mut best_score = None;
    for node in state.nodes() {
        if !pod.resources.fits_in(node.free_resources()) {
            continue;
        }
        let left = node.free_resources() - pod.resources;
        let total = node.machine.as_ref()?.allocatable;
        let cpu_percent = left.milli_cpu * 100 / total.milli_cpu;
        let memory_percent = left.memory.0 * 100 / total.memory.0;
        let tie_breaker = rng.u32(..);
        let score = Some(((cpu_percent + memory_percent) / 2, tie_breaker));
        if score > best_score
            && let Fit::Yes(results) = allocator.fit(node, Against::Expected)
        {
            best_score = score;
            best = Some((node, results));
        }
    }
    let (node, results) = best?;
    Some(nomination_for(node, &results, pod.resources))
}
