//! This file admits a translated pod or claim only if it fits in the quotas on what it wrote.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::PodSpec;
use kube::{Client, api::ObjectMeta};
use tokio::time::timeout;
use tranche_scheduling::{
    admission::refusal_by_quota,
    model::{GpuQuota, ObjectKey, in_namespace, quota_usage::QuotaUsage},
    quota::{self, QuotaReservation},
};

use super::{
    completeness::{CHECK_TIMEOUT, Completeness, Kind},
    lookups::Namespace,
    reservations::{ReservationStore, Reservations},
};
use crate::{context::Cache, own_objects::QUOTAS};

const UNCHECKED: &str = "the namespace's GPU quota could not be checked";

/// A pod or a claim that is being created.
pub struct NewObject {
    pub metadata: ObjectMeta,
    pub usage: QuotaUsage,
    /// `None` for a claim.
    pub pod: Option<PodSpec>,
    pub dry_run: bool,
}

pub struct Quotas {
    client: Client,
    cache: Arc<Cache>,
    store: ReservationStore<QuotaReservation>,
    completeness: Completeness,
}

impl Quotas {
    pub fn new(client: Client, cache: Arc<Cache>) -> Self {
        Self {
            store: ReservationStore::new(client.clone(), QUOTAS),
            client,
            cache,
            completeness: Completeness::default(),
        }
    }

    pub async fn admit(&self, name: &str, object: NewObject) -> Result<()> {
        let namespace = Namespace {
            name,
            client: &self.client,
            cache: &self.cache,
        };
        let listed = namespace.resource_quotas().await;
        let mut quotas: BTreeMap<ObjectKey, GpuQuota> = match &listed {
            Some(listed) => listed
                .iter()
                .filter_map(|quota| Some((ObjectKey::of(quota), GpuQuota::read(quota)?)))
                .collect(),
            None => in_namespace(self.cache.read().quotas(), name)
                .map(|(key, quota)| (key.clone(), quota.clone()))
                .collect(),
        };
        quotas.retain(|_, quota| quota::applies(quota, &object.usage));
        if quotas.is_empty() {
            return Ok(());
        }
        let mut all_quotas = listed.iter().flatten();
        if let Some(refusal) = all_quotas
            .find_map(|quota| refusal_by_quota(quota, object.pod.as_ref()?, &object.usage.scopes))
        {
            bail!(refusal);
        }
        let result = timeout(CHECK_TIMEOUT, self.reserve(namespace, quotas, object)).await;
        result.unwrap_or_else(|_| Err(anyhow!("{UNCHECKED} in time; try again")))
    }

    async fn reserve(
        &self,
        namespace: Namespace<'_>,
        quotas: BTreeMap<ObjectKey, GpuQuota>,
        object: NewObject,
    ) -> Result<()> {
        let NewObject {
            metadata,
            usage,
            pod,
            dry_run,
        } = object;
        let key = ObjectKey::new(namespace.name, &metadata.name.unwrap_or_default());
        let cache = self.cache.clone();
        let decide = move |reserved: &Reservations<QuotaReservation>, expires| {
            let mut others = reserved.clone();
            others.retain(|_, other| !other.is_for(&key));
            let state = cache.read();
            quotas
                .iter()
                .try_for_each(|each| quota::check(&state, each, &usage, &others))?;
            Ok((!dry_run).then(|| QuotaReservation::new(&key, &usage, expires)))
        };
        // Most pods of a burst are refused here, without a write.
        decide(&Reservations::new(), 0)?;
        let kind = if pod.is_some() {
            Kind::Pods
        } else {
            Kind::Claims
        };
        self.completeness
            .wait(namespace, kind)
            .await
            .context(UNCHECKED)?;
        self.store
            .reserve(namespace.name, &metadata.uid.unwrap_or_default(), decide)
            .await
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};
    use tranche_scheduling::model::LIMITS_ANNOTATION;

    use super::*;
    use crate::fake_api::{FakeApi, parse};

    fn pod(name: &str) -> Value {
        let limits = json!({"main": {"nvidia.com/gpu": "1"}}).to_string();
        json!({
            "metadata": {"namespace": "ns", "name": name, "uid": name, "annotations": {LIMITS_ANNOTATION: limits}},
            "spec": {"containers": [{"name": "main"}]},
        })
    }

    /// The API server has a pod whose reservation has expired. It reaches the cache only after it
    /// has been asked for.
    async fn refusal_and_writes(hard: Value, used: Value) -> (String, usize) {
        let cache = Arc::new(Cache::default());
        let watched = cache.clone();
        let api = FakeApi::new(move |call, _| {
            let mut items = Vec::new();
            if call.line.ends_with("resourcequotas") {
                items.push(json!({"metadata": {"namespace": "ns", "name": "team"}, "spec": {"hard": hard}, "status": {"hard": hard, "used": used}}));
            } else if call.line.ends_with("pods") {
                watched.write().apply::<Pod>(&parse(pod("earlier")));
                items.push(pod("earlier"));
            }
            Ok(json!({"metadata": {}, "items": items}))
        });
        let new: Pod = parse(pod("new"));
        let object = NewObject {
            usage: QuotaUsage::read(&new).unwrap(),
            metadata: new.metadata,
            pod: new.spec,
            dry_run: false,
        };
        let result = Quotas::new(api.client.clone(), cache)
            .admit("ns", object)
            .await;
        let writes = api
            .lines()
            .iter()
            .filter(|line| line.starts_with("PUT"))
            .count();
        (result.unwrap_err().to_string(), writes)
    }

    #[tokio::test]
    async fn a_quota_holds_while_the_cache_lacks_its_pods() {
        let (refusal, _) =
            refusal_and_writes(json!({"requests.nvidia.com/gpu": "1"}), json!({})).await;
        assert!(
            refusal.contains("used: requests.nvidia.com/gpu=1"),
            "{refusal}"
        );
    }

    #[tokio::test]
    async fn a_pod_that_kubernetes_will_refuse_reserves_nothing() {
        let (refusal, writes) = refusal_and_writes(
            json!({"requests.nvidia.com/gpu": "9", "pods": "1"}),
            json!({"pods": "1"}),
        )
        .await;
        assert!(
            refusal.contains("limited: pods=1") && writes == 0,
            "{refusal}"
        );
    }
}
