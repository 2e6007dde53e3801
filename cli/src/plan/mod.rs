//! `plan`: where workloads would land.

mod manifests;
mod rehearsal;
mod workloads;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kube::Client;
use serde::Serialize;
use tranche_api::{
    cards,
    cluster::Cluster,
    names::{EXCLUSIVE_CLASS, MIG_CLASS, SHARED_CLASS},
    text::plural,
};
use tranche_controller::{
    place::Strategy,
    translate::{Settings, TimesliceClaims},
    world::{Class, World},
};

use self::rehearsal::{Placement, Rehearsal};
use crate::{
    connect::Connection,
    output::{self, Colour, Format, Report, Style, cell, printable},
    snapshot::{self, Snapshot},
};

#[derive(clap::Args)]
pub struct Options {
    /// A file or a directory of manifests, or - for standard input; repeat it for more
    #[arg(short, long, required = true)]
    filename: Vec<PathBuf>,
    /// Add nodes with these GPUs, such as t4:8, until everything fits
    #[arg(long, value_name = "MODEL:COUNT")]
    add_node: Option<String>,
    /// Start from no nodes at all, and contact no cluster
    #[arg(long, requires = "add_node")]
    offline: bool,
    /// The chart value placement, instead of the installed one
    #[arg(long, value_enum)]
    placement: Option<Strategy>,
    /// The chart value translate.replicas, instead of the installed one
    #[arg(long, value_name = "N")]
    replicas_per_gpu: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    placed: usize,
    waiting: usize,
    nodes_to_add: usize,
    node_kind: Option<String>,
    pods: Vec<Placement>,
}

impl Report for Plan {
    fn text(&self, style: Style) -> String {
        if self.pods.is_empty() {
            return "Nothing in these manifests asks Tranche for a GPU. For a whole number of \
                    nvidia.com/gpu, see --replicas-per-gpu.\n"
                .into();
        }
        let mut groups: Vec<(&Placement, usize)> = Vec::new();
        for pod in &self.pods {
            let same = |other: &Placement| {
                (
                    &other.namespace,
                    &other.kind,
                    &other.name,
                    &other.node,
                    &other.gpus,
                ) == (&pod.namespace, &pod.kind, &pod.name, &pod.node, &pod.gpus)
            };
            match groups
                .iter_mut()
                .rev()
                .find(|(other, _)| !style.wide && same(other))
            {
                Some((_, count)) => *count += 1,
                None => groups.push((pod, 1)),
            }
        }
        let row = |(pod, count): &(&Placement, usize)| {
            let node = pod
                .node
                .as_ref()
                .map_or(cell("waits").coloured(Colour::Red), cell);
            let workload = cell(format!("{}/{}", pod.kind.to_lowercase(), pod.name));
            vec![
                cell(&pod.namespace),
                workload,
                cell(if style.wide { pod.replica } else { *count }),
                node,
                cell(pod.message.clone().unwrap_or_else(|| pod.gpus.join(","))),
            ]
        };
        let table = style.table(
            &[
                "NAMESPACE",
                "WORKLOAD",
                if style.wide { "REPLICA" } else { "PODS" },
                "NODE",
                "GPUS",
            ],
            groups.iter().map(row).collect(),
        );
        let ending = match &self.node_kind {
            Some(kind) => format!(
                ", with {} of {}.",
                plural(self.nodes_to_add, "more node"),
                printable(kind)
            ),
            None if self.waiting > 0 => {
                ". --add-node MODEL:COUNT tells how many more nodes the rest need.".into()
            }
            None => ".".into(),
        };
        format!(
            "{table}\n{} of {} would run{ending}\n",
            self.placed,
            plural(self.pods.len(), "pod")
        )
    }
}

/// The installed controller's command line.
async fn installed_flags(client: &Client) -> Result<Vec<String>> {
    let command = snapshot::controller(client)
        .await?
        .and_then(|found| found.spec?.template.spec?.containers.pop()?.command);
    Ok(command.unwrap_or_default())
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<bool> {
    let spare = options
        .add_node
        .as_deref()
        .map(cards::parse_list)
        .transpose()?
        .unwrap_or_default();
    let objects = options
        .filename
        .iter()
        .map(|path| manifests::read(path))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let client = if options.offline {
        None
    } else {
        connection.try_client().await?
    };
    let (mut snapshot, flags) = match &client {
        Some(client) => {
            let snapshot = Snapshot::take(client)
                .await
                .context("reading the cluster, which --offline does without")?;
            ensure!(
                snapshot.complete,
                "you may not read all nodes, pods and claims, so what is free is not known; use \
                 --offline --add-node MODEL:COUNT"
            );
            (snapshot, installed_flags(client).await?)
        }
        None => {
            ensure!(
                !spare.is_empty(),
                "no cluster is configured; say what nodes to plan for, as in --add-node t4:8"
            );
            (
                Snapshot {
                    world: World::new(Cluster::CURRENT),
                    pods: Vec::new(),
                    claims: Vec::new(),
                    complete: true,
                },
                Vec::new(),
            )
        }
    };
    for name in [SHARED_CLASS, EXCLUSIVE_CLASS, MIG_CLASS] {
        Class::builtin(name)
            .map(|class| snapshot.world.classes.entry(name.into()).or_insert(class));
    }
    let flag = |name: &str| flags.iter().find_map(|flag| flag.strip_prefix(name));
    let number = |name| flag(name).and_then(|text| text.parse().ok());
    let settings = Settings {
        replicas: options
            .replicas_per_gpu
            .or(number("--replicas-per-gpu="))
            .unwrap_or(0),
        max_devices: number("--max-devices=").unwrap_or(8),
    };
    let policy = flag("--forbid-timeslice-claims")
        .map_or(TimesliceClaims::Allowed, |_| TimesliceClaims::Forbidden);
    let strategy = options
        .placement
        .or(flag("--placement=").and_then(|text| text.parse().ok()))
        .unwrap_or(Strategy::Pack);
    let namespace = connection
        .namespace
        .as_deref()
        .or(client.as_ref().map(Client::default_namespace))
        .unwrap_or("default");

    let workloads = workloads::load(&mut snapshot.world, &objects, namespace, settings, policy)?;
    workloads::forget_present(&mut snapshot, &workloads);
    let (mut rehearsal, mut pods) = (Rehearsal::new(snapshot.world, strategy, spare)?, Vec::new());
    for workload in &workloads {
        pods.extend(rehearsal.place(workload)?);
    }
    let placed = pods.iter().filter(|pod| pod.node.is_some()).count();
    let plan = Plan {
        placed,
        waiting: pods.len() - placed,
        nodes_to_add: rehearsal.added,
        node_kind: options.add_node,
        pods,
    };
    output::write(&plan.render(format)?).map(|()| plan.waiting == 0)
}
