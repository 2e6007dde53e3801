//! This file defines the cluster's state and the lookups on it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use tranche_api::{cluster::Cluster, config::Mode, units::Bytes};

use crate::{
    model::{
        AllocatedDevice, Claim, ClaimSpec, Class, ConsumedCapacity, DisruptionBudget, Gpu,
        GpuLimit, GpuModel, GpuQuota, GpuSizes, Node, ObjectKey, OwnerPod, Pod, Resources,
        TaintRule, Template, Waiting, in_namespace, quota_usage::QuotaUsage,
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
    /// How many more such pods would fit on the node's GPUs afterwards.
    pub spare: usize,
    /// When the node was chosen.
    pub given: Instant,
}

pub struct ClusterState {
    /// The Kubernetes version and its feature gates.
    pub cluster: Cluster,
    pub classes: BTreeMap<String, Class>,
    pub claims: BTreeMap<ObjectKey, Claim>,
    pub templates: BTreeMap<ObjectKey, Template>,
    pub pods: BTreeMap<ObjectKey, Pod>,
    /// The pods that have [`Pod::waiting`].
    pub waiting: BTreeSet<ObjectKey>,
    /// Limits on GPU memory, by the ResourceQuota that sets them.
    pub budgets: BTreeMap<ObjectKey, Bytes>,
    /// The same for SMs, in percent of a GPU, and for whole GPUs.
    pub sm_budgets: BTreeMap<ObjectKey, u64>,
    pub whole_gpu_budgets: BTreeMap<ObjectKey, u64>,
    /// The pod of each claim that was made from a template.
    pub claim_owners: BTreeMap<ObjectKey, OwnerPod>,
    pub disruption_budgets: BTreeMap<ObjectKey, DisruptionBudget>,
    /// The UIDs of claims that were recently deleted.
    pub deleted_claims: HashMap<Box<str>, Instant>,
    pub quotas: BTreeMap<ObjectKey, GpuQuota>,
    /// What translated claims count for in those quotas.
    pub claim_usages: BTreeMap<ObjectKey, QuotaUsage>,
    /// The UIDs of pods and claims that have recently stopped counting in such a quota.
    pub left_quotas: HashMap<Box<str>, Instant>,
    /// What each LimitRange says about GPU resources.
    pub limit_ranges: BTreeMap<ObjectKey, Vec<GpuLimit>>,
    /// The pods that have [`Pod::waits_for_device_plugin`].
    pub waiting_for_device_plugin: BTreeSet<ObjectKey>,
    /// The sizes of all GPUs that were ever published, and of those that an autoscaler can add.
    pub expected_gpu_sizes: GpuSizes,
    pub(super) taint_rules: Vec<TaintRule>,
    pub selectors: SelectorCache,
    /// Changes whenever any other field does.
    pub version: u64,
    nodes: Vec<Node>,
    /// The position of each node in `nodes`.
    node_index: HashMap<Arc<str>, usize>,
    pub(super) nominations: BTreeMap<ObjectKey, Nomination>,
    /// The node that each ResourceSlice belongs to.
    pub(super) slice_nodes: HashMap<ObjectKey, Arc<str>>,
    /// One copy of each model, shared by all its GPUs.
    pub(super) models: HashMap<u64, Arc<GpuModel>>,
    /// One copy of each spec, so that a Deployment's thousand claims take the memory of one.
    specs: HashSet<Arc<ClaimSpec>>,
}

impl ClusterState {
    pub fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            classes: BTreeMap::new(),
            claims: BTreeMap::new(),
            templates: BTreeMap::new(),
            pods: BTreeMap::new(),
            waiting: BTreeSet::new(),
            budgets: BTreeMap::new(),
            sm_budgets: BTreeMap::new(),
            whole_gpu_budgets: BTreeMap::new(),
            claim_owners: BTreeMap::new(),
            disruption_budgets: BTreeMap::new(),
            deleted_claims: HashMap::new(),
            quotas: BTreeMap::new(),
            claim_usages: BTreeMap::new(),
            left_quotas: HashMap::new(),
            limit_ranges: BTreeMap::new(),
            waiting_for_device_plugin: BTreeSet::new(),
            expected_gpu_sizes: GpuSizes::default(),
            taint_rules: Vec::new(),
            selectors: SelectorCache::default(),
            version: 0,
            nodes: Vec::new(),
            node_index: HashMap::new(),
            nominations: BTreeMap::new(),
            slice_nodes: HashMap::new(),
            models: HashMap::new(),
            specs: HashSet::new(),
        }
    }

    /// In no particular order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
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
            .flat_map(Claim::allocated_devices)
            .filter(may_use_mps);
        let nodes: BTreeSet<&str> = shares.map(|allocated| &*allocated.node).collect();
        nodes.into_iter().map(Into::into).collect()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        let index = *self.node_index.get(name)?;
        Some(&self.nodes[index])
    }

    /// `None` if the device is not published at present.
    pub fn gpu(&self, allocated: &AllocatedDevice) -> Option<&Gpu> {
        self.node(&allocated.node)?.gpu(&allocated.device)
    }

    /// One device of each published model. Placeholders are left out.
    pub fn one_gpu_per_model(&self) -> Vec<&Gpu> {
        let mut found: Vec<&Gpu> = Vec::new();
        for gpu in self.nodes.iter().flat_map(Node::real_gpus) {
            let is_known = found
                .iter()
                .any(|known| Arc::ptr_eq(&known.model, &gpu.model));
            if !is_known {
                found.push(gpu);
            }
        }
        found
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

    /// The ResourceQuotas that set a budget. One that limits several resources comes several times.
    pub fn budget_quotas(&self) -> impl Iterator<Item = &ObjectKey> {
        self.budgets
            .keys()
            .chain(self.sm_budgets.keys())
            .chain(self.whole_gpu_budgets.keys())
    }

    pub fn has_budget(&self, namespace: &str) -> bool {
        let mut others = in_namespace(&self.sm_budgets, namespace)
            .chain(in_namespace(&self.whole_gpu_budgets, namespace));
        in_namespace(&self.budgets, namespace).next().is_some() || others.next().is_some()
    }

    /// What the namespace's LimitRanges say about GPU resources.
    pub fn gpu_limits(&self, namespace: &str) -> Vec<GpuLimit> {
        let ranges = in_namespace(&self.limit_ranges, namespace);
        ranges.flat_map(|(_, limits)| limits.clone()).collect()
    }

    pub fn waiting_pods(&self) -> impl Iterator<Item = (&ObjectKey, &Pod, &Waiting)> {
        self.waiting.iter().filter_map(|key| {
            let pod = self.pods.get(key)?;
            Some((key, pod, pod.waiting.as_deref()?))
        })
    }

    /// Changes a node. The node is added if it is new, and removed once nothing refers to it.
    pub(super) fn update_node(&mut self, name: &str, update: impl FnOnce(&mut Node)) {
        let index = match self.node_index.get(name) {
            Some(index) => *index,
            None => self.add_node(name.into()),
        };
        self.version += 1;
        let node = &mut self.nodes[index];
        node.version = self.version;
        update(node);
        if node.is_unreferenced() {
            self.remove_node(index);
        }
    }

    fn add_node(&mut self, name: Arc<str>) -> usize {
        let index = self.nodes.len();
        self.nodes.push(Node::named(name.clone()));
        self.node_index.insert(name, index);
        index
    }

    fn remove_node(&mut self, index: usize) {
        let removed = self.nodes.swap_remove(index);
        self.node_index.remove(&removed.name);
        if let Some(moved) = self.nodes.get(index) {
            self.node_index.insert(moved.name.clone(), index);
        }
    }

    /// Returns the shared copy of `spec`.
    pub(super) fn intern(&mut self, spec: Arc<ClaimSpec>) -> Arc<ClaimSpec> {
        if let Some(known) = self.specs.get(&spec) {
            return known.clone();
        }
        // Unused specs are dropped only when the set is full, which spreads the cost thinly.
        if self.specs.len() == self.specs.capacity() {
            self.specs.retain(|spec| Arc::strong_count(spec) > 1);
            self.specs.reserve(self.specs.len());
        }
        self.specs.insert(spec.clone());
        spec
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
