//! This module is the commands `cordon` and `uncordon`.
//!
//! A cordon is an annotation of the Node, so it outlasts the driver and a reboot. The node's driver
//! turns it into a device taint, or withdraws the device where the cluster has no such taints.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_api::names::CORDON_ANNOTATION_PREFIX;

use crate::{
    connect::Connection,
    output, snapshot,
    target::{self, Target},
};

const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// A node, and a device's name or a GPU's index or UUID
    #[arg(required = true, value_name = "NODE/DEVICE")]
    pub targets: Vec<Target>,
    /// Change nothing. With server, the API server still checks each request
    #[arg(long, value_enum, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "none", default_missing_value = "client")]
    pub dry_run: DryRun,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DryRun {
    None,
    Client,
    Server,
}

impl DryRun {
    /// Prints one line of progress.
    pub fn report(self, line: &str) -> Result<()> {
        let suffix = match self {
            Self::None => "",
            Self::Client => " (dry run)",
            Self::Server => " (server dry run)",
        };
        output::write(&format!("{}{suffix}\n", output::printable(line)))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Cordon,
    Uncordon,
}

pub async fn run(connection: &Connection, options: Options, action: Action) -> Result<ExitCode> {
    let client = connection.client().await?;
    let targets = target::resolve(&client, &options.targets).await?;
    apply(&client, &targets, action, options.dry_run).await?;
    Ok(ExitCode::SUCCESS)
}

/// Returns once the scheduler can see the change.
pub async fn apply(
    client: &Client,
    targets: &[Target],
    action: Action,
    dry_run: DryRun,
) -> Result<()> {
    if dry_run != DryRun::Client {
        for target in targets {
            annotate(client, target, action, dry_run)
                .await
                .with_context(|| format!("annotating node {}", target.node))?;
        }
    }
    for target in targets {
        if dry_run == DryRun::None {
            wait_until_published(client, target, action).await?;
        }
        dry_run.report(&match action {
            Action::Cordon => format!("{target} cordoned"),
            Action::Uncordon => format!("{target} uncordoned"),
        })?;
    }
    Ok(())
}

async fn annotate(client: &Client, target: &Target, action: Action, dry_run: DryRun) -> Result<()> {
    let key = format!("{CORDON_ANNOTATION_PREFIX}{}", target.device);
    let value = (action == Action::Cordon).then_some("true");
    let patch = Patch::Merge(json!({"metadata": {"annotations": {key: value}}}));
    let params = PatchParams {
        dry_run: dry_run == DryRun::Server,
        ..PatchParams::default()
    };
    Api::<Node>::all(client.clone())
        .patch(&target.node, &params, &patch)
        .await?;
    Ok(())
}

async fn wait_until_published(client: &Client, target: &Target, action: Action) -> Result<()> {
    let deadline = Instant::now() + PUBLISH_TIMEOUT;
    loop {
        let node = snapshot::published_devices(client, &target.node).await?;
        let is_cordoned = node
            .out_of_service()
            .any(|(name, why)| name == target.device && why.cordoned);
        let is_withdrawn = node
            .withdrawn_devices()
            .any(|(name, _)| name == target.device);
        let has_gone = node.gpu(&target.device).is_none() && !is_withdrawn;
        if has_gone || is_cordoned == (action == Action::Cordon) {
            return Ok(());
        }
        ensure!(
            Instant::now() < deadline,
            "the change to {target} is saved, but the node's driver has not published it within \
             {PUBLISH_TIMEOUT:?}; run kubectl tranche doctor"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
