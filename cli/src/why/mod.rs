//! This module is the command `why`, which says what a pod waits for, or what has happened to it on its GPU.
//!
//! It works out the controller's verdict afresh. If there is none, or the user may not read
//! enough of the cluster, it repeats what the pod's conditions and Events say.

mod before_claims;
mod crashes;
mod findings;
mod gpus;
mod jobs;
mod owners;
mod report;
mod verdict;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, ResourceExt, api::LogParams};
use tranche_scheduling::{
    explain::OtherScheduler,
    model::{ObjectKey, Pod},
    queue::Verdict,
    state::ClusterState,
};

use self::{
    crashes::Crash,
    owners::Subject,
    report::{Cause, Why},
};
use crate::{
    chart_values::ChartValues,
    connect::Connection,
    kinds::{self, kind_of, name_of},
    output::{self, Format, Report},
    snapshot::Snapshot,
    warnings::Warnings,
};

/// How much of a crashed container's log is searched.
const LOG_LINES: i64 = 200;
const STUCK_ROLLOUT: &str = "the rollout waits for it, while the old pods keep what they hold; set \
                             maxSurge: 0 with maxUnavailable: 1 to end an old pod first";

pub async fn run(
    connection: &Connection,
    argument: &str,
    format: Option<Format>,
) -> Result<ExitCode> {
    let subject = Subject::parse(argument)?;
    let client = connection.client().await?;
    let why = if subject.is_pod() {
        let pod = Api::<core::Pod>::default_namespaced(client.clone())
            .get(&subject.name)
            .await?;
        investigate(
            &client,
            Snapshot::take(&client).await?,
            pod,
            &Warnings::in_namespace(&client).await?,
        )
        .await?
    } else {
        investigate_owner(&client, &subject)
            .await?
            .of_owner(subject.to_string())
    };
    output::write(&why.render(format)?)?;
    Ok(output::exit_status(!why.waiting))
}

/// Explains the first of an owner's pods that is in trouble, or why it cannot create one.
async fn investigate_owner(client: &Client, owner: &Subject) -> Result<Why> {
    let namespace = client.default_namespace();
    let objects = kinds::list_workloads(client, Some(namespace)).await?;
    let family = owner.family(&objects);
    ensure!(
        !family.is_empty(),
        "found no {owner}, and no pod of it, in the namespace {namespace}"
    );

    let warnings = Warnings::in_namespace(client).await?;
    let mut pods: Vec<core::Pod> = Vec::new();
    for pod in family.iter().filter(|member| kind_of(member) == "Pod") {
        pods.push(serde_json::from_value((*pod).clone())?);
    }
    let is_in_trouble = |pod: &&core::Pod| match phase(pod) {
        "Running" => Crash::find(pod).is_some(),
        phase => phase == "Pending",
    };
    let is_bound = |pod: &&core::Pod| {
        pod.spec
            .as_ref()
            .is_some_and(|spec| spec.node_name.is_some())
    };
    if let Some(pod) = pods.iter().filter(is_in_trouble).min_by_key(is_bound) {
        let why = investigate(
            client,
            Snapshot::take(client).await?,
            pod.clone(),
            &warnings,
        )
        .await?;
        let holds_up_rollout =
            !is_bound(&pod) && owners::has_running_pods_of_another_revision(pod, &pods);
        return Ok(if holds_up_rollout {
            why.and(STUCK_ROLLOUT)
        } else {
            why
        });
    }

    let no_pod = ObjectKey::new(namespace, "");
    if let Some(workload) = family.iter().find(|member| owners::lacks_pods(member)) {
        let own = warnings.about(workload["metadata"]["uid"].as_str().unwrap_or_default());
        let latest = own.max_by_key(|event| &event.last_timestamp);
        let cause = latest.and_then(cause_of).unwrap_or_else(|| {
            Cause::new(
                "Starting",
                format!(
                    "{} {} has yet to create all its pods",
                    kind_of(workload),
                    name_of(workload)
                ),
            )
        });
        return Ok(Why::waiting(&no_pod, cause, Vec::new()));
    }
    let snapshot = Snapshot::take(client).await?;
    let has_troubles = |pod: &&core::Pod| !findings::troubles(&snapshot, pod, &warnings).is_empty();
    let running = || pods.iter().filter(|pod| phase(pod) == "Running");
    match running()
        .chain(&pods)
        .find(has_troubles)
        .or(running().next())
        .or(pods.first())
    {
        Some(pod) => investigate(client, snapshot, pod.clone(), &warnings).await,
        None => Ok(Why::not_waiting(&no_pod, "Idle")),
    }
}

fn phase(pod: &core::Pod) -> &str {
    let status = pod.status.as_ref();
    status
        .and_then(|status| status.phase.as_deref())
        .unwrap_or_default()
}

async fn investigate(
    client: &Client,
    mut snapshot: Snapshot,
    object: core::Pod,
    warnings: &Warnings,
) -> Result<Why> {
    snapshot.detect_capacity_gate(client).await;
    snapshot.read_recent_sizes(client).await?;
    snapshot.state.apply(&object);
    let key = ObjectKey::of(&object);
    let values = ChartValues::installed(client).await?;
    let is_unbound = snapshot.complete && snapshot.state.unbound_pod(&key).is_some();
    let verdict = is_unbound
        .then(|| values.verdicts(&snapshot.state).remove(&key))
        .flatten();
    let troubles = findings::troubles(&snapshot, &object, warnings);
    let mut why = match Crash::find(&object).zip(snapshot.state.pods().get(&key)) {
        Some((crash, pod)) => {
            let log = read_log(client, &object, crash.container).await;
            let cause = crash.cause(gpu_memory(&snapshot.state, &key, pod), &troubles, &log);
            Why::waiting(&key, cause, Vec::new())
        }
        None => explain_wait(&snapshot, &object, (verdict.as_ref(), &values), warnings),
    };
    why.findings = [
        troubles,
        findings::remarks(&snapshot.state, &key, Timestamp::now()),
    ]
    .concat();
    why.placement = verdict::placement(&snapshot.state, &key, verdict.as_ref());
    Ok(match jobs::remark(&snapshot, &object) {
        Some(remark) => why.and(&remark),
        None => why,
    })
}

fn explain_wait(
    snapshot: &Snapshot,
    object: &core::Pod,
    (verdict, values): (Option<&Verdict>, &ChartValues),
    warnings: &Warnings,
) -> Why {
    let state = &snapshot.state;
    let key = ObjectKey::of(object);
    let Some(pod) = state.pods().get(&key) else {
        return Why::not_waiting(&key, phase(object));
    };
    if phase(object) != "Pending" {
        return Why::not_waiting(&key, phase(object));
    }
    let replicas = values.translation.replicas;
    let untranslated =
        before_claims::untranslated(snapshot, object, replicas).filter(|_| snapshot.complete);
    if let Some(cause) = untranslated {
        return Why::waiting(&key, cause, Vec::new());
    }

    let mut gpus = Vec::new();
    if snapshot.complete {
        gpus = gpus::for_pod(state, &key);
        if let Some(cause) =
            verdict.and_then(|verdict| verdict::cause(state, &key, verdict, values))
        {
            return Why::waiting(&key, cause, gpus);
        }
        if let Some(cause) = missing_claim(state, &key, pod) {
            return Why::waiting(&key, cause, Vec::new());
        }
    }
    if let Some(OtherScheduler { message, remedy }) = OtherScheduler::of(state, &key, pod) {
        let mut cause = Cause::new(OtherScheduler::REASON, message).with_remedy(remedy);
        if let Some(said) = unschedulable_condition(object) {
            cause = cause.and(&format!("it says: {}", said.message));
        }
        return Why::waiting(&key, cause, gpus);
    }
    if let Some(cause) = refused_claim(state, &key, pod) {
        return Why::waiting(&key, cause, Vec::new());
    }

    // Without a complete snapshot GPUs may still be the obstacle, and then the controller's Event
    // says more than the scheduler's condition.
    let reported = match unschedulable_condition(object) {
        Some(cause) if snapshot.complete => Some(cause),
        condition => latest_warning(object, warnings).or(condition),
    };
    let cause =
        reported.unwrap_or_else(|| Cause::new("Starting", "nothing is known to be in its way"));
    Why::waiting(&key, cause, gpus)
}

/// Returns nothing if the user is not allowed to read logs.
async fn read_log(client: &Client, pod: &core::Pod, container: &str) -> String {
    let params = LogParams {
        container: Some(container.into()),
        tail_lines: Some(LOG_LINES),
        ..LogParams::default()
    };
    let pods = Api::<core::Pod>::default_namespaced(client.clone());
    pods.logs(&pod.name_any(), &params)
        .await
        .unwrap_or_default()
}

/// The memory that a pod has on each of its GPUs, or `None` if it has no GPU of ours.
fn gpu_memory(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Option<String> {
    let devices = state
        .existing_claims(key, pod)
        .flat_map(|claim| claim.allocated_devices());
    let sizes: Vec<String> = devices
        .map(|device| match device.used.whole {
            0 => device.used.amounts.memory().to_string(),
            _ => "a whole GPU".into(),
        })
        .collect();
    (!sizes.is_empty()).then(|| sizes.join(" and "))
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
fn latest_warning(pod: &core::Pod, warnings: &Warnings) -> Option<Cause> {
    let is_bound = pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.node_name.is_some());
    let latest = warnings
        .about(pod.metadata.uid.as_deref()?)
        .max_by_key(|event| {
            let is_ours = event.reporting_component.as_deref() == Some("tranche-controller");
            (is_ours && !is_bound, event.last_timestamp.clone())
        });
    latest.and_then(cause_of)
}

fn cause_of(event: &core::Event) -> Option<Cause> {
    Some(Cause::new(event.reason.as_ref()?, event.message.as_ref()?))
}
