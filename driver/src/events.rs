//! Sends the driver's Kubernetes Events.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tranche_api::event::EventSpec;

const COMPONENT: &str = "tranche-driver";

/// The retries last for about two minutes, which outlasts a restart of the API server.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(2))
    .with_max_times(6);

/// Logs the Event and sends it in the background, so that no caller waits for the API server.
pub fn send(client: &Client, spec: EventSpec) {
    tracing::warn!(reason = spec.reason, "{}", spec.message);
    send_in_background(
        client,
        spec.namespace(),
        spec.to_event(COMPONENT, Timestamp::now()),
    );
}

/// Like [`send`], but the object has one Event for this reason, which is updated in place.
pub fn update(client: &Client, spec: EventSpec, count: u64) {
    tracing::warn!(reason = spec.reason, "{}", spec.message);
    let mut event = spec.to_event(COMPONENT, Timestamp::now());
    event.metadata.name = Some(spec.name_by_reason());
    event.count = Some(count.try_into().unwrap_or(i32::MAX));
    send_in_background(client, spec.namespace(), event);
}

fn send_in_background(client: &Client, namespace: &str, event: Event) {
    let api = Api::namespaced(client.clone(), namespace);
    tokio::spawn(async move {
        let attempt = || create_or_refresh(&api, &event);
        if let Err(error) = attempt.retry(BACKOFF).await {
            tracing::warn!(reason = event.reason, "the Event was not sent: {error}");
        }
    });
}

async fn create_or_refresh(api: &Api<Event>, event: &Event) -> kube::Result<Event> {
    match api.create(&PostParams::default(), event).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            let patch = Patch::Merge(
                json!({"lastTimestamp": event.last_timestamp, "message": event.message, "count": event.count}),
            );
            api.patch(&event.name_any(), &PatchParams::default(), &patch)
                .await
        }
        result => result,
    }
}
