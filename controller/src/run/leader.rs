//! The leader's slower duties: generated templates, repairs and explanations.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, resource::v1 as api};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::json;
use tranche_api::event::{EventSpec, InvolvedObject};

use super::{
    Controller,
    events::{self, Outbox},
    metrics::Unmet,
    settled,
};
use crate::{
    explain::{Explanation, explain},
    repair::{self, Step},
    translate::templates,
    world::{Key, World, fingerprint},
};

const LEAST_PAUSE: Duration = Duration::from_millis(50);
const MOST_PAUSE: Duration = Duration::from_secs(1);
/// A Job's next pod is likely to want the template that its last one used.
const UNUSED_FOR: Duration = Duration::from_secs(10);
/// For the claim controller to replace a claim itself.
const LOST_FOR: Duration = Duration::from_secs(3);
const FIRST_NUDGE: Duration = Duration::from_secs(1);
const NUDGED_ANNOTATION: &str = "tranche.dev/nudged";

#[derive(Default)]
struct Leader {
    outbox: Outbox,
    unused_since: HashMap<String, Instant>,
    lost_since: HashMap<Key, Instant>,
    /// By pod UID: when to nudge it next, and the pause after that.
    nudges: HashMap<Box<str>, (Instant, Duration)>,
}

pub async fn run(controller: Arc<Controller>) {
    let (mut leader, mut changes) = (Leader::default(), controller.changed.subscribe());
    loop {
        let started = Instant::now();
        if controller.is_leading() {
            leader.keep_templates(&controller).await;
            let mut notices = leader.repair(&controller).await;
            notices.extend(tokio::task::block_in_place(|| explain_all(&controller)));
            leader.outbox.send(&controller.client, notices).await;
        } else {
            (leader, *controller.unmet.lock()) = Default::default();
        }
        // However much waits, most of the time is left to the webhooks and to placement.
        tokio::time::sleep((3 * started.elapsed()).clamp(LEAST_PAUSE, MOST_PAUSE)).await;
        let _ = tokio::time::timeout(MOST_PAUSE, changes.changed()).await;
    }
}

fn only(uid: &str, resource_version: Option<String>) -> DeleteParams {
    DeleteParams {
        preconditions: Some(Preconditions {
            uid: Some(uid.into()),
            resource_version,
        }),
        ..DeleteParams::default()
    }
}

impl Leader {
    async fn keep_templates(&mut self, controller: &Controller) {
        let plan = templates::plan(&controller.world.read());
        let api = |key: &Key| {
            Api::<api::ResourceClaimTemplate>::namespaced(
                controller.client.clone(),
                key.namespace(),
            )
        };
        self.unused_since = plan
            .unused
            .values()
            .map(|uid| {
                (
                    uid.clone(),
                    self.unused_since
                        .get(uid)
                        .copied()
                        .unwrap_or_else(Instant::now),
                )
            })
            .collect();
        let expired = plan
            .unused
            .iter()
            .filter(|(_, uid)| self.unused_since[*uid].elapsed() > UNUSED_FOR);
        for (key, uid) in expired.chain(&plan.outdated_templates).collect::<Vec<_>>() {
            settled(
                "deleting a template",
                api(key).delete(key.name(), &only(uid, None)).await,
            );
        }
        for (key, template) in plan.create {
            if let Ok(template) = serde_json::from_value(template) {
                settled(
                    "creating a template",
                    api(&key).create(&PostParams::default(), &template).await,
                );
            }
        }
        self.lost_since
            .retain(|key, _| plan.lost_claims.contains_key(key));
        for (key, claim) in plan.lost_claims {
            if self
                .lost_since
                .entry(key.clone())
                .or_insert_with(Instant::now)
                .elapsed()
                > LOST_FOR
                && let Ok(claim) = serde_json::from_value(claim)
            {
                self.lost_since.remove(&key);
                let claims = Api::<api::ResourceClaim>::namespaced(
                    controller.client.clone(),
                    key.namespace(),
                );
                settled(
                    "replacing a claim",
                    claims.create(&PostParams::default(), &claim).await,
                );
            }
        }
        for key in plan.outdated_claims {
            let claims =
                Api::<api::ResourceClaim>::namespaced(controller.client.clone(), key.namespace());
            let expected = controller
                .world
                .read()
                .claims
                .get(&key)
                .map(|claim| claim.uid.clone())
                .unwrap_or_default();
            // The preconditions fail if the scheduler allocates it in between.
            if let Ok(claim) = claims.get(key.name()).await
                && claim
                    .status
                    .is_none_or(|status| status.allocation.is_none())
            {
                settled(
                    "deleting an outdated claim",
                    claims
                        .delete(
                            key.name(),
                            &only(&expected, claim.metadata.resource_version),
                        )
                        .await,
                );
            }
        }
    }

    async fn repair(&mut self, controller: &Controller) -> Vec<EventSpec> {
        let steps: Vec<_> = {
            let world = controller.world.read();
            let step = |(key, pod, waiting)| {
                Some((
                    Key::clone(key),
                    repair::step(&world, key, pod, waiting)?,
                    Box::<str>::clone(&pod.uid),
                    waiting.version.clone(),
                ))
            };
            world.waiting_pods().filter_map(step).collect()
        };
        let (mut notices, mut nudges, now) = (Vec::new(), HashMap::new(), Instant::now());
        for (key, step, uid, version) in steps {
            let (pods, subject) = (
                Api::<Pod>::namespaced(controller.client.clone(), key.namespace()),
                InvolvedObject::pod(key.namespace(), key.name(), &uid),
            );
            match step {
                Step::Tell(message) => {
                    notices.push(EventSpec::warning(subject, "GpuOverbooked", message))
                }
                Step::Evict(message) => {
                    // The version makes sure that the pod has not started since it was judged.
                    let eviction = json!({
                        "apiVersion": "policy/v1",
                        "kind": "Eviction",
                        "metadata": {"name": key.name()},
                        "deleteOptions": {"preconditions": {"uid": uid, "resourceVersion": version}},
                    });
                    let result = pods
                        .create_subresource::<_, serde_json::Value>(
                            "eviction",
                            key.name(),
                            &PostParams::default(),
                            &eviction,
                        )
                        .await;
                    if result.is_ok() {
                        controller.counters.repairs.inc();
                        events::send(
                            &controller.client,
                            &EventSpec::warning(subject, "GpuOverbooked", message),
                            false,
                        )
                        .await;
                    }
                    settled("evicting a surplus pod", result);
                }
                Step::Nudge => {
                    let (mut at, mut pause) = self
                        .nudges
                        .get(&uid)
                        .copied()
                        .unwrap_or((now + FIRST_NUDGE, 2 * FIRST_NUDGE));
                    if at <= now {
                        let patch = json!({"metadata": {"uid": uid, "annotations": {NUDGED_ANNOTATION: Timestamp::now().to_string()}}});
                        settled(
                            "nudging a pod",
                            pods.patch(key.name(), &PatchParams::default(), &Patch::Merge(patch))
                                .await,
                        );
                        (at, pause) = (now + pause, (2 * pause).min(Duration::from_secs(600)));
                    }
                    nudges.insert(uid, (at, pause));
                }
            }
        }
        self.nudges = nudges;
        notices
    }
}

/// The lock is taken for each pod, and equal pods are worked out once.
fn explain_all(controller: &Controller) -> Vec<EventSpec> {
    let keys: Vec<Key> = controller.world.read().waiting.iter().cloned().collect();
    let (mut notices, mut unmet) = (Vec::new(), Unmet::default());
    let mut known: HashMap<u64, Option<Explanation>> = HashMap::new();
    for key in keys {
        let world = controller.world.read();
        let Some((pod, waiting)) = world
            .pods
            .get(&key)
            .and_then(|pod| Some((pod, pod.waiting.as_ref()?)))
        else {
            continue;
        };
        if !pod.is_stuck(Timestamp::now()) {
            continue;
        }
        let wants = world.wants(&key, pod);
        let demands: Vec<_> = wants
            .open
            .iter()
            .map(|(demand, claim)| (Arc::as_ptr(demand), claim.is_some()))
            .collect();
        let likeness = fingerprint((
            key.namespace(),
            demands,
            wants.tied_to,
            &wants.missing,
            format!("{:?}", waiting.reach),
        ));
        let Some(explanation) = known
            .entry(likeness)
            .or_insert_with(|| explain(&world, &key, pod))
        else {
            continue;
        };
        unmet.add(explanation);
        let claims = wants
            .open
            .iter()
            .filter(|(demand, _)| wants.open.len() == 1 || world.concerns_us(demand))
            .filter_map(|(_, claim)| claim.as_ref());
        let subjects = claims
            .map(|(key, claim)| InvolvedObject::claim(key.namespace(), key.name(), &claim.uid))
            .chain([World::subject(&key, pod)]);
        notices.extend(subjects.map(|subject| {
            EventSpec::warning(subject, explanation.reason.as_str(), &explanation.message)
        }));
    }
    *controller.unmet.lock() = unmet;
    notices
}
