//! This file decides which nodes get a taint that steers pods without a GPU to other nodes.
//!
//! The scheduler sends such a pod to the emptiest node. There it keeps the node from being removed,
//! and takes the CPU that the GPUs' pods would need. The taint's effect is `PreferNoSchedule`, so
//! it never keeps a pod from starting.

use std::sync::Arc;

use crate::{
    model::{ConsumedCapacity, FREE_GPU_TAINT, Node, untolerated_taint},
    state::ClusterState,
};

pub const EFFECT: &str = "PreferNoSchedule";

/// Karpenter takes the taint for a hard one, and would not consolidate pods onto such a node.
const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";
/// Nothing is tainted until so many GPU nodes have a pod without a GPU. The taints then stay for as
/// long as one has, so that a single pod does not set and remove them all.
const MIN_NODES_WITH_SUCH_PODS: usize = 4;
/// Nor unless so many nodes stay untainted, over which a workload's replicas can still spread.
const MIN_UNTAINTED_NODES: usize = 4;

pub fn has_free_gpu(node: &Node) -> bool {
    node.real_gpus()
        .any(|gpu| gpu.expected == ConsumedCapacity::default())
}

pub fn is_tainted(node: &Node) -> bool {
    node.taint_value(FREE_GPU_TAINT).is_some()
}

pub fn nodes_with_pods_without_gpus(state: &ClusterState) -> usize {
    let nodes = state.nodes().iter();
    nodes
        .filter(|node| node.pods_without_devices > 0 && !node.gpus.is_empty())
        .count()
}

/// Whether the nodes that have a free GPU should have the taint.
pub fn is_needed(state: &ClusterState) -> bool {
    let is_alternative = |node: &&Node| {
        let takes_any_pod = node
            .info
            .as_ref()
            .is_some_and(|info| untolerated_taint(&info.taints, &[]).is_none());
        takes_any_pod && !has_free_gpu(node)
    };
    let min_nodes = if state.marked_nodes().any(is_tainted) {
        1
    } else {
        MIN_NODES_WITH_SUCH_PODS
    };
    nodes_with_pods_without_gpus(state) >= min_nodes
        && state
            .nodes()
            .iter()
            .filter(is_alternative)
            .nth(MIN_UNTAINTED_NODES - 1)
            .is_some()
}

/// The nodes that have to change, each with whether it should have the taint.
pub fn changes(state: &ClusterState, is_enabled: bool) -> Vec<(Arc<str>, bool)> {
    if !is_enabled || !is_needed(state) {
        let tainted = state.marked_nodes().filter(|node| is_tainted(node));
        return tainted.map(|node| (node.name.clone(), false)).collect();
    }
    let nodes = state.nodes().iter();
    nodes
        .filter_map(|node| {
            let is_karpenters = node.info.as_ref()?.labels.contains_key(KARPENTER_LABEL);
            let is_wanted = has_free_gpu(node) && !is_karpenters;
            (is_wanted != is_tainted(node)).then(|| (node.name.clone(), is_wanted))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::state::fixtures::*;

    #[test]
    fn nodes_are_tainted_only_where_pods_without_gpus_come_and_have_somewhere_else_to_go() {
        for (owner, nodes_with_pods, full_nodes, expected) in [
            ("ReplicaSet", 4, 4, 2),
            ("ReplicaSet", 3, 4, 0),
            ("ReplicaSet", 4, 3, 0),
            ("DaemonSet", 6, 4, 0),
        ] {
            let mut state = cluster(&["t4"; 6]);
            for number in 0..nodes_with_pods {
                let owners = [json!({"apiVersion": "", "kind": owner, "name": "", "uid": ""})];
                state.apply::<Pod>(&parse(json!({
                    "metadata": {"name": number.to_string(), "ownerReferences": owners},
                    "spec": {"containers": [], "nodeName": format!("n{number}")},
                })));
            }
            for number in 0..full_nodes {
                state.allocate(&format!("n{number}"), "g0", "1Gi", 0);
            }
            assert_eq!(changes(&state, true).len(), expected);
            assert_eq!(changes(&state, false), []);
        }
    }
}
