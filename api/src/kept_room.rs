//! The record of the room that is kept for a preemptor while its victims end.
//!
//! It is an annotation of the Node, where no tenant can write it. The leader writes it, any later
//! leader carries on from it, and the webhook acts on it.

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The rest of the key is the preemptor's UID.
pub const ANNOTATION_PREFIX: &str = "preemption.tranche.dev/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodReference {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// A victim for whose replacement room is kept elsewhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub pod: PodReference,
    pub node: String,
    pub gpus: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeptRoom {
    pub pod: PodReference,
    /// The names of the devices that the pod is to get.
    pub gpus: Vec<String>,
    /// The pods that it waits for. The list is emptied once they have all gone.
    pub victims: Vec<PodReference>,
    /// The UIDs of those that go for this pod. The others end anyway, or go for another.
    pub own_victims: Vec<String>,
    /// The UIDs of the victims that go because they are idle. They stay if that ends in time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub idle_victims: Vec<String>,
    /// If there are any, no other pod is evicted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<Move>,
    /// Whether it needs more of those devices than the victims hold.
    pub needs_free_room: bool,
    /// After this, the record keeps nobody out, so no room stays closed if no leader removes it.
    pub until: Time,
}

impl Move {
    /// Such as `node-a/gpu-1a2b3c4d`.
    pub fn destination(&self) -> String {
        crate::text::gpus_of_node(&self.node, &self.gpus)
    }
}

impl KeptRoom {
    pub fn move_of(&self, uid: &str) -> Option<&Move> {
        self.moves.iter().find(|each| each.pod.uid == uid)
    }

    pub fn evicts(&self) -> bool {
        !self.own_victims.is_empty()
    }

    pub fn is_own_victim(&self, uid: &str) -> bool {
        self.own_victims.iter().any(|own| own == uid)
    }

    pub fn is_idle_victim(&self, uid: &str) -> bool {
        self.idle_victims.iter().any(|each| each == uid)
    }

    pub fn annotation_key(&self) -> String {
        format!("{ANNOTATION_PREFIX}{}", self.pod.uid)
    }

    pub fn recorded_on(node: &Node) -> Vec<Self> {
        read_records(node, ANNOTATION_PREFIX, Self::annotation_key)
    }
}

/// Reads the JSON in a Node's annotations with this prefix. It leaves out a record that is damaged, or
/// stands under another key than its own.
pub fn read_records<T: DeserializeOwned>(
    node: &Node,
    prefix: &str,
    key_of: fn(&T) -> String,
) -> Vec<T> {
    let annotations = node.metadata.annotations.iter().flatten();
    annotations
        .filter(|(key, _)| key.starts_with(prefix))
        .filter_map(|(key, text)| {
            serde_json::from_str(text)
                .ok()
                .filter(|record| key_of(record) == *key)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_stored_record_opens_whole_and_keeps_its_keys() {
        let stored = json!({
            "pod": {"namespace": "team", "name": "urgent", "uid": "u"},
            "gpus": ["gpu-1"],
            "victims": [{"namespace": "other", "name": "low", "uid": "v"}],
            "ownVictims": ["v"],
            "needsFreeRoom": true,
            "until": "2026-01-01T00:00:00Z",
        });
        let annotations = json!({
            "preemption.tranche.dev/u": stored.to_string(),
            "preemption.tranche.dev/damaged": "{",
        });
        let node = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        assert_eq!(json!(KeptRoom::recorded_on(&node)), json!([stored]));
    }
}
