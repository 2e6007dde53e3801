//! This file translates a pod, and creates its templates before the pod is stored. Kubernetes would
//! otherwise report them as missing.

use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use serde_json::{Value, from_value};
use tokio::time::timeout;
use tranche_scheduling::{
    model::{GpuRequest, ObjectKey, Template},
    translate::{self, PodContext, Translation, TranslationOptions, WrittenPod},
};

use super::lookups::Namespace;
use crate::context::{as_controller, ignore_conflict_or_not_found};

/// The leader creates a template that is still missing after this long.
const CREATE_TIMEOUT: Duration = Duration::from_secs(2);

/// An error is the message to refuse the pod with.
pub async fn decide(
    namespace: Namespace<'_>,
    pod: &Value,
    options: TranslationOptions,
    dry_run: bool,
) -> Result<Translation, String> {
    let written = WrittenPod::read(pod)?;
    let mut context = PodContext {
        limits: namespace.gpu_limits(pod).await,
        ..PodContext::default()
    };
    if !context.limits.is_empty() {
        let mut specs = namespace.claim_specs(pod).await;
        specs.retain(|_, spec| namespace.cache.read().uses_our_classes(spec));
        context.gpu_claims = specs.into_keys().collect();
    }
    loop {
        let translation = translate::decide(&written, options, &context)?;
        let known_names = context.taken_names.len();
        for claim in &translation.claims {
            let name = claim.request.template_name();
            let found = find_or_create(namespace, &name, &claim.request, dry_run);
            if let Ok(Some(template)) = timeout(CREATE_TIMEOUT, found).await
                && !template.generated
                && !claim.request.is_served_by(&template)
            {
                context.taken_names.insert(name);
            }
        }
        if context.taken_names.len() == known_names {
            return Ok(translation);
        }
    }
}

/// Returns the template of this name if there was one already.
async fn find_or_create(
    namespace: Namespace<'_>,
    name: &str,
    request: &GpuRequest,
    dry_run: bool,
) -> Option<Template> {
    let wanted = {
        let state = namespace.cache.read();
        if let Some(cached) = state.templates().get(&ObjectKey::new(namespace.name, name)) {
            return Some(cached.clone());
        }
        request.template(namespace.name, &state.sizes_for_fractions())
    };
    let templates = namespace.api::<ResourceClaimTemplate>();
    if let Some(wanted) = wanted.filter(|_| !dry_run) {
        match templates
            .create(&as_controller(), &from_value(wanted).ok()?)
            .await
        {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            result => {
                ignore_conflict_or_not_found("creating a template", result);
                return None;
            }
        }
    }
    Some(Template::read(&templates.get(name).await.ok()?))
}
