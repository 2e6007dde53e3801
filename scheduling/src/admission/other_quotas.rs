//! This file foresees that one of Kubernetes' own quotas will refuse a pod.
//!
//! Kubernetes checks those after all webhooks. A ReplicaSet then tries again and again under new
//! names, and each try would take a part of the GPU quota for a pod that never exists.

use k8s_openapi::api::core::v1 as core;
use tranche_api::quantity::Quantity;

use crate::model::{
    Scopes, parse_quantity,
    quota_usage::{PodScopes, ResourceAmounts, format_amount, pod_total},
};

/// Returns Kubernetes' own words for the refusal.
pub fn refusal_by_quota(
    quota: &core::ResourceQuota,
    pod: &core::PodSpec,
    scopes: &PodScopes,
) -> Option<String> {
    let name = quota.metadata.name.as_deref().unwrap_or_default();
    let status = quota.status.as_ref()?;
    if !Scopes::read(quota.spec.as_ref()?).cover(scopes) {
        return None;
    }
    status.hard.iter().flatten().find_map(|(key, hard)| {
        let Some(requested) = requested(pod, key)? else {
            return Some(format!("failed quota: {name}: must specify {key} for each container"));
        };
        let used = status.used.as_ref()?.get(key)?;
        (requested > Quantity::ZERO && parse_quantity(used).plus(requested) > parse_quantity(hard)).then(|| {
            format!(
                "exceeded quota: {name}, requested: {key}={}, used: {key}={}, limited: {key}={}",
                format_amount(requested),
                used.0,
                hard.0
            )
        })
    })
}

/// The least that the pod counts for under a key, if that is known. The inner `None` is for a pod
/// that has to name an amount and does not.
fn requested(pod: &core::PodSpec, key: &str) -> Option<Option<Quantity>> {
    if matches!(key, "pods" | "count/pods") {
        return Some(Some(Quantity::whole(1)));
    }
    let resource = key
        .trim_start_matches("requests.")
        .trim_start_matches("limits.");
    if !matches!(resource, "cpu" | "memory") || pod.resources.is_some() {
        return None;
    }
    let amount_of = |container: &core::Container| {
        let resources = container.resources.as_ref()?;
        let list = if key.starts_with("limits.") {
            &resources.limits
        } else {
            &resources.requests
        };
        list.as_ref()?.get(resource).map(parse_quantity)
    };
    let mut containers = pod
        .containers
        .iter()
        .chain(pod.init_containers.iter().flatten());
    let amounts_of = |container: &core::Container| -> ResourceAmounts {
        amount_of(container)
            .map(|amount| (resource.into(), amount))
            .into_iter()
            .collect()
    };
    let is_named = containers.all(|container| amount_of(container).is_some());
    Some(
        pod_total(pod, amounts_of)
            .remove(resource)
            .filter(|_| is_named),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::state::fixtures::parse;

    #[test]
    fn a_pod_is_refused_where_kubernetes_would_refuse_it() {
        let container = json!({"name": "a", "resources": {"requests": {"cpu": "500m"}}});
        let pod = parse(json!({"containers": [container, container]}));
        for (key, used, scopes, expected) in [
            ("cpu", "1", json!([]), None),
            (
                "requests.cpu",
                "1500m",
                json!([]),
                Some("requested: requests.cpu=1, used: requests.cpu=1500m"),
            ),
            ("requests.cpu", "1500m", json!(["Terminating"]), None),
            (
                "limits.cpu",
                "0",
                json!([]),
                Some("must specify limits.cpu"),
            ),
            ("pods", "2", json!([]), Some("limited: pods=2")),
            ("services", "2", json!([]), None),
        ] {
            let quota = parse(
                json!({"spec": {"scopes": scopes}, "status": {"hard": {key: "2"}, "used": {key: used}}}),
            );
            let refusal = refusal_by_quota(&quota, &pod, &PodScopes::default());
            assert_eq!(refusal.is_some(), expected.is_some(), "{key}: {refusal:?}");
            assert!(
                refusal
                    .unwrap_or_default()
                    .contains(expected.unwrap_or_default()),
                "{key}"
            );
        }
    }
}
