//! This file reads the objects that a pod depends on. They often come in one file with the pod, and
//! are then not in the cache yet.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{core::v1 as core, resource::v1 as api},
};
use kube::{Api, Client, Resource, api::ListParams};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;
use tranche_scheduling::{
    admission::SpecsByName,
    model::{ClaimSpec, GpuLimit, GpuSizes, Learned, LearnedSize, ObjectKey},
    translate::{PodContext, gpu_requests_of, has_defaults},
};

use crate::context::Cache;

/// After this long the cache has caught up, and the webhook still has time to answer.
const LIST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Namespace<'a> {
    pub name: &'a str,
    pub client: &'a Client,
    pub cache: &'a Cache,
}

impl Namespace<'_> {
    pub fn api<K>(self) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), self.name)
    }

    /// The cache is trusted only to tell that there are none. The API server marks a pod that it has
    /// given a default, and does so again once we have taken a bounded resource away. It checks a
    /// bound for whole pods without a mark, but then errs towards refusing.
    async fn gpu_limits(self, pod: &Value) -> Vec<GpuLimit> {
        let cached = self.cache.read().gpu_limits(self.name);
        if (has_defaults(pod) || !cached.is_empty())
            && let Some(ranges) = list::<core::LimitRange>(self.api()).await
        {
            return ranges.iter().flat_map(GpuLimit::read_all).collect();
        }
        cached
    }

    pub async fn pod_context(self, pod: &Value) -> PodContext {
        let mut context = PodContext {
            limits: self.gpu_limits(pod).await,
            ..PodContext::default()
        };
        if !context.limits.is_empty() {
            let mut specs = self.claim_specs(pod).await;
            specs.retain(|_, spec| self.cache.read().uses_our_classes(spec));
            context.gpu_claims = specs.into_keys().collect();
        }
        context
    }

    /// The leader replaces a pod as soon as it has stored a size, which this cache may not have yet.
    pub async fn learned_size(self, workload: &str) -> Learned {
        let key = LearnedSize::key(self.name, workload);
        let api = self.api::<LearnedSize>();
        match timeout(LIST_TIMEOUT, api.get_opt(key.name())).await {
            Ok(Ok(stored)) => stored.unwrap_or_default().learned(),
            _ => self
                .cache
                .read()
                .learned_sizes()
                .get(&key)
                .cloned()
                .unwrap_or_default(),
        }
    }

    /// Returns `None` if the API server does not answer in time.
    pub async fn resource_quotas(self) -> Option<Vec<core::ResourceQuota>> {
        list(self.api()).await
    }

    /// What the entries of a pod's `resourceClaims` request, as far as that is known.
    pub async fn claim_specs(self, pod: &Value) -> SpecsByName {
        let mut specs = SpecsByName::new();
        for entry in pod["spec"]["resourceClaims"]
            .as_array()
            .into_iter()
            .flatten()
        {
            let spec = if let Some(name) = entry["resourceClaimName"].as_str() {
                self.claim_spec(name).await
            } else if let Some(name) = entry["resourceClaimTemplateName"].as_str() {
                self.template_spec(pod, name).await
            } else {
                None
            };
            specs.extend(entry["name"].as_str().map(Into::into).zip(spec));
        }
        specs
    }

    async fn claim_spec(self, name: &str) -> Option<Arc<ClaimSpec>> {
        if let Some(claim) = self
            .cache
            .read()
            .claims()
            .get(&ObjectKey::new(self.name, name))
        {
            return Some(claim.spec.clone());
        }
        let claim: api::ResourceClaim = self.api().get(name).await.ok()?;
        Some(Arc::new(ClaimSpec::read(&claim.spec)))
    }

    async fn template_spec(self, pod: &Value, name: &str) -> Option<Arc<ClaimSpec>> {
        if let Some(template) = self
            .cache
            .read()
            .templates()
            .get(&ObjectKey::new(self.name, name))
        {
            return Some(template.spec.clone());
        }
        // The checks do not depend on the GPU's size.
        if let Some(request) = gpu_requests_of(pod).get(name) {
            return request
                .claim_spec(&GpuSizes::from_mib([1024]), self.cache.read().cluster())
                .map(Arc::new);
        }
        let template: api::ResourceClaimTemplate = self.api().get(name).await.ok()?;
        Some(Arc::new(ClaimSpec::read(&template.spec.spec)))
    }
}

async fn list<K: Clone + Debug + DeserializeOwned>(api: Api<K>) -> Option<Vec<K>> {
    let listed = timeout(LIST_TIMEOUT, api.list(&ListParams::default())).await;
    Some(listed.ok()?.ok()?.items)
}
