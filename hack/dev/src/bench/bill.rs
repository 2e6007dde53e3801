//! This benchmark measures what a bill follows: the hours for which nodes are in use while GPU pods
//! arrive and leave, over the fewest hours that could hold those pods.
//!
//! A node's hours count once for each of its GPUs, as its price does. The benchmark also reports
//! how many GPUs of those nodes are at work.

use std::{collections::HashMap, ops::Range, path::Path, sync::Arc, thread};

use anyhow::{Context, Result};
use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;

use super::{
    model::{ARRIVALS_PER_OBSERVATION, ModelCluster, Policy},
    packing::FIRST_SEED,
    report::Report,
    trace::{self, Task},
};
use crate::hollow::HollowNode;

const LOAD_PERCENTS: [u64; 5] = [10, 30, 50, 70, 90];
/// Only one in so many of the trace's nodes is used, to keep the run short.
const NODE_STEP: usize = 4;
/// Times are in hours, and a pod lives for one on average. The cluster fills during the first of
/// these two.
const WARM_UP: f64 = 5.0;
const MIN_DURATION: f64 = 20.0;
/// A run with few pods at a time goes on for longer, to even out chance.
const MIN_PODS: usize = 20_000;
const SECONDS_PER_HOUR: f64 = 3600.0;

struct Stay<'a> {
    task: &'a Task,
    start: f64,
    end: f64,
}

pub fn run(report: &mut Report, dir: &Path) -> Result<()> {
    let mixed: Vec<_> = trace::nodes(dir)?.into_iter().step_by(NODE_STEP).collect();
    let most_common =
        |node: &&HollowNode| node.devices.len() == 8 && node.devices[0].product_name == "G2";
    let equal: Vec<_> = mixed.iter().filter(most_common).cloned().collect();
    for name in trace::names(dir)? {
        let tasks = trace::tasks(dir, &name)?;
        let names_models = tasks.iter().any(|task| !task.models.is_empty());
        for (fleet, nodes) in [("mixed nodes", &mixed), ("equal nodes", &equal)] {
            if names_models && fleet == "equal nodes" {
                continue;
            }
            for percent in LOAD_PERCENTS {
                let stays = random_stays(&tasks, nodes, percent);
                let last_arrival = stays.last().map_or(WARM_UP, |stay| stay.start);
                compare(
                    report,
                    &format!("{name}, {fleet}, {percent}% load"),
                    nodes,
                    &stays,
                    WARM_UP..last_arrival,
                )?;
            }
            if let Some(lifetimes) = trace::lifetimes(dir, &name) {
                let stays = recorded_stays(&tasks, &lifetimes);
                compare(
                    report,
                    &format!("{name}, {fleet}, own timestamps"),
                    nodes,
                    &stays,
                    0.0..f64::MAX,
                )?;
            }
        }
    }
    Ok(())
}

fn compare(
    report: &mut Report,
    case: &str,
    nodes: &[HollowNode],
    stays: &[Stay],
    period: Range<f64>,
) -> Result<()> {
    let policies = [
        ("pack", Policy::Pack),
        ("pack with first-fit", Policy::PackFirstFit),
        ("HAMi, modelled", Policy::Hami),
        ("best-fit", Policy::BestFit),
        ("scheduler alone", Policy::SchedulerOnly),
    ];
    thread::scope(|scope| {
        let start = |(label, policy)| {
            let period = period.clone();
            (
                label,
                scope.spawn(move || simulate(nodes, stays, policy, period)),
            )
        };
        let runs: Vec<_> = policies.into_iter().map(start).collect();
        for (label, run) in runs {
            let outcome = run.join().ok().context("a run failed")??;
            report.add(format!("{case}: {label}"), outcome.over_bound, "x");
            report.add(
                format!("{case}: {label}, GPUs at work"),
                outcome.at_work_percent,
                "%",
            );
            if outcome.refused_percent > 0.0 {
                report.add(
                    format!("{case}: {label}, GPUs refused"),
                    outcome.refused_percent,
                    "%",
                );
            }
        }
        Ok(())
    })
}

/// Pods are drawn from the trace. Their arrivals and their lifetimes are exponential.
fn random_stays<'a>(tasks: &'a [Task], nodes: &[HollowNode], load_percent: u64) -> Vec<Stay<'a>> {
    let tasks: Vec<_> = tasks.iter().filter(|task| task.gpu_milli > 0).collect();
    let mean_milli =
        tasks.iter().map(|task| task.gpu_milli).sum::<u64>() as f64 / tasks.len() as f64;
    let arrival_rate = (trace::total_gpu_milli(nodes) * load_percent / 100) as f64 / mean_milli;
    let mut rng = Rng::with_seed(FIRST_SEED);
    let exponential = |rng: &mut Rng| -(1.0 - rng.f64()).ln();
    let mut stays = Vec::new();
    let mut start = 0.0;
    while start < MIN_DURATION || stays.len() < MIN_PODS {
        start += exponential(&mut rng) / arrival_rate;
        stays.push(Stay {
            task: tasks[rng.usize(..tasks.len())],
            start,
            end: start + exponential(&mut rng),
        });
    }
    stays
}

fn recorded_stays<'a>(tasks: &'a [Task], lifetimes: &[(u64, u64)]) -> Vec<Stay<'a>> {
    let stays = tasks
        .iter()
        .zip(lifetimes)
        .map(|(task, &(start, end))| Stay {
            task,
            start: start as f64 / SECONDS_PER_HOUR,
            end: end as f64 / SECONDS_PER_HOUR,
        });
    stays
        .filter(|stay| stay.task.gpu_milli > 0 && stay.end > stay.start)
        .collect()
}

struct Outcome {
    over_bound: f64,
    /// Of the most that could be at work, which is all GPUs of the nodes in use, or one for each
    /// tenant if that is fewer.
    at_work_percent: f64,
    /// Of the GPUs that pods asked for. A pod that fits nowhere is not tried again.
    refused_percent: f64,
}

fn simulate(
    nodes: &[HollowNode],
    stays: &[Stay],
    policy: Policy,
    period: Range<f64>,
) -> Result<Outcome> {
    let mut events: Vec<(f64, usize)> = Vec::new();
    for (number, stay) in stays.iter().enumerate() {
        events.extend([(stay.start, number), (stay.end, number)]);
    }
    events.sort_by(|left, right| left.0.total_cmp(&right.0));

    let mut cluster = ModelCluster::new(nodes, policy, FIRST_SEED)?;
    let mut usage = Usage::new(nodes);
    let mut placed: HashMap<usize, Arc<str>> = HashMap::new();
    let (mut hours, mut bound, mut last, mut refused_milli) = (0.0, 0.0, period.start, 0);
    let (mut at_work, mut could_work) = (0.0, 0.0);
    for (time, number) in events {
        let now = time.clamp(period.start, period.end);
        hours += (now - last) * usage.gpus_of_nodes_in_use as f64;
        bound += (now - last) * usage.lower_bound() as f64;
        at_work += (now - last) * usage.at_work as f64;
        could_work += (now - last) * usage.tenants.min(usage.gpus_of_nodes_in_use) as f64;
        last = now;

        let Stay { task, start, .. } = stays[number];
        if let Some(node) = placed.remove(&number) {
            cluster.remove_pod(number);
            usage.change(&cluster, &node, task, -1);
        } else if time == start {
            if number % ARRIVALS_PER_OBSERVATION == 0 {
                cluster.observe_sizes(Timestamp::from_second((time * SECONDS_PER_HOUR) as i64)?);
            }
            match cluster.add_pod(number, task)? {
                Some(node) => {
                    usage.change(&cluster, &node, task, 1);
                    placed.insert(number, node);
                }
                None => refused_milli += task.gpu_milli,
            }
        }
    }
    let asked_milli: u64 = stays.iter().map(|stay| stay.task.gpu_milli).sum();
    Ok(Outcome {
        over_bound: hours / bound,
        at_work_percent: 100.0 * at_work / could_work,
        refused_percent: 100.0 * refused_milli as f64 / asked_milli as f64,
    })
}

#[derive(Default)]
struct NodeUsage {
    gpus: i64,
    pods: i64,
    at_work: i64,
}

/// What the running pods take.
struct Usage<'a> {
    nodes: HashMap<&'a str, NodeUsage>,
    at_work: i64,
    /// A pod counts once for each of its GPUs.
    tenants: i64,
    smallest_node: u64,
    gpus_of_nodes_in_use: i64,
    gpu_milli: i64,
}

impl<'a> Usage<'a> {
    fn new(nodes: &'a [HollowNode]) -> Self {
        Self {
            nodes: nodes
                .iter()
                .map(|node| {
                    (
                        node.name.as_str(),
                        NodeUsage {
                            gpus: node.devices.len() as i64,
                            ..NodeUsage::default()
                        },
                    )
                })
                .collect(),
            smallest_node: nodes
                .iter()
                .map(|node| node.devices.len() as u64)
                .min()
                .unwrap_or(1),
            gpus_of_nodes_in_use: 0,
            gpu_milli: 0,
            at_work: 0,
            tenants: 0,
        }
    }

    /// `sign` is 1 for a pod that arrives, and -1 for one that leaves.
    fn change(&mut self, cluster: &ModelCluster, node: &str, task: &Task, sign: i64) {
        self.gpu_milli += sign * task.gpu_milli as i64;
        self.tenants += sign * task.gpu_milli.div_ceil(1000) as i64;
        if let Some(usage) = self.nodes.get_mut(node) {
            let was_in_use = usage.pods > 0;
            usage.pods += sign;
            self.gpus_of_nodes_in_use +=
                usage.gpus * (i64::from(usage.pods > 0) - i64::from(was_in_use));
            let at_work = cluster.gpus_at_work(node);
            self.at_work += at_work - std::mem::replace(&mut usage.at_work, at_work);
        }
    }

    /// The GPUs of the fewest nodes, if pods could be moved, split at will, and needed no CPU.
    fn lower_bound(&self) -> u64 {
        (self.gpu_milli as u64)
            .div_ceil(1000)
            .next_multiple_of(self.smallest_node)
    }
}
