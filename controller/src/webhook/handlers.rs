//! This file routes each webhook to the decision that answers it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use k8s_openapi::api::{core::v1::PodSpec, resource::v1 as api};
use kube::{Api, Client};
use tranche_scheduling::{
    admission::{self, Findings, SpecsByName},
    model::{ClaimSpec, GpuSizes, ObjectKey, Strategy},
    placement,
    translate::{self, Settings, TimesliceClaims, TranslationOptions},
};

use super::{
    budgets::Budgets,
    review::{Answer, Review},
};
use crate::{context::Cache, uninstall_guard};

/// Room for an object and its old version, both of the largest size that the API allows.
const BODY_LIMIT: usize = 7 << 20;

pub struct WebhookConfig {
    pub settings: Settings,
    pub timeslice_claims: TimesliceClaims,
    pub default_strategy: Strategy,
    /// Set when this replica shuts down. There may then be nobody left to remove a gate.
    pub stopping: Arc<AtomicBool>,
}

struct Webhooks {
    client: Client,
    cache: Arc<Cache>,
    config: WebhookConfig,
}

pub fn router(client: Client, cache: Arc<Cache>, config: WebhookConfig) -> Router {
    let budgets = Arc::new(Budgets::new(client.clone(), cache.clone()));
    Router::new()
        .route("/translate", post(translate))
        .route("/place", post(place))
        .route("/validate", post(validate))
        .route("/uninstall", post(uninstall))
        .route("/budget", post(budget).with_state(budgets))
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(Arc::new(Webhooks {
            client,
            cache,
            config,
        }))
}

async fn translate(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let options = TranslationOptions {
        settings: webhooks.config.settings,
        timeslice_claims: webhooks.config.timeslice_claims,
        consumable_capacity: webhooks.cache.read().cluster.consumable_capacity,
    };
    review.mutate(|object| match review.kind() {
        "Pod" => translate::translate_pod(object, options),
        _ => translate::translate_workload(object, review.old_object.as_ref(), options),
    })
}

async fn place(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let config = &webhooks.config;
    review.mutate(|pod| {
        if !config.stopping.load(Ordering::Relaxed) {
            let state = webhooks.cache.read();
            placement::add_gate(&state, &review.namespace, pod, config.default_strategy)?;
        }
        Ok(Vec::new())
    })
}

async fn validate(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let findings = match review.kind() {
        "ResourceClaim" => webhooks.check_claim(&review, "/spec"),
        "ResourceClaimTemplate" => webhooks.check_claim(&review, "/spec/spec"),
        "DeviceClass" => webhooks.check_class(&review),
        _ => webhooks.check_pod(&review).await,
    };
    review.answer(findings.unwrap_or_default())
}

async fn uninstall(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let mut findings = Findings::default();
    findings
        .errors
        .extend(uninstall_guard::refusal(&webhooks.cache.read().claims));
    review.answer(findings)
}

async fn budget(State(budgets): State<Arc<Budgets>>, review: Review) -> Answer {
    let mut findings = Findings::default();
    if let Some(claim) = review.part::<api::ResourceClaim>("")
        && let Err(error) = budgets
            .admit(&review.namespace, &claim, review.dry_run)
            .await
    {
        findings.errors.push(error.to_string());
    }
    review.answer(findings)
}

impl Webhooks {
    fn check_claim(&self, review: &Review, spec_pointer: &str) -> Option<Findings> {
        let spec = review.part(spec_pointer)?;
        let mut findings = admission::check_claim(&self.cache.read(), &spec);
        if self.config.timeslice_claims == TimesliceClaims::Forbidden {
            findings
                .errors
                .extend(admission::forbidden_timeslice(&spec));
        }
        Some(findings)
    }

    fn check_class(&self, review: &Review) -> Option<Findings> {
        let class = review.part("")?;
        Some(admission::check_class(&self.cache.read(), &class))
    }

    async fn check_pod(&self, review: &Review) -> Option<Findings> {
        let pod: PodSpec = review.part("/spec")?;
        let mut specs = SpecsByName::new();
        for reference in pod.resource_claims.iter().flatten() {
            let spec = if let Some(name) = &reference.resource_claim_name {
                self.claim_spec(&review.namespace, name).await
            } else if let Some(name) = &reference.resource_claim_template_name {
                self.template_spec(review, name).await
            } else {
                None
            };
            if let Some(spec) = spec {
                specs.insert(reference.name.clone(), spec);
            }
        }
        let state = self.cache.read();
        let mut findings = admission::check_pod(&state, &pod, &specs);
        findings.warnings = admission::pod_warnings(&state, &review.object, &specs);
        Some(findings)
    }

    /// A claim or a template often comes in one file with its pod, and is not in the cache yet.
    async fn claim_spec(&self, namespace: &str, name: &str) -> Option<Arc<ClaimSpec>> {
        if let Some(claim) = self
            .cache
            .read()
            .claims
            .get(&ObjectKey::new(namespace, name))
        {
            return Some(claim.demand.clone());
        }
        let claims = Api::<api::ResourceClaim>::namespaced(self.client.clone(), namespace);
        let claim = claims.get(name).await.ok()?;
        Some(Arc::new(ClaimSpec::read(&claim.spec)))
    }

    async fn template_spec(&self, review: &Review, name: &str) -> Option<Arc<ClaimSpec>> {
        let key = ObjectKey::new(&review.namespace, name);
        if let Some(template) = self.cache.read().templates.get(&key) {
            return Some(template.demand.clone());
        }
        // The template has yet to be generated. The checks do not depend on the GPU's size.
        if let Some(request) = translate::gpu_requests_of(&review.object).get(name) {
            return request
                .claim_spec(&GpuSizes::from_mib([1024]))
                .map(Arc::new);
        }
        let templates =
            Api::<api::ResourceClaimTemplate>::namespaced(self.client.clone(), key.namespace());
        let template = templates.get(name).await.ok()?;
        Some(Arc::new(ClaimSpec::read(&template.spec.spec)))
    }
}
