//! This file admits a claim only if it fits in the GPU budget of its namespace.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::{core::v1::ResourceQuota, resource::v1::ResourceClaim};
use kube::{Api, Client, ResourceExt, api::ListParams};
use tokio::time::timeout;
use tranche_scheduling::{
    admission,
    budget::{self, ClaimReservation, NewClaim},
    model::{Budget, ClaimSpec, ObjectKey, OwnerPod},
    queue,
    state::ClusterState,
};

use super::{
    completeness::{CHECK_TIMEOUT, Completeness, Kind},
    lookups::Namespace,
    reservations::{ReservationStore, Reservations},
};
use crate::{context::Cache, own_objects::BUDGETS};

/// How long a claim waits for its pod to reach the cache. It is then checked by itself.
const POD_TIMEOUT: Duration = Duration::from_secs(2);
const UNCHECKED: &str = "the namespace's GPU budget could not be checked";

pub struct Budgets {
    client: Client,
    cache: Arc<Cache>,
    store: ReservationStore<ClaimReservation>,
    completeness: Completeness,
}

async fn in_time<T>(check: impl Future<Output = Result<T>>) -> Result<T> {
    let result = timeout(CHECK_TIMEOUT, check).await;
    result.unwrap_or_else(|_| Err(anyhow!("{UNCHECKED} in time; try again")))
}

impl Budgets {
    pub fn new(client: Client, cache: Arc<Cache>) -> Self {
        Self {
            store: ReservationStore::new(client.clone(), BUDGETS),
            client,
            cache,
            completeness: Completeness::default(),
        }
    }

    /// A quota that came in the same file as the claim may not be in the cache yet.
    pub async fn applies_in(&self, namespace: &str) -> Result<bool> {
        if self.cache.read().has_budget(namespace) {
            return Ok(true);
        }
        let api = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace);
        let quotas =
            in_time(async { api.list(&ListParams::default()).await.context(UNCHECKED) }).await?;
        Ok(quotas.iter().any(|quota| Budget::read(quota).is_some()))
    }

    pub async fn admit(&self, namespace: &str, claim: &ResourceClaim, dry_run: bool) -> Result<()> {
        if !self.applies_in(namespace).await? {
            return Ok(());
        }
        // The webhook that refuses such a claim fails open, and does not see every class.
        if let Some(refusal) = admission::check_claim(&self.cache.read(), &claim.spec).refusal() {
            bail!(refusal);
        }
        in_time(self.reserve(namespace, claim, dry_run)).await
    }

    async fn reserve(&self, name: &str, object: &ResourceClaim, dry_run: bool) -> Result<()> {
        let cache = self.cache.clone();
        cache.wait_for(|state| state.has_budget(name)).await;
        let claim = NewClaim {
            key: ObjectKey::new(name, &object.name_any()),
            spec: Arc::new(ClaimSpec::read(&object.spec)),
            owner: OwnerPod::read(&object.metadata),
        };
        if let Some(owner) = &claim.owner {
            let is_known = |state: &ClusterState| budget::knows_all_templates(state, name, owner);
            let _ = timeout(POD_TIMEOUT, cache.wait_for(is_known)).await;
        }

        // Most claims of a burst are refused here, without a call to the API server.
        {
            let state = cache.read();
            if budget::admit(&state, &claim, &Reservations::new(), 0)?.is_none() {
                return Ok(());
            }
            let node_types = cache.node_types.as_ref().map(|types| types.read());
            queue::check_turn(&state, node_types.as_deref(), &claim)?;
        }
        let namespace = Namespace {
            name,
            client: &self.client,
            cache: &self.cache,
        };
        self.completeness
            .wait(namespace, Kind::Claims)
            .await
            .context(UNCHECKED)?;
        let decide = move |others: &Reservations<ClaimReservation>, expires| {
            let reservation = budget::admit(&cache.read(), &claim, others, expires)?;
            Ok(reservation.filter(|_| !dry_run))
        };
        self.store
            .reserve(name, &object.uid().unwrap_or_default(), decide)
            .await
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::DeviceClass;
    use serde_json::{Value, json};
    use tranche_api::names::{MEMORY_BUDGET_KEY, SHARED_CLASS};

    use super::*;
    use crate::fake_api::{FakeApi, anything, parse};

    fn claim(name: &str) -> Value {
        let request =
            json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": {"memory": "2Gi"}}});
        json!({
            "metadata": {"namespace": "ns", "name": name, "uid": name},
            "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}},
        })
    }

    /// The API server has a budget and a claim whose reservation has expired. Each reaches the cache
    /// only after it has been asked for.
    #[tokio::test]
    async fn a_budget_holds_while_the_cache_lacks_the_quota_and_the_claims() {
        let cache = Arc::new(Cache::default());
        let watched = cache.clone();
        let api = FakeApi::new(move |call, _| {
            let quota = json!({"metadata": {"namespace": "ns", "name": "gpu"}, "spec": {"hard": {MEMORY_BUDGET_KEY: "3Gi"}}});
            let mut items = Vec::new();
            if call.line.ends_with("resourcequotas") {
                watched
                    .write()
                    .apply::<ResourceQuota>(&parse(quota.clone()));
                items.push(quota);
            } else if call.line.ends_with("resourceclaims") {
                watched
                    .write()
                    .apply::<ResourceClaim>(&parse(claim("earlier")));
                items.push(claim("earlier"));
            }
            Ok(json!({"metadata": {}, "items": items}))
        });
        let budgets = Budgets::new(api.client, cache);
        let refusal = budgets
            .admit("ns", &parse(claim("new")), false)
            .await
            .unwrap_err();
        assert!(
            refusal.to_string().contains("used: 2Gi, limit: 3Gi"),
            "{refusal}"
        );
    }

    #[tokio::test]
    async fn a_faulty_claim_of_any_class_does_not_get_past_the_budget() {
        let cache = Arc::new(Cache::default());
        cache.write().apply::<ResourceQuota>(&parse(json!({"metadata": {"namespace": "ns", "name": "gpu"}, "spec": {"hard": {MEMORY_BUDGET_KEY: "1Gi"}}})));
        let selectors = json!([{"cel": {"expression": "device.driver == 'gpu.tranche.dev'"}}]);
        cache.write().apply::<DeviceClass>(&parse(
            json!({"metadata": {"name": "team-gpu"}, "spec": {"selectors": selectors}}),
        ));
        let entries = json!([
            {"name": "odd", "deviceClassName": "team-gpu", "capacity": {"requests": {"bogus": "1"}}},
            {"name": "all", "deviceClassName": "team-gpu"},
        ]);
        let mut faulty = claim("c");
        faulty["spec"]["devices"]["requests"] = json!([{"name": "gpu", "firstAvailable": entries}]);
        let budgets = Budgets::new(FakeApi::new(|_, _| anything()).client, cache);
        let refusal = budgets
            .admit("ns", &parse(faulty), false)
            .await
            .unwrap_err();
        assert!(refusal.to_string().contains("bogus"), "{refusal}");
    }
}
