//! The driver's HTTP routes: the kubelet's probes, the metrics, and the status that `kubectl
//! tranche` reads.

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use tranche_api::status::{ClaimUsage, DeviceStatus, NodeStatus, STATUS_PATH};

use super::{
    metrics::{self, PrepareMetrics},
    node_state::{NodeSources, NodeState},
};
use crate::inventory::{Device, problem};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn probes(sources: NodeSources) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(sources)
}

pub fn private_routes(sources: NodeSources, prepare_metrics: PrepareMetrics) -> Router {
    let metrics = async move |State(sources): State<NodeSources>| {
        let page = metrics::render(&sources.state(), &prepare_metrics);
        ([(header::CONTENT_TYPE, OPENMETRICS)], page)
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route(STATUS_PATH, get(status))
        .with_state(sources)
}

/// An upgrade stops the old driver only when the kubelet knows the new one.
async fn ready(State(sources): State<NodeSources>) -> impl IntoResponse {
    if *sources.is_registered.borrow() {
        return (StatusCode::OK, "ok\n");
    }
    let message = "the kubelet has not registered the driver; check kubeletDir\n";
    (StatusCode::SERVICE_UNAVAILABLE, message)
}

async fn status(State(sources): State<NodeSources>) -> Json<NodeStatus> {
    let keeper_running = sources.mps_servers.refresh().await;
    let state = sources.state();
    let root = state.inventory.root.as_ref();
    let mut problems = state.problems();
    let disk = tokio::task::spawn_blocking(move || sources.ledger.why_unwritable()).await;
    problems.extend(
        disk.ok()
            .flatten()
            .map(|why| problem("LedgerUnwritable", why)),
    );
    Json(NodeStatus {
        node: state.node.clone(),
        registered: state.is_registered,
        driver_root: root.map(|root| root.path.display().to_string()),
        keeper_running,
        problems,
        notices: state.inventory.notices.clone(),
        gpu_rules: state.inventory.gpu_rules.clone(),
        devices: state
            .inventory
            .devices
            .iter()
            .map(|device| device_status(&state, device))
            .collect(),
    })
}

fn device_status(state: &NodeState, device: &Device) -> DeviceStatus {
    let name = &device.published.name;
    let readings = &state.watchdog_report.readings;
    let claims = state.claims.iter().filter(|claim| claim.uses(name));
    DeviceStatus {
        published: device.published.clone(),
        sharing_reason: device.sharing_reason.clone(),
        released: device.is_released,
        used: readings
            .devices
            .get(name)
            .map(|reading| reading.used)
            .unwrap_or_default(),
        claims: claims
            .map(|claim| {
                let figures = state.figures_of(&claim.uid, name);
                ClaimUsage {
                    uid: claim.uid.to_string(),
                    used: readings.of(name, &claim.uid),
                    active_percent: figures.active_percent,
                    idle_seconds: figures.idle_for.map(|time| time.as_secs()),
                }
            })
            .collect(),
    }
}
