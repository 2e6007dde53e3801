//! This file lets a pod's manifest be applied again. A pod's spec cannot change, so the lines that
//! translation has replaced must not come back.

use serde_json::Value;
use tranche_api::{names::NVIDIA_GPU, quantity::Quantity};

use super::{
    decide::NVIDIA_RUNTIME_CLASSES,
    read::{WrittenPod, read_limits},
    syntax::REPLACED_SCHEDULERS,
};
use crate::model::{
    CLAIM_PREFIX, FREE_GPU_TAINT,
    json::{about, items, name_of, push, remove_resource, set, set_resource},
    quota_usage::format_amount,
};

/// Gives an updated pod what translation has written into the stored one. Fails if a GPU limit
/// differs from the one that was translated.
pub fn keep_translation(pod: &mut Value, stored: &Value) -> Result<(), String> {
    let old = WrittenPod::read(stored)?;
    for container in old
        .containers
        .iter()
        .filter(|each| each.has_generated_claim())
    {
        if name_of(container.path.get(pod)) != container.name {
            continue;
        }
        let new = container.path.get_mut(pod);
        let recorded = old.recorded_limits.get(container.name);
        for (name, amount) in read_limits(new)? {
            let written = recorded
                .and_then(|limits| limits.get(&name))
                .copied()
                .unwrap_or(Quantity::ZERO);
            match container.limits.get(&name) {
                Some(left) if amount == *left => {}
                _ if amount != written => {
                    let (written, amount) = (format_amount(written), format_amount(amount));
                    let error = format!(
                        "{name} cannot change from {written} to {amount} in a pod that exists; delete the pod, and create it again"
                    );
                    return Err(about(container.name, &error));
                }
                Some(left) => set_resource(new, &name, *left),
                None => remove_resource(new, &name),
            }
        }
        let is_generated = |claim: &Value| name_of(claim).starts_with(CLAIM_PREFIX);
        let old_resources = &container.path.get(stored)["resources"];
        put_back(&mut new["resources"], old_resources, "claims", is_generated);
    }

    let (spec, old_spec) = (&mut pod["spec"], &stored["spec"]);
    let is_ours =
        |toleration: &Value| toleration["key"] == NVIDIA_GPU || toleration["key"] == FREE_GPU_TAINT;
    put_back(spec, old_spec, "tolerations", is_ours);
    let is_one_of = |value: &Value, names: &[&str]| names.iter().any(|name| value == name);
    if is_one_of(&spec["schedulerName"], &REPLACED_SCHEDULERS) {
        set(spec, "schedulerName", old_spec["schedulerName"].clone());
    }
    let was_dropped = old.runtime_class.is_none()
        && is_one_of(&spec["runtimeClassName"], &NVIDIA_RUNTIME_CLASSES);
    if let Some(fields) = spec.as_object_mut().filter(|_| was_dropped) {
        fields.remove("runtimeClassName");
    }
    Ok(())
}

/// `kubectl apply` replaces these lists as a whole.
fn put_back(new: &mut Value, old: &Value, list: &str, is_ours: impl Fn(&Value) -> bool) {
    for item in items(&old[list]).iter().filter(|item| is_ours(item)) {
        if !items(&new[list]).contains(item) {
            push(new, list, item.clone());
        }
    }
    // The order would otherwise count as a change.
    let (now, before) = (items(&new[list]), items(&old[list]));
    if !now.is_empty() && now.len() == before.len() && now.iter().all(|item| before.contains(item))
    {
        set(new, list, old[list].clone());
    }
}
