//! This file keeps one node together with its devices, and counts what is taken of both.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use tranche_api::{
    advertised::Advertised,
    kept_room::KeptRoom,
    service::{OutOfService, parse_withdrawn},
};

use super::{
    annotations::{FREE_GPU_TAINT, OLD_TAINT, WAKE_LABEL},
    capacity::{ConsumedCapacity, parse_quantity},
    destination::Destination,
    device::{Device, Gpu},
    key::ObjectKey,
    mobility::is_pinned,
    node_constraints::NodeConstraints,
    owner::OwnerId,
    reclaim::Reclaim,
    resources::Resources,
    taint::Taint,
};

/// What the Node object says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    pub created: Timestamp,
    /// The capacity of each resource that has a domain, such as `nvidia.com/gpu`.
    pub extended_resources: BTreeMap<String, u64>,
    /// Which of its labels and extended resources Tranche has set.
    pub advertised: Advertised,
    pub kept_rooms: Vec<KeptRoom>,
    pub destinations: Vec<Destination>,
    pub reclaims: Vec<Reclaim>,
    /// Whether its pods are not to be moved.
    pub is_pinned: bool,
}

impl NodeInfo {
    pub fn read(node: &core::Node) -> Self {
        let allocatable = node
            .status
            .as_ref()
            .and_then(|status| status.allocatable.as_ref());
        let capacity = node
            .status
            .iter()
            .flat_map(|status| status.capacity.iter().flatten());
        let extended = capacity.filter(|(name, _)| name.contains('/'));
        Self {
            extended_resources: extended
                .map(|(name, amount)| (name.clone(), parse_quantity(amount).ceil()))
                .collect(),
            advertised: Advertised::recorded_on(node),
            kept_rooms: KeptRoom::recorded_on(node),
            destinations: Destination::recorded_on(node),
            reclaims: Reclaim::recorded_on(node),
            is_pinned: is_pinned(&node.metadata),
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints: node.spec.as_ref().map(read_taints).unwrap_or_default(),
            allocatable: Resources::read(allocatable),
            created: node
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0)
                .unwrap_or_default(),
        }
    }
}

fn read_taints(spec: &core::NodeSpec) -> Vec<Taint> {
    let mut taints = Vec::new();
    for taint in spec.taints.iter().flatten() {
        taints.push(Taint {
            key: taint.key.clone(),
            value: taint.value.clone().unwrap_or_default(),
            effect: taint.effect.clone(),
            rule: None,
        });
    }
    // The scheduler treats a cordoned node as if it had this taint.
    if spec.unschedulable == Some(true) {
        taints.push(Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            value: String::new(),
            effect: "NoSchedule".into(),
            rule: None,
        });
    }
    taints
}

/// One ResourceSlice of a node's pool.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub name: String,
    pub generation: i64,
    /// How many slices the pool has in this generation.
    pub slice_count: i64,
    pub devices: Vec<Device>,
    pub withdrawn: Option<String>,
}

/// What is taken of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct DeviceUsage {
    pub allocated: ConsumedCapacity,
    pub nominated: ConsumedCapacity,
}

impl DeviceUsage {
    fn copy_to(self, gpu: &mut Gpu) {
        gpu.allocated = self.allocated;
        gpu.expected = self.allocated + self.nominated;
    }
}

/// A pod with claims that is bound to a node. It has what a pass over all nodes needs to know.
#[derive(Clone, Debug, PartialEq)]
pub struct PodWithClaims {
    pub key: ObjectKey,
    pub priority: i32,
    pub is_terminating: bool,
    pub may_move: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: Arc<str>,
    /// `None` while only slices, claims or pods name this node.
    pub info: Option<Arc<NodeInfo>>,
    /// The devices of the pool's newest generation, by their index and then the smallest first.
    pub gpus: Vec<Gpu>,
    /// The positions in `gpus`, in the order in which the scheduler tries them.
    pub order: Arc<[usize]>,
    /// How many placeholders `gpus` starts with, so that a pass over the cluster can skip them.
    leading_placeholders: usize,
    /// Whether all slices of the newest generation are present.
    pub complete: bool,
    /// The devices that the driver left out of its slices, as `name=reason,...`.
    pub withdrawn: Option<String>,
    /// What the pods that are bound to this node request.
    pub requested: Resources,
    /// The part of that which is for daemons.
    pub requested_by_daemons: Resources,
    /// How many of those pods are no daemons, and have no device.
    pub pods_without_devices: u64,
    /// What the pods that are nominated for this node, and not yet bound, request.
    pub nominated: Resources,
    /// The GPUs that were chosen for those of them that have an owner.
    pub nominated_replicas: Vec<(OwnerId, Box<str>)>,
    pub pods_with_claims: Vec<PodWithClaims>,
    /// The lowest among `pods_with_claims`.
    pub lowest_priority: Option<i32>,
    /// Changes whenever any other field does.
    pub version: u64,
    /// In the order of their names. There is usually one, for which a map would take a kilobyte.
    slices: Vec<Slice>,
    /// By device name. It is kept apart from the slices, which the kubelet deletes when it starts.
    usage: BTreeMap<Box<str>, DeviceUsage>,
}

impl Node {
    pub(crate) fn named(name: Arc<str>) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    /// A copy that has its daemons and no other pod, and whose devices are healthy.
    pub(crate) fn as_new(&self) -> Self {
        let fresh = |gpu: &Gpu| Gpu {
            allocated: ConsumedCapacity::default(),
            expected: ConsumedCapacity::default(),
            tainted: false,
            ..gpu.clone()
        };
        Self {
            info: self.info.clone(),
            gpus: self.gpus.iter().map(fresh).collect(),
            order: self.order.clone(),
            leading_placeholders: self.leading_placeholders,
            complete: true,
            requested: self.requested_by_daemons,
            ..Self::default()
        }
    }

    /// A cheap copy for a trial. It has no nominated pods, and cannot be updated.
    pub(crate) fn without_slices(&self) -> Self {
        Self {
            name: self.name.clone(),
            info: self.info.clone(),
            gpus: self.gpus.clone(),
            order: self.order.clone(),
            leading_placeholders: self.leading_placeholders,
            complete: self.complete,
            requested: self.requested,
            ..Self::default()
        }
    }

    /// A copy on which more pods can be nominated.
    pub(crate) fn with_nominations(&self) -> Self {
        Self {
            withdrawn: self.withdrawn.clone(),
            requested_by_daemons: self.requested_by_daemons,
            pods_without_devices: self.pods_without_devices,
            nominated: self.nominated,
            nominated_replicas: self.nominated_replicas.clone(),
            usage: self.usage.clone(),
            ..self.without_slices()
        }
    }

    /// It must have no slice of that name yet.
    pub(crate) fn insert_slice(&mut self, slice: Slice) {
        let position = self.slices.partition_point(|other| other.name < slice.name);
        self.slices.reserve_exact(1);
        self.slices.insert(position, slice);
        self.rebuild_devices();
    }

    /// Returns the slice's devices.
    pub(crate) fn remove_slice(&mut self, name: &str) -> Vec<Device> {
        let removed = self
            .slices
            .extract_if(.., |slice| slice.name == name)
            .next();
        self.rebuild_devices();
        removed.map(|slice| slice.devices).unwrap_or_default()
    }

    fn rebuild_devices(&mut self) {
        let newest = self.slices.iter().map(|slice| slice.generation).max();
        let current: Vec<&Slice> = self
            .slices
            .iter()
            .filter(|slice| Some(slice.generation) == newest)
            .collect();
        self.complete = current
            .iter()
            .all(|slice| slice.slice_count == current.len() as i64);
        self.withdrawn = current.iter().find_map(|slice| slice.withdrawn.clone());
        let mut listed: Vec<_> = current
            .iter()
            .flat_map(|slice| &slice.devices)
            .cloned()
            .map(Gpu::from)
            .enumerate()
            .collect();
        let rank = |gpu: &Gpu| (!gpu.placeholder, gpu.info.index, gpu.model.total.memory());
        listed.sort_by(|(_, left), (_, right)| {
            (rank(left), left.name()).cmp(&(rank(right), right.name()))
        });
        let mut order = vec![0; listed.len()];
        for (position, (in_slices, _)) in listed.iter().enumerate() {
            order[*in_slices] = position;
        }
        self.order = order.into();
        self.gpus = listed.iter().map(|(_, gpu)| gpu.clone()).collect();
        self.leading_placeholders = self.gpus.iter().take_while(|gpu| gpu.placeholder).count();
        for gpu in &mut self.gpus {
            let usage = self.usage.get(gpu.name()).copied().unwrap_or_default();
            usage.copy_to(gpu);
        }
    }

    /// The name and the generation of its slice, if all its devices are in one. The order of several
    /// slices is not ours to choose.
    pub fn only_slice(&self) -> Option<(&str, i64)> {
        let slice = self.slices.first()?;
        (self.slices.len() == 1 && self.complete).then_some((&slice.name, slice.generation))
    }

    /// Replaces the taints that DeviceTaintRules give its devices. There is a list for each device.
    pub(crate) fn set_rule_taints(&mut self, taints: Vec<Vec<Taint>>) {
        self.rebuild_devices();
        for (gpu, taints) in self.gpus.iter_mut().zip(taints) {
            if !taints.is_empty() {
                gpu.tainted = true;
                Arc::make_mut(&mut gpu.info).taints.extend(taints);
            }
        }
    }

    pub(crate) fn update_usage(&mut self, device: &str, update: impl FnOnce(&mut DeviceUsage)) {
        let entry = self.usage.entry(device.into()).or_default();
        update(entry);
        let usage = *entry;
        if usage == DeviceUsage::default() {
            self.usage.remove(device);
        }
        if let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.name() == device) {
            usage.copy_to(gpu);
        }
    }

    /// Whether no object names this node any more, so that it can be forgotten.
    pub(crate) fn is_unreferenced(&self) -> bool {
        let pods = (self.requested + self.nominated).pods;
        self.info.is_none() && self.slices.is_empty() && self.usage.is_empty() && pods == 0
    }

    pub fn kept_rooms(&self) -> &[KeptRoom] {
        self.info.as_ref().map_or(&[], |info| &info.kept_rooms)
    }

    pub fn destinations(&self) -> &[Destination] {
        self.info.as_ref().map_or(&[], |info| &info.destinations)
    }

    pub fn reclaims(&self) -> &[Reclaim] {
        self.info.as_ref().map_or(&[], |info| &info.reclaims)
    }

    pub fn has_wake_label(&self) -> bool {
        self.info
            .as_ref()
            .is_some_and(|info| info.labels.contains_key(WAKE_LABEL))
    }

    /// Whether it has a record, a label or a taint that the leader has to remove in the end.
    pub(crate) fn is_marked(&self) -> bool {
        !self.kept_rooms().is_empty()
            || !self.destinations().is_empty()
            || !self.reclaims().is_empty()
            || self.has_wake_label()
            || self
                .taint_value(OLD_TAINT)
                .or(self.taint_value(FREE_GPU_TAINT))
                .is_some()
    }

    pub fn taint_value(&self, key: &str) -> Option<&str> {
        let mut taints = self.info.as_ref()?.taints.iter();
        Some(&taints.find(|taint| taint.key == key)?.value)
    }

    pub fn gpu(&self, name: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.name() == name)
    }

    pub fn withdrawn_devices(&self) -> impl Iterator<Item = (&str, OutOfService<'_>)> {
        parse_withdrawn(self.withdrawn.as_deref().unwrap_or_default())
    }

    /// Lists the names of the devices that are unhealthy or cordoned, whether they are tainted or
    /// withdrawn.
    pub fn out_of_service(&self) -> impl Iterator<Item = (&str, OutOfService<'_>)> {
        let tainted = self.real_gpus().filter(|gpu| gpu.tainted);
        tainted
            .filter_map(|gpu| Some((gpu.name(), gpu.out_of_service()?)))
            .chain(self.withdrawn_devices())
    }

    pub fn time_slices(&self, device: &str) -> bool {
        self.gpu(device)
            .is_some_and(|gpu| gpu.model.text("sharing") == "timeslice")
    }

    /// Its devices, without the placeholders.
    pub fn real_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus[self.leading_placeholders..].iter()
    }

    /// Their positions in `gpus`.
    pub fn real_positions(&self) -> Range<usize> {
        self.leading_placeholders..self.gpus.len()
    }

    pub fn position_of(&self, name: &str) -> Option<usize> {
        self.gpus.iter().position(|gpu| gpu.name() == name)
    }

    /// The number of its devices, without the placeholders.
    pub fn gpu_count(&self) -> usize {
        self.gpus.len() - self.leading_placeholders
    }

    /// Whether nothing is allocated on its GPUs, and no nominated pod is expected on them.
    pub fn is_idle(&self) -> bool {
        self.usage.is_empty()
    }

    /// The bound and the nominated pods that have devices.
    pub fn pods_with_devices(&self) -> u64 {
        let pods = (self.requested + self.nominated - self.requested_by_daemons).pods;
        pods.saturating_sub(self.pods_without_devices)
    }

    /// The CPU, host memory and pod slots that neither bound nor nominated pods take.
    pub fn free_resources(&self) -> Resources {
        match &self.info {
            Some(info) => info.allocatable - self.requested - self.nominated,
            None => Resources::default(),
        }
    }

    pub fn satisfies(&self, constraints: &NodeConstraints) -> bool {
        let Some(info) = &self.info else {
            return false;
        };
        constraints.allow(&self.name, &info.labels, &info.taints)
    }
}
