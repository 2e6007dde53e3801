//! This file defines the object in which a workload's sizes are stored. The workload owns it, so it
//! goes with the workload.

use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tranche_api::{sizing::Need, text::stable_hash, units::Bytes};

use super::key::ObjectKey;

/// The spec is read later, so that one damaged object cannot stop the watch of all.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct LearnedSize {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
}

impl k8s_openapi::Resource for LearnedSize {
    const API_VERSION: &'static str = "tranche.dev/v1alpha1";
    const GROUP: &'static str = "tranche.dev";
    const KIND: &'static str = "LearnedSize";
    const VERSION: &'static str = "v1alpha1";
    const URL_PATH_SEGMENT: &'static str = "learnedsizes";
    type Scope = NamespaceResourceScope;
}

impl k8s_openapi::Metadata for LearnedSize {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl LearnedSize {
    /// `workload` is such as `deployment/web`.
    pub fn key(namespace: &str, workload: &str) -> ObjectKey {
        let name = workload.replace('/', ".");
        let is_valid = name.len() <= 253
            && name.split('.').all(|label| {
                !label.is_empty()
                    && label.trim_matches('-') == label
                    && label
                        .chars()
                        .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
            });
        match is_valid {
            true => ObjectKey::new(namespace, &name),
            false => ObjectKey::new(namespace, &format!("{:016x}", stable_hash(workload))),
        }
    }

    pub fn learned(&self) -> Learned {
        Learned::deserialize(&self.spec).unwrap_or_default()
    }
}

/// The spec of a [`LearnedSize`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Learned {
    /// For `kubectl get`.
    pub summary: String,
    /// One container can have several written sizes, in a rollout or in the roles of one owner.
    pub containers: Vec<ContainerSize>,
}

impl Learned {
    pub fn of(&self, container: &str, written: Bytes) -> Option<&ContainerSize> {
        self.containers
            .iter()
            .find(|each| each.name == container && each.written_bytes == written)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ContainerSize {
    pub name: String,
    /// The rest holds only for pods that have this size written.
    pub written_bytes: Bytes,
    /// What a new pod gets.
    pub size_bytes: Bytes,
    pub reason: String,
    /// What keeps the size from what is needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<String>,
    pub need: Need,
    pub observed_seconds: f64,
    /// The highest use of a pod that had the written size, and was refused nothing.
    pub first_peak_bytes: Bytes,
    /// Present for a program that takes a fixed part of what it sees: the size that it keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fixed_bytes: Option<Bytes>,
    /// How often that has grown for a refused allocation.
    pub fixed_growths: u32,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stored_object_opens_whole_and_keeps_its_keys() {
        let spec = json!({"summary": "main: 5Gi", "containers": [{
            "name": "main",             "writtenBytes": 1, "sizeBytes": 2, "reason": "r", "stoppedBy": "s", "observedSeconds": 3.5,
            "need": {"peakBytes": 4, "refusedBytes": 5, "secondsSinceRefusal": 6.5},
            "firstPeakBytes": 7, "fixedBytes": 8, "fixedGrowths": 1,
        }]});
        let stored = LearnedSize {
            spec: spec.clone(),
            ..LearnedSize::default()
        };
        assert_eq!(json!(stored.learned()), spec);
    }

    #[test]
    fn any_workload_gives_a_valid_name() {
        assert_eq!(
            LearnedSize::key("ns", "deployment/web").name(),
            "deployment.web"
        );
        for workload in [
            "raycluster/My_Cluster",
            "job/a..b",
            &format!("job/{}", "a".repeat(253)),
        ] {
            assert_eq!(LearnedSize::key("ns", workload).name().len(), 16);
        }
    }
}
