//! This file lists the pods whose size is learned, with what they have used.

use jiff::Timestamp;

use super::cluster::ClusterState;
use crate::model::{Autosized, ClaimUsage, ObjectKey, Pod, SizedContainer};

pub struct SizedPod<'a> {
    pub key: &'a ObjectKey,
    pub uid: &'a str,
    pub created: Timestamp,
    pub autosized: &'a Autosized,
    /// `None` if it has just ended.
    pub live: Option<&'a Pod>,
    usage: Vec<Option<ClaimUsage>>,
}

impl SizedPod<'_> {
    /// The watch of claims may show this before that of pods shows a node.
    pub fn has_gpu(&self, state: &ClusterState) -> bool {
        self.live.is_some_and(|live| {
            state
                .existing_claims(self.key, live)
                .any(|claim| claim.is_allocated())
        })
    }

    pub fn containers(&self) -> impl Iterator<Item = (&SizedContainer, Option<&ClaimUsage>)> {
        self.autosized
            .containers
            .iter()
            .zip(self.usage.iter().map(Option::as_ref))
    }
}

impl ClusterState {
    pub fn sized_pods(&self) -> impl Iterator<Item = SizedPod<'_>> {
        let live = self.autosized.iter().filter_map(|key| {
            let pod = self.pods.get(key)?;
            Some(SizedPod {
                key,
                uid: &pod.uid,
                created: pod.created,
                autosized: pod.autosized.as_deref()?,
                live: Some(pod),
                usage: self.usage_of(key, pod),
            })
        });
        let ended = self.ended_autosized.iter().flatten().map(|pod| SizedPod {
            key: &pod.key,
            uid: &pod.uid,
            created: pod.created,
            autosized: &pod.autosized,
            live: None,
            usage: pod.usage.clone(),
        });
        live.chain(ended)
    }
}
