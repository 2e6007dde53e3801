//! This file decides which labels and extended resources to set on a Node and to remove from it.
//! It changes only those that are missing, or that still have the value which Tranche gave them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Map, Value, json};
use tranche_api::{
    advertised::{ADVERTISED_ANNOTATION, Advertised},
    event::{EventSpec, InvolvedObject},
    names::{DEVICE_PLUGIN_LABEL, GPU_NODE_LABEL, NVIDIA_GPU},
};

use super::device_plugin::advertised_for;
use crate::{
    model::{Node, NodeInfo, resource_names::is_device_plugin_resource},
    state::ClusterState,
    translate::ResourceNaming,
};

/// The kubelet deletes a node's slices when it starts, and the driver soon publishes them again.
const REMOVAL_DELAY: Duration = Duration::from_secs(20);
/// Stands for a resource that pods have to name, and of which a node cannot run out.
const UNLIMITED: u64 = 1 << 50;

/// What the chart's values ask for on the nodes.
#[derive(Clone, Copy, Debug, Default)]
pub enum Role {
    #[default]
    Nothing,
    /// Only the label that tells a node of Tranche.
    MarkNodes,
    ReplaceDevicePlugin {
        replicas: u32,
        naming: ResourceNaming,
    },
}

/// What the decision for each node depends on, besides that node.
#[derive(Default, PartialEq)]
struct ClusterInputs {
    /// The resources that a LimitRange makes translated pods keep.
    kept_resources: BTreeSet<String>,
    has_untranslated_pods: bool,
    /// From Kubernetes 1.36, its DeviceClass serves `nvidia.com/gpu` on these.
    nodes_of_nvidias_driver: BTreeSet<String>,
}

#[derive(Default)]
pub struct Advertiser {
    inputs: ClusterInputs,
    /// By position, the version at which a node was last found to need no change. No two nodes have the same.
    settled: Vec<u64>,
    without_gpus_since: HashMap<Arc<str>, Instant>,
}

impl Advertiser {
    /// Returns a merge patch for the status of each Node that has to change.
    pub fn step(
        &mut self,
        state: &ClusterState,
        role: Role,
        now: Instant,
    ) -> Vec<(Arc<str>, Value)> {
        let limits = state.limit_ranges().values().flatten();
        let kept = limits.filter(|limit| limit.needs_positive_amount);
        let inputs = ClusterInputs {
            kept_resources: kept.map(|limit| limit.resource.clone()).collect(),
            has_untranslated_pods: !state.waiting_for_device_plugin().is_empty(),
            nodes_of_nvidias_driver: state.nodes_of_nvidias_driver().cloned().collect(),
        };
        if inputs != self.inputs {
            self.inputs = inputs;
            self.settled.clear();
        }
        self.settled.resize(state.nodes().len(), 0);
        let without_gpus_since = std::mem::take(&mut self.without_gpus_since);

        let mut patches = Vec::new();
        for (position, node) in state.nodes().iter().enumerate() {
            let Some(info) = &node.info else {
                continue;
            };
            if self.settled[position] == node.version {
                continue;
            }
            let has_lost_its_gpus = node.real_gpus().next().is_none()
                && info.advertised.labels.contains_key(GPU_NODE_LABEL);
            if has_lost_its_gpus && matches!(role, Role::ReplaceDevicePlugin { .. }) {
                let since = without_gpus_since.get(&node.name).copied().unwrap_or(now);
                self.without_gpus_since.insert(node.name.clone(), since);
                // A kubelet that restarts fails the pods whose node selector no longer matches.
                if now - since < REMOVAL_DELAY || !node.is_idle() {
                    continue;
                }
            }
            match patch(info, &self.wanted(node, info, role)) {
                Some(patch) => patches.push((node.name.clone(), patch)),
                None => self.settled[position] = node.version,
            }
        }
        patches
    }

    fn wanted(&self, node: &Node, info: &NodeInfo, role: Role) -> Advertised {
        let mut wanted = match role {
            Role::Nothing => return Advertised::default(),
            _ if node.real_gpus().next().is_none() => {
                let has_nvidias_driver = self.inputs.nodes_of_nvidias_driver.contains(&*node.name);
                return for_node_without_our_gpus(info, has_nvidias_driver);
            }
            Role::MarkNodes => Advertised::default(),
            Role::ReplaceDevicePlugin { replicas, naming } => {
                let mut wanted = advertised_for(node, replicas, naming);
                let kept = self.inputs.kept_resources.iter();
                for name in kept.filter(|name| !is_device_plugin_resource(name)) {
                    wanted.resources.insert(name.clone(), UNLIMITED);
                }
                wanted
            }
        };
        wanted.labels.insert(GPU_NODE_LABEL.into(), "true".into());
        // The scheduler would bind such a pod here, and it would start without a GPU.
        if self.inputs.has_untranslated_pods {
            wanted
                .resources
                .retain(|name, _| info.advertised.resources.contains_key(name));
        }
        wanted
    }

    /// Tells the pods that hold the resources back what to do.
    pub fn events(state: &ClusterState, role: Role) -> Vec<EventSpec> {
        if !matches!(role, Role::ReplaceDevicePlugin { .. }) {
            return Vec::new();
        }
        let message = "it was created before Tranche translated its GPU limit, so it cannot use \
                       Tranche's GPUs, and no further node advertises nvidia.com/gpu while it \
                       waits; delete it, and create it again if no owner does";
        let pods = state.waiting_for_device_plugin().iter();
        pods.filter_map(|key| {
            let pod = InvolvedObject::pod(key.namespace(), key.name(), &state.pods().get(key)?.uid);
            Some(EventSpec::warning(pod, "GpuNotTranslated", message))
        })
        .collect()
    }
}

/// Karpenter ignores a pod that avoids nodes by their names, so stand-ins need a label to go by.
fn for_node_without_our_gpus(info: &NodeInfo, has_nvidias_driver: bool) -> Advertised {
    let mut wanted = Advertised::default();
    let has_device_plugin = info.extended_resources.get(NVIDIA_GPU) > Some(&0)
        && !info.advertised.resources.contains_key(NVIDIA_GPU);
    if has_device_plugin || has_nvidias_driver {
        wanted
            .labels
            .insert(DEVICE_PLUGIN_LABEL.into(), "true".into());
    }
    wanted
}

/// The patch that removes all that Tranche has set, or `None` if it has set nothing.
pub fn removal_patch(info: &NodeInfo) -> Option<Value> {
    patch(info, &Advertised::default())
}

fn patch(info: &NodeInfo, wanted: &Advertised) -> Option<Value> {
    // The kubelet leaves a zero behind when a device plugin has gone.
    let mut resources = info.extended_resources.clone();
    resources.retain(|_, amount| *amount > 0);
    let (own_labels, labels) = merge(&info.labels, &info.advertised.labels, &wanted.labels);
    let (own_resources, resources) =
        merge(&resources, &info.advertised.resources, &wanted.resources);
    let own = Advertised {
        labels: own_labels,
        resources: own_resources,
    };
    if own == info.advertised && labels.is_empty() && resources.is_empty() {
        return None;
    }
    let record = (own != Advertised::default()).then(|| json!(own).to_string());
    Some(json!({
        "metadata": {"labels": labels, "annotations": {ADVERTISED_ANNOTATION: record}},
        "status": {"capacity": resources, "allocatable": resources},
    }))
}

/// Returns the entries that are ours afterwards, and the changes as a merge patch.
fn merge<T: Clone + PartialEq + ToString>(
    present: &BTreeMap<String, T>,
    recorded: &BTreeMap<String, T>,
    wanted: &BTreeMap<String, T>,
) -> (BTreeMap<String, T>, Map<String, Value>) {
    let mut own = BTreeMap::new();
    let mut changes = Map::new();
    for name in recorded.keys().chain(wanted.keys()) {
        let value = present.get(name);
        if value.is_some() && value != recorded.get(name) {
            continue;
        }
        let new = wanted.get(name);
        own.extend(new.map(|new| (name.clone(), new.clone())));
        if new != value {
            changes.insert(name.clone(), json!(new.map(T::to_string)));
        }
    }
    (own, changes)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1 as core, resource::v1::ResourceSlice};

    use super::*;
    use crate::{model::ObjectKey, state::fixtures::*};

    fn role() -> Role {
        Role::ReplaceDevicePlugin {
            replicas: 1,
            naming: ResourceNaming::default(),
        }
    }

    fn only_patch(state: &ClusterState) -> Value {
        Advertiser::default()
            .step(state, role(), Instant::now())
            .remove(0)
            .1
    }

    #[test]
    fn only_what_is_missing_or_ours_is_changed() {
        let map = |entries: &[(&str, u64)]| -> BTreeMap<String, u64> {
            entries
                .iter()
                .map(|(name, value)| ((*name).into(), *value))
                .collect()
        };
        let present = map(&[
            ("theirs", 1),
            ("taken-over", 9),
            ("outdated", 1),
            ("unwanted", 1),
        ]);
        let recorded = map(&[("taken-over", 1), ("outdated", 1), ("unwanted", 1)]);
        let wanted = map(&[
            ("theirs", 2),
            ("taken-over", 2),
            ("outdated", 2),
            ("new", 2),
        ]);
        let (own, changes) = merge(&present, &recorded, &wanted);
        assert_eq!(own, map(&[("outdated", 2), ("new", 2)]));
        assert_eq!(
            json!(changes),
            json!({"outdated": "2", "new": "2", "unwanted": null})
        );
    }

    #[test]
    fn a_node_is_labelled_for_as_long_as_a_device_plugin_serves_it() {
        let mut state = cluster(&[]);
        let mut node =
            json!({"metadata": {"name": "n"}, "status": {"capacity": {NVIDIA_GPU: "4"}}});
        state.apply::<core::Node>(&parse(node.clone()));
        let metadata = only_patch(&state)["metadata"].take();
        assert_eq!(metadata["labels"], json!({DEVICE_PLUGIN_LABEL: "true"}));

        node["metadata"] = metadata;
        node["metadata"]["name"] = "n".into();
        node["status"]["capacity"][NVIDIA_GPU] = "0".into();
        state.apply::<core::Node>(&parse(node));
        assert_eq!(
            only_patch(&state)["metadata"]["labels"],
            json!({DEVICE_PLUGIN_LABEL: null})
        );
    }

    #[test]
    fn no_resource_is_advertised_while_an_untranslated_pod_could_take_it() {
        let mut state = cluster(&["t4:2"]);
        assert_eq!(
            only_patch(&state)["status"]["capacity"],
            json!({NVIDIA_GPU: "2"})
        );

        let container = json!({"name": "a", "resources": {"limits": {NVIDIA_GPU: "1"}}});
        let mut pod = json!({"metadata": {"name": "old"}, "spec": {"containers": [container]}});
        state.apply::<core::Pod>(&parse(pod.clone()));
        assert_eq!(only_patch(&state)["status"]["capacity"], json!({}));
        assert_eq!(Advertiser::events(&state, role()).len(), 1);

        crate::model::json::avoid_nodes_with(&mut pod, GPU_NODE_LABEL);
        state.apply::<core::Pod>(&parse(pod));
        assert_eq!(
            only_patch(&state)["status"]["capacity"],
            json!({NVIDIA_GPU: "2"})
        );
    }

    #[test]
    fn labels_outlast_a_short_absence_of_the_slices() {
        let mut state = cluster(&["t4"]);
        let mut node = only_patch(&state);
        node["metadata"]["name"] = "n0".into();
        state.apply::<core::Node>(&parse(node));
        let mut advertiser = Advertiser::default();
        let start = start_time();
        assert!(advertiser.step(&state, role(), start.instant).is_empty());

        state.delete::<ResourceSlice>(ObjectKey::new("", "n0-gpu.tranche.dev-0"));
        let patches = [0, 19, 20]
            .map(|seconds| advertiser.step(&state, role(), start.plus_seconds(seconds).instant));
        assert_eq!(patches.each_ref().map(Vec::len), [0, 0, 1]);
        assert_eq!(
            patches[2][0].1["status"]["capacity"],
            json!({NVIDIA_GPU: null})
        );
    }
}
