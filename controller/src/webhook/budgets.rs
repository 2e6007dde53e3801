//! This file admits a claim only if it fits in the GPU budget of its namespace.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{core::v1::ResourceQuota, resource::v1::ResourceClaim};
use kube::{Api, Client, ResourceExt, api::ListParams};
use parking_lot::Mutex;
use tokio::time::timeout;
use tranche_scheduling::{
    admission,
    budget::{self, BudgetExceeded, ClaimReservation, RESERVATION_SECONDS},
    model::{Budget, ClaimSpec, ObjectKey, OwnerPod},
    state::ClusterState,
};

use super::reservations::ReservationStore;
use crate::context::Cache;

const CONFIG_MAP: &str = "tranche-budgets";
/// Well within the webhook's own timeout.
const CHECK_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a claim waits for its pod to reach the cache. It is then checked by itself.
const POD_TIMEOUT: Duration = Duration::from_secs(2);
/// For so long after the cache has had all claims of a namespace, any newer one is still reserved.
const CACHE_TRUSTED_FOR: Duration = Duration::from_secs(RESERVATION_SECONDS as u64 / 3);

#[derive(Debug, thiserror::Error)]
pub enum BudgetError {
    #[error(transparent)]
    Exceeded(#[from] BudgetExceeded),
    #[error("the namespace's GPU budget could not be checked: {0}")]
    Api(#[from] kube::Error),
    #[error("the namespace's GPU budget could not be checked in time; try again")]
    Timeout,
}

pub struct Budgets {
    client: Client,
    cache: Arc<Cache>,
    store: ReservationStore,
    /// When the cache last had all the claims of each namespace.
    was_complete: Mutex<HashMap<String, Instant>>,
}

impl Budgets {
    pub fn new(client: Client, cache: Arc<Cache>) -> Self {
        Self {
            store: ReservationStore::new(client.clone(), CONFIG_MAP),
            client,
            cache,
            was_complete: Mutex::default(),
        }
    }

    /// A quota that came in the same file as the claim may not be in the cache yet.
    pub async fn applies_in(&self, namespace: &str) -> Result<bool, BudgetError> {
        if self.cache.read().has_budget(namespace) {
            return Ok(true);
        }
        let api = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace);
        let is_budget = |quota: &ResourceQuota| Budget::read(quota).is_some();
        let quotas = timeout(CHECK_TIMEOUT, api.list(&ListParams::default())).await;
        Ok(quotas.or(Err(BudgetError::Timeout))??.iter().any(is_budget))
    }

    pub async fn admit(
        &self,
        namespace: &str,
        claim: &ResourceClaim,
        dry_run: bool,
    ) -> Result<(), BudgetError> {
        // A claim that the other webhook refuses must not hold a reservation.
        let findings = admission::check_claim(&self.cache.read(), &claim.spec);
        if !findings.errors.is_empty() || !self.applies_in(namespace).await? {
            return Ok(());
        }
        let result = timeout(CHECK_TIMEOUT, self.reserve(namespace, claim, dry_run)).await;
        result.unwrap_or(Err(BudgetError::Timeout))
    }

    async fn wait_for(&self, condition: impl Fn(&ClusterState) -> bool) {
        let mut changes = self.cache.subscribe();
        while !condition(&self.cache.read()) {
            let _ = changes.changed().await;
        }
    }

    /// While a watch is down, a claim's reservation can expire before the cache has the claim.
    async fn wait_for_all_claims(&self, namespace: &str) -> kube::Result<()> {
        let started = Instant::now();
        self.was_complete
            .lock()
            .retain(|_, time| time.elapsed() < CACHE_TRUSTED_FOR);
        if self.was_complete.lock().contains_key(namespace) {
            return Ok(());
        }
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), namespace);
        for claim in api.list_metadata(&ListParams::default()).await? {
            let (key, uid) = (ObjectKey::of(&claim), claim.uid().unwrap_or_default());
            self.wait_for(|state| {
                state
                    .claims()
                    .get(&key)
                    .is_some_and(|known| *known.uid == *uid)
                    || state.was_deleted(&uid)
            })
            .await;
        }
        self.was_complete.lock().insert(namespace.into(), started);
        Ok(())
    }

    async fn reserve(
        &self,
        namespace: &str,
        claim: &ResourceClaim,
        dry_run: bool,
    ) -> Result<(), BudgetError> {
        self.wait_for(|state| state.has_budget(namespace)).await;
        let owner = OwnerPod::read(&claim.metadata);
        if let Some(owner) = &owner {
            let is_known =
                |state: &ClusterState| budget::knows_all_templates(state, namespace, owner);
            let _ = timeout(POD_TIMEOUT, self.wait_for(is_known)).await;
        }
        let key = ObjectKey::new(namespace, &claim.name_any());
        let spec = ClaimSpec::read(&claim.spec);
        let decide = |others: &BTreeMap<String, ClaimReservation>, expires| {
            let reservation = budget::admit(
                &self.cache.read(),
                (&key, &spec, owner.as_ref()),
                others,
                expires,
            )?;
            Ok::<_, BudgetError>(reservation.filter(|_| !dry_run))
        };
        // Most claims of a burst are refused here, without waiting for the lock.
        decide(&BTreeMap::new(), 0)?;
        self.wait_for_all_claims(namespace).await?;
        self.store
            .reserve(&claim.uid().unwrap_or_default(), decide)
            .await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::names::{MEMORY_BUDGET_KEY, SHARED_CLASS};

    use super::*;
    use crate::fake_api::{FakeApi, parse};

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
}
