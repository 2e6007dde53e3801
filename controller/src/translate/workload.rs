//! The API rejects a fraction in a pod template, so it becomes `tranche.dev/gpu-milli`. Pods are
//! translated later.

use serde_json::Value;
use tranche_api::names::{GPU_MILLI, NVIDIA_GPU};

use super::{Settings, TimesliceClaims, containers, remove_line, set, syntax, translation};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub fn template_pointer(workload: &Value) -> &'static str {
    if workload["spec"]["jobTemplate"].is_object() {
        "/spec/jobTemplate/spec/template"
    } else {
        "/spec/template"
    }
}

fn template(workload: &Value) -> &Value {
    workload
        .pointer(template_pointer(workload))
        .unwrap_or(&Value::Null)
}

fn container<'a>(workload: &'a Value, name: &Value) -> Option<&'a Value> {
    containers(template(workload))
        .map(|(_, container)| container)
        .find(|container| container["name"] == *name)
}

/// Whether the manifest that was last applied has this line, which `apply` records before we
/// rewrite it.
fn declares(workload: &Value, list: &str, name: &Value, line: &str) -> bool {
    let metadata = &workload["metadata"];
    let has = |resources: &Value, prefix: &str| {
        ["limits", "requests"]
            .iter()
            .any(|kind| !resources[format!("{prefix}{kind}")][format!("{prefix}{line}")].is_null())
    };
    if let Some(applied) = metadata["annotations"][LAST_APPLIED]
        .as_str()
        .and_then(|text| serde_json::from_str::<Value>(text).ok())
    {
        return container(&applied, name).is_some_and(|container| has(&container["resources"], ""));
    }
    let path = format!("{}/spec/{list}", template_pointer(workload)).replace('/', "/f:");
    let applies = metadata["managedFields"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|entry| entry["operation"] == "Apply");
    applies
        .filter_map(|entry| entry["fieldsV1"].pointer(&path))
        .any(|set| has(&set[format!("k:{{\"name\":{name}}}")]["f:resources"], "f:"))
}

/// `old` is the stored object, on an update.
pub fn translate_workload(
    workload: &mut Value,
    old: Option<&Value>,
    settings: Settings,
) -> Result<(), String> {
    translate_workload_under(workload, old, settings, TimesliceClaims::Allowed).map(drop)
}

/// Returns the warnings of its pods, which would otherwise reach only the workload's controller.
pub(crate) fn translate_workload_under(
    workload: &mut Value,
    old: Option<&Value>,
    settings: Settings,
    policy: TimesliceClaims,
) -> Result<Vec<String>, String> {
    let mut rewritten = template(workload).clone();
    for ((list, at), current) in containers(template(workload)) {
        let (Ok(lines), name) = (syntax::lines(current), &current["name"]) else {
            continue;
        };
        let target = &mut rewritten["spec"][list][at];
        // `apply` does not know the line that we wrote, and so leaves it behind when the user's own
        // line changes.
        if let Some((old, Ok(before))) =
            old.and_then(|old| Some((old, syntax::lines(container(old, name)?))))
            && lines
                .get(GPU_MILLI)
                .is_some_and(|milli| before.get(GPU_MILLI) == Some(milli))
            && !declares(workload, list, name, GPU_MILLI)
        {
            let replaced = lines.keys().any(|line| !before.contains_key(line));
            if replaced
                || (declares(old, list, name, NVIDIA_GPU)
                    && !declares(workload, list, name, NVIDIA_GPU))
            {
                remove_line(target, GPU_MILLI);
            }
        }
    }
    // What was stored before Tranche came can still be scaled and deleted.
    let has_changed = old.is_none_or(|old| *template(old) != rewritten);
    let warnings = if has_changed {
        translation(&rewritten, settings, policy)?.warnings
    } else {
        Vec::new()
    };
    for ((list, at), current) in containers(&rewritten.clone()) {
        let fraction = syntax::lines(current)
            .ok()
            .and_then(|lines| lines.get(NVIDIA_GPU).copied());
        if let Some(fraction) = fraction.filter(|amount| amount.as_integer().is_none()) {
            let target = &mut rewritten["spec"][list][at];
            remove_line(target, NVIDIA_GPU);
            set(
                &mut target["resources"]["limits"],
                GPU_MILLI,
                fraction.milli().to_string().into(),
            );
        }
    }
    let pointer = template_pointer(workload);
    workload
        .pointer_mut(pointer)
        .into_iter()
        .for_each(|template| *template = rewritten.clone());
    Ok(warnings)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn update(old: Value, new: Value) -> Result<Value, String> {
        let workload = |limits| json!({"spec": {"template": {"spec": {"containers": [{"name": "a", "resources": {"limits": limits}}]}}}});
        let mut new = workload(new);
        translate_workload(
            &mut new,
            Some(&workload(old)),
            Settings {
                replicas: 0,
                max_devices: 8,
            },
        )?;
        Ok(template(&new)["spec"]["containers"][0]["resources"]["limits"].clone())
    }

    #[test]
    fn the_users_new_line_replaces_the_one_that_we_wrote() {
        let stored = json!({GPU_MILLI: "500"});
        assert_eq!(
            update(
                stored.clone(),
                json!({GPU_MILLI: "500", NVIDIA_GPU: "500m"})
            ),
            Ok(stored.clone())
        );
        assert_eq!(
            update(
                stored.clone(),
                json!({GPU_MILLI: "500", NVIDIA_GPU: "250m"})
            ),
            Ok(json!({GPU_MILLI: "250"}))
        );
        assert_eq!(
            update(stored.clone(), json!({GPU_MILLI: "500", NVIDIA_GPU: "1"})),
            Ok(json!({NVIDIA_GPU: "1"}))
        );
        assert!(update(stored, json!({GPU_MILLI: "250", NVIDIA_GPU: "500m"})).is_err());
    }

    #[test]
    fn an_invalid_template_that_is_already_stored_does_not_block_updates() {
        let invalid = json!({NVIDIA_GPU: "99", "nvidia.com/gpumem": "3000"});
        assert_eq!(update(invalid.clone(), invalid.clone()), Ok(invalid));
    }
}
