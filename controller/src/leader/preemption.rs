//! This file keeps nodes for preemptors and evicts their victims, as
//! `tranche_scheduling::preemption` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    core::v1::{Pod, Taint},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, Client,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::json;
use tranche_scheduling::{
    model::{DisruptionBudget, Eviction, Now, ObjectKey},
    preemption::{Action, Preemption, Preemptions, TAINT, Victim, disruption_budgets_allow},
};

use super::{
    eviction::Evictions,
    passes::{Leading, Passes},
    taints,
};
use crate::{
    context::{Cache, log_failure},
    events::{self, EventRecorder},
    metrics::Metrics,
};

const EFFECT: &str = "NoSchedule";

pub struct Preempter {
    pub client: Client,
    pub evictions: Evictions,
    pub cache: Arc<Cache>,
    pub metrics: Arc<Metrics>,
    pub is_enabled: bool,
}

impl Preempter {
    pub async fn run(self, mut leading: Leading) {
        loop {
            leading.while_leading(self.lead()).await;
        }
    }

    async fn lead(&self) {
        let mut passes = Passes::new(&self.cache, Duration::MAX);
        let mut preemptions = Preemptions::default();
        let mut recorder = EventRecorder::default();
        loop {
            passes.next().await;
            let actions = passes.decide(|| {
                preemptions.step(&self.cache.read(), self.is_enabled, Now::read_clocks())
            });
            let mut events = Vec::new();
            for action in actions {
                match action {
                    Action::Preempt(preemption) => {
                        let mut evicted = 0;
                        let result = self.preempt(&preemption, &mut evicted).await;
                        preemptions.record(&preemption, evicted, result.is_ok(), Instant::now());
                        if let Err(error) = result {
                            tracing::warn!("making room for {}: {error:#}", preemption.pod);
                        }
                    }
                    Action::RemoveTaint { node, uid } => {
                        let is_it = |taint: &Taint| {
                            taint.key == TAINT && taint.value.as_deref().unwrap_or_default() == uid
                        };
                        let result = taints::edit(&self.client, &node, |all| {
                            all.retain(|taint| !is_it(taint))
                        })
                        .await;
                        log_failure("removing a preemptor's taint", result);
                    }
                    Action::Report(event) => events.push(event),
                }
            }
            recorder.record(&self.client, events).await;
        }
    }

    /// Nobody is evicted until all that can fail beforehand has succeeded.
    async fn preempt(&self, preemption: &Preemption, evicted: &mut usize) -> Result<()> {
        self.check_disruption_budgets(&preemption.victims).await?;
        for victim in &preemption.victims {
            self.evict(victim, true).await?;
        }
        if !preemption.has_toleration {
            self.add_toleration(preemption).await?;
        }
        let taint = Taint {
            key: TAINT.into(),
            value: Some(preemption.uid.to_string()),
            effect: EFFECT.into(),
            ..Taint::default()
        };
        taints::edit(&self.client, &preemption.node, |all| {
            all.retain(|other| other.key != TAINT);
            all.push(taint.clone());
        })
        .await?;
        events::send(&self.client, &preemption.event, false).await;
        for victim in &preemption.victims {
            let was_there = self.evict(victim, false).await?;
            *evicted += 1;
            if was_there {
                self.metrics.count_preemption();
                events::send(&self.client, &victim.event, false).await;
            }
        }
        Ok(())
    }

    /// Returns false if the pod has gone by itself.
    async fn evict(&self, victim: &Victim, dry_run: bool) -> kube::Result<bool> {
        let eviction = Eviction {
            dry_run,
            ..Eviction::new(&victim.key, &victim.uid)
        };
        match self.evictions.evict(eviction).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(false),
            result => result.map(|()| true),
        }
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
        let pods = victims.iter().map(|victim| (&victim.key, &victim.labels));
        ensure!(
            disruption_budgets_allow(&budgets, pods),
            "a PodDisruptionBudget no longer allows it"
        );
        Ok(())
    }

    /// A patch replaces the whole list. The API server refuses one that would drop a toleration.
    async fn add_toleration(&self, preemption: &Preemption) -> Result<()> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), preemption.pod.namespace());
        let spec = pods
            .get(preemption.pod.name())
            .await?
            .spec
            .unwrap_or_default();
        ensure!(spec.node_name.is_none(), "it has found a node by itself");
        let mut tolerations: Vec<_> = spec
            .tolerations
            .iter()
            .flatten()
            .map(|each| json!(each))
            .collect();
        tolerations.push(
            json!({"key": TAINT, "operator": "Equal", "value": preemption.uid, "effect": EFFECT}),
        );
        let patch =
            json!({"metadata": {"uid": preemption.uid}, "spec": {"tolerations": tolerations}});
        pods.patch_metadata(
            preemption.pod.name(),
            &PatchParams::default(),
            &Patch::Merge(patch),
        )
        .await?;
        Ok(())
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
        let api = FakeApi::new(move |call, _| match call.line.as_str() {
            line if line == refused => Err(StatusCode::FORBIDDEN),
            _ => anything(),
        });
        let event =
            |name: &str| EventSpec::normal(InvolvedObject::pod("ns", name, name), "Test", "");
        let victim = |name: &str| Victim {
            key: ObjectKey::new("ns", name),
            uid: name.into(),
            labels: Default::default(),
            event: event(name),
        };
        let preemption = Preemption {
            pod: ObjectKey::new("ns", "urgent"),
            uid: "urgent".into(),
            has_toleration: false,
            node: "n".into(),
            victims: vec![victim("a"), victim("b")],
            event: event("urgent"),
        };
        let preempter = Preempter {
            client: api.client.clone(),
            evictions: Evictions(api.client.clone()),
            cache: Arc::default(),
            metrics: Arc::default(),
            is_enabled: true,
        };
        let _ = preempter.preempt(&preemption, &mut 0).await;
        let evictions = api.calls().into_iter().filter(|call| {
            call.line.ends_with("/eviction") && call.body["deleteOptions"]["dryRun"].is_null()
        });
        evictions.map(|call| call.line).collect()
    }

    #[tokio::test]
    async fn nobody_is_evicted_unless_all_victims_can_go_and_the_node_is_kept() {
        for refused in [
            "GET poddisruptionbudgets",
            "POST pods/b/eviction",
            "PATCH pods/urgent",
            "PATCH nodes/n",
        ] {
            assert_eq!(evicted_if_refused(refused).await, [""; 0], "{refused}");
        }
        let both = ["POST pods/a/eviction", "POST pods/b/eviction"];
        assert_eq!(evicted_if_refused("POST events").await, both);
    }
}
