//! This file keeps the types of node that an autoscaler may add: those that the chart's values list,
//! and those that the cluster has had.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use k8s_openapi::{
    api::core::v1 as core, apimachinery::pkg::api::resource::Quantity as ApiQuantity,
};
use serde::Deserialize;
use tranche_api::{
    cluster::Cluster,
    device::PublishedDevice,
    names::GPU_NODE_LABEL,
    products::{self, GpuProduct, PRODUCTS},
    quantity::Quantity,
    slices::slices,
    units::Bytes,
};

use crate::{
    model::{Node, Resources, Taint, fingerprint},
    state::ClusterState,
};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
const INSTANCE_TYPE_LABEL: &str = "node.kubernetes.io/instance-type";
/// The numbers of GPUs that nodes come with.
const NODE_SIZES: [usize; 5] = [1, 2, 4, 8, 16];
const MAX_REMEMBERED: usize = 256;
/// The kubelet's default.
const MAX_PODS: u64 = 110;
/// More CPU and memory than any pods need.
const UNLIMITED: Resources = Resources {
    milli_cpu: 1 << 40,
    memory: Bytes(1 << 60),
    pods: MAX_PODS,
};
/// What even a cloud's smallest GPU node has room for.
const SMALL_NODE: Resources = Resources {
    milli_cpu: 2000,
    memory: Bytes::gib(8),
    pods: 0,
};

/// An entry of the chart value `autoscaling.nodeGroups`.
#[derive(Clone, Debug)]
pub struct NodeGroup {
    gpus: Vec<GpuProduct>,
    allocatable: Resources,
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct WrittenGroup {
    gpus: String,
    #[serde(default)]
    allocatable: BTreeMap<String, serde_json::Value>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

impl std::str::FromStr for NodeGroup {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let written: WrittenGroup =
            serde_json::from_str(json).map_err(|error| error.to_string())?;
        let amount = |name: &str| {
            let text = written
                .allocatable
                .get(name)
                .map(|value| value.to_string().replace('"', ""));
            let parse = |text: String| {
                text.parse::<Quantity>()
                    .map_err(|_| format!("{name}: {text} is not a quantity"))
            };
            text.map(parse).transpose()
        };
        let allocatable = Resources {
            milli_cpu: amount("cpu")?.map_or(UNLIMITED.milli_cpu, |cpu| cpu.milli().max(0) as u64),
            memory: amount("memory")?.map_or(UNLIMITED.memory, Into::into),
            pods: amount("pods")?.map_or(MAX_PODS, Quantity::ceil),
        };
        Ok(Self {
            gpus: products::parse_list(&written.gpus).map_err(|error| error.to_string())?,
            allocatable,
            labels: written.labels,
        })
    }
}

impl NodeGroup {
    /// The usable memory of its GPUs.
    pub fn gpu_sizes_mib(&self) -> impl Iterator<Item = u64> {
        self.gpus
            .iter()
            .map(|card| card.to_published_device("", 0).capacity.memory.floor_mib())
    }

    /// Nodes with these GPUs, and with more CPU and memory than any pods need.
    pub fn with_gpus(gpus: Vec<GpuProduct>) -> Self {
        Self {
            gpus,
            allocatable: UNLIMITED,
            labels: BTreeMap::new(),
        }
    }

    /// Adds a node of this group to a copy of the cluster's state.
    pub(crate) fn add_node(
        &self,
        state: &mut ClusterState,
        name: &str,
        more_labels: &BTreeMap<String, String>,
    ) {
        let amounts = [
            ("cpu", format!("{}m", self.allocatable.milli_cpu)),
            ("memory", self.allocatable.memory.0.to_string()),
            ("pods", self.allocatable.pods.to_string()),
        ];
        let mut node = core::Node::default();
        node.metadata.name = Some(name.into());
        node.metadata.labels = Some(
            self.labels
                .clone()
                .into_iter()
                .chain(more_labels.clone())
                .collect(),
        );
        node.status.get_or_insert_default().allocatable = Some(
            amounts
                .map(|(name, amount)| (name.into(), ApiQuantity(amount)))
                .into(),
        );
        state.apply(&node);

        let device = |(index, card): (_, &GpuProduct)| PublishedDevice {
            name: format!("gpu-{index}"),
            ..card.to_published_device(name, index)
        };
        let devices: Vec<_> = (0..).zip(&self.gpus).map(device).collect();
        for slice in slices(name, &devices, state.cluster()) {
            state.apply(&slice);
        }
    }

    fn node_type(&self, cluster: Cluster) -> NodeType {
        let mut state = ClusterState::new(cluster);
        self.add_node(
            &mut state,
            "new",
            &[(HOSTNAME_LABEL.into(), String::new())].into(),
        );
        NodeType {
            node: state.node("new").cloned().unwrap_or_default(),
            selector: self.labels.clone(),
        }
    }
}

#[derive(Clone)]
pub(super) struct NodeType {
    /// Such a node as it would be before its first pod.
    pub node: Node,
    /// The labels by which a stand-in asks for this type.
    pub selector: BTreeMap<String, String>,
}

impl NodeType {
    /// The CPU and the memory that a stand-in can request and still fit on such a node, whose
    /// daemons need an unknown part of it.
    pub fn safe_request(&self) -> Resources {
        let total = self
            .node
            .info
            .as_ref()
            .map(|info| info.allocatable)
            .unwrap_or_default();
        let safe = |total: u64, unknown: u64, small: u64| {
            if total == unknown {
                small
            } else {
                total / 4 * 3
            }
        };
        Resources {
            milli_cpu: safe(total.milli_cpu, UNLIMITED.milli_cpu, SMALL_NODE.milli_cpu),
            memory: Bytes(safe(
                total.memory.0,
                UNLIMITED.memory.0,
                SMALL_NODE.memory.0,
            )),
            pods: 0,
        }
    }

    fn like(existing: &Node) -> Self {
        let mut node = existing.as_new();
        let mut selector = BTreeMap::new();
        if let Some(info) = node.info.as_mut().map(Arc::make_mut) {
            info.labels.insert(HOSTNAME_LABEL.into(), String::new());
            info.taints.retain(|taint| !is_passing(taint));
            let instance_type = info.labels.get(INSTANCE_TYPE_LABEL).cloned();
            selector.extend(instance_type.map(|name| (INSTANCE_TYPE_LABEL.into(), name)));
        }
        Self { node, selector }
    }
}

/// Whether a node has this taint only while it starts.
pub(super) fn is_startup_taint(taint: &Taint) -> bool {
    let parts = [
        "not-ready",
        "uninitialized",
        "unregistered",
        "startup-taint",
        "ignore-taint",
    ];
    parts.iter().any(|part| taint.key.contains(part))
}

/// Whether a taint is about the state of one node, so that a new one would not have it.
fn is_passing(taint: &Taint) -> bool {
    let prefixes = [
        "node.kubernetes.io/",
        "karpenter.sh/",
        "ToBeDeleted",
        "status-taint.",
    ];
    is_startup_taint(taint) || prefixes.iter().any(|prefix| taint.key.starts_with(prefix))
}

#[derive(Default)]
pub struct NodeTypes {
    groups: Vec<NodeGroup>,
    /// Each with the version of the state in which a node of the type last changed.
    seen: BTreeMap<u64, (u64, NodeType)>,
    observed_version: u64,
    /// They take long to make, and never change.
    guesses: OnceLock<Vec<(&'static str, NodeType)>>,
}

impl NodeTypes {
    pub fn new(groups: Vec<NodeGroup>) -> Self {
        Self {
            groups,
            ..Self::default()
        }
    }

    /// Remembers the types of the present nodes, for a time when the cluster has none.
    pub fn observe(&mut self, state: &ClusterState) {
        for node in state
            .nodes()
            .iter()
            .filter(|node| node.version > self.observed_version)
        {
            let is_whole = node.complete && node.withdrawn.is_none() && node.gpu_count() > 0;
            let Some(info) = node.info.as_ref().filter(|_| is_whole) else {
                continue;
            };
            let is_shared = |name: &String| {
                name != HOSTNAME_LABEL
                    && name != GPU_NODE_LABEL
                    && !info.advertised.labels.contains_key(name)
            };
            let labels: Vec<_> = info
                .labels
                .iter()
                .filter(|(name, _)| is_shared(name))
                .collect();
            let models: Vec<_> = node.real_gpus().map(|gpu| gpu.model.id).collect();
            let identity = fingerprint((labels, models, info.allocatable.milli_cpu));
            self.seen
                .insert(identity, (node.version, NodeType::like(node)));
        }
        self.observed_version = state.version();
        if self.seen.len() > MAX_REMEMBERED {
            let mut versions: Vec<u64> = self.seen.values().map(|(version, _)| *version).collect();
            versions.sort();
            let oldest_kept = versions[versions.len() - MAX_REMEMBERED];
            self.seen.retain(|_, (version, _)| *version >= oldest_kept);
        }
    }

    /// Whether the autoscaler has no types but the known ones.
    fn is_complete(&self) -> bool {
        !self.groups.is_empty()
    }

    /// In the order in which to try them.
    fn known(&self, cluster: Cluster) -> Vec<NodeType> {
        if !self.is_complete() {
            let mut types: Vec<_> = self.seen.values().map(|(_, each)| each.clone()).collect();
            // Asking for too few nodes costs another round, and asking for too many costs money.
            types.sort_by_key(|each| {
                let memory = each.node.real_gpus().map(|gpu| gpu.model.total.memory().0);
                std::cmp::Reverse(memory.max())
            });
            let product = |each: &NodeType| {
                each.node
                    .real_gpus()
                    .next()
                    .map(|gpu| gpu.model.text("productName").to_owned())
            };
            if types.iter().all(|each| product(each) == product(&types[0])) {
                types.iter_mut().for_each(|each| each.selector.clear());
            }
            return types;
        }
        // A node of the group tells its true size, so that a wrong value cannot ask for nodes for ever.
        let with_true_size = |group: &NodeGroup| {
            let is_member = |each: &&NodeType| {
                let labels = each.node.info.iter().flat_map(|info| &info.labels);
                labels
                    .filter(|(name, value)| group.labels.get(*name) == Some(value))
                    .count()
                    == group.labels.len()
            };
            let is_told_apart = !group.labels.is_empty() || self.groups.len() == 1;
            match self
                .seen
                .values()
                .map(|(_, each)| each)
                .find(is_member)
                .filter(|_| is_told_apart)
            {
                Some(member) => NodeType {
                    selector: group.labels.clone(),
                    ..member.clone()
                },
                None => group.node_type(cluster),
            }
        };
        self.groups.iter().map(with_true_size).collect()
    }
}

/// The nodes that an autoscaler may add, as far as one pass needs to know them.
pub struct NewNodes<'a> {
    types: &'a NodeTypes,
    cluster: Cluster,
    known: OnceCell<Vec<NodeType>>,
}

impl<'a> NewNodes<'a> {
    pub fn new(types: &'a NodeTypes, cluster: Cluster) -> Self {
        Self {
            types,
            cluster,
            known: OnceCell::new(),
        }
    }

    pub(super) fn known(&self) -> &[NodeType] {
        self.known.get_or_init(|| self.types.known(self.cluster))
    }

    /// The nodes that it might have besides, each with its product's name. The largest card comes
    /// first.
    pub(super) fn guesses(&self) -> &[(&'static str, NodeType)] {
        self.types.guesses.get_or_init(|| {
            let mut cards = if self.types.is_complete() {
                Vec::new()
            } else {
                PRODUCTS.to_vec()
            };
            cards.sort_by_key(|card| std::cmp::Reverse(card.total));
            let of_card = |card: GpuProduct| {
                NODE_SIZES.map(|count| {
                    (
                        card.product_name,
                        NodeGroup::with_gpus(vec![card; count]).node_type(self.cluster),
                    )
                })
            };
            cards.into_iter().flat_map(of_card).collect()
        })
    }
}
