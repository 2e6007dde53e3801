//! This file tells which pods are replicas of one workload.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tranche_api::text::stable_hash;

/// A hash of the UID of a pod's controller, which its replicas have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct OwnerId(u64);

impl OwnerId {
    /// The Node that owns the mirror of a static pod does not count: it would not move the pod.
    pub(super) fn read(metadata: &ObjectMeta) -> Option<Self> {
        let mut owners = metadata.owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node")?;
        Some(Self::of_uid(&owner.uid))
    }

    pub fn of_uid(uid: &str) -> Self {
        Self(stable_hash(uid))
    }
}
