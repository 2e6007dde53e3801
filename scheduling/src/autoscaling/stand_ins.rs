//! This file packs the waiting pods, first on the nodes that exist and then on new ones. Each new
//! node that they need becomes a stand-in.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use tranche_api::{
    names::{DEVICE_PLUGIN_LABEL, GPU_NODE_LABEL, NVIDIA_GPU},
    text::stable_hash,
    units::Bytes,
};

use super::{
    node_types::{NewNodes, NodeType, is_startup_taint},
    waiting::{AlikePods, groups_of},
};
use crate::{
    advertise::is_kept_label,
    allocator::{Against, Allocator, Fit, NodeRoom},
    model::{
        ConsumedCapacity, ExpectedNode, Node, NodeConstraints, Resources, Toleration,
        json::avoid_nodes_with,
    },
    state::{ClusterState, UnboundPod},
};

/// For so long, the taints of a node that is starting are expected to go.
const STARTUP_TIME: Duration = Duration::from_secs(15 * 60);

/// Puts pods on the nodes that have just come, and that their claims or tolerations do not allow for
/// yet. Returns the nodes that would stay idle.
fn fill_existing_nodes<'a>(
    state: &ClusterState,
    nodes: &'a [ExpectedNode],
    groups: &mut [AlikePods],
    now: Timestamp,
) -> Vec<&'a Node> {
    let has_just_come = |node: &&Node| {
        let mut taints = node.info.iter().flat_map(|info| &info.taints);
        node.gpu_count() > 0 && (node.is_idle() || taints.any(is_startup_taint))
    };
    let mut nodes: Vec<&Node> = nodes
        .iter()
        .map(|node| &**node)
        .filter(has_just_come)
        .collect();
    let mut rooms: BTreeMap<&str, NodeRoom> = BTreeMap::new();
    for group in groups {
        let Ok(allocator) = Allocator::for_specs(state, group.claims.iter().map(|(spec, _)| *spec))
        else {
            continue;
        };
        for &node in &nodes {
            let Some(info) = node.info.as_ref().filter(|_| group.count > 0) else {
                continue;
            };
            let is_starting = now < info.created + STARTUP_TIME;
            let mut taints = info.taints.clone();
            taints.retain(|taint| !(is_starting && is_startup_taint(taint)));
            // A claim for a fraction may not cover an idle node's size of GPU yet.
            let may_fit = || {
                node.is_idle()
                    || (!group.is_one_per_node
                        && matches!(allocator.fit(node, Against::Expected), Fit::Yes(_)))
            };
            if group
                .node_constraints
                .allow(&node.name, &info.labels, &taints)
                && may_fit()
            {
                let room = rooms
                    .entry(&node.name)
                    .or_insert_with(|| NodeRoom::with_nominated_pods(node));
                group.count -= group.fill(state, room, group.count);
            }
        }
    }
    let gets_no_pod = |node: &Node| {
        rooms
            .get(&*node.name)
            .is_none_or(|room| room.placed().pods == 0)
    };
    nodes.retain(|node| node.is_idle() && gets_no_pod(node));
    nodes
}

/// Whether an autoscaler might add a node that holds the pod.
pub fn fits_on_new_node(state: &ClusterState, pod: &UnboundPod, new_nodes: &NewNodes) -> bool {
    pod.claims.tied_to.is_none() && choose_type(state, &AlikePods::of(pod), new_nodes).is_some()
}

/// Returns `None` for pods that could never run.
///
/// Where no known type will do, it assumes the largest card. That asks for too few nodes rather than
/// too many, and the first node to come tells the true type.
fn choose_type(state: &ClusterState, group: &AlikePods, new_nodes: &NewNodes) -> Option<NodeType> {
    let allowed: Vec<_> = new_nodes
        .known()
        .iter()
        .filter(|each| group.may_run_on(each))
        .collect();
    let holds_one = |each: &NodeType| group.per_node(state, each, 1) == 1;
    if let Some(found) = allowed.iter().find(|each| holds_one(each)) {
        return Some((*found).clone());
    }
    // The autoscaler would add more of the cards that it has added before.
    let gpus = || allowed.iter().flat_map(|each| each.node.real_gpus());
    let is_likely = |product: &str| {
        allowed.is_empty() || gpus().any(|gpu| gpu.model.text("productName") == product)
    };
    let mut guesses = new_nodes.guesses().iter();
    let (_, guess) = guesses
        .find(|(product, each)| is_likely(product) && group.may_run_on(each) && holds_one(each))?;
    // If a known node is as large and does not hold the pod, another such node would not either.
    let is_as_large = |each: &&NodeType| {
        each.node.real_gpus().count() >= guess.node.real_gpus().count()
            && group.resources.fits_in(each.node.free_resources())
    };
    (!allowed.iter().any(is_as_large)).then(|| guess.clone())
}

struct NewNode<'a> {
    node_type: NodeType,
    room: NodeRoom,
    node_constraints: &'a NodeConstraints,
    /// The most CPU and the most memory that one of its pods requests.
    largest_pod: Resources,
    /// Since when its first pods have waited.
    since: Timestamp,
    /// Whether pods were left over for another node.
    is_full: bool,
}

impl NewNode<'_> {
    fn take(&mut self, state: &ClusterState, group: &mut AlikePods) {
        let placed = group.fill(state, &mut self.room, group.count);
        group.count -= placed;
        if placed > 0 {
            self.largest_pod = self.largest_pod.max(group.resources);
        }
        self.is_full |= placed > 0 && group.count > 0;
    }

    /// A full node asks for all its GPUs, so that the autoscaler cannot put two such on one node.
    fn stand_in(&self) -> StandIn {
        let node = self.room.node();
        let gpus = node
            .real_gpus()
            .filter(|gpu| self.is_full || gpu.allocated != ConsumedCapacity::default());
        let limit = self.node_type.safe_request().max(self.largest_pod);
        // A node gets these labels from Tranche, so no autoscaler expects it to have them.
        let is_ours = |key: &str| key == GPU_NODE_LABEL || is_kept_label(key);
        let mut node_constraints = self.node_constraints.clone();
        node_constraints.labels.retain(|key, _| !is_ours(key));
        for requirements in node_constraints
            .terms
            .iter_mut()
            .flat_map(|term| &mut term.match_expressions)
        {
            requirements.retain(|requirement| !is_ours(&requirement.key));
        }
        node_constraints
            .labels
            .extend(self.node_type.selector.clone());
        StandIn {
            gpus: gpus.count(),
            milli_cpu: self.room.placed().milli_cpu.min(limit.milli_cpu),
            memory: self.room.placed().memory.min(limit.memory),
            node_constraints,
        }
    }

    /// Whether a node such as the stand-in asks for has come already, and is of no use to the pods.
    /// Asking on would add nodes for ever.
    fn is_like_idle_node(&self, idle: &Node) -> bool {
        let stand_in = self.stand_in();
        let resources = Resources {
            milli_cpu: stand_in.milli_cpu,
            memory: stand_in.memory,
            pods: 1,
        };
        idle.info.as_ref().is_some_and(|info| {
            info.created > self.since
                && stand_in.gpus <= idle.gpu_count()
                && resources.fits_in(idle.free_resources())
                && stand_in
                    .node_constraints
                    .allow(&idle.name, &info.labels, &[])
        })
    }
}

/// What one new node has to have.
#[derive(Clone, Debug, PartialEq)]
pub struct StandIn {
    pub gpus: usize,
    milli_cpu: u64,
    memory: Bytes,
    node_constraints: NodeConstraints,
}

impl StandIn {
    /// Fills in the pod template that the chart provides.
    pub fn pod(&self, template: &Value) -> Value {
        let mut pod = template.clone();
        let spec = &mut pod["spec"];
        spec["containers"][0]["resources"] = json!({
            "requests": {"cpu": format!("{}m", self.milli_cpu), "memory": self.memory.0.to_string()},
            "limits": {NVIDIA_GPU: self.gpus.to_string()},
        });
        spec["nodeSelector"] = json!(self.node_constraints.labels);
        spec["tolerations"] = self
            .node_constraints
            .tolerations
            .iter()
            .map(toleration)
            .collect();
        let required = json!({"nodeSelectorTerms": self.node_constraints.terms});
        spec["affinity"] =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        avoid_nodes_with(&mut pod, GPU_NODE_LABEL);
        // It would start there, and take a real GPU.
        avoid_nodes_with(&mut pod, DEVICE_PLUGIN_LABEL);
        pod
    }
}

fn toleration(toleration: &Toleration) -> Value {
    let operator = if toleration.value.is_some() {
        "Equal"
    } else {
        "Exists"
    };
    json!({"key": toleration.key, "operator": operator, "value": toleration.value, "effect": toleration.effect})
}

/// The stand-ins for pods that have found no room on `nodes`, by name. A name follows from the
/// content, so that any leader arrives at the same pods.
pub fn stand_ins(
    state: &ClusterState,
    (pods, nodes): (&[&UnboundPod], &[ExpectedNode]),
    new_nodes: &NewNodes,
    at_most: usize,
    now: Timestamp,
) -> BTreeMap<String, StandIn> {
    let mut groups = groups_of(pods);
    let idle_nodes = fill_existing_nodes(state, nodes, &mut groups, now);
    groups.retain(|group| group.count > 0);
    if groups.is_empty() {
        return BTreeMap::new();
    }
    let with_type = |group| Some((choose_type(state, &group, new_nodes)?, group));
    let mut groups: Vec<_> = groups.into_iter().filter_map(with_type).collect();
    // The largest pods go first, and smaller ones fill the gaps.
    groups.sort_by_cached_key(|(node_type, group)| {
        1000 * group.per_node(state, node_type, usize::MAX)
            / node_type.node.real_gpus().count().max(1)
    });

    // Pods for which no autoscaler has a node must not use up the stand-ins of all others.
    let for_each_group = (at_most / groups.len().max(1)).max(1);
    let mut nodes: Vec<NewNode> = Vec::new();
    for (node_type, mut group) in groups {
        let node_constraints = group.node_constraints;
        for node in nodes
            .iter_mut()
            .filter(|node| node.node_constraints == node_constraints)
        {
            node.take(state, &mut group);
        }
        let at_most = at_most.min(nodes.len() + for_each_group);
        while group.count > 0 && nodes.len() < at_most {
            let mut node = NewNode {
                node_type: node_type.clone(),
                room: NodeRoom::of(&node_type.node),
                node_constraints: group.node_constraints,
                largest_pod: Resources::default(),
                since: group.since,
                is_full: false,
            };
            node.take(state, &mut group);
            if idle_nodes.iter().any(|idle| node.is_like_idle_node(idle)) {
                break;
            }
            nodes.push(node);
        }
    }

    let mut copies: BTreeMap<u64, usize> = BTreeMap::new();
    let name = |node: &NewNode| {
        let stand_in = node.stand_in();
        // Cluster Autoscaler waits until a GPU pod is 30 seconds old. If each further waiting pod
        // replaced the stand-in, a trickle of them would keep the node from coming.
        let magnitudes = [stand_in.milli_cpu, stand_in.memory.0].map(u64::checked_ilog2);
        let identity = (
            stand_in.gpus,
            &stand_in.node_constraints,
            node.largest_pod,
            magnitudes,
        );
        let hash = stable_hash(&format!("{identity:?}")) >> 24;
        let number = copies.entry(hash).or_default();
        *number += 1;
        (format!("tranche-stand-in-{hash:010x}-{number}"), stand_in)
    };
    nodes.iter().map(name).collect()
}
