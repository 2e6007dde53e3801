//! This file compares a workload with the cluster: which of its pods run there already, and whether
//! it asks for a resource that the cluster does not have.

use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use kube::ResourceExt;
use serde_json::Value;
use tranche_scheduling::{
    model::{
        ObjectKey, quota_usage::limits_of, resource_names::is_gpu_resource, untranslated_resource,
    },
    state::ClusterState,
};

use super::{
    rollouts,
    workloads::{Replicas, Workload},
};
use crate::{
    kinds::{kind_of, name_of},
    snapshot::Snapshot,
};

/// A pod that a manifest replaces.
pub struct OldPod {
    key: ObjectKey,
    pub node: Option<String>,
    claims: Vec<ObjectKey>,
}

impl OldPod {
    pub fn remove_from(self, state: &mut ClusterState) {
        state.delete::<core::Pod>(self.key);
        for claim in self.claims {
            state.delete::<api::ResourceClaim>(claim);
        }
    }
}

#[derive(Default)]
pub struct Existing {
    /// The pods that a rolling update removes only as new ones become ready.
    pub old_pods: Vec<OldPod>,
    /// See [`rollouts::min_available`].
    pub min_available: u64,
    pub missing_resource: Option<String>,
}

impl Existing {
    /// Also frees what the workload's other pods hold. `live` are the cluster's workloads.
    pub fn take(snapshot: &mut Snapshot, live: &[Value], workload: &Workload) -> Self {
        let stored = live.iter().find(|object| {
            kind_of(object) == workload.kind
                && name_of(object) == workload.key.name()
                && object["metadata"]["namespace"] == workload.key.namespace()
        });
        let replicas = match workload.replicas {
            Replicas::Count(count) => count,
            Replicas::OnePerNode => 1,
        };
        let min_available = stored.map_or(0, |stored| {
            rollouts::min_available(&workload.manifest, stored, replicas)
        });
        let owned = snapshot.pods.iter().filter(|pod| workload.owns(pod));
        let (old_pods, gone): (Vec<_>, Vec<_>) = owned
            .map(|pod| old_pod(pod, &snapshot.claims))
            .partition(|pod| {
                min_available > 0
                    && pod.node.is_some()
                    && snapshot.state.pods().get(&pod.key).is_some()
            });
        for pod in gone {
            pod.remove_from(&mut snapshot.state);
        }
        Self {
            old_pods,
            min_available,
            missing_resource: missing_resource(snapshot, &workload.pod),
        }
    }
}

fn old_pod(pod: &core::Pod, claims: &[api::ResourceClaim]) -> OldPod {
    let is_its_own = |claim: &&api::ResourceClaim| {
        let mut owners = claim.owner_references().iter();
        owners.any(|owner| Some(&owner.uid) == pod.metadata.uid.as_ref())
    };
    OldPod {
        key: ObjectKey::of(pod),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        claims: claims
            .iter()
            .filter(is_its_own)
            .map(ObjectKey::of)
            .collect(),
    }
}

/// Nothing is known of the other resources of nodes that have yet to be added.
fn missing_resource(snapshot: &Snapshot, pod: &core::Pod) -> Option<String> {
    let spec = pod
        .spec
        .as_ref()
        .filter(|_| !snapshot.state.nodes().is_empty())?;
    let containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    let is_other = |name: &str| name.contains('/') && !is_gpu_resource(name);
    let others = containers.flat_map(|container| limits_of(container, is_other).into_keys());
    others
        .chain(untranslated_resource(spec))
        .find(|name| !snapshot.others_serve(name))
}
