//! This file shows a pod's GPU limits to the cluster's admission policies, in a dry run, before
//! translation takes them away.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, PostParams},
};
use serde_json::{Value, from_value};
use tokio::time::timeout;
use tranche_scheduling::translate::for_policies::{as_written, without_gpu_limits};

use super::lookups::Namespace;

/// It leaves time to create the pod's templates.
const CHECK_TIMEOUT: Duration = Duration::from_secs(7);
const UNCHECKED: &str = "the cluster's admission policies could not be asked about its GPU limits";

/// How the refusal of a policy and that of a webhook start, after the name of the pod.
const POLICY_REFUSALS: [&str; 2] = ["ValidatingAdmissionPolicy '", "admission webhook \""];

#[derive(PartialEq)]
enum DryRun {
    Passed,
    RefusedByPolicy(String),
    /// Something else has refused it before any policy was asked.
    Stopped(String),
}

/// Whether an error of [`check`] says only that there was no answer, so that another try may pass.
pub fn is_unanswered(error: &str) -> bool {
    error.starts_with(UNCHECKED)
}

/// Returns a warning if it cannot tell, or the message to refuse the pod with.
pub async fn check(namespace: Namespace<'_>, pod: &Value) -> Result<Option<String>, String> {
    if !namespace.cache.read().has_policies_for_pods() {
        return Ok(None);
    }
    let check = async {
        let first = dry_run(namespace, as_written(pod)).await?;
        match &first {
            DryRun::Passed => Ok(None),
            // A rule about something else, such as who creates the pod, will see the real request.
            DryRun::RefusedByPolicy(refusal)
                if dry_run(namespace, without_gpu_limits(pod)).await? != first =>
            {
                Err(refusal.clone())
            }
            DryRun::RefusedByPolicy(cause) | DryRun::Stopped(cause) => {
                tracing::warn!("a pod in {}: {UNCHECKED}: {cause}", namespace.name);
                Ok(Some(format!("{UNCHECKED}: {cause}")))
            }
        }
    };
    let result = timeout(CHECK_TIMEOUT, check).await;
    result.unwrap_or_else(|_| Err(format!("{UNCHECKED} in time; try again")))
}

async fn dry_run(namespace: Namespace<'_>, pod: Value) -> Result<DryRun, String> {
    // A typed pod would lose the fields that we do not know.
    let kind = ApiResource::erase::<Pod>(&());
    let pods =
        Api::<DynamicObject>::namespaced_with(namespace.client.clone(), namespace.name, &kind);
    let pod = from_value(pod).map_err(|error| format!("{UNCHECKED}: {error}"))?;
    let params = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let status = match pods.create(&params, &pod).await {
        Ok(_) => return Ok(DryRun::Passed),
        Err(kube::Error::Api(status)) => status,
        Err(error) => return Err(format!("{UNCHECKED}: {error}")),
    };
    let (code, message) = (status.code, status.message);
    // The message about an invalid field quotes its value, which can be any text.
    if let Some(start) = POLICY_REFUSALS
        .iter()
        .find_map(|start| message.find(start))
        .filter(|_| !message.starts_with("Pod \""))
    {
        return Ok(DryRun::RefusedByPolicy(message[start..].into()));
    }
    match code {
        // Quotas and names are checked after the policies.
        409 => Ok(DryRun::Passed),
        403 if message.contains(" quota: ") => Ok(DryRun::Passed),
        403 => Ok(DryRun::Stopped(message)),
        // Translation could make it valid, and no policy would have seen it.
        400 | 404 | 422 => Err(message),
        _ => Err(format!("{UNCHECKED}: {message}")),
    }
}
