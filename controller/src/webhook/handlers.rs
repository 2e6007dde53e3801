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
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::Client;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    names::GPU_NODE_LABEL,
};
use tranche_scheduling::{
    admission::{self, Findings},
    model::{
        Strategy, ignored_lines, json::avoid_nodes_with, quota_usage::QuotaUsage,
        untranslated_resource,
    },
    translate::{self, TimesliceClaims, TranslationOptions, nvidia_claims},
};

use super::{
    allocations,
    budgets::Budgets,
    lookups::Namespace,
    parameters::sorting_patch,
    quotas::{NewObject, Quotas},
    review::{Answer, Review},
    translation::Translator,
};
use crate::{context::Cache, events, uninstall_guard};

/// Room for an object and its old version, both of the largest size that the API allows.
const BODY_LIMIT: usize = 7 << 20;
const NO_RESIZE: &str = "its GPU limit has become a claim, and Kubernetes up to at least 1.36 resizes no pod that has one; change the workload, so that the pod is replaced";
const BUDGET_MARK: &str = "tranche.dev/has-budget";

pub struct WebhookConfig {
    pub translation: TranslationOptions,
    pub default_strategy: Strategy,
    /// Whether admission policies get to see a pod before it is translated.
    pub checks_policies: bool,
    /// Set when this replica shuts down. There may then be nobody left to remove a gate.
    pub stopping: Arc<AtomicBool>,
}

struct Webhooks {
    client: Client,
    cache: Arc<Cache>,
    config: WebhookConfig,
    quotas: Quotas,
}

pub fn router(client: Client, cache: Arc<Cache>, config: WebhookConfig) -> Router {
    let budgets = Arc::new(Budgets::new(client.clone(), cache.clone()));
    Router::new()
        .route("/translate", post(translate))
        .route("/avoid", post(avoid))
        .route("/sort", post(sort))
        .route("/quota", post(quota))
        .route("/allocation", post(allocation))
        .route("/place", post(place))
        .route("/validate", post(validate))
        .route("/uninstall", post(uninstall))
        .route("/mark", post(mark).with_state(budgets.clone()))
        .route("/budget", post(budget).with_state(budgets))
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(Arc::new(Webhooks {
            quotas: Quotas::new(client.clone(), cache.clone()),
            client,
            cache,
            config,
        }))
}

async fn translate(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let options = TranslationOptions {
        consumable_capacity: webhooks.cache.read().cluster().consumable_capacity,
        ..webhooks.config.translation
    };
    let translate_claim =
        |claim: &mut _| nvidia_claims::translate_claim(claim, options.consumable_capacity);
    match review.kind() {
        // It is not refused here, so that it works on a Kubernetes that has lost this fault.
        "Pod" if review.subresource.as_deref() == Some("resize") => {
            review.mutate(|_| Ok(vec![NO_RESIZE.into()]))
        }
        "Pod" if let Some(stored) = &review.old_object => {
            review.mutate(|pod| translate::keep_translation(pod, stored).map(|()| Vec::new()))
        }
        "Pod" => {
            let translator = Translator {
                namespace: webhooks.namespace(&review),
                options,
                checks_policies: webhooks.config.checks_policies,
                dry_run: review.dry_run,
            };
            let result = translator.translate(&review.object).await;
            review.mutate(|pod| {
                let (translated, warnings) = result?;
                *pod = translated;
                Ok(warnings)
            })
        }
        "ResourceClaim" => review.mutate(translate_claim),
        // A template is only checked, and stays as it was written. Its claims are translated.
        "ResourceClaimTemplate" => {
            review.mutate(|template| translate_claim(&mut template["spec"].clone()))
        }
        _ => review.mutate(|workload| {
            translate::translate_workload(
                workload,
                review.old_object.as_ref(),
                &review.field_manager,
                options,
            )
        }),
    }
}

/// Keeps an untranslated pod off the nodes on which Tranche advertises the device plugin's
/// resources. It would start there without a GPU.
async fn avoid(review: Review) -> Answer {
    review.mutate(|pod| {
        avoid_nodes_with(pod, GPU_NODE_LABEL);
        Ok(Vec::new())
    })
}

async fn sort(review: Review) -> Answer {
    review.patch(sorting_patch(&review.object))
}

async fn quota(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let metadata = review.part("/metadata").unwrap_or_default();
    let pod: Option<Pod> = review.part("").filter(|_| review.kind() == "Pod");
    let usage = pod
        .as_ref()
        .map_or_else(|| QuotaUsage::of_claim(&metadata), QuotaUsage::read);
    let Some(usage) = usage else {
        return review.allow_if(Ok(()));
    };
    let object = NewObject {
        metadata,
        usage,
        pod: pod.and_then(|pod| pod.spec),
        dry_run: review.dry_run,
    };
    review.allow_if(webhooks.quotas.admit(&review.namespace, object).await)
}

async fn allocation(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let claim = review.part("").unwrap_or_default();
    review.allow_if(allocations::admit(webhooks.namespace(&review), &claim).await)
}

async fn place(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let config = &webhooks.config;
    review.mutate(|pod| {
        admission::record_pod_group(pod);
        if config.stopping.load(Ordering::Relaxed) {
            return Ok(Vec::new());
        }
        let state = webhooks.cache.read();
        admission::add_gate(&state, &review.namespace, pod, config.default_strategy)
            .map(Vec::from_iter)
    })
}

async fn validate(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let findings = match review.kind() {
        "ResourceClaim" => webhooks.check_claim(&review, "/spec"),
        "ResourceClaimTemplate" => webhooks.check_claim(&review, "/spec/spec"),
        "DeviceClass" => webhooks.check_class(&review),
        "ResourceQuota" => review.part("").map(|quota| Findings {
            errors: ignored_lines(&quota),
            warnings: Vec::new(),
        }),
        "Pod" => webhooks.check_pod(&review).await,
        _ => webhooks.check_workload(&review),
    };
    review.answer(findings.unwrap_or_default())
}

async fn uninstall(State(webhooks): State<Arc<Webhooks>>, review: Review) -> Answer {
    let mut findings = Findings::default();
    let state = webhooks.cache.read();
    let claims = state.claims().iter().map(|(key, claim)| (key, &**claim));
    findings.errors.extend(uninstall_guard::refusal(claims));
    review.answer(findings)
}

/// Where there is a budget, the chart's policy refuses a claim that lacks this mark. A claim that
/// has it goes to a webhook that fails closed. So only such namespaces depend on the controller.
async fn mark(State(budgets): State<Arc<Budgets>>, review: Review) -> Answer {
    let has_budget = budgets.applies_in(&review.namespace).await.unwrap_or(false);
    review.mutate(|claim| {
        if has_budget {
            claim["metadata"]["annotations"][BUDGET_MARK] = "true".into();
        }
        Ok(Vec::new())
    })
}

async fn budget(State(budgets): State<Arc<Budgets>>, review: Review) -> Answer {
    let claim = review.part("").unwrap_or_default();
    review.allow_if(
        budgets
            .admit(&review.namespace, &claim, review.dry_run)
            .await,
    )
}

impl Webhooks {
    fn check_claim(&self, review: &Review, spec_pointer: &str) -> Option<Findings> {
        let spec = review.part(spec_pointer)?;
        let mut findings = admission::check_claim(&self.cache.read(), &spec);
        if self.config.translation.timeslice_claims == TimesliceClaims::Forbidden {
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
        let specs = self.namespace(review).claim_specs(&review.object).await;
        let state = self.cache.read();
        let mut findings = admission::check_pod(&state, &pod, &specs);
        findings.warnings = admission::pod_warnings(&state, &review.object, &specs);
        findings
            .warnings
            .extend(admission::near_misses(&state, &review.object, None));
        // A pod that still has its GPU limit is one that the old stack serves.
        let left_behind = match untranslated_resource(&pod) {
            Some(_) => Vec::new(),
            None => admission::old_stack_warnings(&review.object, self.config.translation),
        };
        // Nobody reads the warnings of a pod that a controller creates.
        if !left_behind.is_empty() && !review.dry_run && findings.errors.is_empty() {
            let field = |name: &str| review.object["metadata"][name].as_str().unwrap_or_default();
            let pod = InvolvedObject::pod(&review.namespace, field("name"), field("uid"));
            let event = EventSpec::warning(pod, "GpuSettingIgnored", left_behind.join("; also, "));
            let client = self.client.clone();
            tokio::spawn(async move { events::send(&client, &event, 1).await });
        }
        findings.warnings.extend(left_behind);
        Some(findings)
    }

    fn check_workload(&self, review: &Review) -> Option<Findings> {
        let workload = &review.object;
        let template = workload.pointer(translate::template_pointer(workload))?;
        let mut warnings = admission::near_misses(&self.cache.read(), template, Some(workload));
        warnings.extend(admission::old_stack_warnings(
            template,
            self.config.translation,
        ));
        Some(Findings {
            errors: Vec::new(),
            warnings,
        })
    }

    fn namespace<'a>(&'a self, review: &'a Review) -> Namespace<'a> {
        Namespace {
            name: &review.namespace,
            client: &self.client,
            cache: &self.cache,
        }
    }
}
