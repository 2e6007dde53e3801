//! This file stores what workloads have learned of their size and replaces their pods, as
//! `tranche_scheduling::autosize` decides.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::{
    Resource,
    api::{apps::v1::ReplicaSet, batch::v1::Job},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::sync::{oneshot, watch};
use tranche_api::event::EventSpec;
use tranche_scheduling::{
    autosize::{Action, Autosizer},
    model::{Eviction, FIELD_MANAGER, Learned, LearnedSize, Now, ObjectKey},
};

use super::{eviction::Evictions, passes::Passes, queue::LatestPass};
use crate::{
    context::{CONCURRENT_WRITES, Cache, Write, log_failure},
    election::Leading,
    events::{self, EventRecorder},
    metrics::Metrics,
};

const MIN_PAUSE: Duration = Duration::from_millis(250);
const TOO_MANY_REQUESTS: u16 = 429;

pub struct SizeKeeper {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub metrics: Arc<Metrics>,
    pub evictions: Evictions,
    pub queue: watch::Receiver<Option<Arc<LatestPass>>>,
    pub observe: Duration,
}

impl SizeKeeper {
    /// Until the stored sizes are listed, it would overwrite them.
    pub async fn run(self, sizes_are_listed: oneshot::Receiver<()>, mut leading: Leading) {
        let _ = sizes_are_listed.await;
        loop {
            leading.while_leading(self.lead()).await;
        }
    }

    async fn lead(&self) {
        let mut autosizer = Autosizer::new(self.observe);
        let mut recorder = EventRecorder::default();
        let mut passes = Passes::new(&self.cache, MIN_PAUSE);
        loop {
            passes.next().await;
            let latest = self.queue.borrow().clone();
            let Some(verdicts) = latest.as_ref().map(|pass| &pass.verdicts) else {
                continue;
            };
            let mut decisions =
                passes.decide(|state| autosizer.step(state, verdicts, Now::read_clocks()));
            let writes = stream::iter(decisions.actions).map(|action| self.carry_out(action));
            let refusals: Vec<_> = writes.buffer_unordered(CONCURRENT_WRITES).collect().await;
            decisions.events.extend(refusals.into_iter().flatten());
            recorder.record(&self.client, decisions.events).await;
        }
    }

    /// Returns an Event if a disruption budget keeps a pod from being replaced.
    async fn carry_out(&self, action: Action) -> Option<EventSpec> {
        match action {
            Action::Store {
                key,
                workload,
                pods_owner,
                learned,
            } => {
                log_failure(
                    "storing a learned size",
                    self.store(&key, &workload, *pods_owner, &learned).await,
                );
            }
            Action::Evict {
                pod,
                uid,
                deletion,
                event,
            } => match self
                .evictions
                .evict_without_blame(Eviction::new(&pod, &uid), deletion)
                .await
            {
                Err(kube::Error::Api(status)) if status.code == TOO_MANY_REQUESTS => {
                    let message = format!(
                        "{}; it is not replaced until its PodDisruptionBudget allows that",
                        event.message
                    );
                    return Some(EventSpec::warning(
                        event.subject,
                        "GpuResizeBlocked",
                        message,
                    ));
                }
                result => {
                    if log_failure("replacing a pod of the wrong size", result) == Write::Done {
                        self.metrics.count_resize();
                        events::send(&self.client, &event, 1).await;
                    }
                }
            },
        }
        None
    }

    async fn store(
        &self,
        key: &ObjectKey,
        workload: &str,
        pods_owner: OwnerReference,
        learned: &Learned,
    ) -> kube::Result<()> {
        let (client, namespace) = (self.client.clone(), key.namespace());
        // These two kinds come and go while their own owner stays.
        let above = match workload.split('/').next() {
            Some("deployment") if pods_owner.kind == ReplicaSet::KIND => {
                Api::<ReplicaSet>::namespaced(client, namespace)
                    .get_metadata(&pods_owner.name)
                    .await?
                    .metadata
                    .owner_references
            }
            Some("cronjob") if pods_owner.kind == Job::KIND => {
                Api::<Job>::namespaced(client, namespace)
                    .get_metadata(&pods_owner.name)
                    .await?
                    .metadata
                    .owner_references
            }
            _ => None,
        };
        let owner = above
            .into_iter()
            .flatten()
            .find(|owner| owner.controller == Some(true))
            .unwrap_or(pods_owner);
        let owner = OwnerReference {
            controller: None,
            block_owner_deletion: None,
            ..owner
        };
        let object = json!({
            "apiVersion": LearnedSize::API_VERSION,
            "kind": LearnedSize::KIND,
            "metadata": {"name": key.name(), "ownerReferences": [owner]},
            "spec": learned,
        });
        let api = Api::<LearnedSize>::namespaced(self.client.clone(), namespace);
        api.patch(
            key.name(),
            &PatchParams::apply(FIELD_MANAGER).force(),
            &Patch::Apply(object),
        )
        .await
        .map(drop)
    }
}
