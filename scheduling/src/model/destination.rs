//! This file defines the record of the room that is kept for the replacement of a pod that moves.
//!
//! It is an annotation of the Node that the pod goes to. It outlasts the record of the pod for which
//! the move is made, because a StatefulSet creates the replacement only once the old pod has gone.

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};
use serde::{Deserialize, Serialize};
use tranche_api::{
    kept_room::{PodReference, read_records},
    quantity::Quantity,
    units::Capacity,
};

use super::{
    capacity::{Amounts, ConsumedCapacity},
    owner::OwnerId,
    resources::Resources,
};

/// The rest of the key is the UID of the pod that moves.
const ANNOTATION_PREFIX: &str = "move.tranche.dev/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    pub pod: PodReference,
    pub owner: OwnerId,
    /// Whether the replacement has the same name, as in a StatefulSet.
    pub keeps_name: bool,
    /// The node and the GPUs that the pod leaves.
    pub from: String,
    /// Each GPU with what is kept of it. No amount means all of it.
    pub gpus: Vec<(String, Option<Capacity>)>,
    pub resources: Resources,
    pub replacement: Option<PodReference>,
    /// After this, the record keeps nobody out.
    pub until: Time,
}

impl Destination {
    pub fn annotation_key(&self) -> String {
        format!("{ANNOTATION_PREFIX}{}", self.pod.uid)
    }

    pub(super) fn recorded_on(node: &Node) -> Vec<Self> {
        read_records(node, ANNOTATION_PREFIX, Self::annotation_key)
    }

    pub fn devices(&self) -> impl Iterator<Item = (&str, ConsumedCapacity)> {
        let consumed = |capacity: Capacity| {
            let whole = |amount: u64| Quantity::whole(amount.try_into().unwrap_or(i64::MAX));
            let amounts = [
                capacity.memory.into(),
                whole(capacity.sm_percent),
                whole(capacity.shares),
            ];
            ConsumedCapacity::share(Amounts(amounts))
        };
        let gpus = self.gpus.iter();
        gpus.map(move |(name, amount)| {
            (
                &**name,
                amount.map_or(ConsumedCapacity::whole_device(), consumed),
            )
        })
    }

    pub fn has_gpu(&self, name: &str) -> bool {
        self.gpus.iter().any(|(own, _)| own == name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_stored_record_opens_whole_and_keeps_its_keys() {
        let stored = json!({
            "pod": {"namespace": "team", "name": "web-1", "uid": "u"},
            "owner": 7,
            "keepsName": true,
            "from": "a/gpu-1",
            "gpus": [["gpu-2", {"memoryBytes": 1024, "smPercent": 25, "shares": 1}], ["gpu-3", null]],
            "resources": {"milliCpu": 100, "memory": 2048, "pods": 1},
            "replacement": null,
            "until": "2026-01-01T00:00:00Z",
        });
        let annotations =
            json!({"move.tranche.dev/u": stored.to_string(), "move.tranche.dev/damaged": "{"});
        let node = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        assert_eq!(json!(Destination::recorded_on(&node)), json!([stored]));
    }
}
