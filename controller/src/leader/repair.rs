//! This file evicts and nudges pods, as `tranche_scheduling::repair` decides.

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_api::event::{EventSpec, InvolvedObject};
use tranche_scheduling::{
    model::Eviction,
    repair::{Repair, Step},
};

use super::eviction::Evictions;
use crate::{
    context::{CONCURRENT_WRITES, Write, log_failure},
    events,
    metrics::Metrics,
};

const NUDGED_ANNOTATION: &str = "tranche.dev/nudged";

/// Returns the Events of the pods that go on waiting.
pub async fn carry_out(
    client: &Client,
    evictions: &Evictions,
    metrics: &Metrics,
    repairs: Vec<Repair>,
) -> Vec<EventSpec> {
    let carry_out = async |repair: Repair| {
        match &repair.step {
            Step::Report(message) => return Some(overbooked_event(&repair, message)),
            Step::Nudge => {
                let pods = Api::<Pod>::namespaced(client.clone(), repair.pod.namespace());
                log_failure("nudging a pod", nudge(&pods, &repair).await);
            }
            Step::Evict(message) => {
                let eviction = Eviction {
                    // The pod may have started since it was assessed.
                    resource_version: Some(&repair.resource_version),
                    ..Eviction::new(&repair.pod, &repair.uid)
                };
                let result = evictions
                    .evict_without_blame(eviction, repair.deletion)
                    .await;
                if log_failure("evicting a surplus pod", result) == Write::Done {
                    metrics.count_repair();
                    events::send(client, &overbooked_event(&repair, message), 1).await;
                }
            }
        }
        None
    };
    let steps: Vec<_> = repairs.into_iter().map(carry_out).collect();
    let results = stream::iter(steps).buffer_unordered(CONCURRENT_WRITES);
    results.filter_map(std::future::ready).collect().await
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
