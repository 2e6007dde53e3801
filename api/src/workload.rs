//! Says what a pod belongs to, for reports of usage and for the sizes that are learned.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

const MAX_LABELS: usize = 32;
/// Kubernetes sets labels with these words for its own use.
const GENERATED_LABELS: [&str; 5] = [
    "-hash",
    "controller-uid",
    "-index",
    "/pod-name",
    "-generation",
];

/// Looks past the ReplicaSet of a Deployment and the Job of a CronJob, by how those are named.
pub fn name(pod: &ObjectMeta) -> String {
    // The API server does not check these two, and the metrics' format has no room for any text.
    let is_plain = |text: &str| {
        text.len() <= 253
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let mut owners = pod.owner_references.iter().flatten();
    let Some(owner) = owners.find(|owner| {
        owner.controller == Some(true) && is_plain(&owner.kind) && is_plain(&owner.name)
    }) else {
        return format!("pod/{}", pod.name.as_deref().unwrap_or_default());
    };
    let hash = pod
        .labels
        .as_ref()
        .and_then(|labels| labels.get("pod-template-hash"));
    match (owner.kind.as_str(), owner.name.rsplit_once('-')) {
        ("ReplicaSet", Some((name, suffix))) if hash.is_some_and(|hash| hash == suffix) => {
            format!("deployment/{name}")
        }
        // The suffix is the scheduled time in Unix minutes, which a date such as 20270131 is not.
        ("Job", Some((name, suffix)))
            if matches!(suffix.parse(), Ok(29_000_000..60_000_000_u32)) =>
        {
            format!("cronjob/{name}")
        }
        (kind, _) => format!("{}/{}", kind.to_lowercase(), owner.name),
    }
}

/// The labels of a pod or a namespace by which usage can be grouped.
pub fn labels(object: &ObjectMeta) -> Vec<(String, String)> {
    let mut labels = object.labels.clone().unwrap_or_default();
    labels.retain(|key, _| !GENERATED_LABELS.iter().any(|ending| key.ends_with(ending)));
    labels.into_iter().take(MAX_LABELS).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_pod_is_named_after_the_workload_that_its_user_wrote() {
        for (kind, name, expected) in [
            ("ReplicaSet", "web-api-5d8f", "deployment/web-api"),
            ("ReplicaSet", "web-api", "replicaset/web-api"),
            ("Job", "nightly-29975040", "cronjob/nightly"),
            ("Job", "train-20270131", "job/train-20270131"),
            ("Ray\"}", "x", "pod/p"),
        ] {
            let owner = json!({"apiVersion": "", "uid": "", "controller": true, "kind": kind, "name": name});
            let pod = json!({"name": "p", "labels": {"pod-template-hash": "5d8f"}, "ownerReferences": [owner]});
            assert_eq!(super::name(&serde_json::from_value(pod).unwrap()), expected);
        }
    }
}
