//! This module implements the two Helm hooks that run before and after `helm uninstall`.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    batch::v1::Job,
    coordination::v1::Lease,
    core::v1::{Node, Pod},
    resource::v1::{ResourceClaim, ResourceClaimTemplate, ResourceSlice},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use serde_json::json;
use tranche_api::{
    advertised::Advertised,
    names::{COMPONENT_LABEL, DRIVER, MANAGED_BY_LABEL},
};
use tranche_scheduling::{
    advertise::removal_patch,
    model::{
        Claim, FREE_GPU_TAINT, NodeInfo, OLD_TAINT, ObjectKey, SCHEDULING_GATE, Template,
        WAKE_LABEL,
    },
};

use crate::{
    context::{CONTROLLER_NAME, Write, log_failure},
    leader::{placing::remove_gate, runtime_classes, statuses::patch_node, taints},
    uninstall_guard::{self, GUARD_NAME},
};

const CLEAN_UP_JOB: &str = "tranche-clean-up";
const DRIVER_DAEMON_SET: &str = "tranche-driver";
/// `helm template` prints the hooks among the other objects, and `kubectl apply` then runs them.
const NO_UNINSTALL: &str = "Tranche is not being uninstalled, so this hook does nothing; pass \
                            --no-hooks to helm template to leave it out";
const OWN_PODS: &str = "app.kubernetes.io/name=tranche";
const OWN_PODS_TIMEOUT: Duration = Duration::from_secs(90);
/// The hook's role allows listing pods, and it runs only once, so it polls.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Fails while a claim holds a GPU. Without the driver, the claim's pod could never end.
///
/// With a claim, Helm gets as far as this hook only if the controller is down.
pub async fn check_unused() -> Result<()> {
    let client = Client::try_default().await?;
    if was_applied_with_the_chart(&client).await? {
        tracing::warn!("{NO_UNINSTALL}");
        return Ok(());
    }
    let claims = Api::<ResourceClaim>::all(client.clone())
        .list(&ListParams::default())
        .await?;
    let claims: BTreeMap<_, _> = claims
        .iter()
        .map(|claim| (ObjectKey::of(claim), Claim::read(claim)))
        .collect();
    let Some(refusal) = uninstall_guard::refusal(&claims) else {
        return withdraw_resources(&client).await;
    };
    let Ok(rollback) = std::env::var("ROLLBACK_COMMAND") else {
        bail!(refusal);
    };
    bail!("{refusal}. To keep Tranche instead, run: {rollback}")
}

/// Helm creates the second hook's Job only after the first has ended. A Job that is older than the
/// driver is left from a failed uninstall of an earlier release.
async fn was_applied_with_the_chart(client: &Client) -> Result<bool> {
    let jobs = Api::<Job>::default_namespaced(client.clone());
    let Some(job) = jobs.get_opt(CLEAN_UP_JOB).await? else {
        return Ok(false);
    };
    let daemon_sets = Api::<DaemonSet>::default_namespaced(client.clone());
    let driver = daemon_sets.get_opt(DRIVER_DAEMON_SET).await?;
    let installed = driver.and_then(|driver| driver.metadata.creation_timestamp);
    Ok(installed <= job.metadata.creation_timestamp)
}

/// Nodes must lose `nvidia.com/gpu` before the webhook goes, or a pod could start without its GPU.
async fn withdraw_resources(client: &Client) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone())
        .list(&ListParams::default())
        .await?;
    if nodes
        .iter()
        .all(|node| Advertised::recorded_on(node).resources.is_empty())
    {
        return Ok(());
    }
    let no_replicas = Patch::Merge(json!({"spec": {"replicas": 0}}));
    Api::<Deployment>::default_namespaced(client.clone())
        .patch_scale(CONTROLLER_NAME, &PatchParams::default(), &no_replicas)
        .await?;
    wait_for_pods_to_end(client, &format!("{OWN_PODS},{COMPONENT_LABEL}=controller")).await?;
    ensure!(
        restore_nodes(client).await?,
        "some nodes could not be changed; see the lines above"
    );
    Ok(())
}

async fn restore_nodes(client: &Client) -> Result<bool> {
    let mut all_restored = true;
    for node in Api::<Node>::all(client.clone())
        .list(&ListParams::default())
        .await?
    {
        let info = NodeInfo::read(&node);
        let is_ours = |key: &str| key == FREE_GPU_TAINT || key == OLD_TAINT;
        if info.taints.iter().any(|taint| is_ours(&taint.key)) {
            let result = taints::edit(client, &node.name_any(), |all| {
                all.retain(|taint| !is_ours(&taint.key))
            })
            .await;
            all_restored &= log_failure("removing a taint", result) != Write::Failed;
        }
        let rooms = info.kept_rooms.iter().map(|room| room.annotation_key());
        let destinations = info.destinations.iter().map(|each| each.annotation_key());
        let reclaims = info.reclaims.iter().map(|each| each.annotation_key());
        let records: BTreeMap<_, _> = rooms
            .chain(destinations)
            .chain(reclaims)
            .map(|key| (key, ()))
            .collect();
        if !records.is_empty() || info.labels.contains_key(WAKE_LABEL) {
            let metadata = json!({"annotations": records, "labels": {WAKE_LABEL: null}});
            all_restored &=
                patch_node(client, &node.name_any(), json!({"metadata": metadata})).await;
        }
        if let Some(patch) = removal_patch(&info) {
            all_restored &= patch_node(client, &node.name_any(), patch).await;
        }
    }
    Ok(all_restored)
}

/// Removes what Tranche made at run time, which Helm does not know about.
pub async fn clean_up() -> Result<()> {
    let client = Client::try_default().await?;
    let daemon_sets = Api::<DaemonSet>::default_namespaced(client.clone());
    let driver = daemon_sets.get_opt(DRIVER_DAEMON_SET).await?;
    if driver.is_some_and(|driver| driver.metadata.deletion_timestamp.is_none()) {
        tracing::warn!("{NO_UNINSTALL}");
        return Ok(());
    }
    wait_for_pods_to_end(&client, OWN_PODS).await?;
    runtime_classes::provide(&client, None).await?;
    let mut all_removed = delete_slices(&client).await?;
    all_removed &= delete_generated_templates(&client).await?;
    all_removed &= restore_nodes(&client).await?;
    all_removed &= remove_all_gates(&client).await?;

    let leases = Api::<Lease>::default_namespaced(client);
    for name in [CONTROLLER_NAME, GUARD_NAME] {
        let result = leases.delete(name, &DeleteParams::default()).await;
        all_removed &= log_failure("deleting a lease", result) != Write::Failed;
    }
    ensure!(
        all_removed,
        "some objects could not be removed; see the lines above"
    );
    Ok(())
}

/// A driver or a controller that is still running would put things back.
async fn wait_for_pods_to_end(client: &Client, selector: &str) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let ours = ListParams::default().labels(selector);
    let started = Instant::now();
    while !pods.list(&ours).await?.items.is_empty() && started.elapsed() < OWN_PODS_TIMEOUT {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn delete_slices(client: &Client) -> Result<bool> {
    let slices = Api::<ResourceSlice>::all(client.clone());
    let ours = ListParams::default().fields(&format!("spec.driver={DRIVER}"));
    let mut all_removed = true;
    for slice in slices.list(&ours).await? {
        let result = slices
            .delete(&slice.name_any(), &DeleteParams::default())
            .await;
        all_removed &= log_failure("deleting a slice", result) != Write::Failed;
    }
    Ok(all_removed)
}

async fn delete_generated_templates(client: &Client) -> Result<bool> {
    let all_templates = Api::<ResourceClaimTemplate>::all(client.clone());
    let ours = ListParams::default().labels(&format!("{MANAGED_BY_LABEL}=tranche"));
    let mut all_removed = true;
    let labelled = all_templates.list(&ours).await?;
    for template in labelled
        .iter()
        .filter(|template| Template::read(template).generated)
    {
        let key = ObjectKey::of(template);
        let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), key.namespace());
        let result = templates.delete(key.name(), &DeleteParams::default()).await;
        all_removed &= log_failure("deleting a template", result) != Write::Failed;
    }
    Ok(all_removed)
}

async fn remove_all_gates(client: &Client) -> Result<bool> {
    let unbound = ListParams::default().fields("spec.nodeName=");
    let mut all_removed = true;
    for pod in Api::<Pod>::all(client.clone()).list(&unbound).await? {
        let gates = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.scheduling_gates.as_deref());
        if gates
            .unwrap_or_default()
            .iter()
            .any(|gate| gate.name == SCHEDULING_GATE)
        {
            all_removed &= remove_gate(client, &ObjectKey::of(&pod)).await;
        }
    }
    Ok(all_removed)
}
