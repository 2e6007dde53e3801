//! This file waits until a node's driver has let go of a drained GPU, so that a reset right after
//! the command works.

use std::time::{Duration, Instant};

use kube::Client;
use tranche_api::{
    device::Kind,
    service::OutOfService,
    status::{DeviceStatus, NodeStatus},
};

use crate::{connect::describe, drivers, target::Target};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

/// The pods have left by now, so a driver that cannot be asked is only worth a warning.
pub async fn wait(client: &Client, target: &Target) {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    let obstacle = loop {
        match drivers::status_of_node(client, &target.node).await {
            Ok(status) if !awaits_release(&status, &target.device) => return,
            Ok(_) if Instant::now() < deadline => tokio::time::sleep(POLL_INTERVAL).await,
            Ok(_) => break "a claim is still prepared on it".into(),
            Err(error) => break format!("its driver cannot be asked: {}", describe(&error)),
        }
    };
    eprintln!("warning: {target} may not be ready for a reset, because {obstacle}");
}

fn awaits_release(status: &NodeStatus, name: &str) -> bool {
    let Some(device) = status
        .devices
        .iter()
        .find(|device| device.published.name == name)
    else {
        return false;
    };
    let is_lost = OutOfService::of(&device.published).is_some_and(OutOfService::is_lost);
    // The driver keeps a GPU in MIG mode open for its other instances.
    let keeps_gpu_open = |other: &DeviceStatus| {
        let is_sibling = other.published.kind == Kind::Mig
            && other.published.parent_uuid == device.published.parent_uuid
            && other.published.name != name;
        is_sibling && (!other.published.cordoned || !other.claims.is_empty())
    };
    !device.released && !is_lost && !status.devices.iter().any(keeps_gpu_open)
}
