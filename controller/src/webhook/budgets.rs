//! This file makes budget checks atomic across replicas.
//!
//! Before a claim is admitted, its memory is reserved in one ConfigMap with a compare-and-swap.
//! Kubernetes' own quota admission does the same with the status of a ResourceQuota.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{ConfigMap, ResourceQuota},
    resource::v1::ResourceClaim,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, PostParams},
};
use serde_json::json;
use tokio::{sync::Mutex, time::timeout};
use tranche_api::units::Bytes;
use tranche_scheduling::{
    admission,
    budget::{self, BudgetExceeded, RESERVATION_SECONDS, Reservation},
    model::{ClaimSpec, gpu_memory_limit},
};

use crate::context::Cache;

const CONFIG_MAP: &str = "tranche-budgets";
/// Well within the webhook's own timeout, after which the API server admits the claim unchecked.
const CHECK_TIMEOUT: Duration = Duration::from_secs(4);

/// By claim UID.
type Reservations = BTreeMap<String, Reservation>;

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
    /// Keeps this replica's own writes from conflicting with each other.
    write_lock: Mutex<()>,
}

impl Budgets {
    pub fn new(client: Client, cache: Arc<Cache>) -> Self {
        Self {
            client,
            cache,
            write_lock: Mutex::new(()),
        }
    }

    pub async fn admit(
        &self,
        namespace: &str,
        claim: &ResourceClaim,
        dry_run: bool,
    ) -> Result<(), BudgetError> {
        // A claim that the other webhook refuses must not hold a reservation.
        let findings = admission::check_claim(&self.cache.read(), &claim.spec);
        if !findings.errors.is_empty() {
            return Ok(());
        }
        if !self.has_cached_budget(namespace) && !self.has_stored_budget(namespace).await {
            return Ok(());
        }
        let result = timeout(CHECK_TIMEOUT, self.reserve(namespace, claim, dry_run)).await;
        result.unwrap_or(Err(BudgetError::Timeout))
    }

    fn has_cached_budget(&self, namespace: &str) -> bool {
        budget::limit(&self.cache.read(), namespace).is_some()
    }

    /// A quota that came in the same file as the claim may not be in the cache yet.
    async fn has_stored_budget(&self, namespace: &str) -> bool {
        let api = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace);
        match timeout(CHECK_TIMEOUT, api.list(&ListParams::default())).await {
            Ok(Ok(quotas)) => quotas.iter().any(|quota| gpu_memory_limit(quota).is_some()),
            _ => false,
        }
    }

    async fn reserve(
        &self,
        namespace: &str,
        claim: &ResourceClaim,
        dry_run: bool,
    ) -> Result<(), BudgetError> {
        let mut changes = self.cache.subscribe();
        while !self.has_cached_budget(namespace) {
            let _ = changes.changed().await;
        }
        let spec = ClaimSpec::read(&claim.spec);
        // Most claims of a burst are refused here, without waiting for the lock.
        self.check(namespace, &spec, &Reservations::new())?;

        let _lock = self.write_lock.lock().await;
        let api = Api::<ConfigMap>::default_namespaced(self.client.clone());
        let uid = claim.uid().unwrap_or_default();
        loop {
            let mut config_map = api.get(CONFIG_MAP).await?;
            let now = Timestamp::now().as_second();
            let mut reservations = unexpired_reservations(&config_map, now);
            reservations.remove(&uid);
            let bytes = match self.check(namespace, &spec, &reservations)? {
                Some(bytes) if !dry_run => bytes,
                _ => return Ok(()),
            };
            let reservation = Reservation {
                namespace: namespace.into(),
                name: claim.name_any(),
                bytes,
                expires: now + RESERVATION_SECONDS,
            };
            reservations.insert(uid.clone(), reservation);
            config_map.data = Some(serialize(reservations));
            match api
                .replace(CONFIG_MAP, &PostParams::default(), &config_map)
                .await
            {
                Ok(_) => return Ok(()),
                // Another replica has reserved something, so the check has to be repeated.
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn check(
        &self,
        namespace: &str,
        spec: &ClaimSpec,
        reservations: &Reservations,
    ) -> Result<Option<Bytes>, BudgetExceeded> {
        let state = self.cache.read();
        let reserved = budget::reserved(&state, namespace, reservations);
        budget::check(&state, namespace, spec, reserved)
    }
}

fn unexpired_reservations(config_map: &ConfigMap, now: i64) -> Reservations {
    let mut reservations = Reservations::new();
    for (uid, text) in config_map.data.iter().flatten() {
        if let Ok(reservation) = serde_json::from_str::<Reservation>(text)
            && reservation.expires > now
        {
            reservations.insert(uid.clone(), reservation);
        }
    }
    reservations
}

fn serialize(reservations: Reservations) -> BTreeMap<String, String> {
    let entries = reservations.into_iter();
    entries
        .map(|(uid, reservation)| (uid, json!(reservation).to_string()))
        .collect()
}
