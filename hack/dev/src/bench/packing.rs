//! The production policy on a trace. Pods arrive one at a time, and none leaves or is tried again.

use std::{collections::HashMap, fs, path::Path, sync::Arc, thread};

use anyhow::{Context, Result, anyhow, ensure};
use tranche_controller::{
    eval::{Against, Evaluator, Fit},
    place::{self, Arrival, Planner, Strategy},
    translate::{Settings, Sizes, translate_pod},
    world::{self, Advice, Demand, Key, Reach, Resources, World},
};

use super::{
    plot,
    report::Report,
    trace::{self, Task},
};
use crate::hollow::{self, Machine};

/// GPUs allocated at 130% load by Fragmentation Gradient Descent, from its authors' result files.
const PUBLISHED: [(&str, f64); 4] = [
    ("default", 95.39),
    ("multigpu50", 97.18),
    ("gpushare100", 86.90),
    ("gpuspec33", 94.55),
];
pub const FIRST_SEED: u64 = 42;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// A model of kube-scheduler alone.
    Stock,
    /// As installed: pods without a GPU are left to the scheduler.
    PackGpuPods,
    /// The paper's method: the policy places every pod.
    PackAll,
}

fn wants(task: &Task, sizes: &Sizes) -> Result<(Option<Arc<Demand>>, Resources)> {
    let mut pod = task.pod("p");
    translate_pod(
        &mut pod,
        Settings {
            replicas: 0,
            max_devices: 8,
        },
    )
    .map_err(|error| anyhow!(error))?;
    let pod = world::Pod::read(&serde_json::from_value(pod)?).context("no pod")?;
    Ok((
        pod.waiting
            .and_then(|waiting| waiting.asks.values().next()?.demand(sizes))
            .map(Arc::new),
        pod.resources,
    ))
}

/// The node with most CPU and memory left, in whole percent, with ties at random.
fn least_allocated(world: &World, arrival: &Arrival, rng: &mut fastrand::Rng) -> Option<Advice> {
    let evaluator = Evaluator::new(
        world,
        arrival.demands.iter().map(|demand| &***demand).collect(),
    )
    .ok()?;
    let mut best: Option<(_, _, Vec<_>)> = None;
    for node in world
        .nodes()
        .iter()
        .filter(|node| arrival.resources.fits_in(node.room()))
    {
        let (left, all) = (
            node.room() - arrival.resources,
            node.machine.as_ref()?.allocatable,
        );
        let score = (
            (left.milli_cpu * 100 / all.milli_cpu + left.memory.0 * 100 / all.memory.0) / 2,
            rng.u32(..),
        );
        if best.as_ref().is_none_or(|(other, ..)| score > *other)
            && let Fit::Yes(picks) = evaluator.fit(node, Against::Expected)
        {
            best = Some((score, node, picks));
        }
    }
    best.map(|(_, node, picks)| place::advice(node, &picks, arrival.resources))
}

/// The percentage of the GPUs that is allocated in the end.
pub fn simulate(
    machines: &[Machine],
    arrivals: &[&Task],
    policy: Policy,
    seed: u64,
) -> Result<f64> {
    let (mut world, mut planner, mut rng) = (
        hollow::world(machines)?,
        Planner::default(),
        fastrand::Rng::with_seed(seed),
    );
    let (sizes, mut known, mut allocated) = (Sizes::of(&world), HashMap::new(), 0);
    for (n, task) in arrivals.iter().enumerate() {
        if !known.contains_key(task) {
            known.insert(task, wants(task, &sizes)?);
        }
        let (demand, resources) = &known[task];
        let arrival = Arrival {
            demands: demand.iter().collect(),
            resources: *resources,
            reach: &Reach::default(),
            strategy: Strategy::Pack,
        };
        let advice =
            if policy == Policy::Stock || (policy == Policy::PackGpuPods && demand.is_none()) {
                least_allocated(&world, &arrival, &mut rng)
            } else {
                demand
                    .iter()
                    .for_each(|demand| planner.learn(&[demand], *resources));
                planner.advise(&world, &arrival)
            };
        allocated += advice.as_ref().map_or(0, |_| task.gpu_milli);
        world.set_advice(&Key::new("", &n.to_string()), advice);
    }
    Ok(100.0 * allocated as f64 / trace::gpu_milli(machines) as f64)
}

pub fn run(report: &mut Report, dir: &Path, seeds: u64, picture: Option<&Path>) -> Result<()> {
    let (machines, mut groups) = (trace::machines(dir)?, Vec::new());
    let name = |file: fs::DirEntry| {
        Some(
            file.file_name()
                .to_str()?
                .strip_prefix("openb_pod_list_")?
                .strip_suffix(".csv")?
                .to_owned(),
        )
    };
    let mut traces: Vec<String> = fs::read_dir(dir)?.flatten().filter_map(name).collect();
    ensure!(
        !traces.is_empty(),
        "{} has no openb_pod_list_*.csv",
        dir.display()
    );
    traces.sort();
    for trace in traces {
        let (machines, tasks) = (&machines, &trace::tasks(dir, &trace)?);
        let mean = |policy| {
            let one = move |seed| {
                simulate(
                    machines,
                    &trace::arrivals(tasks, machines, seed),
                    policy,
                    seed,
                )
            };
            thread::scope(|scope| {
                let runs: Vec<_> = (FIRST_SEED..FIRST_SEED + seeds)
                    .map(|seed| scope.spawn(move || one(seed)))
                    .collect();
                runs.into_iter()
                    .map(|run| Ok(run.join().ok().context("a run failed")?? / seeds as f64))
                    .sum::<Result<f64>>()
            })
        };
        let published = PUBLISHED
            .iter()
            .find(|(name, _)| *name == trace)
            .map(|(_, figure)| *figure);
        let bars = [
            ("stock scheduler, modelled", Some(mean(Policy::Stock)?)),
            ("FGD, published", published),
            ("pack, placing all pods", Some(mean(Policy::PackAll)?)),
            ("pack, placing GPU pods", Some(mean(Policy::PackGpuPods)?)),
        ];
        for (label, value) in bars {
            value.map(|value| report.add(format!("{trace}: {label}"), value, "%"));
        }
        groups.push((trace, bars));
    }
    picture.map_or(Ok(()), |path| {
        fs::write(path, plot::dots(&groups)).with_context(|| path.display().to_string())
    })
}
