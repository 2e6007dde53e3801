//! This file translates a pod, and creates its templates before the pod is stored. Kubernetes would
//! otherwise report them as missing.

use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use serde_json::{Value, from_value};
use tokio::time::timeout;
use tranche_scheduling::{
    autosize,
    model::{GpuRequest, ObjectKey, Template},
    translate::{self, PodContext, Translation, TranslationOptions, WrittenPod, gpu_requests_of},
};

use super::{lookups::Namespace, policies};
use crate::context::{as_controller, log_failure};

/// The leader creates a template that is still missing after this long.
const CREATE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Translator<'a> {
    pub namespace: Namespace<'a>,
    pub options: TranslationOptions,
    /// Whether admission policies get to see a pod before it is translated.
    pub checks_policies: bool,
    pub dry_run: bool,
}

impl Translator<'_> {
    /// Returns the translated pod and its warnings. An error is the message to refuse it with.
    pub async fn translate(self, written: &Value) -> Result<(Value, Vec<String>), String> {
        let context = self.namespace.pod_context(written).await;
        let Some(workload) = autosize::workload_to_size(written) else {
            return self.translate_sized(written.clone(), context).await;
        };
        let learned = self.namespace.learned_size(&workload).await;
        let mut pod = written.clone();
        autosize::give_sizes(&mut pod, &learned, self.options, &context);
        let is_resized = pod["spec"] != written["spec"];
        match self.translate_sized(pod, context.clone()).await {
            // A policy that refuses the learned size must not leave the workload without pods.
            Err(refusal) if is_resized && !policies::is_unanswered(&refusal) => {
                let mut pod = written.clone();
                autosize::keep_written_sizes(&mut pod, &learned, self.options, &context, &refusal);
                self.translate_sized(pod, context).await
            }
            result => result,
        }
    }

    async fn translate_sized(
        self,
        mut pod: Value,
        context: PodContext,
    ) -> Result<(Value, Vec<String>), String> {
        let mut translation =
            decide(self.namespace, &pod, self.options, context, self.dry_run).await?;
        if self.checks_policies && !translation.claims.is_empty() {
            translation
                .warnings
                .extend(policies::check(self.namespace, &pod).await?);
        }
        translation.write_to(&mut pod);
        Ok((pod, translation.warnings))
    }
}

async fn decide(
    namespace: Namespace<'_>,
    pod: &Value,
    options: TranslationOptions,
    mut context: PodContext,
    dry_run: bool,
) -> Result<Translation, String> {
    let written = WrittenPod::read(pod)?;
    loop {
        let translation = translate::decide(&written, options, &context)?;
        let known_names = context.taken_names.len();
        // A saved pod names the templates of its earlier translation.
        let mut requests = gpu_requests_of(pod);
        let new = translation.claims.iter().map(|claim| claim.request.clone());
        requests.extend(new.map(|request| (request.template_name(), request)));
        for (name, request) in requests {
            let found = find_or_create(namespace, &name, &request, dry_run);
            if let Ok(Some(template)) = timeout(CREATE_TIMEOUT, found).await
                && !template.generated
                && !request.is_served_by(&template)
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
        request.template(
            namespace.name,
            &state.sizes_for_fractions(),
            state.cluster(),
        )
    };
    let templates = namespace.api::<ResourceClaimTemplate>();
    if let Some(wanted) = wanted.filter(|_| !dry_run) {
        match templates
            .create(&as_controller(), &from_value(wanted).ok()?)
            .await
        {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            result => {
                log_failure("creating a template", result);
                return None;
            }
        }
    }
    Some(Template::read(&templates.get(name).await.ok()?))
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use serde_json::json;
    use tranche_api::names::{GPU_MEMORY, NVIDIA_GPU};

    use super::*;
    use crate::{context::Cache, fake_api::FakeApi};

    /// Translates a pod in a namespace whose LimitRange has yet to reach the cache.
    async fn translate_with(annotations: Value) -> (Result<Translation, String>, Vec<String>) {
        let api = FakeApi::new(|call, _| match call.line.as_str() {
            "GET limitranges" => {
                let entry = json!({"type": "Container", "max": {GPU_MEMORY: "1Gi"}});
                let range = json!({"metadata": {"name": "r"}, "spec": {"limits": [entry]}});
                Ok(json!({"metadata": {}, "items": [range]}))
            }
            "POST resourceclaimtemplates" => Ok(call.body.clone()),
            _ => Err(StatusCode::NOT_FOUND),
        });
        let namespace = Namespace {
            name: "ns",
            client: &api.client,
            cache: &Cache::default(),
        };
        let container =
            json!({"name": "a", "resources": {"limits": {GPU_MEMORY: "2Gi", NVIDIA_GPU: "1"}}});
        let pod =
            json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}});
        let context = namespace.pod_context(&pod).await;
        (
            decide(namespace, &pod, Default::default(), context, false).await,
            api.lines(),
        )
    }

    #[tokio::test]
    async fn limit_ranges_are_listed_only_for_a_pod_that_got_a_default() {
        let (plain, calls) = translate_with(json!({})).await;
        assert_eq!(plain.unwrap().claims.len(), 1);
        assert_eq!(calls, ["POST resourceclaimtemplates"]);

        let marked = json!({"kubernetes.io/limit-ranger": "cpu limit for container a"});
        let (bounded, calls) = translate_with(marked).await;
        assert!(bounded.is_err_and(|error| error.contains("maximum")));
        assert_eq!(calls, ["GET limitranges"]);
    }
}
