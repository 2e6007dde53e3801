//! This file reads what PersistentVolumeClaims, their volumes and their classes say about nodes.

use k8s_openapi::api::{core::v1 as core, storage::v1 as storage};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// The provisioner of a class whose volumes are made by hand.
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

#[derive(Clone, Debug)]
pub struct VolumeClaim {
    /// The PersistentVolume that it is bound to.
    pub volume: Option<Box<str>>,
    pub class: Option<Box<str>>,
    pub is_terminating: bool,
    /// Whether its access mode is `ReadWriteOncePod`.
    pub is_for_one_pod: bool,
}

impl VolumeClaim {
    pub fn read(claim: &core::PersistentVolumeClaim) -> Self {
        let spec = claim.spec.clone().unwrap_or_default();
        let phase = claim
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        Self {
            volume: spec
                .volume_name
                .filter(|_| phase == Some("Bound"))
                .map(Into::into),
            class: spec.storage_class_name.map(Into::into),
            is_terminating: claim.metadata.deletion_timestamp.is_some(),
            is_for_one_pod: spec
                .access_modes
                .iter()
                .flatten()
                .any(|mode| mode == "ReadWriteOncePod"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Volume {
    /// The terms of its node affinity. Without any, every node can reach it.
    pub terms: Vec<core::NodeSelectorTerm>,
}

impl Volume {
    pub fn read(volume: &core::PersistentVolume) -> Self {
        let affinity = volume
            .spec
            .as_ref()
            .and_then(|spec| spec.node_affinity.as_ref());
        let required = affinity.and_then(|affinity| affinity.required.as_ref());
        Self {
            terms: required
                .map(|selector| selector.node_selector_terms.clone())
                .unwrap_or_default(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct StorageClass {
    /// Whether its binding mode is `WaitForFirstConsumer`.
    pub waits_for_pod: bool,
    pub has_provisioner: bool,
    /// Its `allowedTopologies`.
    pub terms: Vec<core::NodeSelectorTerm>,
}

impl StorageClass {
    pub fn read(class: &storage::StorageClass) -> Self {
        let requirement =
            |label: &core::TopologySelectorLabelRequirement| core::NodeSelectorRequirement {
                key: label.key.clone(),
                operator: "In".into(),
                values: Some(label.values.clone()),
            };
        let term = |topology: &core::TopologySelectorTerm| core::NodeSelectorTerm {
            match_expressions: Some(
                topology
                    .match_label_expressions
                    .iter()
                    .flatten()
                    .map(requirement)
                    .collect(),
            ),
            match_fields: None,
        };
        Self {
            waits_for_pod: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            has_provisioner: class.provisioner != NO_PROVISIONER,
            terms: class
                .allowed_topologies
                .iter()
                .flatten()
                .map(term)
                .collect(),
        }
    }
}

/// The names of a pod's PersistentVolumeClaims.
pub(super) fn claim_names(metadata: &ObjectMeta, spec: &core::PodSpec) -> Vec<Box<str>> {
    let pod = metadata.name.as_deref().unwrap_or_default();
    let claim_name = |volume: &core::Volume| match &volume.persistent_volume_claim {
        Some(source) => Some(source.claim_name.as_str().into()),
        None => volume
            .ephemeral
            .as_ref()
            .map(|_| format!("{pod}-{}", volume.name).into()),
    };
    spec.volumes
        .iter()
        .flatten()
        .filter_map(claim_name)
        .collect()
}
