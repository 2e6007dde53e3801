//! This file reads the argument of `why`, and finds the pods of the owner that it names.

use std::fmt;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::Value;

use crate::kinds::{WORKLOAD_KINDS, items, kind_of, name_of};

/// A pod, or any object that owns pods.
#[derive(Debug, PartialEq)]
pub struct Subject {
    /// In lower case.
    kind: String,
    pub name: String,
}

impl Subject {
    /// Accepts `NAME` for a pod, and `KIND/NAME` as kubectl does.
    pub fn parse(argument: &str) -> Result<Self> {
        let (kind, name) = argument.split_once('/').unwrap_or(("pod", argument));
        let is_name = |text: &str| {
            !text.is_empty()
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || c == '.' || c == '-')
        };
        ensure!(
            is_name(kind) && is_name(name),
            "{argument:?} is neither POD nor KIND/NAME; give the namespace with -n"
        );
        let word = kind.split('.').next().unwrap_or(kind).to_lowercase();
        let known = WORKLOAD_KINDS
            .iter()
            .find(|known| word == known.short_name || spells(&word, known.name));
        Ok(Self {
            kind: known.map_or(word, |known| known.name.to_lowercase()),
            name: name.into(),
        })
    }

    pub fn is_pod(&self) -> bool {
        self.kind == "pod"
    }

    /// The subject and all that it owns, directly or not. Owners have to come first in `objects`.
    pub fn family<'a>(&self, objects: &'a [Value]) -> Vec<&'a Value> {
        let mut family: Vec<&Value> = Vec::new();
        for object in objects {
            let is_member = |owner: &Value| {
                (spells(&self.kind, kind_of(owner)) && owner["name"] == *self.name)
                    || family
                        .iter()
                        .any(|member| member["metadata"]["uid"] == owner["uid"])
            };
            let is_subject = spells(&self.kind, kind_of(object)) && name_of(object) == self.name;
            if is_subject
                || items(&object["metadata"]["ownerReferences"])
                    .iter()
                    .any(is_member)
            {
                family.push(object);
            }
        }
        family
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// Whether a word in lower case is the singular or the plural of a kind.
fn spells(word: &str, kind: &str) -> bool {
    matches!(
        word.strip_prefix(&kind.to_lowercase()),
        Some("" | "s" | "es")
    )
}

/// Whether a workload has created fewer pods than it should have.
pub fn lacks_pods(workload: &Value) -> bool {
    let (spec, status) = (&workload["spec"], &workload["status"]);
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    match kind_of(workload) {
        "Pod" | "Deployment" | "CronJob" => false,
        "DaemonSet" => {
            count(&status["currentNumberScheduled"]) < count(&status["desiredNumberScheduled"])
        }
        "Job" => {
            let has_stopped = items(&status["conditions"])
                .iter()
                .any(|each| each["status"] == "True");
            let to_do = spec["completions"]
                .as_u64()
                .unwrap_or(u64::MAX)
                .saturating_sub(count(&status["succeeded"]));
            !has_stopped && count(&status["active"]) < count(&spec["parallelism"]).min(to_do)
        }
        _ => count(&status["replicas"]) < count(&spec["replicas"]),
    }
}

/// Whether a Deployment's pod waits beside pods of an earlier template.
pub fn has_running_pods_of_another_revision(pod: &Pod, all: &[Pod]) -> bool {
    let revision = |pod: &Pod| pod.labels().get("pod-template-hash").cloned();
    all.iter().any(|other| {
        let is_running = other
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref())
            == Some("Running");
        is_running
            && other.metadata.deletion_timestamp.is_none()
            && revision(other) != revision(pod)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_owner_is_found_by_any_of_kubectls_spellings_and_through_what_it_creates() {
        let object = |kind: &str, name: &str, owner_kind: &str, owner: &str| {
            let owners = json!([{"kind": owner_kind, "name": owner, "uid": owner}]);
            json!({"kind": kind, "metadata": {"name": name, "uid": name, "ownerReferences": owners}})
        };
        let objects = [
            object("Deployment", "web", "InferenceService", "llm"),
            object("ReplicaSet", "web-1", "Deployment", "web"),
            object("Pod", "web-1-a", "ReplicaSet", "web-1"),
            object("Pod", "web-1-b", "Job", "other"),
        ];
        for argument in [
            "deploy/web",
            "Deployments.apps/web",
            "inferenceservices/llm",
        ] {
            let family = Subject::parse(argument).unwrap().family(&objects);
            let names: Vec<_> = family.into_iter().map(name_of).collect();
            assert_eq!(names, ["web", "web-1", "web-1-a"], "{argument}");
        }
        assert!(Subject::parse("po/a").unwrap().is_pod());
        assert!(Subject::parse("a/b/c").is_err());
    }
}
