//! This file reads whether a pod's size is learned, and which size the webhook has given it.

use std::{collections::BTreeMap, str::FromStr};

use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use serde::{Deserialize, Serialize};
use tranche_api::{text::clip, units::Bytes, workload};

use super::{annotations::CLAIM_PREFIX, node_constraints::NodeConstraints};

/// In a pod template: an [`Autosize`].
pub const AUTOSIZE_ANNOTATION: &str = "tranche.dev/autosize";
/// On a pod that the webhook has sized: its [`GivenSizes`].
pub const GIVEN_SIZES_ANNOTATION: &str = "tranche.dev/given-sizes";

/// These are the update modes of the Vertical Pod Autoscaler.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Autosize {
    Off,
    Initial,
    Recreate,
}

impl FromStr for Autosize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ignore_case = true;
        clap::ValueEnum::from_str(text.trim(), ignore_case).map_err(|_| {
            format!("annotation {AUTOSIZE_ANNOTATION} is {:?} and has no effect; write Initial, Recreate or \"Off\"", clip(text, 40))
        })
    }
}

/// By the name of the container.
pub type GivenSizes = BTreeMap<String, GivenSize>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GivenSize {
    pub written_bytes: Bytes,
    pub given_bytes: Bytes,
    /// What had been learned at the time. Another pod would get no other size until that changes.
    pub learned_bytes: Bytes,
    /// The container's `tranche.dev/gpu-memory-limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_bytes: Option<Bytes>,
    /// Whether a pod with the learned size was refused, so that this one has the written size.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_refused: bool,
    pub reason: String,
}

#[derive(Clone, Debug)]
pub struct SizedContainer {
    pub name: String,
    pub size: GivenSize,
    /// The position of its claim among the pod's.
    pub claim: usize,
}

#[derive(Clone, Debug)]
pub struct Autosized {
    pub mode: Autosize,
    /// Such as `deployment/web`.
    pub workload: String,
    pub owner: OwnerReference,
    pub node_constraints: NodeConstraints,
    pub containers: Vec<SizedContainer>,
}

impl Autosized {
    /// Returns `None` unless the webhook has sized the pod, and that is still wanted.
    pub(super) fn read(metadata: &ObjectMeta, spec: &core::PodSpec) -> Option<Self> {
        let annotation = |name| metadata.annotations.as_ref()?.get(name);
        let mode = annotation(AUTOSIZE_ANNOTATION)?
            .parse()
            .ok()
            .filter(|mode| *mode != Autosize::Off)?;
        let sizes: GivenSizes = serde_json::from_str(annotation(GIVEN_SIZES_ANNOTATION)?).ok()?;
        let mut owners = metadata.owner_references.iter().flatten();
        let with_claim = |(name, size): (String, GivenSize)| {
            let mut containers = spec
                .containers
                .iter()
                .chain(spec.init_containers.iter().flatten());
            let used = containers
                .find(|each| each.name == name)?
                .resources
                .as_ref()?
                .claims
                .as_ref()?;
            let generated = used
                .iter()
                .find(|claim| claim.name.starts_with(CLAIM_PREFIX))?;
            let claim = spec
                .resource_claims
                .as_ref()?
                .iter()
                .position(|each| each.name == generated.name)?;
            Some(SizedContainer { name, size, claim })
        };
        Some(Self {
            mode,
            node_constraints: NodeConstraints::read(spec),
            workload: workload::name(metadata),
            owner: owners.find(|owner| owner.controller == Some(true))?.clone(),
            containers: sizes.into_iter().filter_map(with_claim).collect(),
        })
    }
}
