//! This file defines the record of a replica that is evicted for being idle.
//!
//! Its replacement evicts nobody, or two idle workloads would take turns for ever. The record is an
//! annotation of a Node, so that it outlasts the leader, and it stays for as long as that pod waits.

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};
use serde::{Deserialize, Serialize};
use tranche_api::kept_room::{PodReference, read_records};

use super::owner::OwnerId;

/// The rest of the key is the victim's UID.
const ANNOTATION_PREFIX: &str = "reclaim.tranche.dev/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reclaim {
    pub victim: PodReference,
    pub owner: OwnerId,
    /// The owner's pods that are created between these times count as replacements.
    pub from: Time,
    pub until: Time,
}

impl Reclaim {
    pub fn covers(&self, created: jiff::Timestamp) -> bool {
        (self.from.0..=self.until.0).contains(&created)
    }

    pub fn annotation_key(&self) -> String {
        format!("{ANNOTATION_PREFIX}{}", self.victim.uid)
    }

    pub fn recorded_on(node: &Node) -> Vec<Self> {
        read_records(node, ANNOTATION_PREFIX, Self::annotation_key)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_stored_record_opens_whole_and_keeps_its_keys() {
        let stored = json!({"victim": {"namespace": "n", "name": "p", "uid": "u"}, "owner": 7, "from": "2026-01-01T00:00:00Z", "until": "2026-01-01T00:03:00Z"});
        let annotations = json!({"reclaim.tranche.dev/u": stored.to_string(), "reclaim.tranche.dev/damaged": "{"});
        let node = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        assert_eq!(json!(Reclaim::recorded_on(&node)), json!([stored]));
    }
}
