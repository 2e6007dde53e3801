//! Sends each Event once, and again only when it changes.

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

use super::NAME;

/// On a busy cluster what is free changes all the time, and a thousand waiting pods need not hear
/// of each change.
const SAME_REASON_PAUSE: Duration = Duration::from_secs(10);
/// The API forgets an Event after an hour.
const REFRESH: Duration = Duration::from_secs(50 * 60);
/// So that a flood of Events does not hold up repairs.
const PER_PASS: usize = 200;

#[derive(Default)]
pub struct Outbox(HashMap<InvolvedObject, (EventSpec, Instant)>);

impl Outbox {
    /// Takes all that holds now, and returns what is to be sent, with whether its subject has heard
    /// from us before.
    fn due(&mut self, notices: Vec<EventSpec>, now: Instant) -> Vec<(EventSpec, bool)> {
        let subjects: HashSet<&InvolvedObject> =
            notices.iter().map(|notice| &notice.subject).collect();
        self.0.retain(|subject, _| subjects.contains(subject));
        let mut due = Vec::new();
        let mut seen = HashSet::new();
        for notice in notices.iter().filter(|notice| seen.insert(&notice.subject)) {
            let last = self.0.get(&notice.subject);
            let pause = |last: &EventSpec| match last {
                same if same == notice => REFRESH,
                other if other.reason == notice.reason => SAME_REASON_PAUSE,
                _ => Duration::ZERO,
            };
            if due.len() < PER_PASS && last.is_none_or(|(last, at)| now - *at >= pause(last)) {
                due.push((
                    notice.clone(),
                    self.0
                        .insert(notice.subject.clone(), (notice.clone(), now))
                        .is_some(),
                ));
            }
        }
        due
    }

    pub async fn send(&mut self, client: &Client, notices: Vec<EventSpec>) {
        let sends = stream::iter(self.due(notices, Instant::now()))
            .map(|(notice, again)| async move { (send(client, &notice, again).await, notice) });
        for (sent, notice) in sends.buffer_unordered(8).collect::<Vec<_>>().await {
            if !sent {
                self.0.remove(&notice.subject);
            }
        }
    }
}

/// An Event that exists was sent by an earlier leader, unless things have changed and changed back.
pub async fn send(client: &Client, notice: &EventSpec, again: bool) -> bool {
    let (api, event) = (
        Api::<Event>::namespaced(client.clone(), notice.namespace()),
        notice.to_event(NAME, Timestamp::now()),
    );
    let result = match api.create(&PostParams::default(), &event).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() && again => {
            api.patch(
                &notice.name(),
                &PatchParams::default(),
                &Patch::Merge(json!({"lastTimestamp": event.last_timestamp})),
            )
            .await
        }
        // The namespace is being deleted.
        Err(kube::Error::Api(status)) if status.is_forbidden() => return true,
        result => result,
    };
    super::settled("sending an Event", result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_sent_once_at_once_for_a_new_reason_and_after_a_pause_for_new_numbers() {
        let (mut outbox, start) = (Outbox::default(), Instant::now());
        let mut sent = |seconds, reason, message| {
            outbox
                .due(
                    vec![EventSpec::warning(
                        InvolvedObject::pod("n", "p", "u"),
                        reason,
                        message,
                    )],
                    start + Duration::from_secs(seconds),
                )
                .len()
        };
        assert_eq!(
            [
                sent(0, "Full", "a"),
                sent(60, "Full", "a"),
                sent(61, "Split", "b"),
                sent(62, "Split", "c"),
                sent(71, "Split", "c")
            ],
            [1, 0, 1, 0, 1]
        );
    }
}
