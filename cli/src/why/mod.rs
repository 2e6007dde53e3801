//! This module is the command `why`, which says what a pod waits for.
//!
//! It works out the controller's explanation afresh. If there is none, or the user may not read
//! enough of the cluster, it repeats what the pod's conditions and Events say.

mod report;
mod verdicts;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, ResourceExt, api::ListParams};
use tranche_scheduling::{
    explain::explain,
    model::{ObjectKey, Pod},
    state::ClusterState,
};

use self::report::{Cause, Why};
use crate::{
    connect::Connection,
    output::{self, Format, Report},
    snapshot::{self, Snapshot},
};

pub async fn run(connection: &Connection, pod: &str, format: Option<Format>) -> Result<ExitCode> {
    let name = pod_name(pod)?;
    let client = connection.client().await?;
    let why = investigate(&client, name).await?;
    output::write(&why.render(format)?)?;
    Ok(output::exit_status(!why.waiting))
}

/// Accepts `NAME` and `pod/NAME`, as kubectl does.
fn pod_name(argument: &str) -> Result<&str> {
    let prefixes = ["pod/", "pods/", "po/"];
    let stripped = prefixes.iter().find_map(|kind| argument.strip_prefix(kind));
    let name = stripped.unwrap_or(argument);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '.' || c == '-';
    ensure!(
        !name.is_empty() && name.chars().all(is_allowed),
        "{argument:?} is not the name of a pod; give its namespace with -n"
    );
    Ok(name)
}

async fn investigate(client: &Client, name: &str) -> Result<Why> {
    let pods = Api::<core::Pod>::default_namespaced(client.clone());
    let object = pods.get(name).await?;
    let mut snapshot = Snapshot::take(client).await?;
    snapshot.detect_capacity_gate(client).await;
    snapshot.state.apply(&object);

    let state = &snapshot.state;
    let key = ObjectKey::of(&object);
    let phase = object
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    let (Some(pod), Some("Pending")) = (state.pods.get(&key), phase) else {
        return Ok(Why::not_waiting(&key, phase.unwrap_or_default()));
    };

    let mut gpus = Vec::new();
    if snapshot.complete {
        gpus = verdicts::for_pod(state, &key, pod);
        if let Some(explanation) = explain(state, &key, pod) {
            let cause = Cause::new(explanation.reason.as_str(), explanation.message);
            return Ok(Why::waiting(
                &key,
                cause.with_remedy(explanation.remedy),
                gpus,
            ));
        }
        if let Some(cause) = missing_claim(state, &key, pod) {
            return Ok(Why::waiting(&key, cause, Vec::new()));
        }
    }
    if let Some(cause) = refused_claim(state, &key, pod) {
        return Ok(Why::waiting(&key, cause, Vec::new()));
    }

    // Without a complete snapshot GPUs may still be the obstacle, and then the controller's Event
    // says more than the scheduler's condition.
    let reported = match unschedulable_condition(&object) {
        Some(cause) if snapshot.complete => Some(cause),
        condition => latest_warning(client, &object).await?.or(condition),
    };
    let cause =
        reported.unwrap_or_else(|| Cause::new("Starting", "nothing is known to be in its way"));
    Ok(Why::waiting(&key, cause, gpus))
}

fn missing_claim(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Option<Cause> {
    let claims = state.pod_claims(key, pod);
    let name = claims.missing.first()?;
    let message = format!("there is no claim or template {name} in its namespace");
    Some(Cause::new("NoSuchClaim", message).with_remedy("create it"))
}

/// Finds a claim that the pod's node has refused to prepare.
fn refused_claim(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Option<Cause> {
    let mut claims = state.existing_claims(key, pod);
    let refusal = claims.find_map(|claim| claim.refusal.as_deref())?;
    Some(Cause::new("GpuOverbooked", refusal).with_remedy("recreate the pod"))
}

fn unschedulable_condition(pod: &core::Pod) -> Option<Cause> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    let condition = conditions
        .iter()
        .find(|condition| condition.type_ == "PodScheduled" && condition.status == "False")?;
    Some(Cause::new(
        condition.reason.as_ref()?,
        condition.message.as_ref()?,
    ))
}

/// The latest warning Event about a pod. Until the pod is bound, the controller's are preferred.
async fn latest_warning(client: &Client, pod: &core::Pod) -> Result<Option<Cause>> {
    let uid = pod.uid().unwrap_or_default();
    let params = ListParams::default().fields(&format!("type=Warning,involvedObject.uid={uid}"));
    let events = Api::<core::Event>::default_namespaced(client.clone());
    let warnings = snapshot::list(events, params).await?.items;

    let is_bound = pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.node_name.is_some());
    let latest = warnings.into_iter().max_by_key(|event| {
        let is_ours = event.reporting_component.as_deref() == Some("tranche-controller");
        (is_ours && !is_bound, event.last_timestamp.clone())
    });
    Ok(latest.and_then(|event| Some(Cause::new(event.reason?, event.message?))))
}
