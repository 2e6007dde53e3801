//! This file joins three sources into one entry for each GPU: the ResourceSlices say what it has,
//! the claims what is booked of it, and its node's driver what is used. It does no I/O.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use tranche_api::{
    status::{DeviceStatus, Usage},
    units::Capacity,
    usage::{DeviceReport, GpuSummary, TenantUsage},
};
use tranche_scheduling::{
    model::{AllocatedDevice, Attribute, ConsumedCapacity, Gpu, Node, ObjectKey, Pod},
    state::ClusterState,
};

use crate::{claim_status::Limits, drivers::Statuses, snapshot::Snapshot};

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
    /// `None` if the user may not read all claims, and has none on this GPU.
    pub booked: Option<Capacity>,
    pub used: Usage,
    pub tenants: Vec<Tenant>,
    /// What the status of one of its claims says.
    #[serde(skip)]
    reported: Option<GpuSummary>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tenant {
    pub namespace: String,
    pub claim: String,
    pub pods: Vec<String>,
    pub booked: Capacity,
    pub used: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    pub active_percent: Option<u32>,
    pub idle_seconds: Option<u64>,
    /// Whether it has been idle for long enough to give way to a pod that waits.
    pub reclaimable: bool,
}

/// With a `namespace`, only its tenants are listed, but each GPU's totals still count all.
pub fn collect(
    snapshot: &Snapshot,
    statuses: &Statuses,
    namespace: Option<&str>,
    now: Timestamp,
) -> Vec<GpuEntry> {
    let state = &snapshot.state;
    let mut gpus = GpusByNode::default();
    for node in state.nodes() {
        gpus.add_node(node);
    }

    let objects: BTreeMap<_, _> = snapshot
        .claims
        .iter()
        .map(|claim| (ObjectKey::of(claim), claim))
        .collect();
    let pods_by_claim = pods_by_claim(state);
    for (key, claim) in state.claims() {
        for device in claim.allocated_devices() {
            let gpu = gpus.find_or_add(device);
            let booked = booked_capacity(device.used, gpu.capacity);
            gpu.booked = Some(gpu.booked.unwrap_or_default() + booked);
            let object = objects.get(key);
            let report = object.and_then(|claim| DeviceReport::read(claim, &device.device));
            gpu.reported = gpu
                .reported
                .take()
                .or(report.as_ref().map(|report| report.gpu.clone()));
            if namespace.is_some_and(|namespace| namespace != key.namespace()) {
                continue;
            }
            let pods = pods_by_claim.get(key).map_or(&[][..], Vec::as_slice);
            let gives_way = |(key, pod): &(&ObjectKey, &Pod)| {
                state
                    .idleness(key, pod)
                    .is_some_and(|idleness| idleness.is_over(now))
            };
            let reported = report.unwrap_or_default().usage;
            let live = device_status(statuses, gpu)
                .and_then(|device| device.claims.iter().find(|each| *each.uid == *claim.uid));
            gpu.add_tenant(Tenant {
                namespace: key.namespace().into(),
                claim: key.name().into(),
                pods: pods.iter().map(|(key, _)| key.name().into()).collect(),
                booked,
                limits: object.and_then(|claim| Limits::of(claim, &device.device)),
                used: live.map_or(
                    Usage {
                        memory_bytes: reported.memory_bytes,
                        sm_percent: None,
                    },
                    |live| live.used,
                ),
                active_percent: live.map_or(reported.active_percent, |live| live.active_percent),
                idle_seconds: live.map_or(reported_idle_seconds(&reported, now), |live| {
                    live.idle_seconds
                }),
                reclaimable: !pods.is_empty() && pods.iter().all(gives_way),
            });
        }
    }

    let mut gpus: Vec<GpuEntry> = gpus.nodes.into_values().flatten().collect();
    for gpu in &mut gpus {
        let reported = gpu.reported.take();
        gpu.booked = match snapshot.has_all_claims {
            true => Some(gpu.booked.unwrap_or_default()),
            // A claim that its node has yet to prepare is not in the driver's sum.
            false => reported.as_ref().map(|reported| {
                reported.booked + (gpu.booked.unwrap_or_default() - reported.booked)
            }),
        };
        gpu.used = match device_status(statuses, gpu) {
            Some(status) => status.used,
            None => Usage {
                memory_bytes: None,
                sm_percent: reported.and_then(|reported| reported.busy_percent),
            },
        };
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

fn reported_idle_seconds(usage: &TenantUsage, now: Timestamp) -> Option<u64> {
    match &usage.idle_since {
        Some(since) => Some(
            now.duration_since(since.0)
                .as_secs()
                .try_into()
                .unwrap_or(0),
        ),
        None => (usage.active_percent > Some(0)).then_some(0),
    }
}

fn pods_by_claim(state: &ClusterState) -> BTreeMap<ObjectKey, Vec<(&ObjectKey, &Pod)>> {
    let mut pods: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (key, pod) in state.pods().iter() {
        for claim in pod.claims.iter().filter_map(|each| each.claim.as_ref()) {
            pods.entry(key.sibling(claim)).or_default().push((key, pod));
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
