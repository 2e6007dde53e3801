//! This file answers what placement asks about the tenants of GPUs.

use super::cluster::ClusterState;
use crate::model::{
    Destination, HeldSizes, Node, NodeConstraints, OwnerId, Preferences, RecentSizes,
};

impl ClusterState {
    pub fn recent_sizes(&self) -> &RecentSizes {
        &self.recent_sizes
    }

    pub fn recent_sizes_mut(&mut self) -> &mut RecentSizes {
        &mut self.recent_sizes
    }

    /// Counts what is allocated, and what nominated pods are expected to be allocated.
    pub fn held_sizes(&self) -> HeldSizes {
        let claims = self
            .claims
            .values()
            .flat_map(|claim| claim.allocated_devices());
        let allocated = claims.map(|each| (&*each.node, &*each.device, each.used));
        let nominated = self.nominations.values().flat_map(|nomination| {
            nomination
                .devices
                .iter()
                .map(|(device, used)| (&*nomination.node, &**device, *used))
        });
        let mut held = HeldSizes::default();
        for (node, device, used) in allocated.chain(nominated) {
            if let Some(gpu) = self.node(node).and_then(|node| node.gpu(device)) {
                held.add(&gpu.model, used);
            }
        }
        held
    }

    /// The positions of the GPUs that have a pod of this owner, or are about to. `node` may be a
    /// copy with more nominations.
    pub fn gpus_with_replicas(&self, node: &Node, owner: OwnerId) -> Vec<usize> {
        let bound = self
            .node(&node.name)
            .into_iter()
            .flat_map(|node| &node.pods_with_claims);
        let replicas = bound
            .filter_map(|each| self.pods.get_key_value(&each.key))
            .filter(|(_, pod)| pod.owner == Some(owner) && !pod.is_terminating);
        let claims = replicas.flat_map(|(key, pod)| self.existing_claims(key, pod));
        let allocated = claims
            .flat_map(|claim| claim.allocated_devices())
            .map(|each| &*each.device);
        let nominated = node
            .nominated_replicas
            .iter()
            .filter(|(other, _)| *other == owner);
        let names = allocated.chain(nominated.map(|(_, gpu)| &**gpu));
        names.filter_map(|name| node.position_of(name)).collect()
    }

    /// Whether the replacement of a pod that moves has its GPUs.
    pub fn has_arrived(&self, destination: &Destination) -> bool {
        let replacement = destination
            .replacement
            .as_ref()
            .and_then(|pod| self.pod(pod));
        replacement.is_some_and(|(key, pod)| self.pod_claims(key, pod).tied_to.is_some())
    }

    /// Whether a nomination could override what a pod prefers. Charts such as JupyterHub's prefer
    /// a label by default, which few clusters have.
    pub fn preferences_matter(
        &self,
        preferences: &Preferences,
        constraints: &NodeConstraints,
    ) -> bool {
        let gpu_nodes = || self.nodes().iter().filter(|node| !node.gpus.is_empty());
        let tells_nodes_apart = |term: &NodeConstraints| {
            let mut matches = gpu_nodes()
                .filter_map(|node| Some(term.allow(&node.name, &node.info.as_ref()?.labels, &[])));
            let first = matches.next();
            matches.any(|other| Some(other) != first)
        };
        (preferences.about_pods || preferences.about_nodes.iter().any(tells_nodes_apart))
            && gpu_nodes()
                .filter(|node| node.satisfies(constraints))
                .take(2)
                .count()
                != 1
    }
}
