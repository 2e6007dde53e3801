//! Builds the patches with which the driver fills `status.devices` of a claim. It does no I/O.

use jiff::Timestamp;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, json};
use tranche_api::{
    config::API_VERSION,
    names::{DRIVER, NO_ROOM_REASON, READY_CONDITION},
    usage::DeviceReport,
};

use super::{
    allocation,
    enforcer::EnforcementStatus,
    ledger::{NoRoom, PreparedClaim, PreparedDevice},
};

/// Says that the claim is ready, what holds each of its devices to its limits, and what it uses.
pub(crate) fn prepared(
    claim: &PreparedClaim,
    node: &str,
    report_on: impl Fn(&str) -> Option<DeviceReport>,
    enforcement_of: impl Fn(&PreparedDevice) -> Vec<EnforcementStatus>,
) -> Value {
    let prepared_at = Timestamp::from_second(claim.prepared_at).unwrap_or_default();
    let ready = ready_condition("True", "Prepared", "", prepared_at);
    let mut devices = Vec::new();
    for prepared in claim.booking() {
        let enforcement = if prepared.is_share() {
            enforcement_of(prepared)
        } else {
            vec![by_hardware()]
        };
        let mut status = device_status(node, &prepared.device, &prepared.share_id, &ready);
        status["data"] = limits(prepared, &enforcement);
        if let Some(DeviceReport { usage, gpu }) = report_on(&prepared.device) {
            status["data"]["usage"] = json!(usage);
            status["data"]["gpu"] = json!(gpu);
        }
        devices.push(status);
    }
    let metadata = json!({"namespace": claim.namespace, "name": claim.name, "uid": claim.uid});
    patch(metadata, devices)
}

/// Tells the controller that this claim is the surplus one on an overbooked GPU.
pub fn refusal(claim: &ResourceClaim, node: &str, no_room: &NoRoom) -> Value {
    let refused = ready_condition(
        "False",
        NO_ROOM_REASON,
        &no_room.to_string(),
        Timestamp::now(),
    );
    let devices = allocation::results(claim, node)
        .filter(|result| result.device == no_room.device)
        .map(|result| device_status(node, &result.device, &result.share_id, &refused))
        .collect();
    let meta = &claim.metadata;
    let metadata = json!({"namespace": meta.namespace, "name": meta.name, "uid": meta.uid});
    patch(metadata, devices)
}

/// A whole GPU or a MIG instance needs no enforcer.
fn by_hardware() -> EnforcementStatus {
    EnforcementStatus {
        holds_sms: Some("hardware"),
        ..EnforcementStatus::holding_memory("hardware")
    }
}

fn limits(prepared: &PreparedDevice, enforcement: &[EnforcementStatus]) -> Value {
    let memory: Vec<_> = enforcement
        .iter()
        .filter_map(|status| status.holds_memory)
        .collect();
    let sms: Vec<_> = enforcement
        .iter()
        .filter_map(|status| status.holds_sms)
        .collect();
    let notes: Vec<_> = enforcement
        .iter()
        .filter_map(|status| status.note.as_ref())
        .chain(&prepared.burst.notes)
        .collect();
    json!({
        "apiVersion": API_VERSION,
        "kind": "GpuStatus",
        "access": enforcement.iter().find_map(|status| status.access).unwrap_or(prepared.access),
        "memory": {
            "request": prepared.memory_request().to_quantity(),
            "limit": prepared.memory_limit().to_quantity(),
            "heldBy": memory,
        },
        "smPercent": {"request": prepared.booked.sm_percent, "limit": prepared.sm_limit(), "heldBy": sms},
        "notes": notes,
    })
}

fn device_status(node: &str, name: &str, share_id: &Option<String>, condition: &Value) -> Value {
    let mut status = json!({
        "driver": DRIVER,
        "pool": node,
        "device": name,
        "conditions": [condition],
    });
    if let Some(id) = share_id {
        status["shareID"] = json!(id);
    }
    status
}

fn ready_condition(status: &str, reason: &str, message: &str, since: Timestamp) -> Value {
    json!({
        "type": READY_CONDITION,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": since.strftime("%FT%TZ").to_string(),
    })
}

fn patch(metadata: Value, devices: Vec<Value>) -> Value {
    json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": metadata,
        "status": {"devices": devices},
    })
}
