//! This file makes the copies of a pod that admission policies are asked about. Validation comes
//! after translation, so a rule about `nvidia.com/gpu` would otherwise never see that limit.

use serde_json::Value;
use tranche_api::quantity::Quantity;

use super::read::read_limits;
use crate::model::{
    json::{containers, remove_resource, set_resource},
    quota_usage::{with_fraction_as_gpus, with_implied_gpu},
};

/// A fraction is rounded up, because the API server would refuse it before any policy is asked.
pub fn as_written(pod: &Value) -> Value {
    let mut copy = as_new_pod(pod);
    for (path, container) in containers(pod) {
        for (name, amount) in
            with_fraction_as_gpus(with_implied_gpu(read_limits(container).unwrap_or_default()))
        {
            let whole = amount.round_up(Quantity::ZERO, Quantity::whole(1));
            set_resource(path.get_mut(&mut copy), &name, whole);
        }
    }
    copy
}

pub fn without_gpu_limits(pod: &Value) -> Value {
    let mut copy = as_new_pod(pod);
    for (path, container) in containers(pod) {
        for name in read_limits(container).unwrap_or_default().keys() {
            remove_resource(path.get_mut(&mut copy), name);
        }
    }
    copy
}

fn as_new_pod(pod: &Value) -> Value {
    let mut copy = pod.clone();
    if let Some(metadata) = copy.get_mut("metadata").and_then(Value::as_object_mut) {
        for field in [
            "uid",
            "resourceVersion",
            "creationTimestamp",
            "managedFields",
        ] {
            metadata.remove(field);
        }
        // A refusal can quote the name, and those of the two copies are compared.
        if metadata.get("name").is_none_or(|name| name == "")
            && let Some(prefix) = metadata.get("generateName").and_then(Value::as_str)
        {
            let name = format!("{}xxxxx", &prefix[..prefix.floor_char_boundary(58)]);
            metadata.insert("name".into(), name.into());
        }
        // Some clusters allow this only to those who may change the owner.
        let owners = metadata
            .get_mut("ownerReferences")
            .and_then(Value::as_array_mut);
        for owner in owners
            .into_iter()
            .flatten()
            .filter_map(Value::as_object_mut)
        {
            owner.remove("blockOwnerDeletion");
        }
    }
    copy
}
