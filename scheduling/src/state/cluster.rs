//! This file defines the cluster's state and the lookups on it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use tranche_api::{cluster::Cluster, config::Mode, kept_room::PodReference};

use super::{interner::Interner, nodes::Nodes, pods::Pods};
use crate::{
    model::{
        AllocatedDevice, Autosized, Budget, Claim, ClaimSpec, ClaimUsage, Class, ConsumedCapacity,
        DisruptionBudget, Gpu, GpuLimit, GpuModel, GpuQuota, GpuSizes, Learned, Mobility,
        Namespace, Node, ObjectKey, OwnerId, Pod, PodGroup, RecentSizes, Resources, StorageClass,
        TaintRule, Template, Volume, VolumeClaim, Waiting, fingerprint, in_namespace,
    },
    selector::SelectorCache,
};

/// The most common GPU in clouds.
const T4_USABLE_MIB: u64 = 14_848;

/// The node that was chosen for a pod, and what the pod is expected to take there. It reserves that
/// room until the scheduler has decided.
#[derive(Clone, Debug)]
pub struct Nomination {
    pub node: Arc<str>,
    pub resources: Resources,
    /// The name of each device, and what the pod is expected to take of it.
    pub devices: Vec<(Box<str>, ConsumedCapacity)>,
    /// The names of those devices. Unlike `devices`, they stay as they were chosen.
    pub gpus: Vec<Box<str>>,
    pub owner: Option<OwnerId>,
    /// How many more such pods would fit on the node's GPUs afterwards.
    pub spare: usize,
    /// When the controller chose the node. It is `None` in a simulation.
    pub chosen_at: Option<Instant>,
}

impl Nomination {
    /// It makes these GPUs look full.
    pub(crate) fn of_whole_gpus(node: &str, gpus: &[String], resources: Resources) -> Self {
        let whole = |name: &String| (name.as_str().into(), ConsumedCapacity::whole_device());
        Self {
            node: node.into(),
            resources,
            devices: gpus.iter().map(whole).collect(),
            gpus: Vec::new(),
            owner: None,
            spare: 0,
            chosen_at: None,
        }
    }

    /// Where the chosen GPUs are in the node's list.
    pub fn positions(&self, node: &Node) -> Vec<usize> {
        self.gpus
            .iter()
            .filter_map(|name| node.position_of(name))
            .collect()
    }

    fn replicas(&self) -> impl Iterator<Item = (OwnerId, Box<str>)> {
        self.gpus
            .iter()
            .filter_map(|gpu| Some((self.owner?, gpu.clone())))
    }

    pub(crate) fn add_to(&self, node: &mut Node) {
        node.nominated = node.nominated + self.resources;
        node.nominated_replicas.extend(self.replicas());
        for (device, consumed) in &self.devices {
            node.update_usage(device, |usage| {
                usage.nominated = usage.nominated + *consumed
            });
        }
    }

    pub(crate) fn remove_from(&self, node: &mut Node) {
        node.nominated = node.nominated - self.resources;
        for own in self.replicas() {
            if let Some(position) = node.nominated_replicas.iter().position(|each| *each == own) {
                node.nominated_replicas.swap_remove(position);
            }
        }
        for (device, consumed) in &self.devices {
            node.update_usage(device, |usage| {
                usage.nominated = usage.nominated - *consumed
            });
        }
    }
}

/// The keys of one namespace's claims, sorted for its budget.
#[derive(Default)]
pub(super) struct NamespaceClaims {
    pub of_bound_pods: HashMap<ConsumedCapacity, BTreeSet<ObjectKey>>,
    pub others: BTreeSet<ObjectKey>,
}

/// Counts of the pods of a PodGroup.
#[derive(Default)]
pub(super) struct Members {
    pub all: usize,
    pub bound: usize,
}

/// A Job's pod often ends just after it has shown what it needs.
pub(super) struct EndedPod {
    pub key: ObjectKey,
    pub uid: Box<str>,
    pub created: jiff::Timestamp,
    pub autosized: Arc<Autosized>,
    /// For each of its sized containers.
    pub usage: Vec<Option<ClaimUsage>>,
}

/// Its fields depend on each other, so only its own methods change them.
pub struct ClusterState {
    /// The Kubernetes version and its feature gates.
    pub(super) cluster: Cluster,
    pub(super) classes: BTreeMap<String, Class>,
    /// A map's nodes are about half empty, which costs less with boxes.
    pub(super) claims: BTreeMap<ObjectKey, Box<Claim>>,
    pub(super) namespace_claims: HashMap<Box<str>, NamespaceClaims>,
    pub(super) templates: HashMap<ObjectKey, Template>,
    /// How many entries of pods name each template.
    pub(super) template_users: HashMap<ObjectKey, usize>,
    pub(super) pods: Pods,
    /// The pods that have [`Pod::waits_for_device_plugin`].
    pub(super) waiting_for_device_plugin: BTreeSet<ObjectKey>,
    /// The pods that have [`Pod::idle_after`].
    pub(super) with_idle_after: BTreeSet<ObjectKey>,
    /// The pods that have [`Pod::autosized`].
    pub(super) autosized: BTreeSet<ObjectKey>,
    /// Those of them that have just ended. They are forgotten together with `deleted`.
    pub(super) ended_autosized: [Vec<EndedPod>; 2],
    pub(super) learned_sizes: BTreeMap<ObjectKey, Learned>,
    pub(super) namespaces: BTreeMap<ObjectKey, Namespace>,
    pub(super) pod_groups: BTreeMap<ObjectKey, PodGroup>,
    pub(super) group_members: HashMap<ObjectKey, Members>,
    /// By the ResourceQuota that sets each.
    pub(super) budgets: BTreeMap<ObjectKey, Budget>,
    pub(super) quotas: BTreeMap<ObjectKey, GpuQuota>,
    /// What is wrong with each ResourceQuota that has a line which limits nothing.
    pub(super) ignored_quotas: BTreeMap<ObjectKey, String>,
    pub(super) disruption_budgets: BTreeMap<ObjectKey, DisruptionBudget>,
    pub(super) volume_claims: BTreeMap<ObjectKey, VolumeClaim>,
    pub(super) volumes: BTreeMap<ObjectKey, Volume>,
    pub(super) storage_classes: BTreeMap<ObjectKey, StorageClass>,
    /// The claims that are still allocated although a pod that used them has just gone. They are
    /// forgotten together with `deleted`.
    pub(super) released_claims: [BTreeSet<ObjectKey>; 2],
    /// What each LimitRange says about GPU resources.
    pub(super) limit_ranges: BTreeMap<ObjectKey, Vec<GpuLimit>>,
    /// The UIDs of the claims and pods that have gone since the last call of
    /// [`Self::forget_older_deletions`], and of those before it.
    pub(super) deleted: [HashSet<Box<str>>; 2],
    /// The sizes of all GPUs that were ever published, and of those that an autoscaler can add.
    pub(super) expected_gpu_sizes: GpuSizes,
    pub(super) recent_sizes: RecentSizes,
    /// The admission policies and the webhook configurations of others that validate pods.
    pub(super) pod_policies: BTreeMap<ObjectKey, ()>,
    pub(super) pod_webhooks: BTreeMap<ObjectKey, ()>,
    pub(super) taint_rules: Vec<TaintRule>,
    pub(super) selectors: SelectorCache,
    pub(super) version: u64,
    nodes: Nodes,
    pub(super) nominations: BTreeMap<ObjectKey, Nomination>,
    /// The node that each ResourceSlice belongs to.
    pub(super) slice_nodes: HashMap<ObjectKey, Arc<str>>,
    /// The same for the slices of NVIDIA's DRA driver.
    pub(super) nvidia_slice_nodes: BTreeMap<ObjectKey, String>,
    /// By the ID of each published model: one of its devices, and how many there are. All of them
    /// share that device's copy of the model.
    pub(super) models: BTreeMap<u64, (Gpu, usize)>,
    pub(super) specs: Interner<ClaimSpec>,
    /// The names and labels that many objects repeat.
    pub(super) texts: Interner<str>,
    /// One copy of each, by its hash.
    mobilities: HashMap<u64, Arc<Mobility>>,
}

impl ClusterState {
    pub fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            classes: BTreeMap::new(),
            claims: BTreeMap::new(),
            namespace_claims: HashMap::new(),
            templates: HashMap::new(),
            template_users: HashMap::new(),
            pods: Pods::default(),
            with_idle_after: BTreeSet::new(),
            autosized: BTreeSet::new(),
            ended_autosized: Default::default(),
            learned_sizes: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            pod_groups: BTreeMap::new(),
            group_members: HashMap::new(),
            budgets: BTreeMap::new(),
            disruption_budgets: BTreeMap::new(),
            deleted: Default::default(),
            quotas: BTreeMap::new(),
            ignored_quotas: BTreeMap::new(),
            volume_claims: BTreeMap::new(),
            volumes: BTreeMap::new(),
            storage_classes: BTreeMap::new(),
            released_claims: Default::default(),
            limit_ranges: BTreeMap::new(),
            waiting_for_device_plugin: BTreeSet::new(),
            expected_gpu_sizes: GpuSizes::default(),
            recent_sizes: RecentSizes::default(),
            pod_policies: BTreeMap::new(),
            pod_webhooks: BTreeMap::new(),
            taint_rules: Vec::new(),
            selectors: SelectorCache::default(),
            version: 0,
            nodes: Nodes::default(),
            nominations: BTreeMap::new(),
            slice_nodes: HashMap::new(),
            nvidia_slice_nodes: BTreeMap::new(),
            models: BTreeMap::new(),
            specs: Interner::new(),
            texts: Interner::new(),
            mobilities: HashMap::new(),
        }
    }

    pub fn classes(&self) -> &BTreeMap<String, Class> {
        &self.classes
    }

    pub fn claims(&self) -> &BTreeMap<ObjectKey, Box<Claim>> {
        &self.claims
    }

    /// With the stored key.
    pub fn claim(&self, key: &ObjectKey) -> Option<(&ObjectKey, &Claim)> {
        let (key, claim) = self.claims.get_key_value(key)?;
        Some((key, claim))
    }

    pub fn templates(&self) -> &HashMap<ObjectKey, Template> {
        &self.templates
    }

    pub fn is_template_in_use(&self, key: &ObjectKey) -> bool {
        self.template_users.contains_key(key)
    }

    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    pub fn waiting_for_device_plugin(&self) -> &BTreeSet<ObjectKey> {
        &self.waiting_for_device_plugin
    }

    pub fn budgets(&self) -> &BTreeMap<ObjectKey, Budget> {
        &self.budgets
    }

    pub fn quotas(&self) -> &BTreeMap<ObjectKey, GpuQuota> {
        &self.quotas
    }

    pub fn ignored_quotas(&self) -> &BTreeMap<ObjectKey, String> {
        &self.ignored_quotas
    }

    /// The claims that Kubernetes is about to free or to delete, unless another pod uses them too.
    pub fn released_claims(&self) -> impl Iterator<Item = (&ObjectKey, &Claim)> {
        let keys = self.released_claims.iter().flatten();
        keys.filter_map(|key| self.claim(key))
    }

    /// Returns `None` if the pod has gone, even if another has its name.
    pub fn pod(&self, reference: &PodReference) -> Option<(&ObjectKey, &Pod)> {
        let found = self.pods.get_key_value(&reference.into());
        found.filter(|(_, pod)| *pod.uid == reference.uid)
    }

    pub fn disruption_budgets(&self) -> &BTreeMap<ObjectKey, DisruptionBudget> {
        &self.disruption_budgets
    }

    pub fn limit_ranges(&self) -> &BTreeMap<ObjectKey, Vec<GpuLimit>> {
        &self.limit_ranges
    }

    /// By a key without a namespace.
    pub fn namespaces(&self) -> &BTreeMap<ObjectKey, Namespace> {
        &self.namespaces
    }

    pub fn learned_sizes(&self) -> &BTreeMap<ObjectKey, Learned> {
        &self.learned_sizes
    }

    pub fn selectors(&self) -> &SelectorCache {
        &self.selectors
    }

    pub fn cluster(&self) -> Cluster {
        self.cluster
    }

    /// Changes whenever anything else does.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Whether the claim or the pod with this UID has gone so lately that it may still be reserved.
    pub fn was_deleted(&self, uid: &str) -> bool {
        self.deleted.iter().any(|uids| uids.contains(uid))
    }

    /// In no particular order.
    pub fn nodes(&self) -> &[Node] {
        self.nodes.all()
    }

    /// The nodes that have one of the leader's records or taints, or its label for waking the scheduler.
    pub fn marked_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.marked()
    }

    /// The devices of the node at this position, each with a hash by which they can be grouped.
    pub(crate) fn gpu_likenesses(&self, position: usize) -> impl Iterator<Item = (&Gpu, u64)> {
        self.nodes.likenesses(position)
    }

    pub fn nodes_with_gpus_out_of_service(&self) -> impl Iterator<Item = &Node> {
        self.nodes.with_gpus_out_of_service()
    }

    /// The nodes on which NVIDIA's DRA driver offers GPUs.
    pub fn nodes_of_nvidias_driver(&self) -> impl Iterator<Item = &String> {
        self.nvidia_slice_nodes.values()
    }

    /// The nodes on which a share uses MPS, or may once it has been prepared.
    pub fn nodes_that_may_use_mps(&self) -> BTreeSet<String> {
        let claims = self.claims.values().filter(|claim| !claim.does_without_mps);
        let may_use_mps = |allocated: &&AllocatedDevice| {
            let node = self.node(&allocated.node);
            allocated.used.amounts.shares() > 0
                && !node.is_some_and(|node| node.time_slices(&allocated.device))
        };
        let shares = claims
            .flat_map(|claim| claim.allocated_devices())
            .filter(may_use_mps);
        let nodes: BTreeSet<&str> = shares.map(|allocated| &*allocated.node).collect();
        nodes.into_iter().map(Into::into).collect()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        Some(&self.nodes()[self.node_position(name)?])
    }

    /// Its position in [`Self::nodes`].
    pub fn node_position(&self, name: &str) -> Option<usize> {
        self.nodes.position(name)
    }

    /// `None` if the device is not published at present.
    pub fn gpu(&self, allocated: &AllocatedDevice) -> Option<&Gpu> {
        self.node(&allocated.node)?.gpu(&allocated.device)
    }

    /// One device of each published model. Placeholders are left out.
    pub fn one_gpu_per_model(&self) -> Vec<&Gpu> {
        let gpus = self.models.values().map(|(gpu, _)| gpu);
        gpus.filter(|gpu| !gpu.placeholder).collect()
    }

    fn physical_models(&self) -> impl Iterator<Item = &GpuModel> {
        let models = self.one_gpu_per_model().into_iter().map(|gpu| &*gpu.model);
        models.filter(|model| model.is_physical_gpu())
    }

    pub fn gpu_sizes(&self) -> GpuSizes {
        GpuSizes::from_mib(
            self.physical_models()
                .map(|model| model.total.memory().floor_mib()),
        )
    }

    /// The sizes of all GPUs that were ever published, and of those that an autoscaler can add.
    pub fn expected_gpu_sizes(&self) -> &GpuSizes {
        &self.expected_gpu_sizes
    }

    /// The sizes that a new claim for a fraction has to cover. There always is one, because an
    /// autoscaler sees only pods that have their claims. A claim is replaced if the guess was wrong.
    pub fn sizes_for_fractions(&self) -> GpuSizes {
        let candidates = [self.gpu_sizes(), self.expected_gpu_sizes.clone()];
        let known = candidates
            .into_iter()
            .find(|sizes| sizes.mib().next().is_some());
        known.unwrap_or_else(|| GpuSizes::from_mib([T4_USABLE_MIB]))
    }

    /// Whether the gate `DRAConsumableCapacity` is on, or `None` if no GPU is published to tell
    /// from. The driver publishes GPUs as shareable exactly when it is on.
    pub fn published_gpus_are_shareable(&self) -> Option<bool> {
        self.physical_models()
            .map(|model| model.shareable)
            .reduce(|all, this| all && this)
    }

    /// The mode of a class, or `None` if the class is not for our driver. The chart's own classes
    /// count even before the watch has delivered them.
    pub fn mode_of(&self, class_name: &str) -> Option<Mode> {
        match self.classes.get(class_name) {
            Some(class) => class.ours.then_some(class.mode),
            None => Class::builtin(class_name).map(|class| class.mode),
        }
    }

    pub fn uses_our_classes(&self, spec: &ClaimSpec) -> bool {
        spec.sub_requests()
            .any(|sub_request| self.mode_of(&sub_request.class).is_some())
    }

    pub fn has_budget(&self, namespace: &str) -> bool {
        in_namespace(&self.budgets, namespace).next().is_some()
    }

    /// What the namespace's LimitRanges say about GPU resources.
    pub fn gpu_limits(&self, namespace: &str) -> Vec<GpuLimit> {
        let ranges = in_namespace(&self.limit_ranges, namespace);
        ranges.flat_map(|(_, limits)| limits.clone()).collect()
    }

    pub fn waiting_pods(&self) -> impl Iterator<Item = (&ObjectKey, &Pod, &Waiting)> + Clone {
        let pods = self.pods.waiting().iter();
        pods.filter_map(|(key, pod)| Some((key, pod, pod.waiting.as_deref()?)))
    }

    pub fn waiting_pod(&self, key: &ObjectKey) -> Option<(&ObjectKey, &Pod, &Waiting)> {
        let (key, pod) = self.pods.waiting().get_key_value(key)?;
        Some((key, pod, pod.waiting.as_deref()?))
    }

    pub fn waiting_pods_in<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a Pod)> {
        in_namespace(self.pods.waiting(), namespace)
    }

    /// What the driver has reported for each of a pod's sized containers.
    pub(super) fn usage_of(&self, key: &ObjectKey, pod: &Pod) -> Vec<Option<ClaimUsage>> {
        let containers = pod.autosized.iter().flat_map(|sized| &sized.containers);
        let usage = |position: usize| {
            let name = pod.claims.get(position)?.claim.as_ref()?;
            self.claims
                .get(&key.sibling(name))?
                .usage
                .as_deref()
                .cloned()
        };
        containers.map(|container| usage(container.claim)).collect()
    }

    /// Changes a node. The node is added if it is new, and removed once nothing refers to it.
    pub(super) fn update_node(&mut self, name: &str, update: impl FnOnce(&mut Node)) {
        self.version += 1;
        self.nodes.update(name, self.version, update);
    }

    pub(super) fn intern_mobility(&mut self, new: Arc<Mobility>) -> Arc<Mobility> {
        if self.mobilities.len() == self.mobilities.capacity() {
            self.mobilities
                .retain(|_, each| Arc::strong_count(each) > 1);
            self.mobilities.reserve(self.mobilities.len());
        }
        let known = self
            .mobilities
            .entry(fingerprint(&new))
            .or_insert_with(|| new.clone());
        if *known == new { known.clone() } else { new }
    }
}

#[cfg(test)]
mod tests {
    use crate::state::fixtures::*;

    #[test]
    fn published_gpus_show_whether_consumable_capacity_is_on() {
        assert_eq!(cluster(&["t4"]).published_gpus_are_shareable(), Some(true));
        assert_eq!(
            cluster_without_gate(&["t4"]).published_gpus_are_shareable(),
            Some(false)
        );
        assert_eq!(cluster(&[]).published_gpus_are_shareable(), None);
    }
}
