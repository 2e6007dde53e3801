//! `top`: every GPU, with what is booked and used of it.

use std::{collections::BTreeMap, io::IsTerminal, time::Duration};

use anyhow::Result;
use serde::Serialize;
use tranche_api::{
    names::UNHEALTHY_TAINT,
    status::{NodeStatus, Usage},
    units::{Bytes, Capacity},
};
use tranche_controller::world::{self, Attribute, Key, World};

use crate::{
    connect::{Connection, describe},
    output::{self, Cell, Colour, Format, Report, Style, cell},
    snapshot::{self, Snapshot},
};

const BAR: u64 = 12;
const REFRESH: Duration = Duration::from_secs(2);
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Show it again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

#[derive(Serialize)]
struct Top {
    /// False where the user may not read all bookings.
    complete: bool,
    gpus: Vec<Gpu>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Gpu {
    node: String,
    name: String,
    uuid: String,
    product_name: String,
    sharing: String,
    simulated: bool,
    health: String,
    capacity: Option<Capacity>,
    booked: Capacity,
    used: Usage,
    tenants: Vec<Tenant>,
}

#[derive(Serialize)]
struct Tenant {
    namespace: String,
    claim: String,
    pods: Vec<String>,
    booked: Capacity,
    used: Usage,
}

fn published(node: &str, gpu: &world::Gpu) -> Gpu {
    let taint = gpu.card.taints.first().map(|taint| {
        if taint.key == UNHEALTHY_TAINT {
            taint.value.clone()
        } else {
            "tainted".into()
        }
    });
    let mig = gpu.model.text("profile");
    Gpu {
        node: node.into(),
        name: gpu.card.name.clone(),
        uuid: if let Some(Attribute::Text(uuid)) = gpu.attribute("uuid") {
            uuid.to_string()
        } else {
            String::new()
        },
        product_name: format!("{} {mig}", gpu.model.text("productName"))
            .trim()
            .into(),
        sharing: if mig.is_empty() {
            gpu.model.text("sharing")
        } else {
            "mig"
        }
        .into(),
        simulated: gpu.attribute("simulated") == Some(&Attribute::Bool(true)),
        health: taint.unwrap_or_else(|| {
            if gpu.is_overbooked() {
                "overbooked"
            } else {
                "ok"
            }
            .into()
        }),
        capacity: Some(gpu.model.total.rounded()),
        ..Gpu::default()
    }
}

/// With a namespace, only its tenants are listed, and the totals still count all.
fn survey(
    world: &World,
    statuses: &BTreeMap<&str, Result<NodeStatus>>,
    namespace: Option<&str>,
) -> Vec<Gpu> {
    let mut gpus: Vec<Gpu> = Vec::new();
    for node in world.nodes() {
        gpus.extend(node.real_gpus().map(|gpu| published(&node.name, gpu)));
        let withdrawn = node
            .withdrawn
            .iter()
            .flat_map(|list| list.split(','))
            .filter_map(|entry| entry.split_once('='));
        gpus.extend(withdrawn.map(|(name, fault)| Gpu {
            node: node.name.to_string(),
            name: name.into(),
            health: fault.into(),
            ..Gpu::default()
        }));
    }
    let mut places: BTreeMap<(String, String), usize> = gpus
        .iter()
        .enumerate()
        .map(|(at, gpu)| ((gpu.node.clone(), gpu.name.clone()), at))
        .collect();
    let mut users: BTreeMap<Key, Vec<String>> = BTreeMap::new();
    for (key, pod) in &world.pods {
        for name in pod
            .claims
            .iter()
            .filter_map(|reference| reference.claim.as_ref())
        {
            users
                .entry(key.sibling(name))
                .or_default()
                .push(key.name().into());
        }
    }
    let reported = |gpu: &Gpu| {
        statuses
            .get(gpu.node.as_str())?
            .as_ref()
            .ok()?
            .devices
            .iter()
            .find(|device| device.offer.name == gpu.name)
    };
    for (key, claim) in &world.claims {
        for booking in claim.bookings.iter().flatten() {
            let (node, name) = (booking.node.to_string(), booking.device.to_string());
            let at = *places
                .entry((node.clone(), name.clone()))
                .or_insert_with(|| {
                    gpus.push(Gpu {
                        node,
                        name,
                        health: "unknown".into(),
                        ..Gpu::default()
                    });
                    gpus.len() - 1
                });
            let gpu = &mut gpus[at];
            let share = booking.used.amounts.rounded();
            let booked = gpu.capacity.filter(|total| {
                booking.used.whole > 0 || (share.memory == total.memory && share.sm_percent == 0)
            });
            let booked = booked.map_or(share, |total| Capacity { shares: 1, ..total });
            gpu.booked = gpu.booked + booked;
            let used = reported(gpu)
                .and_then(|device| device.claims.iter().find(|usage| usage.uid == *claim.uid))
                .map(|usage| usage.used);
            match gpu
                .tenants
                .last_mut()
                .filter(|last| last.namespace == key.namespace() && last.claim == key.name())
            {
                Some(same) => same.booked = same.booked + booked,
                None if namespace.is_some_and(|only| only != key.namespace()) => {}
                None => {
                    let pods = users.get(key).cloned().unwrap_or_default();
                    gpu.tenants.push(Tenant {
                        namespace: key.namespace().into(),
                        claim: key.name().into(),
                        pods,
                        booked,
                        used: used.unwrap_or_default(),
                    });
                }
            }
        }
    }
    for gpu in &mut gpus {
        gpu.used = reported(gpu).map(|device| device.used).unwrap_or_default();
    }
    gpus.sort_by(|a, b| a.node.cmp(&b.node));
    gpus
}

/// Used, then booked but unused, then free.
fn bar(used: u64, booked: u64, total: u64) -> Cell {
    if total == 0 {
        return Cell::default();
    }
    let cells = |amount: u64| {
        ((amount as f64 / total as f64 * BAR as f64).round() as u64).clamp(amount.min(1), BAR)
    };
    let text: String = (0..BAR)
        .map(|at| {
            if at < cells(used) {
                '█'
            } else if at < cells(booked) {
                '▒'
            } else {
                '·'
            }
        })
        .collect();
    cell(text).coloured(if booked > total {
        Colour::Red
    } else if booked > total / 10 * 8 {
        Colour::Yellow
    } else {
        Colour::Green
    })
}

fn amounts(used: Usage, booked: Capacity, total: Option<Capacity>, with_total: bool) -> [Cell; 4] {
    let (whole, unknown) = (total.unwrap_or_default(), || "-".to_owned());
    let of = total
        .filter(|_| with_total)
        .map(|total| format!(" of {}", brief(total.memory)))
        .unwrap_or_default();
    [
        bar(
            used.memory_bytes.unwrap_or_default().0,
            booked.memory.0,
            whole.memory.0,
        ),
        cell(format!(
            "{} / {}{of}",
            used.memory_bytes.map_or_else(unknown, brief),
            brief(booked.memory)
        )),
        bar(
            used.sm_percent.unwrap_or(0).into(),
            booked.sm_percent,
            whole.sm_percent,
        ),
        cell(format!(
            "{} / {}%",
            used.sm_percent
                .map_or_else(unknown, |percent| format!("{percent}%")),
            booked.sm_percent
        )),
    ]
}

fn brief(bytes: Bytes) -> String {
    if bytes < Bytes::gib(1) {
        format!("{}Mi", bytes.ceil_mib())
    } else {
        format!("{:.1}Gi", bytes.0 as f64 / Bytes::gib(1).0 as f64).replace(".0", "")
    }
}

impl Report for Top {
    fn text(&self, style: Style) -> String {
        if self.gpus.is_empty() {
            return if self.complete {
                "No GPUs are published. Run: kubectl tranche doctor\n"
            } else {
                "No claim of yours holds a GPU.\n"
            }
            .into();
        }
        let mut rows = Vec::new();
        for gpu in &self.gpus {
            let name = cell(format!("{}/{}", gpu.node, gpu.name)).coloured(Colour::Bold);
            let model = cell(format!(
                "{}{}",
                gpu.product_name,
                if gpu.simulated { " (sim)" } else { "" }
            ));
            let health = cell(&gpu.health).coloured(if gpu.health == "ok" {
                Colour::Green
            } else {
                Colour::Red
            });
            let tenants = cell(format!(
                "{} / {}",
                gpu.booked.shares,
                gpu.capacity
                    .map_or("-".into(), |total| total.shares.to_string())
            ));
            rows.push(
                [
                    &[name][..],
                    &amounts(gpu.used, gpu.booked, gpu.capacity, true),
                    &[model, cell(&gpu.sharing), health, tenants, cell(&gpu.uuid)],
                ]
                .concat(),
            );
            for tenant in &gpu.tenants {
                let who = match &tenant.pods[..] {
                    [] => format!("{} (no pod)", tenant.claim),
                    [one] => one.clone(),
                    [first, more @ ..] => format!("{first} +{}", more.len()),
                };
                let own = amounts(tenant.used, tenant.booked, gpu.capacity, false);
                rows.push(
                    [
                        &[cell(format!("  {}/{who}", tenant.namespace))][..],
                        &own,
                        &vec![Cell::default(); 4],
                        &[cell(&tenant.claim)],
                    ]
                    .concat(),
                );
            }
        }
        let header = [
            "GPU AND TENANTS",
            "MEMORY",
            "USED / BOOKED",
            "SMS",
            "USED / BOOKED",
            "MODEL",
            "SHARING",
            "HEALTH",
            "SHARES",
            "UUID OR CLAIM",
        ];
        style.table(&header[..if style.wide { 10 } else { 8 }], rows)
    }
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<bool> {
    let (client, mut last) = (connection.client().await?, None);
    let structured = matches!(format, Some(Format::Json | Format::Yaml));
    loop {
        let snapshot = match Snapshot::take(&client).await {
            Err(error) if last.is_some() => {
                eprintln!("warning: {}", describe(&error));
                tokio::time::sleep(REFRESH).await;
                continue;
            }
            snapshot => snapshot?,
        };
        let with_gpus = snapshot.drivers().into_iter().filter(|(node, _)| {
            snapshot
                .world
                .node(node)
                .is_some_and(|node| !node.gpus.is_empty())
        });
        let statuses = snapshot::statuses(&client, with_gpus).await;
        let text = Top {
            complete: snapshot.complete,
            gpus: survey(&snapshot.world, &statuses, connection.namespace.as_deref()),
        }
        .render(format)?;
        if last.as_ref() != Some(&text) {
            let before = match format {
                _ if options.watch && !structured && std::io::stdout().is_terminal() => CLEAR,
                Some(Format::Yaml) if last.is_some() => "---\n",
                _ if last.is_some() => "\n",
                _ => "",
            };
            output::write(&format!("{before}{text}"))?;
            if !snapshot.complete {
                eprintln!(
                    "note: you may not read the whole cluster, so only namespace {} is counted",
                    client.default_namespace()
                );
            }
            if let Some((node, error)) = statuses
                .iter()
                .find_map(|(node, status)| Some((node, status.as_ref().err()?)))
            {
                eprintln!("note: no usage from {node}: {}", describe(error));
            }
        }
        if !options.watch {
            return Ok(true);
        }
        last = Some(text);
        tokio::time::sleep(REFRESH).await;
    }
}
