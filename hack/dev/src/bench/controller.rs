//! The controller's decisions on a large cluster, in process, and its webhook in its pod.

use std::{path::Path, sync::Arc, time::Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    ByteString,
    api::{core::v1::Pod, resource::v1::ResourceClaim},
};
use serde_json::{Value, from_value, json};
use tranche_api::{cards, names::NVIDIA_GPU};
use tranche_controller::{
    explain::explain,
    place::{Arrival, Planner, Strategy},
    world::{Key, Reach, World},
};
use tranche_tests::{Cluster, manifest::*, text};

use super::report::{Report, percentile, resident_mib, timed};
use crate::hollow::{self, Machine};

const CLAIMS_PER_NODE: usize = 20;
const SIZES: [&str; 8] = [
    "512Mi", "1Gi", "1500Mi", "2Gi", "2500Mi", "3Gi", "3500Mi", "4Gi",
];

/// Adds a pod and its claim, in one of 32 shapes. `place` is a node and a GPU.
fn add(
    world: &mut World,
    rng: &mut fastrand::Rng,
    memory: &str,
    place: Option<(&str, &str)>,
) -> Result<Key> {
    let name = format!("a-workload-of-some-team-{:010x}", world.pods.len());
    let metadata = json!({"metadata": {"namespace": "default", "uid": cards::made_up_uuid(&name)}});
    let status = place.map_or(json!({}), |(node, gpu)| allocation(node, gpu, memory, 0));
    world.apply(&from_value::<ResourceClaim>(with(
        with(claim(&name, one(share(memory, 0))), status),
        metadata.clone(),
    ))?);
    let state = json!({
        "spec": {"nodeName": place.map(|(node, _)| node), "containers": {"0": {"resources": {"requests": {"cpu": rng.u8(1..5).to_string()}}}}},
        "status": {"phase": if place.is_some() { "Running" } else { "Pending" }},
    });
    let pod: Pod = from_value(with(
        with(pod_using(&name, "", "resourceClaimName", &name), state),
        metadata,
    ))?;
    world.apply(&pod);
    Ok(Key::of(&pod))
}

fn decisions(report: &mut Report, nodes: usize) -> Result<()> {
    let (mut rng, mut world, mut planner) = (
        fastrand::Rng::with_seed(1),
        hollow::world(&[])?,
        Planner::default(),
    );
    let demand = |world: &World, key: &Key| Arc::clone(&world.claims[key].demand);
    for n in 0..nodes {
        let machine = Machine::roomy(
            format!("node-{n}"),
            &cards::parse_list(["t4:8", "l4:8", "a10g:8"][n % 3])?,
        );
        machine.enter(&mut world)?;
        for at in 0..CLAIMS_PER_NODE {
            let size = SIZES[rng.usize(..SIZES.len())];
            let key = add(
                &mut world,
                &mut rng,
                size,
                Some((&machine.name, &machine.offers[at % 8].name)),
            )?;
            planner.learn(&[&demand(&world, &key)], world.pods[&key].resources);
        }
    }
    let (mut placements, mut explanations, mut passes) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..4000 {
        let size = SIZES[rng.usize(..SIZES.len())];
        let key = add(&mut world, &mut rng, size, None)?;
        let (demand, resources) = (demand(&world, &key), world.pods[&key].resources);
        let (took, advice) = timed(|| {
            planner.learn(&[&demand], resources);
            planner.advise(
                &world,
                &Arrival {
                    demands: vec![&demand],
                    resources,
                    reach: &Reach::default(),
                    strategy: Strategy::Pack,
                },
            )
        });
        world.set_advice(&key, Some(advice.context("a pod got no advice")?));
        placements.push(took);
    }
    for n in 0..500 {
        let key = add(&mut world, &mut rng, &format!("{}Mi", 22_000 + n), None)?;
        let (took, explanation) = timed(|| explain(&world, &key, &world.pods[&key]));
        explanation.context("a pod got no explanation")?;
        explanations.push(took);
        passes.push(
            timed(|| {
                std::hint::black_box(
                    world
                        .nodes()
                        .iter()
                        .flat_map(|node| node.real_gpus())
                        .map(|gpu| gpu.free(gpu.booked))
                        .max_by_key(|free| free.0[0]),
                )
            })
            .0,
        );
    }
    for (name, times) in [("placement", placements), ("explanation", explanations)] {
        for percent in [50, 99, 100] {
            report
                .add(
                    format!("{nodes} nodes: {name}, p{percent}"),
                    percentile(&times, percent),
                    "ms",
                )
                .floor(percentile(&passes, percent), "one pass over the GPUs");
        }
    }
    report.add(
        format!("{nodes} nodes: memory"),
        resident_mib(Path::new("/proc/self"))?,
        "MiB",
    );
    Ok(())
}

/// What the API server sends to a webhook when a user creates `object`.
fn admission_review(object: &Value) -> Value {
    let api_version = text(&object["apiVersion"]);
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let kind = text(&object["kind"]);
    let resource = format!("{}s", kind.to_lowercase());
    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "u",
            "kind": {"group": group, "version": version, "kind": kind},
            "resource": {"group": group, "version": version, "resource": resource},
            "name": object["metadata"]["name"],
            "namespace": "default",
            "operation": "CREATE",
            "userInfo": {"username": "bench"},
            "dryRun": false,
            "object": object,
        },
    })
}

fn webhook(report: &mut Report) -> Result<()> {
    let c = Cluster::up(&[]);
    c.wait_settled();
    let bundle = c
        .run(&[
            "kubectl",
            "get",
            "mutatingwebhookconfiguration/tranche",
            "-o=jsonpath={.webhooks[0].clientConfig.caBundle}",
        ])
        .ok();
    let mut config = kube::Config::new(
        format!(
            "https://{}:9443",
            text(&c.own_pods("controller")[0]["status"]["podIP"])
        )
        .parse()?,
    );
    let pem = String::from_utf8(from_value::<ByteString>(bundle.into())?.0)?;
    let der: ByteString = from_value(
        pem.lines()
            .filter(|line| !line.starts_with('-'))
            .collect::<String>()
            .into(),
    )?;
    (config.root_cert, config.tls_server_name) = (
        Some(vec![der.0]),
        Some("tranche-controller.tranche-system.svc".into()),
    );
    let client = c.inside(async { kube::Client::try_from(config) })?;
    let times = |path: &'static str, object: Value| {
        let (client, body) = (client.clone(), admission_review(&object).to_string());
        c.inside(async move {
            let mut times = Vec::new();
            for _ in 0..2000 {
                let request = http::Request::post(path)
                    .header("content-type", "application/json")
                    .body(body.clone().into_bytes())?;
                let started = Instant::now();
                ensure!(
                    client
                        .request_text(request)
                        .await?
                        .contains("\"allowed\":true"),
                    "{path} refused"
                );
                times.push(started.elapsed());
            }
            Ok(times)
        })
    };
    // A pod without a spec gives the webhook nothing to check.
    let empty = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "empty"}});
    let floor = percentile(&times("/validate", empty)?, 99);
    for (path, object) in [
        (
            "/translate",
            pod("p", IDLE, json!({"limits": {NVIDIA_GPU: "500m"}})),
        ),
        ("/validate", claim("c", one(share("3Gi", 25)))),
    ] {
        report
            .add(
                format!("webhook {path} over TLS, p99"),
                percentile(&times(path, object)?, 99),
                "ms",
            )
            .floor(floor, "an empty review");
    }
    Ok(())
}

pub fn run(report: &mut Report) -> Result<()> {
    decisions(report, 500)?;
    decisions(report, 5000)?;
    webhook(report)
}
