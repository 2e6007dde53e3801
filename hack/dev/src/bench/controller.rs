//! This benchmark times the controller. Its decisions about a large cluster are timed in this
//! process, and its webhook is timed over TLS in its pod.

use std::{
    hint::black_box,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use k8s_openapi::{
    ByteString,
    api::{core::v1::Pod, resource::v1::ResourceClaim},
};
use serde_json::{Value, from_value, json};
use tranche_api::{names::NVIDIA_GPU, products};
use tranche_scheduling::{
    explain::{NodeSet, explain},
    model::{GpuStrategy, NodeConstraints, Now, ObjectKey, Strategy},
    placement::{PendingPod, Planner},
    state::ClusterState,
};
use tranche_tests::{Cluster, manifest::*, text};

use super::queue;
use super::report::{Report, percentile, resident_mib, timed};
use crate::hollow::{self, HollowNode};

const CLAIMS_PER_NODE: usize = 20;
const NODE_GPUS: [&str; 3] = ["t4:8", "l4:8", "a10g:8"];
const SIZES: [&str; 8] = [
    "512Mi", "1Gi", "1500Mi", "2Gi", "2500Mi", "3Gi", "3500Mi", "4Gi",
];
const PLACEMENTS: usize = 4000;
const EXPLANATIONS: usize = 500;
const WEBHOOK_CALLS: usize = 2000;

pub fn run(report: &mut Report) -> Result<()> {
    time_decisions(report, 500)?;
    time_decisions(report, 5000)?;
    queue::run(report)?;
    time_webhook(report)
}

#[derive(Clone, Copy)]
struct Location<'a> {
    node: &'a str,
    gpu: &'a str,
}

/// A made-up cluster as the controller would see it.
struct Model {
    state: ClusterState,
    planner: Planner,
    rng: Rng,
}

impl Model {
    /// Each node has eight GPUs, and pods already run on them.
    fn with_nodes(count: usize) -> Result<Self> {
        let mut model = Self {
            state: hollow::cluster_state(&[])?,
            planner: Planner::new(true),
            rng: Rng::with_seed(1),
        };
        for number in 0..count {
            let cards = products::parse_list(NODE_GPUS[number % NODE_GPUS.len()])?;
            let node = HollowNode::large(format!("node-{number}"), &cards);
            node.add_to(&mut model.state)?;
            for gpu in node.devices.iter().cycle().take(CLAIMS_PER_NODE) {
                let location = Location {
                    node: &node.name,
                    gpu: &gpu.name,
                };
                let size = model.random_size();
                let key = model.add_pod(size, Some(location))?;
                let demand = &model.state.claims()[&key].spec;
                model
                    .planner
                    .learn(&[demand], model.state.pods()[&key].resources);
            }
        }
        let held = model.state.held_sizes();
        model
            .state
            .recent_sizes_mut()
            .observe(&held, Now::read_clocks().timestamp);
        Ok(model)
    }

    fn random_size(&mut self) -> &'static str {
        SIZES[self.rng.usize(..SIZES.len())]
    }

    /// Adds a pod that asks for one to four CPUs, and a claim of the same name. The pod is running
    /// if it has a location, and pending if not.
    fn add_pod(&mut self, memory: &str, location: Option<Location>) -> Result<ObjectKey> {
        let name = format!("a-workload-of-some-team-{:010x}", self.state.pods().count());
        let uid = products::made_up_uuid(&name);
        let metadata = json!({"metadata": {"namespace": "default", "uid": uid}});

        let mut claim = with(claim(&name, one(share(memory, 0))), metadata.clone());
        if let Some(Location { node, gpu }) = location {
            claim = with(claim, allocation(node, gpu, memory, 0));
        }
        self.state.apply(&from_value::<ResourceClaim>(claim)?);

        let cpus = self.rng.u8(1..5).to_string();
        let details = json!({
            "spec": {
                "nodeName": location.map(|location| location.node),
                "containers": {"0": {"resources": {"requests": {"cpu": cpus}}}},
            },
            "status": {"phase": if location.is_some() { "Running" } else { "Pending" }},
        });
        let pod = pod_using(&name, "", "resourceClaimName", &name);
        let pod: Pod = from_value(with(with(pod, details), metadata))?;
        self.state.apply(&pod);
        Ok(ObjectKey::of(&pod))
    }

    /// Times the choice of a node for one new pod.
    fn time_placement(&mut self) -> Result<Duration> {
        let size = self.random_size();
        let key = self.add_pod(size, None)?;
        let demand = Arc::clone(&self.state.claims()[&key].spec);
        let resources = self.state.pods()[&key].resources;
        let (took, nomination) = timed(|| {
            self.planner.learn(&[&demand], resources);
            let pod = PendingPod {
                specs: vec![&demand],
                resources,
                node_constraints: &NodeConstraints::default(),
                strategy: Strategy::Pack,
                gpu_strategy: Some(GpuStrategy::Auto),
                owner: None,
            };
            self.planner.nominate(&self.state, &pod)
        });
        let nomination = nomination.context("a pod got no nomination")?;
        self.state.set_nomination(&key, Some(nomination));
        Ok(took)
    }

    /// Times the explanation of why a new pod with this much memory has to wait.
    fn time_explanation(&mut self, memory: &str) -> Result<Duration> {
        let key = self.add_pod(memory, None)?;
        let (took, explanation) = timed(|| {
            let pod = self.state.unbound_pod(&key)?;
            explain(&self.state, &pod, &NodeSet::allowed_for(&self.state, &pod))
        });
        explanation.context("a pod got no explanation")?;
        Ok(took)
    }

    /// Times one look at each GPU, which is the least that a decision without caches has to do.
    fn time_pass_over_gpus(&self) -> Duration {
        let (took, _) = timed(|| {
            let gpus = self.state.nodes().iter().flat_map(|node| node.real_gpus());
            let free = gpus.map(|gpu| gpu.free(gpu.allocated));
            black_box(free.max_by_key(|free| free.0[0]))
        });
        took
    }
}

fn time_decisions(report: &mut Report, nodes: usize) -> Result<()> {
    let mut model = Model::with_nodes(nodes)?;
    let mut placements = Vec::new();
    for _ in 0..PLACEMENTS {
        placements.push(model.time_placement()?);
    }
    let mut explanations = Vec::new();
    let mut passes = Vec::new();
    for number in 0..EXPLANATIONS {
        // No GPU has this much free, and no two of these pods ask for the same amount.
        let memory = format!("{}Mi", 22_000 + number);
        explanations.push(model.time_explanation(&memory)?);
        passes.push(model.time_pass_over_gpus());
    }

    for (decision, times) in [("placement", placements), ("explanation", explanations)] {
        for percent in [50, 99, 100] {
            let name = format!("{nodes} nodes: {decision}, p{percent}");
            report
                .add(name, percentile(&times, percent), "ms")
                .floor(percentile(&passes, percent), "one pass over the GPUs");
        }
    }
    let memory = resident_mib(Path::new("/proc/self"))?;
    report.add(format!("{nodes} nodes: memory"), memory, "MiB");
    Ok(())
}

fn time_webhook(report: &mut Report) -> Result<()> {
    let cluster = Cluster::up(&[]);
    cluster.wait_ready();
    let client = webhook_client(&cluster)?;
    let p99 = |path: &'static str, object: Value| -> Result<f64> {
        let review = admission_review(&object).to_string();
        let times = cluster.inside(time_calls(client.clone(), path, review))?;
        Ok(percentile(&times, 99))
    };

    // A pod without a spec gives the webhook nothing to check.
    let empty = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "empty"}});
    let floor = p99("/validate", empty)?;
    let half_gpu = pod("p", IDLE, json!({"limits": {NVIDIA_GPU: "500m"}}));
    let quarter_gpu = claim("c", one(share("3Gi", 25)));
    for (path, object) in [("/translate", half_gpu), ("/validate", quarter_gpu)] {
        let name = format!("webhook {path} over TLS, p99");
        report
            .add(name, p99(path, object)?, "ms")
            .floor(floor, "an empty review");
    }
    Ok(())
}

/// Connects straight to a controller's pod, so that the API server's time is left out.
fn webhook_client(cluster: &Cluster) -> Result<kube::Client> {
    let pem = String::from_utf8(decode_base64(cluster.webhook_ca_bundle())?)?;
    let body = pem.lines().filter(|line| !line.starts_with('-')).collect();
    let pods = cluster.component_pods("controller");
    let url = format!("https://{}:9443", text(&pods[0]["status"]["podIP"]));

    let mut config = kube::Config::new(url.parse()?);
    config.root_cert = Some(vec![decode_base64(body)?]);
    config.tls_server_name = Some("tranche-controller.tranche-system.svc".into());
    Ok(cluster.inside(async { kube::Client::try_from(config) })?)
}

fn decode_base64(text: String) -> Result<Vec<u8>> {
    let ByteString(bytes) = from_value(text.into())?;
    Ok(bytes)
}

/// Returns what the API server sends to a webhook when a user creates `object`.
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

async fn time_calls(client: kube::Client, path: &str, review: String) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for _ in 0..WEBHOOK_CALLS {
        let request = http::Request::post(path)
            .header("content-type", "application/json")
            .body(review.clone().into_bytes())?;
        let started = Instant::now();
        let reply = client.request_text(request).await?;
        ensure!(
            reply.contains("\"allowed\":true"),
            "{path} refused: {reply}"
        );
        times.push(started.elapsed());
    }
    Ok(times)
}
