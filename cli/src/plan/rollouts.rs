//! This file works out whether a manifest starts a rolling update, and how many old pods that keeps.

use serde_json::Value;
use tranche_api::quantity::Quantity;

use crate::kinds::{kind_of, pod_template};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// `reason` is why the new pod waits while the old ones are there.
pub fn stuck(reason: &str) -> String {
    format!(
        "the rollout would wait for good, because the old pods stay until a new one is ready, and \
         both do not fit ({reason}); set maxSurge: 0 with maxUnavailable: 1, or a Deployment's \
         strategy to Recreate"
    )
}

/// How many pods have to stay available while `manifest` replaces `live`. For a DaemonSet, that is
/// for each node.
pub fn min_available(manifest: &Value, live: &Value, replicas: u64) -> u64 {
    let (strategy, default_unavailable) = match kind_of(manifest) {
        "Deployment" => (&manifest["spec"]["strategy"], replicas / 4),
        "DaemonSet" => (&manifest["spec"]["updateStrategy"], 1),
        _ => return 0,
    };
    let is_rolling = strategy["type"]
        .as_str()
        .is_none_or(|name| name == "RollingUpdate");
    if !is_rolling || !changes_template(manifest, live) {
        return 0;
    }
    let settings = &strategy["rollingUpdate"];
    let has_no_surge = settings["maxSurge"] == 0 || settings["maxSurge"] == "0%";
    let percent = settings["maxUnavailable"]
        .as_str()
        .and_then(|text| text.strip_suffix('%')?.parse::<u64>().ok());
    let unavailable = match percent {
        Some(percent) if kind_of(manifest) == "DaemonSet" => percent.min(1),
        Some(percent) => replicas.saturating_mul(percent) / 100,
        None => settings["maxUnavailable"]
            .as_u64()
            .unwrap_or(default_unavailable),
    };
    replicas.saturating_sub(unavailable.max(has_no_surge.into()))
}

/// The stored template has defaults filled in, so only kubectl's record shows a removed field.
fn changes_template(manifest: &Value, live: &Value) -> bool {
    let recorded = live["metadata"]["annotations"][LAST_APPLIED].as_str();
    match recorded.and_then(|text| serde_json::from_str::<Value>(text).ok()) {
        Some(applied) => {
            let (new, old) = (pod_template(manifest), pod_template(&applied));
            !is_part_of(new, old) || !is_part_of(old, new)
        }
        None => !is_part_of(pod_template(manifest), pod_template(live)),
    }
}

fn is_part_of(written: &Value, stored: &Value) -> bool {
    let quantity = |value: &Value| value.to_string().trim_matches('"').parse::<Quantity>().ok();
    match written {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(name, value)| match name.as_str() {
            // Translation stores a fraction under another name.
            "nvidia.com/gpu" if stored[name].is_null() => {
                let milli =
                    quantity(&stored["tranche.dev/gpu-milli"]).and_then(Quantity::as_integer);
                milli == quantity(value).map(Quantity::milli)
            }
            _ => is_part_of(value, &stored[name]),
        }),
        Value::Array(items) => {
            let stored = crate::kinds::items(stored);
            items.len() == stored.len()
                && items
                    .iter()
                    .zip(stored)
                    .all(|(item, stored)| is_part_of(item, stored))
        }
        // The API server leaves out what is empty, and rewrites quantities.
        _ if stored.is_null() => *written == false || *written == "" || *written == 0,
        _ => {
            written == stored
                || quantity(written).is_some_and(|amount| Some(amount) == quantity(stored))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn old_pods_stay_only_for_a_changed_template_and_as_the_strategy_says() {
        let deployment = |container: Value, strategy: &Value| {
            let template = json!({"spec": {"containers": [container]}});
            json!({"kind": "Deployment", "spec": {"strategy": strategy, "template": template}})
        };
        let stored =
            json!({"image": "a", "cpu": "500m", "tranche.dev/gpu-milli": "250", "default": 1});
        let live = deployment(stored, &Value::Null);
        let same = json!({"image": "a", "cpu": 0.5, "nvidia.com/gpu": 0.25, "tty": false});
        assert_eq!(min_available(&deployment(same, &Value::Null), &live, 1), 0);
        for (strategy, replicas, expected) in [
            (json!({}), 3, 3),
            (json!({}), 4, 3),
            (json!({"type": "Recreate"}), 3, 0),
            (json!({"rollingUpdate": {"maxSurge": 0}}), 1, 0),
            (json!({"rollingUpdate": {"maxUnavailable": 0}}), 8, 8),
            (json!({"rollingUpdate": {"maxUnavailable": "50%"}}), 5, 3),
        ] {
            let changed = deployment(json!({"image": "b"}), &strategy);
            assert_eq!(
                min_available(&changed, &live, replicas),
                expected,
                "{strategy}"
            );
        }
    }
}
