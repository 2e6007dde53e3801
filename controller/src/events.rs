//! This module keeps one Event for each object and reason, and updates it in place.

use std::{
    collections::HashMap,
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

/// On a busy cluster the numbers in a message change all the time. A thousand waiting pods need not
/// hear of each change, so this interval doubles with each update.
const FIRST_UPDATE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_UPDATE_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// The API server deletes an Event after an hour.
const REFRESH_INTERVAL: Duration = Duration::from_secs(50 * 60);
/// Keeps a flood of Events from holding up repairs.
const MAX_EVENTS_PER_PASS: usize = 200;

#[derive(Default)]
pub struct EventRecorder {
    sent: HashMap<(InvolvedObject, &'static str), SentEvent>,
    passes: u64,
}

struct SentEvent {
    message: String,
    time: Instant,
    count: u32,
    /// The last pass in which it was true.
    pass: u64,
    /// Whether it has been untrue since it was sent.
    has_lapsed: bool,
}

impl SentEvent {
    fn update_interval(&self) -> Duration {
        let factor = 2_u32.saturating_pow(self.count - 1);
        FIRST_UPDATE_INTERVAL
            .saturating_mul(factor)
            .min(MAX_UPDATE_INTERVAL)
    }

    fn is_due(&self, event: &EventSpec, now: Instant) -> bool {
        let is_the_same = self.message == event.message && !self.has_lapsed;
        now - self.time
            >= if is_the_same {
                REFRESH_INTERVAL
            } else {
                self.update_interval()
            }
    }
}

impl EventRecorder {
    /// Takes all Events that are true at present, and sends those that are due.
    pub async fn record(&mut self, client: &Client, events: Vec<EventSpec>) {
        let due = self.select_due(events, Instant::now());
        let sends = stream::iter(due).map(|(event, count)| async move {
            let is_sent = send(client, &event, count).await;
            (event, is_sent)
        });
        let mut results = sends.buffer_unordered(CONCURRENT_WRITES);
        while let Some((event, is_sent)) = results.next().await {
            if !is_sent {
                self.sent.remove(&(event.subject, event.reason));
            }
        }
    }

    /// Returns each with its count. If too many are due, the namespaces take turns.
    fn select_due(&mut self, events: Vec<EventSpec>, now: Instant) -> Vec<(EventSpec, u32)> {
        self.passes += 1;
        let mut due = Vec::new();
        let mut due_in_namespace: HashMap<String, usize> = HashMap::new();
        for event in events {
            let last = self.sent.get_mut(&(event.subject.clone(), event.reason));
            if last.is_none_or(|last| {
                last.pass = self.passes;
                last.is_due(&event, now)
            }) {
                let earlier = due_in_namespace
                    .entry(event.namespace().into())
                    .or_default();
                due.push((*earlier, event));
                *earlier += 1;
            }
        }
        due.sort_by_key(|(earlier, _)| *earlier);
        self.sent.retain(|_, sent| {
            sent.has_lapsed |= sent.pass != self.passes;
            sent.pass == self.passes || now - sent.time < MAX_UPDATE_INTERVAL
        });

        let mut selected = Vec::new();
        for (_, event) in due.into_iter().take(MAX_EVENTS_PER_PASS) {
            let key = (event.subject.clone(), event.reason);
            let last = self.sent.get(&key);
            // A claim that several pods use is named once for each.
            if last.is_none_or(|last| last.time != now) {
                let count = last.map_or(0, |last| last.count).saturating_add(1);
                let message = event.message.clone();
                self.sent.insert(
                    key,
                    SentEvent {
                        message,
                        time: now,
                        count,
                        pass: self.passes,
                        has_lapsed: false,
                    },
                );
                selected.push((event, count));
            }
        }
        selected
    }
}

/// Returns false if the Event should be sent again. Even a first one may exist already, from an
/// earlier leader, and even a later one may have expired.
pub async fn send(client: &Client, spec: &EventSpec, count: u32) -> bool {
    let api = Api::<Event>::namespaced(client.clone(), spec.namespace());
    let name = spec.name_by_reason();
    let mut event = spec.to_event(CONTROLLER_NAME, Timestamp::now());
    event.metadata.name = Some(name.clone());
    let patch = Patch::Merge(
        json!({"message": event.message, "lastTimestamp": event.last_timestamp, "count": count}),
    );
    let create = async || api.create(&PostParams::default(), &event).await;
    let update = async || api.patch(&name, &PatchParams::default(), &patch).await;
    let first = if count == 1 {
        create().await
    } else {
        update().await
    };
    let result = match first {
        Err(kube::Error::Api(status)) if status.is_already_exists() => update().await,
        Err(kube::Error::Api(status)) if status.is_not_found() && count > 1 => create().await,
        // The namespace is being deleted.
        Err(kube::Error::Api(status)) if status.is_forbidden() => return true,
        result => result,
    };
    log_failure("sending an Event", result) != Write::Failed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake_api::{FakeApi, anything};

    fn event(
        namespace: &str,
        pod: usize,
        reason: &'static str,
        message: impl Into<String>,
    ) -> EventSpec {
        let name = pod.to_string();
        EventSpec::warning(
            InvolvedObject::pod(namespace, &name, &name),
            reason,
            message,
        )
    }

    #[test]
    fn a_pod_whose_numbers_and_reason_change_each_second_gets_few_writes_in_an_hour() {
        let mut recorder = EventRecorder::default();
        let start = Instant::now();
        let mut sent = Vec::new();
        for second in 0..3600 {
            let event = event("ns", 0, ["Full", "Split"][second % 2], second.to_string());
            sent.extend(
                recorder.select_due(vec![event], start + Duration::from_secs(second as u64)),
            );
        }
        assert!((20..60).contains(&sent.len()), "{}", sent.len());
        let names: std::collections::BTreeSet<_> = sent
            .iter()
            .map(|(event, _)| event.name_by_reason())
            .collect();
        assert_eq!(names.len(), 2);
    }

    #[test]
    fn a_new_reason_is_sent_at_once_and_the_same_message_only_before_it_expires() {
        let mut recorder = EventRecorder::default();
        let start = Instant::now();
        for (seconds, reason, message, expected) in [
            (0, "Full", "a", 1),
            (60, "Full", "a", 0),
            (61, "Split", "b", 1),
            (62, "Split", "c", 0),
            (71, "Split", "c", 1),
            (72, "Full", "a", 1),
            (3000, "Full", "a", 0),
            (3072, "Full", "a", 1),
        ] {
            let due = recorder.select_due(
                vec![event("ns", 0, reason, message)],
                start + Duration::from_secs(seconds),
            );
            assert_eq!(due.len(), expected, "after {seconds} s");
        }
    }

    #[test]
    fn a_flood_in_one_namespace_leaves_room_for_the_others() {
        let mut events: Vec<_> = (0..1000).map(|pod| event("a", pod, "Full", "")).collect();
        events.push(event("z", 0, "Full", ""));
        let due = EventRecorder::default().select_due(events, Instant::now());
        assert_eq!(
            (due.len(), due[1].0.namespace()),
            (MAX_EVENTS_PER_PASS, "z")
        );
    }

    #[tokio::test]
    async fn an_update_patches_the_event_that_was_created() {
        let api = FakeApi::new(|_, _| anything());
        send(&api.client, &event("ns", 0, "Full", "old"), 1).await;
        send(&api.client, &event("ns", 0, "Full", "new"), 2).await;
        let calls = api.calls();
        let name = calls[0].body["metadata"]["name"].as_str().unwrap();
        assert_eq!(calls[1].line, format!("PATCH events/{name}"));
        assert_eq!(calls[1].body["message"], "new");
    }
}
