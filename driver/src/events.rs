//! Sends the driver's Kubernetes Events.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Client,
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
    let api = Api::namespaced(client.clone(), spec.namespace());
    let event = spec.to_event(COMPONENT, Timestamp::now());
    tokio::spawn(async move {
        let name = spec.name();
        let attempt = || create_or_refresh(&api, &name, &event);
        if let Err(error) = attempt.retry(BACKOFF).await {
            tracing::warn!(reason = spec.reason, "the Event was not sent: {error}");
        }
    });
}

/// An Event's name follows from its content, so one that exists only needs a new timestamp.
async fn create_or_refresh(api: &Api<Event>, name: &str, event: &Event) -> kube::Result<Event> {
    match api.create(&PostParams::default(), event).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            let patch = Patch::Merge(json!({"lastTimestamp": event.last_timestamp}));
            api.patch(name, &PatchParams::default(), &patch).await
        }
        result => result,
    }
}
