//! Runs a pod with a claim on a node. A runtime with CDI off starts it without an error and without
//! a GPU.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
};
use serde_json::json;
use tranche_api::{
    names::{EXCLUSIVE_CLASS, MIG_CLASS, SHARED_CLASS},
    units::MIN_SHARE,
};
use tranche_controller::world::Node;

use super::{Check, node::ENABLE_CDI};
use crate::connect::describe;

const TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(300);

pub async fn run(client: &Client, node: &Node, driver: &Pod, sharing: bool) -> Check {
    let open = node.real_gpus().find(|gpu| {
        !gpu.tainted
            && gpu.free(gpu.booked).memory() >= MIN_SHARE
            && gpu.free(gpu.booked).rounded().shares > 0
    });
    let request = match open {
        None => return Check::skipped("CDI", "no GPU has room for a probe"),
        Some(gpu) if gpu.model.text("type") == "mig" => json!({"deviceClassName": MIG_CLASS}),
        Some(_) if sharing => {
            json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": {"memory": MIN_SHARE.to_quantity()}}})
        }
        Some(_) => json!({"deviceClassName": EXCLUSIVE_CLASS}),
    };
    attempt(client, &node.name, driver, request)
        .await
        .unwrap_or_else(|error| {
            Check::skipped(
                "CDI",
                format!("no probe could be started: {}", describe(&error)),
            )
        })
}

async fn attempt(
    client: &Client,
    node: &str,
    driver: &Pod,
    request: serde_json::Value,
) -> Result<Check> {
    let (namespace, spec) = (
        driver.namespace().unwrap_or_default(),
        driver.spec.as_ref().context("no spec")?,
    );
    let (pods, claims) = (
        Api::<Pod>::namespaced(client.clone(), &namespace),
        Api::<ResourceClaim>::namespaced(client.clone(), &namespace),
    );
    let image = spec.containers.first().context("no container")?;
    let name = format!(
        "tranche-doctor-{:08x}",
        tranche_api::text::stable_hash(&format!("{node}{:?}", std::time::SystemTime::now())) >> 32
    );
    // The driver pod owns the probe and the probe its claim, so neither outlasts an interrupted run
    // for good.
    let pod = json!({
        "metadata": {"name": name, "ownerReferences": [driver.owner_ref(&())], "annotations": {"tranche.dev/placement": "off"}},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}],
            }}},
            "tolerations": spec.tolerations,
            "imagePullSecrets": spec.image_pull_secrets,
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
            "containers": [{
                "name": "probe",
                "image": image.image,
                "imagePullPolicy": image.image_pull_policy,
                "command": ["tranche-driver", "check-injection"],
                "resources": {"claims": [{"name": "gpu"}]},
            }],
        },
    });
    let pod = pods
        .create(&PostParams::default(), &serde_json::from_value(pod)?)
        .await?;
    let claim = json!({"metadata": {"name": name, "ownerReferences": [pod.owner_ref(&())]}, "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}});
    let ended = async {
        claims
            .create(&PostParams::default(), &serde_json::from_value(claim)?)
            .await?;
        loop {
            let status = pods.get(&name).await?.status.unwrap_or_default();
            if let Some(end) = status
                .container_statuses
                .and_then(|mut all| all.pop()?.state?.terminated)
            {
                return anyhow::Ok(end);
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let outcome = tokio::time::timeout(TIMEOUT, ended).await;
    pods.delete(&name, &DeleteParams::default()).await?;
    let events = format!("see: kubectl events -n {namespace} --for pod/{name}");
    Ok(match outcome {
        Err(_) => Check::failed(
            "CDI",
            format!("a pod with a claim did not start within {TIMEOUT:?}"),
            events,
        ),
        Ok(end) => match end?.exit_code {
            0 => Check::ok("CDI", "a probe pod was given its GPU"),
            1 => Check::failed(
                "CDI",
                "a probe pod started without its GPU: the runtime injects no CDI devices",
                ENABLE_CDI,
            ),
            code => Check::failed(
                "CDI",
                format!("a probe pod failed with status {code}"),
                events,
            ),
        },
    })
}
