//! This file evicts and nudges pods, as `tranche_scheduling::repair` decides.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_api::event::{EventSpec, InvolvedObject};
use tranche_scheduling::{
    model::{Deletion, Eviction},
    repair::{Repair, Step},
};

use super::eviction::Evictions;
use crate::{context::log_failure, events, metrics::Metrics};

const JOB_FINALIZER: &str = "batch.kubernetes.io/job-tracking";
const NUDGED_ANNOTATION: &str = "tranche.dev/nudged";

/// Returns the Events of the pods that go on waiting.
pub async fn carry_out(
    client: &Client,
    evictions: &Evictions,
    metrics: &Metrics,
    repairs: Vec<Repair>,
) -> Vec<EventSpec> {
    let mut waiting = Vec::new();
    for repair in &repairs {
        let pods = Api::<Pod>::namespaced(client.clone(), repair.pod.namespace());
        match &repair.step {
            Step::Report(message) => waiting.push(overbooked_event(repair, message)),
            Step::Nudge => {
                log_failure("nudging a pod", nudge(&pods, repair).await);
            }
            Step::Evict(message) => {
                // As a task of its own, it is not cut off between its steps when the Lease is lost.
                let eviction = evict(pods, evictions.clone(), repair.clone());
                let Ok(result) = tokio::spawn(eviction).await else {
                    continue;
                };
                if result.is_ok() {
                    metrics.count_repair();
                    events::send(client, &overbooked_event(repair, message), false).await;
                }
                log_failure("evicting a surplus pod", result);
            }
        }
    }
    waiting
}

fn overbooked_event(repair: &Repair, message: &str) -> EventSpec {
    let pod = InvolvedObject::pod(repair.pod.namespace(), repair.pod.name(), &repair.uid);
    EventSpec::warning(pod, "GpuOverbooked", message)
}

async fn nudge(pods: &Api<Pod>, repair: &Repair) -> kube::Result<Pod> {
    let patch = Patch::Merge(json!({"metadata": {
        "uid": repair.uid,
        "annotations": {NUDGED_ANNOTATION: Timestamp::now().to_string()},
    }}));
    pods.patch(repair.pod.name(), &PatchParams::default(), &patch)
        .await
}

/// The version makes sure that the pod has not started since it was assessed.
async fn evict(pods: Api<Pod>, evictions: Evictions, repair: Repair) -> kube::Result<()> {
    let name = repair.pod.name();
    let mut version = Some(repair.resource_version.clone());
    // A Job does not count a pod that lacks its finalizer. If the pod stays, it gets that back,
    // because its success would not be counted either.
    if repair.deletion == Deletion::CountedByJob {
        let patch = Patch::Strategic(json!({"metadata": {
            "resourceVersion": version,
            "$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER],
        }}));
        let patched = pods
            .patch_metadata(name, &PatchParams::default(), &patch)
            .await?;
        version = patched.metadata.resource_version;
    }
    let eviction = Eviction {
        resource_version: version.as_deref(),
        ..Eviction::new(&repair.pod, &repair.uid)
    };
    let result = evictions.evict(eviction).await;
    if result.is_err() && repair.deletion == Deletion::CountedByJob {
        let patch = Patch::Strategic(
            json!({"metadata": {"uid": repair.uid, "finalizers": [JOB_FINALIZER]}}),
        );
        pods.patch_metadata(name, &PatchParams::default(), &patch)
            .await?;
    }
    result
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use tranche_scheduling::model::ObjectKey;

    use super::*;
    use crate::fake_api::{FakeApi, anything};

    #[tokio::test]
    async fn a_jobs_pod_gets_its_finalizer_back_if_its_eviction_is_refused() {
        let api = FakeApi::new(|call, _| match call.line.as_str() {
            "POST pods/p/eviction" => Err(StatusCode::TOO_MANY_REQUESTS),
            _ => anything(),
        });
        let repair = Repair {
            step: Step::Evict("no room".into()),
            pod: ObjectKey::new("ns", "p"),
            uid: "u".into(),
            resource_version: "0".into(),
            deletion: Deletion::CountedByJob,
        };
        let evictions = Evictions(api.client.clone());
        carry_out(&api.client, &evictions, &Metrics::default(), vec![repair]).await;

        assert_eq!(
            api.lines(),
            ["PATCH pods/p", "POST pods/p/eviction", "PATCH pods/p"]
        );
        let calls = api.calls();
        let preconditions = &calls[1].body["deleteOptions"]["preconditions"];
        assert_eq!(*preconditions, json!({"uid": "u", "resourceVersion": "1"}));
        assert_eq!(
            calls[2].body["metadata"]["finalizers"],
            json!([JOB_FINALIZER])
        );
    }
}
