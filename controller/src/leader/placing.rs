//! This file writes the nominated node of each gated pod, and removes its gate.
//! `tranche_scheduling::placement::release` decides which node, and when.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};
use tranche_scheduling::{
    model::{Now, ObjectKey, SCHEDULING_GATE},
    placement::release::{self, Action, GatedPods, Release, ReleaseError},
};

use super::passes::{Leading, Passes};
use crate::{
    context::{CONCURRENT_WRITES, CONTROLLER_NAME, Cache, Write, log_failure},
    metrics::Metrics,
};

const MAX_PAUSE: Duration = Duration::from_millis(25);
const STANDBY_PAUSE: Duration = Duration::from_millis(500);
const GATE_RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Placer {
    client: Client,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    gated_pods: GatedPods,
    writes: JoinSet<(Release, Result<(), ReleaseError>)>,
    write_permits: Arc<Semaphore>,
}

impl Placer {
    pub fn new(
        client: Client,
        cache: Arc<Cache>,
        metrics: Arc<Metrics>,
        gated_pods: GatedPods,
    ) -> Self {
        Self {
            client,
            cache,
            metrics,
            gated_pods,
            writes: JoinSet::new(),
            write_permits: Arc::new(Semaphore::new(CONCURRENT_WRITES)),
        }
    }

    pub async fn run(mut self, mut leading: Leading) {
        loop {
            leading.while_standing_by(self.stand_by()).await;
            leading.while_leading(self.lead()).await;
        }
    }

    async fn lead(&mut self) {
        let mut passes = Passes::new(&self.cache, MAX_PAUSE);
        loop {
            passes.next().await;
            passes.decide(|| {
                self.follow_up();
                self.place_gated_pods();
            });
        }
    }

    async fn stand_by(&mut self) {
        loop {
            self.follow_up();
            self.release_overdue_pods().await;
            sleep(STANDBY_PAUSE).await;
        }
    }

    /// The Lease is read only if there is a pod that depends on it.
    async fn release_overdue_pods(&mut self) {
        let mut overdue = |has_leader| {
            self.gated_pods
                .stand_by(&self.cache.read(), has_leader, Now::read_clocks())
        };
        if !overdue(false).is_empty() {
            let has_leader = lease_holder(&self.client).await.is_some();
            remove_gates(&self.client, overdue(has_leader)).await;
        }
    }

    fn follow_up(&mut self) {
        while let Some(joined) = self.writes.try_join_next() {
            if let Ok((release, result)) = joined {
                let actions = release::after_release(&self.cache.read(), release, result);
                self.carry_out(actions);
            }
        }
        let retired = release::retire_nominations(&self.cache.read(), Now::read_clocks());
        self.carry_out(retired);
    }

    /// The cache is locked anew for each pod, so that a burst does not hold up the watches.
    fn place_gated_pods(&mut self) {
        let undecided = self.gated_pods.undecided(&self.cache.read());
        for pod in &undecided {
            let action = self
                .gated_pods
                .decide(&self.cache.read(), pod, Now::read_clocks());
            self.carry_out(action);
        }
        let releases = self
            .gated_pods
            .release_due(&self.cache.read(), Now::read_clocks());
        self.carry_out(releases);
    }

    fn carry_out(&mut self, actions: impl IntoIterator<Item = Action>) {
        for action in actions {
            match action {
                Action::Reserve { pod, nomination } => {
                    self.cache.write().set_nomination(&pod, Some(nomination));
                }
                Action::Unreserve(pod) => self.cache.write().set_nomination(&pod, None),
                Action::Release(release) => self.start_write(release),
                Action::Count(outcome) => self.metrics.count_placement(outcome),
            }
        }
    }

    fn start_write(&mut self, release: Release) {
        let client = self.client.clone();
        let permits = self.write_permits.clone();
        self.writes.spawn(async move {
            let permit = permits.acquire().await;
            let result = write_release(&client, &release).await;
            drop(permit);
            if result == Err(ReleaseError::Gate) {
                sleep(GATE_RETRY_DELAY).await;
            }
            (release, result)
        });
    }
}

/// The replica that leads, if one does and that can be told.
pub async fn lease_holder(client: &Client) -> Option<String> {
    let lease = Api::<Lease>::default_namespaced(client.clone())
        .get(CONTROLLER_NAME)
        .await;
    let spec = lease.ok()?.spec?;
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
    let is_current = Timestamp::now().duration_since(spec.renew_time?.0) < duration;
    spec.holder_identity.filter(|_| is_current)
}

async fn write_release(client: &Client, release: &Release) -> Result<(), ReleaseError> {
    let pod = &release.pod;
    if let Some(node) = &release.node {
        let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace());
        let patch = Patch::Merge(json!({"status": {"nominatedNodeName": node}}));
        let result = pods
            .patch_status(pod.name(), &PatchParams::default(), &patch)
            .await;
        if log_failure("nominating a node", result) == Write::Failed {
            return Err(ReleaseError::Nomination);
        }
    }
    if remove_gate(client, pod).await {
        Ok(())
    } else {
        Err(ReleaseError::Gate)
    }
}

/// Returns false if the gate may still be there.
pub async fn remove_gate(client: &Client, pod: &ObjectKey) -> bool {
    let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace());
    let patch = Patch::Strategic(json!({
        "spec": {"schedulingGates": [{"name": SCHEDULING_GATE, "$patch": "delete"}]},
    }));
    let result = pods
        .patch_metadata(pod.name(), &PatchParams::default(), &patch)
        .await;
    // A conflict needs a retry too, since nobody else removes our gate.
    matches!(
        log_failure("releasing a pod", result),
        Write::Done | Write::NotFound
    )
}

pub async fn remove_gates(client: &Client, pods: Vec<ObjectKey>) {
    let remove = |pod| async move {
        remove_gate(client, &pod).await;
    };
    stream::iter(pods)
        .for_each_concurrent(CONCURRENT_WRITES, remove)
        .await;
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use super::*;
    use crate::fake_api::FakeApi;

    #[tokio::test]
    async fn a_gate_is_removed_again_after_a_conflict_but_not_from_a_pod_that_has_gone() {
        for (code, is_removed) in [
            (StatusCode::CONFLICT, false),
            (StatusCode::INTERNAL_SERVER_ERROR, false),
            (StatusCode::NOT_FOUND, true),
        ] {
            let api = FakeApi::new(move |_, _| Err(code));
            let pod = ObjectKey::new("ns", "p");
            assert_eq!(remove_gate(&api.client, &pod).await, is_removed, "{code}");
        }
    }
}
