//! This file checks and rewrites the pod template of a workload, such as a Deployment.
//!
//! The API server rejects a fraction of `nvidia.com/gpu` in a template, so it becomes a whole
//! number of `tranche.dev/gpu-milli`. The pods get their claims later, when they are created.

use serde_json::Value;
use tranche_api::names::{GPU_MILLI, NVIDIA_GPU};

use super::{
    decide::{PodContext, decide},
    options::TranslationOptions,
    read::{ResourceLimits, WrittenPod, read_limits},
};
use crate::model::json::{ContainerPath, containers, items, remove_resource, set};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// How a `gpu-milli` ends that replaces a fraction from Helm. It leaves the value as it is.
const HELM_SUFFIX: &str = "e0";

/// On an update, `old` is the stored object. `field_manager` names the program that writes.
///
/// Returns the warnings of the workload's pods, which would otherwise reach only its controller.
pub fn translate_workload(
    workload: &mut Value,
    old: Option<&Value>,
    field_manager: &str,
    options: TranslationOptions,
) -> Result<Vec<String>, String> {
    let is_helms_patch = is_helms_patch(workload, field_manager);
    let mut template = pod_template(workload).clone();
    for (path, container) in containers(pod_template(workload)) {
        let is_dropped_by_helm = is_helms_patch && has_milli_for_helm(container);
        if old.is_some_and(|old| {
            is_dropped_by_helm || has_leftover_milli(workload, old, path, container)
        }) {
            remove_resource(path.get_mut(&mut template), GPU_MILLI);
        }
    }
    // An unchanged template is not checked, so that any stored workload can be scaled and deleted.
    let is_unchanged = old.is_some_and(|old| *pod_template(old) == template);
    let warnings = if is_unchanged {
        Vec::new()
    } else {
        // The namespace's LimitRanges apply to each pod when it is created.
        decide(
            &WrittenPod::read(&template)?,
            options,
            &PodContext::default(),
        )?
        .warnings
    };
    // A new spelling alone would replace the pods of a StatefulSet or a DaemonSet.
    let [plain, marked] =
        ["", HELM_SUFFIX].map(|suffix| without_fractions(template.clone(), suffix));
    let (usual, other) = if is_helms_patch {
        (marked, plain)
    } else {
        (plain, marked)
    };
    let template = if old.is_some_and(|old| *pod_template(old) == other) {
        other
    } else {
        usual
    };
    if let Some(target) = workload.pointer_mut(template_pointer(workload)) {
        *target = template;
    }
    Ok(warnings)
}

/// The JSON pointer to a workload's pod template.
pub fn template_pointer(workload: &Value) -> &'static str {
    if workload["spec"]["jobTemplate"].is_object() {
        "/spec/jobTemplate/spec/template"
    } else {
        "/spec/template"
    }
}

fn pod_template(workload: &Value) -> &Value {
    workload
        .pointer(template_pointer(workload))
        .unwrap_or(&Value::Null)
}

fn find_container<'a>(workload: &'a Value, name: &Value) -> Option<&'a Value> {
    let mut all = containers(pod_template(workload))
        .into_iter()
        .map(|(_, container)| container);
    all.find(|container| container["name"] == *name)
}

/// Invalid limits count as none here. They are reported when the template is checked.
fn valid_limits(container: &Value) -> ResourceLimits {
    read_limits(container).unwrap_or_default()
}

fn without_fractions(mut template: Value, suffix: &str) -> Value {
    let paths: Vec<_> = containers(&template)
        .into_iter()
        .map(|(path, _)| path)
        .collect();
    for path in paths {
        let container = path.get_mut(&mut template);
        if let Some(amount) = valid_limits(container).get(NVIDIA_GPU)
            && amount.as_integer().is_none()
        {
            remove_resource(container, NVIDIA_GPU);
            let milli = format!("{}{suffix}", amount.milli());
            set(
                &mut container["resources"]["limits"],
                GPU_MILLI,
                milli.into(),
            );
        }
    }
    template
}

/// Helm's client-side apply leaves no record in the object. But as long as the chart has a fraction,
/// each of its patches sends that again, because the stored object lacks it.
fn is_helms_patch(workload: &Value, field_manager: &str) -> bool {
    let mut entries = items(&workload["metadata"]["managedFields"]).iter();
    (field_manager == "helm" || field_manager.starts_with("terraform-provider-helm"))
        && !entries.any(|entry| entry["manager"] == field_manager && entry["operation"] == "Apply")
}

/// Kubernetes keeps an amount's spelling. If the chart itself comes to have `gpu-milli`, Helm sees a
/// difference even for the same amount, and so overwrites ours.
fn has_milli_for_helm(container: &Value) -> bool {
    let milli = container["resources"]["limits"][GPU_MILLI].as_str();
    milli.is_some_and(|text| text.ends_with(HELM_SUFFIX))
}

/// Whether the container's `gpu-milli` is one that we wrote for a limit which the user has since
/// changed or removed. `kubectl apply` does not know about our field, and so leaves it behind.
fn has_leftover_milli(
    workload: &Value,
    old: &Value,
    path: ContainerPath,
    container: &Value,
) -> bool {
    let name = &container["name"];
    let limits = valid_limits(container);
    let old_limits = find_container(old, name)
        .map(valid_limits)
        .unwrap_or_default();
    let is_carried_over =
        limits.contains_key(GPU_MILLI) && limits.get(GPU_MILLI) == old_limits.get(GPU_MILLI);
    if !is_carried_over || was_applied(workload, path, name, GPU_MILLI) {
        return false;
    }
    let has_new_limit = limits
        .keys()
        .any(|resource| !old_limits.contains_key(resource));
    has_new_limit
        || (was_applied(old, path, name, NVIDIA_GPU)
            && !was_applied(workload, path, name, NVIDIA_GPU))
}

/// Whether the user's last applied manifest has this resource in the container `name`. Both kinds
/// of apply record the manifest before we rewrite it.
fn was_applied(workload: &Value, path: ContainerPath, name: &Value, resource: &str) -> bool {
    let metadata = &workload["metadata"];
    if let Some(text) = metadata["annotations"][LAST_APPLIED].as_str()
        && let Ok(applied) = serde_json::from_str::<Value>(text)
    {
        let container = find_container(&applied, name).unwrap_or(&Value::Null);
        return has_resource(&container["resources"], "", resource);
    }
    // Server-side apply records field names with the prefix `f:`, and list items by their key.
    let pointer = format!("{}/spec/{}", template_pointer(workload), path.list).replace('/', "/f:");
    let item_key = format!("k:{{\"name\":{name}}}");
    items(&metadata["managedFields"])
        .iter()
        .filter(|entry| entry["operation"] == "Apply")
        .filter_map(|entry| entry["fieldsV1"].pointer(&pointer))
        .any(|list| has_resource(&list[&item_key]["f:resources"], "f:", resource))
}

fn has_resource(resources: &Value, prefix: &str, resource: &str) -> bool {
    ["limits", "requests"].iter().any(|list| {
        let amounts = &resources[format!("{prefix}{list}")];
        !amounts[format!("{prefix}{resource}")].is_null()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::names::CAPACITY_GATE;

    use super::*;

    fn workload(limits: &Value) -> Value {
        let container = json!({"name": "a", "resources": {"limits": limits}});
        json!({"spec": {"template": {"spec": {"containers": [container]}}}})
    }

    /// The workload that is stored after an update of its limits.
    fn update(old: &Value, new: &Value, options: TranslationOptions) -> Result<Value, String> {
        let mut updated = workload(new);
        translate_workload(&mut updated, Some(&workload(old)), "kubectl", options)?;
        Ok(updated)
    }

    #[test]
    fn the_users_new_limit_replaces_the_one_that_we_wrote() {
        let stored = json!({GPU_MILLI: "500"});
        for (applied, expected) in [
            ("500m", json!({GPU_MILLI: "500"})),
            ("250m", json!({GPU_MILLI: "250"})),
            ("1", json!({NVIDIA_GPU: "1"})),
        ] {
            let merged = json!({GPU_MILLI: "500", NVIDIA_GPU: applied});
            assert_eq!(
                update(&stored, &merged, TranslationOptions::default()),
                Ok(workload(&expected))
            );
        }
        let both_by_the_user = json!({GPU_MILLI: "250", NVIDIA_GPU: "500m"});
        assert!(update(&stored, &both_by_the_user, TranslationOptions::default()).is_err());
    }

    #[test]
    fn the_same_fraction_keeps_its_stored_spelling_whoever_writes() {
        for (stored, manager) in [("500", "helm"), ("500e0", "helm"), ("500e0", "kubectl")] {
            let old = workload(&json!({GPU_MILLI: stored}));
            let mut new = workload(&json!({GPU_MILLI: stored, NVIDIA_GPU: "500m"}));
            translate_workload(&mut new, Some(&old), manager, TranslationOptions::default())
                .unwrap();
            assert_eq!(new, old);
        }
    }

    #[test]
    fn an_invalid_template_that_is_already_stored_does_not_block_updates() {
        let invalid = json!({NVIDIA_GPU: "99", "nvidia.com/gpumem": "3000"});
        assert_eq!(
            update(&invalid, &invalid, TranslationOptions::default()),
            Ok(workload(&invalid))
        );
    }

    #[test]
    fn without_consumable_capacity_a_new_share_is_refused_and_a_stored_one_is_left_alone() {
        let gate_off = TranslationOptions {
            consumable_capacity: false,
            ..TranslationOptions::default()
        };
        let half = json!({GPU_MILLI: "500"});
        let error = translate_workload(&mut workload(&half), None, "", gate_off).unwrap_err();
        assert!(error.contains(CAPACITY_GATE), "{error}");
        assert_eq!(update(&half, &half, gate_off), Ok(workload(&half)));
    }
}
