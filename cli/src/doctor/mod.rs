//! This module is the command `doctor`, which checks what a cluster needs to share GPUs. This file
//! has the checks of the whole cluster, and runs those of each node.

mod bundle;
mod check;
mod node;
mod policies;
mod probe;
mod redaction;
mod webhook;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Client, ResourceExt};
use tranche_api::{
    cluster::OLDEST_MINOR,
    names::{CAPACITY_GATE, SHARED_CLASS},
};
use tranche_scheduling::state::ClusterState;

use self::{
    bundle::Bundle,
    check::{Check, Diagnosis},
};
use crate::{
    connect::{Connection, describe},
    drivers::{self, DriverPods},
    output::{self, Format, Report},
    snapshot::{self, Snapshot},
};

const CONCURRENT_PROBES: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    /// Check only this node; repeat it for more
    #[arg(long)]
    node: Vec<String>,
    /// Start no pod. Otherwise one takes 128Mi on each GPU node for a few seconds
    #[arg(long)]
    no_probe: bool,
    /// Also write a .tar.gz file for a bug report. It has no Secret, and no pod's environment
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<ExitCode> {
    let client = connection.client().await?;
    let bundle = options.bundle.as_deref().map(Bundle::create).transpose()?;
    let checks = check_cluster(&client, &options).await;
    if let Some(bundle) = bundle {
        bundle.collect(&client, &options.node, &checks).await?;
    }
    let checks = checks?;
    let has_failure = checks.iter().any(Check::has_failed);
    output::write(&Diagnosis { checks }.render(format)?)?;
    Ok(output::exit_status(!has_failure))
}

/// Stops early when the remaining checks could say nothing.
async fn check_cluster(client: &Client, options: &Options) -> Result<Vec<Check>> {
    let version = check_version(snapshot::minor_version(client).await?);
    if version.has_failed() {
        return Ok(vec![version]);
    }
    let gate = check_gate(client).await;
    let gate_is_off = gate.has_failed();
    let mut checks = vec![version, gate];

    let mut snapshot = Snapshot::take(client).await?;
    snapshot
        .state
        .update_cluster(|cluster| cluster.consumable_capacity = !gate_is_off);
    if !snapshot.complete {
        let message = "you may not read all nodes and pods; ask an administrator to run this";
        checks.push(Check::skipped("nodes", message));
        return Ok(checks);
    }

    let nodes = chosen_nodes(client, &options.node).await?;
    if !snapshot.state.classes().contains_key(SHARED_CLASS) {
        let fix = "install the chart, then run this again";
        checks.push(Check::warning("install", "Tranche is not installed", fix));
        checks.extend(nodes.iter().flat_map(node::check_before_install));
        return Ok(checks);
    }

    checks.extend(check_controller(client).await?);
    checks.extend(policies::check_cloud_gpu_labels(&snapshot));
    checks.extend(policies::check_quotas(&snapshot));
    checks.extend(policies::check_untranslated_pods(&snapshot));
    if snapshot.state.one_gpu_per_model().is_empty() {
        let fix = "install NVIDIA's driver on the GPU nodes, and check that the chart's \
                   nodeSelector and tolerations reach them";
        checks.push(Check::failed("GPUs", "no node publishes a GPU", fix));
    }

    let mut driver_pods = drivers::find(&snapshot.pods);
    driver_pods.retain(|name, _| nodes.iter().any(|node| node.name_any() == *name));
    let statuses = drivers::statuses(client, &driver_pods).await;
    for (name, status) in &statuses {
        let of_driver = node::check_driver(status);
        checks.extend(of_driver.into_iter().map(|check| check.on_node(name)));
    }
    if options.node.is_empty() {
        checks.extend(node::check_rules(&statuses));
    }
    for node in nodes
        .iter()
        .filter_map(|node| snapshot.state.node(&node.name_any()))
    {
        checks.extend(node::check_bookings(node));
    }
    checks.extend(probe_gpu_nodes(client, &snapshot.state, &driver_pods, options).await);
    checks.sort_by(|a, b| a.node.cmp(&b.node));
    Ok(checks)
}

fn check_version(minor: u32) -> Check {
    let message = format!("Kubernetes 1.{minor}");
    if minor < OLDEST_MINOR {
        let fix = format!("upgrade to 1.{OLDEST_MINOR} or later");
        return Check::failed("version", message, fix);
    }
    Check::ok("version", message)
}

async fn check_gate(client: &Client) -> Check {
    match snapshot::has_consumable_capacity(client).await {
        Ok(true) => Check::ok("gate", format!("{CAPACITY_GATE} is on in the API server")),
        Ok(false) => Check::failed(
            "gate",
            format!("{CAPACITY_GATE} is off, so only whole GPUs can be claimed"),
            format!(
                "pass --feature-gates={CAPACITY_GATE}=true to the API server, scheduler, \
                 controller manager and kubelets, or upgrade to 1.36"
            ),
        ),
        Err(error) => Check::skipped("gate", describe(&error)),
    }
}

async fn check_controller(client: &Client) -> Result<Vec<Check>> {
    let deployment = snapshot::controller_deployment(client)
        .await?
        .unwrap_or_default();
    let namespace = deployment.namespace().unwrap_or_default();
    Ok(
        match deployment.status.and_then(|status| status.ready_replicas) {
            Some(ready) if ready > 0 => vec![
                Check::ok("controller", format!("{ready} ready")),
                webhook::check(client, &namespace).await?,
            ],
            _ => vec![Check::failed(
                "controller",
                "no replica is ready; plain claims still work",
                "see the pods of the Deployment tranche-controller",
            )],
        },
    )
}

/// The nodes with these names, or all nodes if no name is given.
async fn chosen_nodes(client: &Client, names: &[String]) -> Result<Vec<Node>> {
    let mut nodes = snapshot::list_all::<Node>(client).await?.items;
    for name in names {
        let exists = nodes.iter().any(|node| node.name_any() == *name);
        ensure!(exists, "there is no node {name}");
    }
    nodes.retain(|node| names.is_empty() || names.contains(&node.name_any()));
    Ok(nodes)
}

async fn probe_gpu_nodes(
    client: &Client,
    state: &ClusterState,
    driver_pods: &DriverPods<'_>,
    options: &Options,
) -> Vec<Check> {
    let gpu_nodes = driver_pods.iter().filter_map(|(name, driver)| {
        let node = state.node(name)?;
        let has_gpus = node.real_gpus().next().is_some();
        has_gpus.then_some((node, *driver))
    });
    let probes = stream::iter(gpu_nodes).map(async |(node, driver)| {
        let check = if options.no_probe {
            Check::skipped("CDI", "--no-probe")
        } else {
            probe::run(client, state.cluster(), node, driver).await
        };
        check.on_node(&node.name)
    });
    probes.buffered(CONCURRENT_PROBES).collect().await
}
