//! This module reads what the drivers have written into the status of claims. A user of one namespace
//! knows nothing else about its GPUs.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde::Serialize;
use tranche_api::{
    device::{Kind, PublishedDevice},
    slices::slices,
    units::Bytes,
    usage::{DeviceReport, GpuSummary},
};
use tranche_scheduling::model::ObjectKey;

use crate::snapshot::Snapshot;

/// What a share may use while it is idle. Each is `None` unless it is above the request.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub memory: Option<Bytes>,
    pub sm_percent: Option<u64>,
}

impl Limits {
    /// Reads what the node has granted from the claim's status.
    pub fn of(claim: &ResourceClaim, device: &str) -> Option<Self> {
        let mut devices = claim.status.as_ref()?.devices.iter().flatten();
        let data = &devices
            .find(|status| status.device == device)?
            .data
            .as_ref()?
            .0;
        let limit = |name: &str| {
            Some(&data[name]["limit"]).filter(|limit| {
                !data[name]["request"].is_null() && data[name]["request"] != **limit
            })
        };
        let limits = Self {
            memory: limit("memory").and_then(|limit| limit.as_str()?.parse().ok()),
            sm_percent: limit("smPercent").and_then(|limit| limit.as_u64()),
        };
        (limits.memory.is_some() || limits.sm_percent.is_some()).then_some(limits)
    }
}

/// Adds the classes and the GPUs that the user may not read, as far as their claims tell of them.
pub fn complete_from_claims(snapshot: &mut Snapshot) {
    if snapshot.complete {
        return;
    }
    let state = &mut snapshot.state;
    state.add_builtin_classes();
    let mut by_node: BTreeMap<String, BTreeMap<String, PublishedDevice>> = BTreeMap::new();
    for object in &snapshot.claims {
        let claim = state.claims().get(&ObjectKey::of(object));
        for device in claim.iter().flat_map(|claim| claim.allocated_devices()) {
            let is_unknown = state
                .node(&device.node)
                .is_none_or(|node| node.gpus.is_empty());
            if let Some(report) = DeviceReport::read(object, &device.device).filter(|_| is_unknown)
            {
                by_node.entry(device.node.to_string()).or_default().insert(
                    device.device.to_string(),
                    as_published(&device.device, report.gpu),
                );
            }
        }
    }
    for (node, devices) in by_node {
        let devices: Vec<_> = devices.into_values().collect();
        for slice in slices(&node, &devices, state.cluster()) {
            state.apply(&slice);
        }
    }
}

fn as_published(name: &str, gpu: GpuSummary) -> PublishedDevice {
    PublishedDevice {
        name: name.into(),
        kind: if gpu.profile.is_empty() {
            Kind::Gpu
        } else {
            Kind::Mig
        },
        product_name: gpu.product_name,
        profile: gpu.profile,
        sharing: gpu.sharing,
        simulated: gpu.simulated,
        capacity: gpu.capacity,
        fault: gpu.fault,
        ..PublishedDevice::default()
    }
}
