//! This file records the room that is kept for preemptors and evicts their victims, as
//! `tranche_scheduling::preemption` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, Client,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tranche_api::kept_room::PodReference;
use tranche_scheduling::{
    model::{DisruptionBudget, Eviction, MOVED_FROM_ANNOTATION, OLD_TAINT, ObjectKey, WAKE_LABEL},
    preemption::{Action, Preemption, Victim, disruption_budgets_allow},
};

use super::{eviction::Evictions, idle_check, placing, taints};
use crate::{context::log_failure, events, metrics::Metrics};

#[derive(Clone)]
pub struct Preempter {
    pub client: Client,
    pub evictions: Evictions,
    pub metrics: Arc<Metrics>,
}

impl Preempter {
    /// For an eviction, it returns how many of the victims have gone.
    pub async fn carry_out(&self, action: Action) -> Option<(Preemption, usize)> {
        match action {
            Action::Annotate { node, key, text } => {
                self.patch_node(&node, json!({"annotations": {key: text}}))
                    .await;
            }
            Action::MarkMoved { pod, from } => {
                let pods = Api::<Pod>::namespaced(self.client.clone(), pod.namespace());
                let patch = Patch::Merge(
                    json!({"metadata": {"annotations": {MOVED_FROM_ANNOTATION: from}}}),
                );
                let result = pods
                    .patch_metadata(pod.name(), &PatchParams::default(), &patch)
                    .await;
                log_failure("marking a pod as moved", result);
            }
            Action::Nominate { pod, node } => {
                placing::nominate(&self.client, &pod, &node).await;
            }
            Action::Wake { node, is_set } => {
                self.patch_node(
                    &node,
                    json!({"labels": {WAKE_LABEL: is_set.then_some("true")}}),
                )
                .await;
            }
            Action::RemoveOldTaint(node) => {
                let result = taints::edit(&self.client, &node, |all| {
                    all.retain(|taint| taint.key != OLD_TAINT)
                })
                .await;
                log_failure("removing a preemptor's taint", result);
            }
            Action::Evict(preemption) => {
                let mut evicted = 0;
                if let Err(error) = self.preempt(&preemption, &mut evicted).await {
                    tracing::warn!(
                        "making room for {}: {error:#}",
                        ObjectKey::from(&preemption.pod)
                    );
                }
                return Some((preemption, evicted));
            }
        }
        None
    }

    async fn patch_node(&self, name: &str, metadata: Value) {
        let nodes = Api::<Node>::all(self.client.clone());
        let patch = Patch::Merge(json!({"metadata": metadata}));
        let result = nodes
            .patch_metadata(name, &PatchParams::default(), &patch)
            .await;
        log_failure("keeping room for a preemptor", result);
    }

    /// Nobody is evicted until all that can fail beforehand has succeeded.
    async fn preempt(&self, preemption: &Preemption, evicted: &mut usize) -> Result<()> {
        idle_check::confirm(&self.client, &preemption.victims).await?;
        self.check_disruption_budgets(&preemption.victims).await?;
        for victim in &preemption.victims {
            let dry_run = Eviction {
                dry_run: true,
                ..eviction_of(victim)
            };
            unless_gone(self.evictions.evict(dry_run).await)?;
        }
        self.check_still_waits(&preemption.pod).await?;
        events::send(&self.client, &preemption.event, 1).await;
        for victim in &preemption.victims {
            let result = self
                .evictions
                .evict_without_blame(eviction_of(victim), victim.deletion)
                .await;
            let was_there = unless_gone(result)?;
            *evicted += 1;
            if was_there {
                self.metrics.count_victim(victim);
                events::send(&self.client, &victim.event, 1).await;
            }
        }
        Ok(())
    }

    /// The watch may not show yet that the preemptor has been bound elsewhere, or deleted.
    async fn check_still_waits(&self, preemptor: &PodReference) -> Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), &preemptor.namespace);
        let waits = |pod: Pod| {
            pod.metadata.uid.as_ref() == Some(&preemptor.uid)
                && pod.metadata.deletion_timestamp.is_none()
                && pod.spec.is_none_or(|spec| spec.node_name.is_none())
        };
        ensure!(
            pods.get_opt(&preemptor.name).await?.is_some_and(waits),
            "it no longer waits"
        );
        Ok(())
    }

    /// Dry runs do not add up, and the cache may not show the latest evictions.
    async fn check_disruption_budgets(&self, victims: &[Victim]) -> Result<()> {
        let namespaces: BTreeSet<_> = victims
            .iter()
            .map(|victim| victim.key.namespace())
            .collect();
        let mut budgets = BTreeMap::new();
        for namespace in namespaces {
            let api = Api::<PodDisruptionBudget>::namespaced(self.client.clone(), namespace);
            for budget in api.list(&ListParams::default()).await? {
                budgets.insert(ObjectKey::of(&budget), DisruptionBudget::read(&budget));
            }
        }
        let pods = victims
            .iter()
            .map(|victim| (&victim.key, &victim.disruption));
        ensure!(
            disruption_budgets_allow(&budgets, pods),
            "a PodDisruptionBudget no longer allows it"
        );
        Ok(())
    }
}

fn eviction_of(victim: &Victim) -> Eviction<'_> {
    Eviction {
        grace_seconds: victim.grace_seconds,
        ..Eviction::new(&victim.key, &victim.uid)
    }
}

/// Returns false if the pod has gone by itself.
fn unless_gone(result: kube::Result<()>) -> kube::Result<bool> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
        result => result.map(|()| true),
    }
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use tranche_api::event::{EventSpec, InvolvedObject};

    use super::*;
    use crate::fake_api::{FakeApi, anything};

    /// Returns the pods that were really evicted, when calls with this line are refused.
    async fn evicted_if_refused(refused: &'static str) -> Vec<String> {
        evicted_for(json!({"metadata": {"uid": "urgent"}}), refused).await
    }

    async fn evicted_for(preemptor: Value, refused: &'static str) -> Vec<String> {
        let api = FakeApi::new(move |call, _| match call.line.as_str() {
            line if line == refused => Err(StatusCode::FORBIDDEN),
            "GET pods/urgent" => Ok(preemptor.clone()),
            _ => anything(),
        });
        let event =
            |name: &str| EventSpec::normal(InvolvedObject::pod("ns", name, name), "Test", "");
        let victim = |name: &str| Victim {
            key: ObjectKey::new("ns", name),
            uid: name.into(),
            disruption: Default::default(),
            deletion: Default::default(),
            grace_seconds: None,
            is_moved: false,
            idle_since: None,
            claims: Vec::new(),
            event: event(name),
        };
        let preemption = Preemption {
            pod: PodReference {
                namespace: "ns".into(),
                name: "urgent".into(),
                uid: "urgent".into(),
            },
            victims: vec![victim("a"), victim("b")],
            event: event("urgent"),
        };
        let preempter = Preempter {
            client: api.client.clone(),
            evictions: Evictions(api.client.clone()),
            metrics: Arc::default(),
        };
        let _ = preempter.preempt(&preemption, &mut 0).await;
        let evictions = api.calls().into_iter().filter(|call| {
            call.line.ends_with("/eviction") && call.body["deleteOptions"]["dryRun"].is_null()
        });
        evictions.map(|call| call.line).collect()
    }

    #[tokio::test]
    async fn nobody_is_evicted_unless_all_victims_can_go() {
        for refused in ["GET poddisruptionbudgets", "POST pods/b/eviction"] {
            assert_eq!(evicted_if_refused(refused).await, [""; 0], "{refused}");
        }
        let both = ["POST pods/a/eviction", "POST pods/b/eviction"];
        assert_eq!(evicted_if_refused("POST events").await, both);
    }

    #[tokio::test]
    async fn nobody_is_evicted_for_a_pod_that_no_longer_waits() {
        for preemptor in [
            json!({"metadata": {"uid": "another"}}),
            json!({"metadata": {"uid": "urgent", "deletionTimestamp": "2026-01-01T00:00:00Z"}}),
            json!({"metadata": {"uid": "urgent"}, "spec": {"containers": [], "nodeName": "n"}}),
        ] {
            assert_eq!(evicted_for(preemptor, "").await, [""; 0]);
        }
    }
}
