//! This file checks that CDI works on a node, by running a pod with a claim there.
//!
//! Nothing less will do: a container runtime that has CDI off starts such a pod without an error,
//! and without its GPU.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::wait::await_condition,
};
use serde_json::{Value, json};
use tokio::time::timeout;
use tranche_api::{
    cluster::Cluster,
    names::{EXCLUSIVE_CLASS, MIG_CLASS, SHARED_CLASS},
    text::stable_hash,
    units::MIN_SHARE,
};
use tranche_scheduling::model::{Gpu, Node, PLACEMENT_ANNOTATION};

use super::{check::Check, node::ENABLE_CDI};
use crate::connect::{READ_TIMEOUT, describe};

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// The exit code of `tranche-driver check-injection` in a container that has no GPU.
const NO_GPU_EXIT_CODE: i32 = 1;

/// `driver` is the node's driver pod. The probe pod uses its namespace, image and tolerations.
pub async fn run(client: &Client, cluster: Cluster, node: &Node, driver: &Pod) -> Check {
    let Some(gpu) = node.real_gpus().find(|gpu| has_room(gpu)) else {
        return Check::skipped("CDI", "no GPU has room for a probe");
    };
    let request = smallest_request(gpu, cluster);
    let outcome = run_pod(client, &node.name, driver, request).await;
    outcome.unwrap_or_else(|error| {
        let message = format!("no probe could be started: {}", describe(&error));
        Check::skipped("CDI", message)
    })
}

fn has_room(gpu: &Gpu) -> bool {
    let free = gpu.free(gpu.allocated);
    !gpu.tainted && free.memory() >= MIN_SHARE && free.shares() > 0
}

fn smallest_request(gpu: &Gpu, cluster: Cluster) -> Value {
    if gpu.model.text("type") == "mig" {
        return json!({"deviceClassName": MIG_CLASS});
    }
    if !cluster.consumable_capacity {
        return json!({"deviceClassName": EXCLUSIVE_CLASS});
    }
    json!({
        "deviceClassName": SHARED_CLASS,
        "capacity": {"requests": {"memory": MIN_SHARE.to_quantity()}},
    })
}

async fn run_pod(client: &Client, node: &str, driver: &Pod, request: Value) -> Result<Check> {
    let namespace = driver.namespace().unwrap_or_default();
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
    let claims = Api::<ResourceClaim>::namespaced(client.clone(), &namespace);
    let name = unique_name(node);

    let pod = probe_pod(&name, node, driver)?;
    let pod = pods.create(&PostParams::default(), &pod).await?;
    let claim_and_wait = async {
        let claim = probe_claim(&pod, request)?;
        claims.create(&PostParams::default(), &claim).await?;
        wait_for_exit_code(&pods, &name).await
    };
    let outcome = timeout(PROBE_TIMEOUT, claim_and_wait).await;
    pods.delete(&name, &DeleteParams::default()).await?;

    let see_events = format!("see: kubectl events -n {namespace} --for pod/{name}");
    let Ok(exit_code) = outcome else {
        let message = format!("a pod with a claim did not start within {PROBE_TIMEOUT:?}");
        return Ok(Check::failed("CDI", message, see_events));
    };
    Ok(match exit_code? {
        0 => Check::ok("CDI", "a probe pod was given its GPU"),
        NO_GPU_EXIT_CODE => {
            let message = "a probe pod started without its GPU: the runtime injects no CDI devices";
            Check::failed("CDI", message, ENABLE_CDI)
        }
        code => Check::failed(
            "CDI",
            format!("a probe pod failed with status {code}"),
            see_events,
        ),
    })
}

fn unique_name(node: &str) -> String {
    let hash = stable_hash(&format!("{node}{:?}", SystemTime::now()));
    format!("tranche-doctor-{:08x}", hash >> 32)
}

/// The driver pod owns it, so that Kubernetes removes it in the end if `doctor` is interrupted.
fn probe_pod(name: &str, node: &str, driver: &Pod) -> Result<Pod> {
    let driver_spec = driver.spec.as_ref().context("no spec")?;
    let driver_container = driver_spec.containers.first().context("no container")?;
    let is_this_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    let pod = json!({
        "metadata": {
            "name": name,
            "ownerReferences": [driver.owner_ref(&())],
            "annotations": {PLACEMENT_ANNOTATION: "off"},
        },
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchFields": [is_this_node]}],
            }}},
            "tolerations": driver_spec.tolerations,
            "imagePullSecrets": driver_spec.image_pull_secrets,
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
            "containers": [{
                "name": "probe",
                "image": driver_container.image,
                "imagePullPolicy": driver_container.image_pull_policy,
                "command": ["tranche-driver", "check-injection"],
                "resources": {"claims": [{"name": "gpu"}]},
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": 65532,
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
            }],
        },
    });
    Ok(serde_json::from_value(pod)?)
}

/// The probe pod owns it, so it is deleted with that pod.
fn probe_claim(pod: &Pod, request: Value) -> Result<ResourceClaim> {
    let claim = json!({
        "metadata": {"name": pod.name_any(), "ownerReferences": [pod.owner_ref(&())]},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}},
    });
    Ok(serde_json::from_value(claim)?)
}

async fn wait_for_exit_code(pods: &Api<Pod>, name: &str) -> Result<i32> {
    let is_gone_or_has_exited = |pod: Option<&Pod>| pod.is_none_or(|pod| exit_code(pod).is_some());
    loop {
        // The watch of a stuck pod is quiet, so it is renewed before the client would give it up.
        let watch = await_condition(pods.clone(), name, is_gone_or_has_exited);
        if let Ok(pod) = timeout(READ_TIMEOUT / 2, watch).await {
            return pod?
                .as_ref()
                .and_then(exit_code)
                .context("the probe pod was deleted");
        }
    }
}

fn exit_code(pod: &Pod) -> Option<i32> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.last()?;
    let terminated = container.state.as_ref()?.terminated.as_ref()?;
    Some(terminated.exit_code)
}
