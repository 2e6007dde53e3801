//! What the driver tells the API: Events, and each claim's device status.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Event, resource::v1::ResourceClaim};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use tranche_api::{
    config::API_VERSION,
    event::EventSpec,
    names::{DRIVER, NO_ROOM_REASON, READY_CONDITION},
};

use crate::{
    config::WatchdogMode,
    grant,
    keeper::protocol::Running,
    ledger::{Access, Entry, Grant, NoRoom},
    mps::Protocol,
    prepare::API_TIMEOUT,
};

const COMPONENT: &str = "tranche-driver";

/// Logs it, and sends it in the background with a few retries.
pub fn event(client: &Client, notice: EventSpec) {
    tracing::warn!(reason = notice.reason, "{}", notice.message);
    let api = Api::<Event>::namespaced(client.clone(), notice.namespace());
    tokio::spawn(async move {
        let event = notice.to_event(COMPONENT, Timestamp::now());
        for pause in [2, 10, 60, 0] {
            match api.create(&PostParams::default(), &event).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => {
                    let again = Patch::Merge(json!({"lastTimestamp": event.last_timestamp}));
                    return drop(
                        api.patch(&notice.name(), &PatchParams::default(), &again)
                            .await,
                    );
                }
                Ok(_) => return,
                Err(_) => tokio::time::sleep(Duration::from_secs(pause)).await,
            }
        }
    });
}

/// How one GPU's limits are held at present.
#[derive(Clone, Debug, PartialEq)]
pub struct Means {
    pub watchdog: WatchdogMode,
    pub mps: Option<Running>,
    /// `None` until a container has started.
    pub cgroup: Option<Result<(), String>>,
    /// `None` until the claim's files are in place.
    pub shim: Option<Result<(), String>>,
}

fn limits(grant: &Grant, means: &Means) -> Value {
    let mps = means.mps.as_ref().filter(|_| grant.access == Access::Mps);
    let by_mps = mps.map(|running| {
        if running.protocol == Protocol::V3 {
            "mps-namespace"
        } else {
            "mps-environment"
        }
    });
    let by_cgroup = matches!(means.cgroup, Some(Ok(()))).then_some("cgroup");
    let by_shim = matches!(means.shim, Some(Ok(()))).then_some("shim");
    let by_watchdog = (means.watchdog == WatchdogMode::Enforce).then_some("watchdog");
    let (memory, sms, notes): (Vec<_>, Vec<_>, Vec<_>) = match grant.access.sharing() {
        None => (vec!["hardware"], vec!["hardware"], Vec::new()),
        Some(_) => (
            [by_shim, by_cgroup, by_mps, by_watchdog]
                .into_iter()
                .flatten()
                .collect(),
            by_mps
                .filter(|_| grant.booked.sm_percent > 0)
                .into_iter()
                .collect(),
            [&means.shim, &means.cgroup]
                .into_iter()
                .filter_map(|outcome| outcome.clone()?.err())
                .chain(mps.and_then(|running| running.fallback.clone()))
                .collect(),
        ),
    };
    json!({
        "apiVersion": API_VERSION,
        "kind": "GpuStatus",
        "access": grant.access,
        "memory": {"limit": grant.memory_limit().to_quantity(), "heldBy": memory},
        "smPercent": {"limit": grant.booked.sm_percent, "heldBy": sms},
        "notes": notes,
    })
}

fn device(node: &str, name: &str, share_id: Option<&String>, condition: Value) -> Value {
    let mut device =
        json!({"driver": DRIVER, "pool": node, "device": name, "conditions": [condition]});
    if let Some(id) = share_id {
        device["shareID"] = json!(id);
    }
    device
}

fn condition(ready: bool, reason: &str, message: &str, at: Timestamp) -> Value {
    let (status, at) = (
        if ready { "True" } else { "False" },
        at.strftime("%FT%TZ").to_string(),
    );
    json!({"type": READY_CONDITION, "status": status, "reason": reason, "message": message, "lastTransitionTime": at})
}

fn patch(metadata: Value, devices: Vec<Value>) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata, "status": {"devices": devices}})
}

pub fn prepared(entry: &Entry, node: &str, means: impl Fn(&Grant) -> Means) -> Value {
    let at = Timestamp::from_second(entry.prepared_at).unwrap_or_default();
    let status = |grant: &Grant| {
        let mut status = device(
            node,
            &grant.device,
            grant.share_id.as_ref(),
            condition(true, "Prepared", "", at),
        );
        status["data"] = limits(grant, &means(grant));
        status
    };
    let devices = entry
        .grants
        .iter()
        .filter(|grant| grant.access != Access::Admin)
        .map(status)
        .collect();
    patch(
        json!({"namespace": entry.namespace, "name": entry.name, "uid": entry.uid}),
        devices,
    )
}

/// Tells the controller which claim was the surplus one.
pub fn refusal(claim: &ResourceClaim, node: &str, full: &NoRoom) -> Value {
    let refused = condition(false, NO_ROOM_REASON, &full.to_string(), Timestamp::now());
    let results = grant::results(claim, node).filter(|result| result.device == full.device);
    let devices = results
        .map(|result| {
            device(
                node,
                &result.device,
                result.share_id.as_ref(),
                refused.clone(),
            )
        })
        .collect();
    let meta = &claim.metadata;
    patch(
        json!({"namespace": meta.namespace, "name": meta.name, "uid": meta.uid}),
        devices,
    )
}

/// A claim that has gone or changed hands is no error: there is nothing to say about it.
pub async fn write_status(client: &Client, patch: &Value) -> Result<()> {
    let field = |name: &str| patch["metadata"][name].as_str().unwrap_or_default();
    let api = Api::<ResourceClaim>::namespaced(client.clone(), field("namespace"));
    let (params, apply) = (PatchParams::apply(DRIVER).force(), Patch::Apply(patch));
    match tokio::time::timeout(
        API_TIMEOUT,
        api.patch_status(field("name"), &params, &apply),
    )
    .await?
    {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409 | 422) => {
            tracing::info!(
                claim = field("name"),
                "status not written: {}",
                status.message
            );
            Ok(())
        }
        result => result
            .map(drop)
            .with_context(|| format!("writing the status of claim {}", field("name"))),
    }
}
