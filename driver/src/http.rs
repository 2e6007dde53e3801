//! The driver's probes, metrics and status.

use std::sync::{Arc, atomic::Ordering};

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    routing::get,
};
use tranche_api::status::{ClaimUsage, DeviceStatus, NodeStatus, STATUS_PATH};

use crate::{inventory::Device, metrics, prepare::Driver, watchdog::Pods};

type Shared = State<(Arc<Driver>, Pods)>;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn router(driver: Arc<Driver>, pods: Pods) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route(
            "/metrics",
            get(async |State((driver, pods)): Shared| {
                (
                    [(header::CONTENT_TYPE, OPENMETRICS)],
                    metrics::render(&driver, &pods),
                )
            }),
        )
        .route(STATUS_PATH, get(status))
        .with_state((driver, pods))
}

/// An upgrade stops the old driver only when the kubelet knows the new one.
async fn ready(State((driver, _)): Shared) -> (StatusCode, &'static str) {
    if driver.registered.load(Ordering::Relaxed) {
        (StatusCode::OK, "ok\n")
    } else {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "the kubelet has not registered the driver; check kubeletDir\n",
        )
    }
}

async fn status(State((driver, _)): Shared) -> Json<NodeStatus> {
    let keeper_running = driver.daemons().await.is_some();
    let (inventory, readings, entries) = (
        driver.inventory_now(),
        driver.readings.lock().clone(),
        driver.setup.ledger.entries(),
    );
    let device = |device: &Device| {
        let name = &device.offer.name;
        let tenants = entries
            .iter()
            .filter(|entry| entry.grants.iter().any(|grant| grant.device == *name));
        DeviceStatus {
            offer: device.offer.clone(),
            sharing_reason: device.sharing_reason.clone(),
            used: readings
                .devices
                .get(name)
                .map(|reading| reading.used)
                .unwrap_or_default(),
            claims: tenants
                .map(|entry| ClaimUsage {
                    uid: entry.uid.to_string(),
                    used: readings.of(name, &entry.uid),
                })
                .collect(),
        }
    };
    Json(NodeStatus {
        node: driver.node.clone(),
        registered: driver.registered.load(Ordering::Relaxed),
        driver_root: inventory
            .root
            .as_ref()
            .map(|root| root.path.display().to_string()),
        keeper_running,
        problems: driver.problems(),
        devices: inventory.devices.iter().map(device).collect(),
    })
}
