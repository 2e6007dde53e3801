//! `why`: what a pod waits for.

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde::Serialize;
use tranche_api::{text::clip, units::Capacity};
use tranche_controller::{
    eval::{Evaluator, Matcher},
    explain::{Standing, explain, standing},
    world::{Gpu, Key, Node, Pod, Reach, World},
};

use crate::{
    connect::Connection,
    output::{self, Colour, Format, Report, Style, cell, printable},
    snapshot::{self, Snapshot},
};

/// Without `-o wide`, only so many GPUs are listed, those with most free first.
const LISTED: usize = 16;

#[derive(Default, Serialize)]
struct Why {
    namespace: String,
    pod: String,
    waiting: bool,
    reason: String,
    message: String,
    remedy: Option<String>,
    gpus: Vec<Verdict>,
}

#[derive(Serialize)]
struct Verdict {
    request: String,
    node: String,
    gpu: String,
    free: Capacity,
    fits: bool,
    verdict: String,
}

fn verdict(
    evaluator: &Evaluator,
    matcher: &Matcher,
    node: &Node,
    gpu: &Gpu,
    reach: &Reach,
) -> Result<(), String> {
    if !node.is_within(reach) {
        return Err("the node is ruled out by nodeSelector, affinity or a taint".into());
    }
    Err(match standing(evaluator, matcher, gpu) {
        Standing::Rejected(at) if at < matcher.class_selectors => {
            format!("not in class {}", matcher.alternative.class)
        }
        Standing::Rejected(at) => format!("fails {}", clip(matcher.source(at), 100)),
        Standing::Undecided => "a selector cannot be evaluated".into(),
        Standing::TooSmall => format!("too small: it has {} in all", gpu.model.total.memory()),
        Standing::Tainted(taint, _) => format!("tainted {}={}", taint.key, taint.value),
        Standing::Open(needed, free) if needed.fits_in(free) => return Ok(()),
        Standing::Open(needed, free) => {
            let short = needed.rounded() - free.rounded();
            let parts = [
                (short.memory.0, format!("{} short", short.memory)),
                (
                    short.sm_percent,
                    format!("{}% of the SMs short", short.sm_percent),
                ),
                (short.shares, "at its tenant limit".into()),
            ];
            parts
                .into_iter()
                .filter(|(amount, _)| *amount > 0)
                .map(|(_, text)| text)
                .collect::<Vec<_>>()
                .join(", ")
        }
    })
}

fn verdicts(world: &World, key: &Key, pod: &Pod) -> Vec<Verdict> {
    let (wants, mut all) = (world.wants(key, pod), Vec::new());
    let (Some(waiting), Ok(evaluator)) = (
        &pod.waiting,
        Evaluator::new(
            world,
            wants.open.iter().map(|(demand, _)| &***demand).collect(),
        ),
    ) else {
        return all;
    };
    for need in &evaluator.needs {
        for (node, gpu) in world
            .nodes()
            .iter()
            .flat_map(|node| node.real_gpus().map(move |gpu| (node, gpu)))
        {
            // Of a request's alternatives, the one that comes nearest speaks for the GPU.
            let nearest = need.matchers.iter().min_by_key(|matcher| {
                match standing(&evaluator, matcher, gpu) {
                    Standing::Open(needed, free) => u8::from(!needed.fits_in(free)),
                    Standing::Rejected(_) => 3,
                    _ => 2,
                }
            });
            all.extend(nearest.map(|matcher| {
                let found = verdict(&evaluator, matcher, node, gpu, &waiting.reach);
                let (request, node, free) = (
                    matcher.alternative.name.clone(),
                    node.name.to_string(),
                    gpu.free(gpu.booked).rounded(),
                );
                Verdict {
                    request,
                    node,
                    gpu: gpu.card.name.clone(),
                    free,
                    fits: found.is_ok(),
                    verdict: found.err().unwrap_or("has room".into()),
                }
            }));
        }
    }
    all.sort_by(|a, b| (b.fits, b.free.memory, &a.node).cmp(&(a.fits, a.free.memory, &b.node)));
    all
}

/// The controller's latest warning, or else anyone's.
async fn last_warning(client: &Client, pod: &core::Pod) -> Result<Option<(String, String)>> {
    let about = ListParams::default().fields(&format!(
        "type=Warning,involvedObject.uid={}",
        pod.uid().unwrap_or_default()
    ));
    let events = snapshot::list(
        Api::<core::Event>::default_namespaced(client.clone()),
        about,
    )
    .await?
    .unwrap_or_default();
    let unbound = pod
        .spec
        .as_ref()
        .is_none_or(|spec| spec.node_name.is_none());
    let ours =
        |event: &core::Event| event.reporting_component.as_deref() == Some("tranche-controller");
    let latest = events
        .into_iter()
        .max_by_key(|event| (unbound && ours(event), event.last_timestamp.clone()));
    Ok(latest.and_then(|event| event.reason.zip(event.message)))
}

async fn find_out(client: &Client, name: &str) -> Result<Why> {
    let object = Api::<core::Pod>::default_namespaced(client.clone())
        .get(name)
        .await?;
    let Snapshot {
        mut world,
        complete,
        ..
    } = Snapshot::take(client).await?;
    world.apply(&object);
    let (key, status) = (Key::of(&object), object.status.clone().unwrap_or_default());
    let say = |reason: &str, message: String| Why {
        namespace: key.namespace().into(),
        pod: name.into(),
        waiting: true,
        reason: reason.into(),
        message,
        ..Why::default()
    };
    let phase = status.phase.unwrap_or_default();
    let Some(pod) = world.pods.get(&key).filter(|_| phase == "Pending") else {
        return Ok(Why {
            waiting: false,
            ..say(&phase, format!("it is {phase}"))
        });
    };
    let gpus = if complete && pod.node.is_none() {
        verdicts(&world, &key, pod)
    } else {
        Vec::new()
    };
    if let Some(found) = explain(&world, &key, pod).filter(|_| complete) {
        return Ok(Why {
            remedy: Some(found.remedy),
            gpus,
            ..say(found.reason.as_str(), found.message)
        });
    }
    if let Some(missing) = world.wants(&key, pod).missing.first().filter(|_| complete) {
        return Ok(Why {
            remedy: Some("create it".into()),
            ..say(
                "NoSuchClaim",
                format!("there is no claim or template {missing} in its namespace"),
            )
        });
    }
    if let Some(refusal) = pod.claims.iter().find_map(|claim| {
        world
            .claims
            .get(&key.sibling(claim.claim.as_ref()?))?
            .refusal
            .as_ref()
    }) {
        return Ok(Why {
            remedy: Some("recreate the pod".into()),
            ..say("GpuOverbooked", refusal.to_string())
        });
    }
    let unscheduled = status
        .conditions
        .into_iter()
        .flatten()
        .find(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
    let scheduler = unscheduled.and_then(|condition| condition.reason.zip(condition.message));
    let told = match scheduler {
        Some(said) if complete => Some(said),
        other => last_warning(client, &object).await?.or(other),
    };
    let (reason, message) = told.unwrap_or((
        "Starting".into(),
        "nothing is known to be in its way".into(),
    ));
    Ok(Why {
        gpus,
        ..say(&reason, message)
    })
}

impl Report for Why {
    fn text(&self, style: Style) -> String {
        let state = if self.waiting {
            format!("waits ({})", self.reason)
        } else {
            "does not wait".into()
        };
        let mut text = format!(
            "{}/{} {state}: {}\n",
            self.namespace,
            self.pod,
            printable(&self.message)
        );
        let listed = if style.wide {
            self.gpus.len()
        } else {
            self.gpus.len().min(LISTED)
        };
        let row = |v: &Verdict| {
            let verdict =
                cell(&v.verdict).coloured(if v.fits { Colour::Green } else { Colour::Red });
            vec![
                cell(format!("{}/{}", v.node, v.gpu)),
                cell(&v.request),
                cell(v.free.memory),
                cell(format!("{}%", v.free.sm_percent)),
                verdict,
            ]
        };
        if listed > 0 {
            text += &format!(
                "\n{}",
                style.table(
                    &["GPU", "REQUEST", "FREE MEMORY", "FREE SMS", "VERDICT"],
                    self.gpus[..listed].iter().map(row).collect()
                )
            );
        }
        text.extend(
            (listed < self.gpus.len())
                .then(|| format!("and {} more; -o wide lists all\n", self.gpus.len() - listed)),
        );
        text.extend(
            self.remedy
                .iter()
                .map(|remedy| format!("\nTo make it fit: {}\n", printable(remedy))),
        );
        text
    }
}

pub async fn run(connection: &Connection, pod: &str, format: Option<Format>) -> Result<bool> {
    let name = ["pod/", "pods/", "po/"]
        .iter()
        .find_map(|kind| pod.strip_prefix(kind))
        .unwrap_or(pod);
    anyhow::ensure!(
        !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ".-".contains(c)),
        "{pod:?} is not the name of a pod; give its namespace with -n"
    );
    let why = find_out(&connection.client().await?, name).await?;
    output::write(&why.render(format)?).map(|()| !why.waiting)
}
