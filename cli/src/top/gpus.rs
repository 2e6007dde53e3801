//! This file joins three sources into one entry for each GPU: the ResourceSlices say what it has,
//! the claims what is booked of it, and its node's driver what is used. It does no I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde::Serialize;
use tranche_api::{
    status::{DeviceStatus, Usage},
    units::{Bytes, Capacity},
};
use tranche_scheduling::{
    model::{AllocatedDevice, Attribute, ConsumedCapacity, Gpu, Node, ObjectKey},
    state::ClusterState,
};

use crate::drivers::Statuses;

pub const HEALTHY: &str = "ok";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuEntry {
    pub node: String,
    pub name: String,
    pub uuid: String,
    pub product_name: String,
    pub sharing: String,
    pub simulated: bool,
    pub health: String,
    /// `None` if the GPU is not published, or the user may not read its ResourceSlice.
    pub capacity: Option<Capacity>,
    pub booked: Capacity,
    pub used: Usage,
    pub tenants: Vec<Tenant>,
}

#[derive(Serialize)]
pub struct Tenant {
    pub namespace: String,
    pub claim: String,
    pub pods: Vec<String>,
    pub booked: Capacity,
    pub used: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
}

/// What a share may use while it is idle. Each is `None` unless it is above the request.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub memory: Option<Bytes>,
    pub sm_percent: Option<u64>,
}

impl Limits {
    /// Reads what the node has granted from the claim's status.
    fn of(claim: &ResourceClaim, device: &str) -> Option<Self> {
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

/// With a `namespace`, only its tenants are listed, but each GPU's totals still count all.
pub fn collect(
    state: &ClusterState,
    claims: &[ResourceClaim],
    statuses: &Statuses,
    namespace: Option<&str>,
) -> Vec<GpuEntry> {
    let mut gpus = GpusByNode::default();
    for node in state.nodes() {
        gpus.add_node(node);
    }

    let objects: BTreeMap<_, _> = claims
        .iter()
        .map(|claim| (ObjectKey::of(claim), claim))
        .collect();
    let pods_by_claim = pods_by_claim(state);
    for (key, claim) in state.claims() {
        for device in claim.allocated_devices() {
            let gpu = gpus.find_or_add(device);
            let booked = booked_capacity(device.used, gpu.capacity);
            gpu.booked = gpu.booked + booked;
            if namespace.is_none_or(|namespace| namespace == key.namespace()) {
                let status = device_status(statuses, gpu);
                gpu.add_tenant(Tenant {
                    namespace: key.namespace().into(),
                    claim: key.name().into(),
                    pods: pods_by_claim.get(key).cloned().unwrap_or_default(),
                    booked,
                    limits: objects
                        .get(key)
                        .and_then(|claim| Limits::of(claim, &device.device)),
                    used: claim_usage(status, &claim.uid).unwrap_or_default(),
                });
            }
        }
    }

    let mut gpus: Vec<GpuEntry> = gpus.nodes.into_values().flatten().collect();
    for gpu in &mut gpus {
        if let Some(status) = device_status(statuses, gpu) {
            gpu.used = status.used;
        }
    }
    gpus
}

#[derive(Default)]
struct GpusByNode {
    nodes: BTreeMap<String, Vec<GpuEntry>>,
}

impl GpusByNode {
    fn add_node(&mut self, node: &Node) {
        let gpus = self.nodes.entry(node.name.to_string()).or_default();
        gpus.extend(
            node.real_gpus()
                .map(|gpu| GpuEntry::published(&node.name, gpu)),
        );
        for (name, why) in node.withdrawn_devices() {
            gpus.push(GpuEntry::unpublished(&node.name, name, &why.to_string()));
        }
    }

    /// A claim can name a GPU that is in no slice that the user can read.
    fn find_or_add(&mut self, device: &AllocatedDevice) -> &mut GpuEntry {
        let gpus = self.nodes.entry(device.node.to_string()).or_default();
        let known = gpus.iter().position(|gpu| *gpu.name == *device.device);
        let index = known.unwrap_or_else(|| {
            gpus.push(GpuEntry::unpublished(
                &device.node,
                &device.device,
                "unknown",
            ));
            gpus.len() - 1
        });
        &mut gpus[index]
    }
}

impl GpuEntry {
    fn published(node: &str, gpu: &Gpu) -> Self {
        let uuid = match gpu.attribute("uuid") {
            Some(Attribute::Text(uuid)) => uuid.to_string(),
            _ => String::new(),
        };
        let mig_profile = gpu.model.text("profile");
        let product_name = format!("{} {mig_profile}", gpu.model.text("productName"));
        let sharing = if mig_profile.is_empty() {
            gpu.model.text("sharing")
        } else {
            "mig"
        };
        Self {
            node: node.into(),
            name: gpu.name().into(),
            uuid,
            product_name: product_name.trim().into(),
            sharing: sharing.into(),
            simulated: gpu.attribute("simulated") == Some(&Attribute::Bool(true)),
            health: health(gpu),
            capacity: Some(gpu.model.total.rounded()),
            ..Self::default()
        }
    }

    fn unpublished(node: &str, name: &str, health: &str) -> Self {
        Self {
            node: node.into(),
            name: name.into(),
            health: health.into(),
            ..Self::default()
        }
    }

    /// A claim with several shares of this GPU is listed once, with their sum.
    fn add_tenant(&mut self, tenant: Tenant) {
        match self.tenants.last_mut() {
            Some(last) if last.namespace == tenant.namespace && last.claim == tenant.claim => {
                last.booked = last.booked + tenant.booked;
            }
            _ => self.tenants.push(tenant),
        }
    }
}

fn health(gpu: &Gpu) -> String {
    match gpu.out_of_service() {
        Some(why) => why.to_string(),
        None if gpu.tainted => "tainted".into(),
        None if gpu.is_overbooked() => "overbooked".into(),
        None => HEALTHY.into(),
    }
}

/// A claim that leaves no room for another is shown as one tenant with the whole GPU.
fn booked_capacity(consumed: ConsumedCapacity, total: Option<Capacity>) -> Capacity {
    let share = consumed.amounts.rounded();
    let is_exclusive = consumed.whole > 0;
    let takes_all_memory = |total: Capacity| share.memory == total.memory && share.sm_percent == 0;
    match total {
        Some(total) if is_exclusive || takes_all_memory(total) => Capacity { shares: 1, ..total },
        None if is_exclusive => Capacity { shares: 1, ..share },
        _ => share,
    }
}

/// The names of the pods that use each claim.
fn pods_by_claim(state: &ClusterState) -> BTreeMap<ObjectKey, Vec<String>> {
    let mut pods: BTreeMap<ObjectKey, Vec<String>> = BTreeMap::new();
    for (key, pod) in state.pods() {
        for claim in pod.claims.iter().filter_map(|each| each.claim.as_ref()) {
            let names = pods.entry(key.sibling(claim)).or_default();
            names.push(key.name().into());
        }
    }
    pods
}

fn device_status<'a>(statuses: &'a Statuses, gpu: &GpuEntry) -> Option<&'a DeviceStatus> {
    let node = statuses.get(gpu.node.as_str())?.as_ref().ok()?;
    node.devices
        .iter()
        .find(|device| device.published.name == gpu.name)
}

fn claim_usage(device: Option<&DeviceStatus>, claim_uid: &str) -> Option<Usage> {
    let claim = device?.claims.iter().find(|claim| claim.uid == claim_uid)?;
    Some(claim.used)
}
