//! This module is the command `plan`, which shows where workloads would land.
//!
//! It reads the manifests, translates their pods as the webhook would, and places those pods one by
//! one in a copy of the cluster's state. It changes nothing in the cluster.

mod consolidate;
mod existing;
mod jobs;
mod json_size;
mod kinds;
mod manifests;
mod moves;
mod placer;
mod priorities;
mod report;
mod rollouts;
mod strategy;
mod workloads;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use kube::Client;
use tranche_api::products;
use tranche_scheduling::{
    autoscaling::NodeGroup,
    model::{GpuStrategy, Now, Strategy},
    simulation::{Settings, Simulation},
    translate::nvidia_claims::translate_template,
};

pub use self::jobs::START_JOBS_WHOLE;
use self::{existing::Existing, placer::Placer, priorities::Priorities, report::Plan};
use crate::{
    chart_values::ChartValues,
    connect::Connection,
    kinds::list_workloads,
    output::{self, Format, Report},
    snapshot::{ASK_FOR_ROLE, Snapshot, list_all},
};

#[derive(clap::Args)]
pub struct Options {
    /// A file or a directory of manifests, or - for standard input; repeat it for more
    #[arg(short, long, required_unless_present = "consolidate")]
    filename: Vec<PathBuf>,
    /// Instead, show which pods would move, to let waiting pods start and to empty GPU nodes
    #[arg(long, conflicts_with_all = ["filename", "add_node", "placement", "gpu_placement", "replicas_per_gpu"])]
    consolidate: bool,
    /// Add nodes with these GPUs, such as t4:8, until everything fits
    #[arg(long, value_name = "MODEL:COUNT")]
    add_node: Option<String>,
    /// Start from no nodes at all, and contact no cluster
    #[arg(long, requires = "add_node")]
    offline: bool,
    /// The chart value placement, instead of the installed one
    #[arg(long, value_enum)]
    placement: Option<Strategy>,
    /// The chart value gpuPlacement, instead of the installed one
    #[arg(long, value_enum)]
    gpu_placement: Option<GpuStrategy>,
    /// The chart value translate.replicas, instead of the installed one
    #[arg(long, value_name = "N")]
    replicas_per_gpu: Option<u32>,
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<ExitCode> {
    if options.consolidate {
        let client = connection.client().await?;
        let (snapshot, values) = (
            read_cluster(&client).await?,
            ChartValues::installed(&client).await?,
        );
        output::write(&consolidate::plan(snapshot, values).render(format)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let new_gpus = options
        .add_node
        .as_deref()
        .map(products::parse_list)
        .transpose()?;
    let new_nodes = new_gpus.map(NodeGroup::with_gpus);
    let mut objects = Vec::new();
    for path in &options.filename {
        objects.extend(manifests::read(path)?);
    }

    ensure!(
        !objects.is_empty(),
        "there is no object in the files that -f names"
    );
    let client = if options.offline {
        None
    } else {
        connection.try_client().await?
    };
    ensure!(
        client.is_some() || new_nodes.is_some(),
        "no cluster is configured; say what nodes to plan for, as in --add-node t4:8"
    );
    let (mut snapshot, mut values) = match &client {
        Some(client) => (
            read_cluster(client).await?,
            ChartValues::installed(client).await?,
        ),
        None => (Snapshot::empty(), ChartValues::default()),
    };
    // The chart may not be installed yet.
    snapshot.state.add_builtin_classes();
    if let Some(replicas) = options.replicas_per_gpu {
        values.translation.replicas = replicas;
    }
    if let Some(strategy) = options.placement {
        values.queue.default_strategy = strategy;
    }
    if let Some(strategy) = options.gpu_placement {
        values.queue.default_gpu_strategy = strategy;
    }
    if values.nvidia_claims {
        for template in &mut snapshot.templates {
            translate_template(template, snapshot.state.cluster().consumable_capacity);
            snapshot.state.apply(template);
        }
    }
    let live_workloads = match &client {
        Some(client) => list_workloads(client, None).await?,
        None => Vec::new(),
    };
    let namespace = match &client {
        Some(client) => client.default_namespace(),
        None => connection.namespace.as_deref().unwrap_or("default"),
    };

    let classes = match &client {
        Some(client) => list_all(client).await?.items,
        None => Vec::new(),
    };
    let priorities = Priorities::new(classes, &objects)?;
    let mut loaded = workloads::load(&mut snapshot.state, objects, namespace, &values)?;
    for workload in &mut loaded.workloads {
        let warning = priorities.apply(workload.pod.spec.get_or_insert_default());
        let is_a_guess =
            strategy::strategy_of(&snapshot.state, &workload.pod, values.queue) == Strategy::Off;
        loaded.warnings.extend(
            warning
                .into_iter()
                .chain(is_a_guess.then(|| strategy::IS_A_GUESS.into()))
                .map(|text| format!("{} {}: {text}", workload.kind, workload.key.name())),
        );
    }
    let compare = |workload| Existing::take(&mut snapshot, &live_workloads, workload);
    let existing: Vec<_> = loaded.workloads.iter().map(compare).collect();
    let settings = Settings {
        queue: values.queue,
        new_nodes,
        now: Now::read_clocks(),
    };
    let mut simulation = Simulation::new(snapshot.state, settings);
    let mut placer = Placer(&mut simulation);
    let mut pods = Vec::new();
    for (workload, existing) in loaded.workloads.iter().zip(existing) {
        pods.extend(placer.place_workload(workload, existing));
    }

    placer.mark_preempted(&mut pods);
    loaded
        .warnings
        .extend(jobs::warnings(&loaded.workloads, &pods));
    let mut plan = Plan::new(pods, simulation.added_nodes(), options.add_node);
    plan.warnings = loaded.warnings;
    plan.leaves_pods_out = loaded.leaves_pods_out;
    plan.moved = simulation.moved_pods().map(Into::into).collect();
    plan.preempted = simulation.preempted_pods();
    plan.reclaimed = simulation.reclaimed_pods();
    output::write(&plan.render(format)?)?;
    Ok(output::exit_status(
        plan.waiting == 0 && !plan.leaves_pods_out,
    ))
}

async fn read_cluster(client: &Client) -> Result<Snapshot> {
    let mut snapshot = Snapshot::take(client)
        .await
        .context("reading the cluster, which --offline does without")?;
    ensure!(
        snapshot.complete,
        "you may not read all nodes, pods and claims, so what is free is not known; {ASK_FOR_ROLE}, or use \
         --offline --add-node MODEL:COUNT"
    );
    snapshot.detect_capacity_gate(client).await;
    snapshot.read_recent_sizes(client).await?;
    Ok(snapshot)
}
