//! This module sends each Event once, and again only when it changes or is about to expire.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tranche_api::event::{EventSpec, InvolvedObject};

use crate::context::{CONCURRENT_WRITES, CONTROLLER_NAME, Write, log_failure};

/// On a busy cluster the numbers in a message change all the time. A thousand waiting pods need
/// not hear of each change.
const SAME_REASON_INTERVAL: Duration = Duration::from_secs(10);
/// The API server deletes an Event after an hour.
const REFRESH_INTERVAL: Duration = Duration::from_secs(50 * 60);
/// Keeps a flood of Events from holding up repairs.
const MAX_EVENTS_PER_PASS: usize = 200;

/// Remembers the last Event of each object.
#[derive(Default)]
pub struct EventRecorder {
    last_sent: HashMap<InvolvedObject, SentEvent>,
}

struct SentEvent {
    event: EventSpec,
    time: Instant,
}

impl SentEvent {
    fn may_be_followed_by(&self, next: &EventSpec, now: Instant) -> bool {
        let interval = if self.event == *next {
            REFRESH_INTERVAL
        } else if self.event.reason == next.reason {
            SAME_REASON_INTERVAL
        } else {
            Duration::ZERO
        };
        now - self.time >= interval
    }
}

struct DueEvent {
    event: EventSpec,
    /// Whether this replica has sent an Event about the object before.
    refresh_existing: bool,
}

impl EventRecorder {
    /// Takes all Events that are true at present, and sends those that are due.
    pub async fn record(&mut self, client: &Client, events: Vec<EventSpec>) {
        let due = self.select_due(&events, Instant::now());
        let sends = stream::iter(due).map(|due| async move {
            let is_sent = send(client, &due.event, due.refresh_existing).await;
            (due.event.subject, is_sent)
        });
        let mut results = sends.buffer_unordered(CONCURRENT_WRITES);
        while let Some((object, is_sent)) = results.next().await {
            if !is_sent {
                self.last_sent.remove(&object);
            }
        }
    }

    /// Of several Events about one object, only the first counts.
    fn select_due(&mut self, events: &[EventSpec], now: Instant) -> Vec<DueEvent> {
        let mut due = Vec::new();
        let mut objects = HashSet::new();
        for event in events {
            let is_first = objects.insert(&event.subject);
            let last = self.last_sent.get(&event.subject);
            let is_due = last.is_none_or(|last| last.may_be_followed_by(event, now));
            if is_first && is_due && due.len() < MAX_EVENTS_PER_PASS {
                due.push(DueEvent {
                    event: event.clone(),
                    refresh_existing: last.is_some(),
                });
                let sent = SentEvent {
                    event: event.clone(),
                    time: now,
                };
                self.last_sent.insert(event.subject.clone(), sent);
            }
        }
        self.last_sent.retain(|object, _| objects.contains(object));
        due
    }
}

/// Returns false if the Event should be sent again.
///
/// An Event's name follows from its content, so it may exist already. It then comes from an earlier
/// leader and is left alone, unless `refresh_existing` is set.
pub async fn send(client: &Client, spec: &EventSpec, refresh_existing: bool) -> bool {
    let api = Api::<Event>::namespaced(client.clone(), spec.namespace());
    let event = spec.to_event(CONTROLLER_NAME, Timestamp::now());
    let result = match api.create(&PostParams::default(), &event).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() && refresh_existing => {
            let patch = Patch::Merge(json!({"lastTimestamp": event.last_timestamp}));
            api.patch(&spec.name(), &PatchParams::default(), &patch)
                .await
        }
        // The namespace is being deleted.
        Err(kube::Error::Api(status)) if status.is_forbidden() => return true,
        result => result,
    };
    log_failure("sending an Event", result) != Write::Failed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_sent_at_once_for_a_new_reason_and_after_a_pause_for_new_numbers() {
        let mut recorder = EventRecorder::default();
        let start = Instant::now();
        for (seconds, reason, message, expected) in [
            (0, "Full", "a", 1),
            (60, "Full", "a", 0),
            (61, "Split", "b", 1),
            (62, "Split", "c", 0),
            (71, "Split", "c", 1),
        ] {
            let event = EventSpec::warning(InvolvedObject::pod("n", "p", "u"), reason, message);
            let due = recorder.select_due(&[event], start + Duration::from_secs(seconds));
            assert_eq!(due.len(), expected, "after {seconds} s");
        }
    }
}
