//! This file reads whether a running pod may be moved, and where its replacement could run.

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use super::{
    annotations::{PLACEMENT_ANNOTATION, Strategy},
    node_constraints::NodeConstraints,
    preemptor::has_other_constraints,
    preferences::Preferences,
    volume::claim_names,
};

/// Cluster Autoscaler's annotation.
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// Karpenter's annotation, of a pod or a node. Its value can also be a duration.
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// Replicas share one copy of this.
#[derive(Debug, PartialEq, Hash)]
pub struct Mobility {
    pub node_constraints: NodeConstraints,
    pub volume_claims: Vec<Box<str>>,
    pub preferences: Preferences,
    pub strategy: Option<Strategy>,
    /// Whether its replacement gets the same name.
    pub keeps_name: bool,
}

fn annotation<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    Some(metadata.annotations.as_ref()?.get(name)?)
}

/// Whether a pod or a node tells the autoscalers to leave it alone.
pub fn is_pinned(metadata: &ObjectMeta) -> bool {
    annotation(metadata, SAFE_TO_EVICT) == Some("false")
        || annotation(metadata, DO_NOT_DISRUPT).is_some_and(|value| value != "false")
}

impl Mobility {
    /// Returns `None` for a pod that has to stay.
    pub(super) fn read(metadata: &ObjectMeta, spec: &core::PodSpec) -> Option<Self> {
        let mut owners = metadata.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true))?;
        let is_asked = annotation(metadata, SAFE_TO_EVICT) == Some("true");
        // Another kind of owner may wait for a person, or take the eviction for a failure.
        let is_replaced = match owner.kind.as_str() {
            "ReplicaSet" | "StatefulSet" | "ReplicationController" => true,
            "DaemonSet" | "Node" => false,
            _ => is_asked,
        };
        let has_local_files = spec.volumes.iter().flatten().any(|volume| {
            let is_on_disk =
                |dir: &core::EmptyDirVolumeSource| dir.medium.as_deref() != Some("Memory");
            volume.empty_dir.as_ref().is_some_and(is_on_disk)
                || volume.ephemeral.is_some()
                || volume.host_path.is_some()
        });
        let may_move = is_replaced
            && !is_pinned(metadata)
            && (is_asked || !has_local_files)
            && !has_other_constraints(spec)
            && spec
                .scheduler_name
                .as_deref()
                .is_none_or(|name| name == "default-scheduler");
        may_move.then(|| Self {
            node_constraints: NodeConstraints::read(spec),
            volume_claims: claim_names(metadata, spec),
            preferences: Preferences::read(spec),
            strategy: annotation(metadata, PLACEMENT_ANNOTATION).and_then(|text| text.parse().ok()),
            keeps_name: owner.kind == "StatefulSet",
        })
    }
}
