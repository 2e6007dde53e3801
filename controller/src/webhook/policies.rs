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

/// An error is the message to refuse the pod with.
pub async fn check(namespace: Namespace<'_>, pod: &Value) -> Result<(), String> {
    if !namespace.cache.read().has_policies_for_pods() {
        return Ok(());
    }
    let check = async {
        let Some(refusal) = refusal_of(namespace, as_written(pod)).await? else {
            return Ok(());
        };
        // A rule about something else, such as who creates the pod, will see the real request.
        if refusal_of(namespace, without_gpu_limits(pod))
            .await?
            .as_ref()
            == Some(&refusal)
        {
            return Ok(());
        }
        Err(refusal)
    };
    let result = timeout(CHECK_TIMEOUT, check).await;
    result.unwrap_or_else(|_| Err(format!("{UNCHECKED} in time; try again")))
}

/// What a policy or a webhook says against the pod.
async fn refusal_of(namespace: Namespace<'_>, pod: Value) -> Result<Option<String>, String> {
    // A typed pod would lose the fields that we do not know.
    let kind = ApiResource::erase::<Pod>(&());
    let pods =
        Api::<DynamicObject>::namespaced_with(namespace.client.clone(), namespace.name, &kind);
    let pod = from_value(pod).map_err(|error| format!("{UNCHECKED}: {error}"))?;
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    match pods.create(&dry_run, &pod).await {
        Ok(_) => Ok(None),
        Err(kube::Error::Api(status)) => {
            match ["ValidatingAdmissionPolicy '", "admission webhook \""]
                .iter()
                .find_map(|start| status.message.find(start))
            {
                // What comes before it has the pod's name, which may be generated anew each time.
                Some(start) => Ok(Some(status.message[start..].into())),
                None if status.code < 500 && status.code != 429 => Ok(None),
                None => Err(format!("{UNCHECKED}: {}", status.message)),
            }
        }
        Err(error) => Err(format!("{UNCHECKED}: {error}")),
    }
}
