//! `doctor`: what stands between this cluster and a shared GPU.

mod node;
mod probe;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde::Serialize;
use tranche_api::{
    cluster::OLDEST_MINOR,
    names::{CAPACITY_GATE, SHARED_CLASS},
};

use crate::{
    connect::{Connection, describe},
    output::{self, Colour, Format, Report, Style, cell, printable},
    snapshot::{self, Snapshot},
};

#[derive(clap::Args)]
pub struct Options {
    /// Check only this node; repeat it for more
    #[arg(long)]
    node: Vec<String>,
    /// Start no pod. Otherwise one takes 128Mi on each GPU node for a few seconds
    #[arg(long)]
    no_probe: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
struct Check {
    check: &'static str,
    node: Option<String>,
    outcome: Outcome,
    message: String,
    fix: Option<String>,
}

impl Check {
    fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self {
            check,
            node: None,
            outcome: Outcome::Ok,
            message: message.into(),
            fix: None,
        }
    }

    fn skipped(check: &'static str, message: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Skipped,
            ..Self::ok(check, message)
        }
    }

    fn failed(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Failed,
            fix: Some(fix.into()),
            ..Self::ok(check, message)
        }
    }

    fn warning(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Warning,
            ..Self::failed(check, message, fix)
        }
    }

    fn on(self, node: &str) -> Self {
        Self {
            node: Some(node.into()),
            ..self
        }
    }
}

#[derive(Serialize)]
struct Diagnosis {
    checks: Vec<Check>,
}

impl Report for Diagnosis {
    fn text(&self, style: Style) -> String {
        let row = |check: &Check| {
            let outcome = match check.outcome {
                Outcome::Ok => cell("ok").coloured(Colour::Green),
                Outcome::Warning => cell("warning").coloured(Colour::Yellow),
                Outcome::Failed => cell("FAILED").coloured(Colour::Red),
                Outcome::Skipped => cell("skipped"),
            };
            vec![
                outcome,
                cell(check.check),
                cell(check.node.as_deref().unwrap_or("-")),
                cell(&check.message),
            ]
        };
        let mut fixes: Vec<String> = self
            .checks
            .iter()
            .filter_map(|check| {
                Some(format!(
                    "\nFix for {}: {}\n",
                    check.check,
                    printable(check.fix.as_ref()?)
                ))
            })
            .collect();
        fixes.sort();
        fixes.dedup();
        style.table(
            &["RESULT", "CHECK", "NODE", "FOUND"],
            self.checks.iter().map(row).collect(),
        ) + &fixes.concat()
    }
}

async fn gate(client: &Client) -> Check {
    match tranche_controller::run::has_consumable_capacity(client).await {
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

async fn examine(client: &Client, options: &Options) -> Result<Vec<Check>> {
    let minor = snapshot::minor(client).await?;
    if minor < OLDEST_MINOR {
        return Ok(vec![Check::failed(
            "version",
            format!("Kubernetes 1.{minor}"),
            format!("upgrade to 1.{OLDEST_MINOR} or later"),
        )]);
    }
    let mut checks = vec![
        Check::ok("version", format!("Kubernetes 1.{minor}")),
        gate(client).await,
    ];
    let sharing = checks[1].outcome != Outcome::Failed;
    let snapshot = Snapshot::take(client).await?;
    if !snapshot.complete {
        checks.push(Check::skipped(
            "nodes",
            "you may not read all nodes and pods; ask an administrator to run this",
        ));
        return Ok(checks);
    }
    let mut nodes = snapshot::list(Api::<Node>::all(client.clone()), ListParams::default())
        .await?
        .unwrap_or_default();
    if let Some(unknown) = options
        .node
        .iter()
        .find(|name| nodes.iter().all(|node| node.name_any() != **name))
    {
        anyhow::bail!("there is no node {unknown}");
    }
    nodes.retain(|node| options.node.is_empty() || options.node.contains(&node.name_any()));
    if !snapshot.world.classes.contains_key(SHARED_CLASS) {
        checks.push(Check::warning(
            "install",
            "Tranche is not installed",
            "install the chart, then run this again",
        ));
        checks.extend(nodes.iter().flat_map(node::before_install));
        return Ok(checks);
    }
    checks.push(
        match snapshot::controller(client)
            .await?
            .and_then(|found| found.status?.ready_replicas)
        {
            Some(ready @ 1..) => Check::ok("controller", format!("{ready} ready")),
            _ => Check::failed(
                "controller",
                "no replica is ready; plain claims still work",
                "see the pods of the Deployment tranche-controller",
            ),
        },
    );
    let mut drivers = snapshot.drivers();
    drivers.retain(|name, _| nodes.iter().any(|node| node.name_any() == *name));
    let mut to_probe = Vec::new();
    for (name, status) in snapshot::statuses(client, drivers.clone().into_iter()).await {
        checks.extend(
            node::driver(&status)
                .into_iter()
                .map(|check| check.on(name)),
        );
        to_probe.extend(
            snapshot
                .world
                .node(name)
                .filter(|node| node.real_gpus().next().is_some())
                .map(|node| (node, drivers[name])),
        );
    }
    if snapshot.world.specimens().is_empty() {
        let fix = "install NVIDIA's driver on the GPU nodes, and check that the chart's \
                   nodeSelector and tolerations reach them";
        checks.push(Check::failed("GPUs", "no node publishes a GPU", fix));
    }
    let probes = stream::iter(to_probe).map(async |(node, driver)| {
        let check = if options.no_probe {
            Check::skipped("CDI", "--no-probe")
        } else {
            probe::run(client, node, driver, sharing).await
        };
        check.on(&node.name)
    });
    checks.extend(probes.buffered(16).collect::<Vec<_>>().await);
    checks.sort_by(|a, b| a.node.cmp(&b.node));
    Ok(checks)
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<bool> {
    let diagnosis = Diagnosis {
        checks: examine(&connection.client().await?, &options).await?,
    };
    output::write(&diagnosis.render(format)?).map(|()| {
        diagnosis
            .checks
            .iter()
            .all(|check| check.outcome != Outcome::Failed)
    })
}
