//! This file decides as the autoscalers do. Each rule cites its file under `pkg/` in
//! kubernetes-sigs/cluster-autoscaler at 33c3f97bf (CA), or kubernetes-sigs/karpenter at 226646810.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::{
    api::{core::v1 as core, resource::v1::ResourceClaim},
    jiff::Timestamp,
};
use kube::ResourceExt;
use tranche_api::{
    names::{GPU_NODE_LABEL, NVIDIA_GPU},
    slices::slices,
};
use tranche_scheduling::{
    allocator::{Against, Allocator, Fit},
    model::{
        NodeConstraints, NodeInfo, ObjectKey, Pod, PodRole, quota_usage::limits_of,
        untranslated_resource,
    },
    placement::nomination_for,
    state::ClusterState,
};

use crate::hollow::{self, HollowNode};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Autoscaler {
    ClusterAutoscaler,
    Karpenter,
}

/// What one pass of the loop has read.
pub struct Scan<'a> {
    pub pods: Vec<core::Pod>,
    pub claims: Vec<ResourceClaim>,
    /// The Nodes of those of the launched machines that have registered.
    pub nodes: Vec<core::Node>,
    pub launched: Vec<&'a HollowNode>,
    pub has_had_ready_node: bool,
}

/// A GPU node counts as starting until it has `nvidia.com/gpu`.
/// CA: processors/customresources/gpu_processor.go, `FilterOutNodesWithUnreadyResources`.
/// Karpenter: controllers/nodeclaim/lifecycle/initialization.go, `RequestedResourcesRegistered`.
pub fn is_ready(node: &core::Node) -> bool {
    NodeInfo::read(node).extended_resources.get(NVIDIA_GPU) > Some(&0)
}

/// A pod counts if it is unschedulable, unbound and not nominated.
/// CA: utils/kubernetes/listers.go, `ArrangePodsBySchedulability`.
/// Karpenter: utils/pod/scheduling.go, `IsProvisionable`.
fn is_pending(pod: &core::Pod, autoscaler: Autoscaler) -> bool {
    let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else {
        return false;
    };
    let mut conditions = status.conditions.iter().flatten();
    let is_ignored = match autoscaler {
        // CA: core/utils/expendable.go, `IsExpendablePod`.
        Autoscaler::ClusterAutoscaler => spec.priority.unwrap_or(0) < -10,
        // Karpenter: controllers/provisioning/scheduling/scheduler.go, `add`.
        Autoscaler::Karpenter => spec.resource_claims.is_some() || names_hosts(spec),
    };
    conditions.any(|condition| condition.reason.as_deref() == Some("Unschedulable"))
        && spec.node_name.is_none()
        && status.nominated_node_name.is_none()
        && !is_ignored
}

/// CA adds no node at all until the oldest pending pod that has a GPU limit is 30 seconds old. Like
/// all its times, that is shorter here. CA: core/static_autoscaler.go, `allPodsAreNew`.
fn gpu_pods_are_new(pending: &[&core::Pod]) -> bool {
    let has_gpu_limit =
        |pod: &&&core::Pod| pod.spec.as_ref().and_then(untranslated_resource).is_some();
    let created = pending
        .iter()
        .filter(has_gpu_limit)
        .filter_map(|pod| pod.creation_timestamp());
    created
        .min()
        .is_some_and(|oldest| Timestamp::now().duration_since(oldest.0).as_secs() < 3)
}

/// Karpenter: controllers/provisioning/provisioner.go, `validateNodeSelectorTerm`.
fn names_hosts(spec: &core::PodSpec) -> bool {
    NodeConstraints::read(spec).terms.iter().any(|term| {
        let mut requirements = term.match_expressions.iter().flatten();
        term.match_fields.is_some() || requirements.any(|each| each.key == "kubernetes.io/hostname")
    })
}

impl Scan<'_> {
    /// CA counts a nominated pod as placed, and ends its whole loop if it cannot find the claims.
    /// CA: core/static_autoscaler.go, `RunOnce`.
    pub fn fails(&self, autoscaler: Autoscaler) -> Result<bool> {
        let mut state = hollow::cluster_state(&[])?;
        self.pods.iter().for_each(|pod| state.apply(pod));
        self.claims.iter().for_each(|claim| state.apply(claim));
        let is_nominated = |pod: &&core::Pod| {
            pod.status
                .as_ref()
                .is_some_and(|status| status.nominated_node_name.is_some())
        };
        let nominated = self.pods.iter().filter(is_nominated);
        let mut nominated = nominated.filter_map(|pod| state.unbound_pod(&ObjectKey::of(pod)));
        Ok(autoscaler == Autoscaler::ClusterAutoscaler && nominated.any(|pod| pod.lacks_claim()))
    }

    /// Packs the pending pods, largest first, on the launched machines and then on `unused` ones.
    /// CA: estimator/binpacking_estimator.go, `Estimate`.
    /// Karpenter: controllers/provisioning/scheduling/queue.go, `byCPUAndMemoryDescending`.
    pub fn nodes_to_add<'a>(
        &self,
        autoscaler: Autoscaler,
        mut unused: impl Iterator<Item = &'a HollowNode>,
    ) -> Result<usize> {
        let mut pending: Vec<_> = self
            .pods
            .iter()
            .filter(|pod| is_pending(pod, autoscaler))
            .collect();
        if autoscaler == Autoscaler::ClusterAutoscaler && gpu_pods_are_new(&pending) {
            return Ok(0);
        }
        pending.sort_by_cached_key(|pod| {
            std::cmp::Reverse(Pod::read(pod).map(|pod| pod.resources.milli_cpu))
        });
        let mut simulation = Simulation {
            state: hollow::cluster_state(&[])?,
            free_gpus: BTreeMap::new(),
        };
        self.pods.iter().for_each(|pod| simulation.state.apply(pod));
        self.claims
            .iter()
            .for_each(|claim| simulation.state.apply(claim));
        for machine in &self.launched {
            self.add_machine(&mut simulation, machine, autoscaler)?;
        }

        let mut added = 0;
        let mut next = unused.next();
        for pod in pending {
            let names: Vec<_> = simulation.free_gpus.keys().cloned().collect();
            if names.iter().any(|name| simulation.place(pod, name)) {
                continue;
            }
            let Some(machine) = next else {
                break;
            };
            self.add_machine(&mut simulation, machine, autoscaler)?;
            if simulation.place(pod, &machine.name) {
                added += 1;
                next = unused.next();
            } else {
                simulation.free_gpus.remove(&machine.name);
            }
        }
        Ok(added)
    }

    /// A machine that is starting stands for what it is expected to become.
    /// CA: clusterstate/clusterstate.go, `GetUpcomingNodes`.
    /// Karpenter: controllers/state/statenode.go, `Allocatable`, and `Labels` once it has registered.
    fn add_machine(
        &self,
        simulation: &mut Simulation,
        machine: &HollowNode,
        autoscaler: Autoscaler,
    ) -> Result<()> {
        let registered = self
            .nodes
            .iter()
            .find(|node| node.name_any() == machine.name);
        let mut template: core::Node = serde_json::from_value(machine.manifest())?;
        // CA copies a ready node with its labels and slices, and keeps that copy when the node has
        // gone: simulator/node_info_utils.go, `createSanitizedNodeInfo`, and
        // processors/nodeinfosprovider/mixed_nodeinfos_processor.go.
        let is_copied = autoscaler == Autoscaler::ClusterAutoscaler && self.has_had_ready_node;
        if is_copied {
            template
                .labels_mut()
                .insert(GPU_NODE_LABEL.into(), "true".into());
            for slice in slices(&machine.name, &machine.devices, simulation.state.cluster()) {
                simulation.state.apply(&slice);
            }
        }
        if let Some(node) =
            registered.filter(|node| is_ready(node) || autoscaler == Autoscaler::Karpenter)
        {
            template.labels_mut().clone_from(node.labels());
        }
        simulation.state.apply(&template);
        simulation
            .free_gpus
            .insert(machine.name.clone(), machine.devices.len() as u64);
        Ok(())
    }

    /// Ready nodes that have only daemons.
    /// CA: simulator/drain.go, `GetPodsToMove`. Karpenter: controllers/disruption/types.go, `IsEmpty`.
    pub fn empty_nodes(&self) -> Vec<String> {
        let pods = self.pods.iter().filter_map(Pod::read);
        let in_use: Vec<_> = pods
            .filter(|pod| pod.role != PodRole::Daemon)
            .filter_map(|pod| pod.node)
            .collect();
        let names = self
            .nodes
            .iter()
            .filter(|node| is_ready(node))
            .map(ResourceExt::name_any);
        names
            .filter(|name| !in_use.contains(&name.as_str().into()))
            .collect()
    }
}

struct Simulation {
    state: ClusterState,
    /// What each node has left of `nvidia.com/gpu`.
    free_gpus: BTreeMap<String, u64>,
}

impl Simulation {
    fn place(&mut self, object: &core::Pod, name: &str) -> bool {
        self.try_place(object, name).is_some()
    }

    fn try_place(&mut self, object: &core::Pod, name: &str) -> Option<()> {
        let key = ObjectKey::of(object);
        let spec = object.spec.as_ref()?;
        let pod = self.state.pods().get(&key)?;
        let node = self
            .state
            .node(name)
            .filter(|node| node.satisfies(&NodeConstraints::read(spec)))?;
        let limits = spec
            .containers
            .iter()
            .flat_map(|container| limits_of(container, |name| name == NVIDIA_GPU));
        let gpus_left = self
            .free_gpus
            .get(name)?
            .checked_sub(limits.map(|(_, gpus)| gpus.ceil()).sum())?;
        let claims = self.state.pod_claims(&key, pod);
        if !claims.missing.is_empty() || !pod.resources.fits_in(node.free_resources()) {
            return None;
        }
        let Fit::Yes(results) = Allocator::for_specs(&self.state, claims.specs())
            .ok()?
            .fit(node, Against::Expected)
        else {
            return None;
        };
        let nomination = nomination_for(node, &results, pod.resources);
        self.state.set_nomination(&key, Some(nomination));
        self.free_gpus.insert(name.into(), gpus_left);
        Some(())
    }
}
