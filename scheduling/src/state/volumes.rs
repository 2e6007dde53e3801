//! This file keeps the cluster's volumes, and says to which nodes they tie a pod.

use std::borrow::Cow;

use k8s_openapi::api::{core::v1 as core, storage::v1 as storage};

use super::{
    cluster::ClusterState,
    updates::{WatchedResource, store},
};
use crate::model::{NodeConstraints, ObjectKey, StorageClass, Volume, VolumeClaim};

/// Each volume multiplies the terms of a pod's affinity.
const MAX_TERMS: usize = 64;

/// How much is known of a pod's volumes, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Volumes {
    /// They can be had on the nodes that their affinity allows.
    Known,
    /// Only the scheduler can tell on which of those nodes they can be had.
    Uncertain,
    /// One of them can be had on no node for now.
    Missing,
}

impl ClusterState {
    /// The pod's own node constraints, together with those of its volumes.
    pub fn with_volumes<'a>(
        &self,
        pod: &ObjectKey,
        own: &'a NodeConstraints,
        volume_claims: &[Box<str>],
    ) -> (Cow<'a, NodeConstraints>, Volumes) {
        let mut constraints = Cow::Borrowed(own);
        let mut worst = Volumes::Known;
        let mut seen = Vec::new();
        for name in volume_claims {
            let (terms, volumes) = self.terms_of(&pod.sibling(name));
            worst = worst.max(volumes);
            if terms.is_empty() || seen.contains(&terms) {
                continue;
            }
            seen.push(terms);
            if terms.len() > 1 && constraints.terms.len() * terms.len() > MAX_TERMS {
                worst = worst.max(Volumes::Uncertain);
            } else {
                constraints.to_mut().require(terms);
            }
        }
        (constraints, worst)
    }

    fn terms_of(&self, claim: &ObjectKey) -> (&[core::NodeSelectorTerm], Volumes) {
        let Some(claim) = self
            .volume_claims
            .get(claim)
            .filter(|claim| !claim.is_terminating)
        else {
            return (&[], Volumes::Missing);
        };
        if let Some(name) = &claim.volume {
            return match self.volumes.get(&ObjectKey::new("", name)) {
                Some(volume) if claim.is_for_one_pod => (&volume.terms, Volumes::Uncertain),
                Some(volume) => (&volume.terms, Volumes::Known),
                None => (&[], Volumes::Uncertain),
            };
        }
        let class = claim.class.as_ref();
        match class.and_then(|name| self.storage_classes.get(&ObjectKey::new("", name))) {
            Some(class) if class.waits_for_pod && class.has_provisioner => {
                (&class.terms, Volumes::Known)
            }
            Some(class) if class.waits_for_pod => (&[], Volumes::Uncertain),
            _ => (&[], Volumes::Missing),
        }
    }
}

impl WatchedResource for core::PersistentVolumeClaim {
    fn set(state: &mut ClusterState, key: ObjectKey, object: Option<&Self>) {
        store(
            &mut state.volume_claims,
            &key,
            object.map(VolumeClaim::read),
        );
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.volume_claims.keys().cloned().collect()
    }
}

impl WatchedResource for core::PersistentVolume {
    fn set(state: &mut ClusterState, key: ObjectKey, object: Option<&Self>) {
        store(&mut state.volumes, &key, object.map(Volume::read));
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.volumes.keys().cloned().collect()
    }
}

impl WatchedResource for storage::StorageClass {
    fn set(state: &mut ClusterState, key: ObjectKey, object: Option<&Self>) {
        store(
            &mut state.storage_classes,
            &key,
            object.map(StorageClass::read),
        );
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.storage_classes.keys().cloned().collect()
    }
}
