//! This module keeps ResourceQuotas on GPU resources, such as `requests.nvidia.com/gpu`, in force.
//!
//! Kubernetes counts a pod after translation has taken those resources out of it. So our webhook
//! checks each new pod, and the leader writes the true use into the quota's status.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tranche_api::quantity::Quantity;

use crate::{
    model::{
        ClaimSpec, GpuQuota, ObjectKey, Request, in_namespace,
        quota_usage::{PodScopes, QuotaUsage, ResourceAmounts, format_amount},
    },
    state::ClusterState,
};

/// Kubernetes raises a quota's status before it stores an untranslated pod. So a status that seems
/// too high is corrected only once it has stayed the same for this long.
const LOWERING_DELAY: Duration = Duration::from_secs(5);

/// The most that one claim can get, and what Kubernetes charges for `allocationMode: All`.
const MAX_DEVICES: usize = 32;

/// A pod or a claim that was admitted, and that may not be in the cache of every replica yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaReservation {
    namespace: String,
    name: String,
    amounts: BTreeMap<String, String>,
    scopes: PodScopes,
    /// In Unix seconds.
    pub expires: i64,
}

impl QuotaReservation {
    pub fn new(pod: &ObjectKey, usage: &QuotaUsage, expires: i64) -> Self {
        let amounts = usage.amounts.iter();
        Self {
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            amounts: amounts
                .map(|(key, amount)| (key.clone(), format_amount(*amount)))
                .collect(),
            scopes: usage.scopes.clone(),
            expires,
        }
    }

    /// Two objects of one name cannot both be stored, so a new attempt replaces an earlier one.
    pub fn is_for(&self, object: &ObjectKey) -> bool {
        self.namespace == object.namespace() && self.name == object.name()
    }

    fn is_in(&self, state: &ClusterState, uid: &str) -> bool {
        let key = ObjectKey::new(&self.namespace, &self.name);
        state.pods().get(&key).is_some_and(|pod| *pod.uid == *uid)
            || state
                .claims()
                .get(&key)
                .is_some_and(|claim| *claim.uid == *uid)
            || state.was_deleted(uid)
    }
}

/// Its text has the form of Kubernetes' own refusal, because programs look for that.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "exceeded quota: {quota}, requested: {key}={}, used: {key}={}, limited: {key}={}",
    format_amount(*requested),
    format_amount(*used),
    format_amount(*hard)
)]
pub struct QuotaExceeded {
    quota: String,
    key: String,
    requested: Quantity,
    used: Quantity,
    hard: Quantity,
}

/// Whether a quota limits any of what a pod counts for.
pub fn applies(quota: &GpuQuota, usage: &QuotaUsage) -> bool {
    quota.scopes.cover(&usage.scopes)
        && quota.hard.keys().any(|key| usage.amounts.contains_key(key))
}

/// Checks that a new pod fits in a quota beside the existing pods and the reserved ones, which are
/// by UID.
pub fn check(
    state: &ClusterState,
    (key, quota): (&ObjectKey, &GpuQuota),
    usage: &QuotaUsage,
    reservations: &BTreeMap<String, QuotaReservation>,
) -> Result<(), QuotaExceeded> {
    if !applies(quota, usage) {
        return Ok(());
    }
    let mut used = used(state, key.namespace(), quota);
    // Of several attempts under one name, only the latest can have been stored.
    let mut by_name: BTreeMap<&str, (&QuotaReservation, bool)> = BTreeMap::new();
    for (uid, reservation) in reservations {
        if reservation.namespace == key.namespace() && quota.scopes.cover(&reservation.scopes) {
            let attempt = (reservation, reservation.is_in(state, uid));
            let latest = by_name.entry(&reservation.name).or_insert(attempt);
            *latest =
                std::cmp::max_by_key(*latest, attempt, |(each, is_seen)| (each.expires, *is_seen));
        }
    }
    for (reservation, _) in by_name.values().filter(|(_, is_seen)| !is_seen) {
        for (name, total) in &mut used {
            let amount = reservation
                .amounts
                .get(name)
                .and_then(|text| text.parse().ok());
            *total = total.plus(amount.unwrap_or_default());
        }
    }
    check_beside(&used, (key, quota), usage)
}

/// Checks that a new pod fits in a quota that applies to it, and of which so much is used.
pub fn check_beside(
    used: &ResourceAmounts,
    (key, quota): (&ObjectKey, &GpuQuota),
    usage: &QuotaUsage,
) -> Result<(), QuotaExceeded> {
    for (name, &hard) in &quota.hard {
        let requested = usage.amounts.get(name).copied().unwrap_or_default();
        if requested > Quantity::ZERO && used[name].plus(requested) > hard {
            return Err(QuotaExceeded {
                quota: key.name().into(),
                key: name.clone(),
                requested,
                used: used[name],
                hard,
            });
        }
    }
    Ok(())
}

/// What the pods of a namespace count for, under each key of a quota.
pub fn used(state: &ClusterState, namespace: &str, quota: &GpuQuota) -> ResourceAmounts {
    let mut used: ResourceAmounts = quota
        .hard
        .keys()
        .map(|key| (key.clone(), Quantity::ZERO))
        .collect();
    let usages = state
        .pods()
        .in_namespace(namespace)
        .filter_map(|(_, pod)| pod.quota_usage.as_deref());
    let of_claims = in_namespace(state.claims(), namespace)
        .filter_map(|(_, claim)| claim.quota_usage.as_deref());
    for usage in usages
        .chain(of_claims)
        .filter(|usage| quota.scopes.cover(&usage.scopes))
    {
        add(&mut used, usage);
    }
    for (key, total) in &mut used {
        let classes = classes_for(state, key);
        if !classes.is_empty() && quota.scopes.is_empty() {
            *total = used_with_claims(state, namespace, key, &classes);
        }
    }
    used
}

/// The DeviceClasses that stand for the resource of a quota's key.
fn classes_for<'a>(state: &'a ClusterState, key: &str) -> Vec<&'a str> {
    let resource = key.strip_prefix("requests.");
    let classes = state.classes().iter();
    let standing = classes
        .filter(|(_, class)| resource.is_some() && class.extended_resource.as_deref() == resource);
    standing.map(|(name, _)| name.as_str()).collect()
}

/// Kubernetes charges each claim of such a class to the key when the claim is created. So a pod
/// counts only for what its claims do not, or its own claim might find the quota used up.
fn used_with_claims(
    state: &ClusterState,
    namespace: &str,
    key: &str,
    classes: &[&str],
) -> Quantity {
    let devices = |spec: &ClaimSpec| -> i64 {
        let most = |request: &Request| {
            let of_class = request
                .sub_requests
                .iter()
                .filter(|each| classes.contains(&each.class.as_str()));
            of_class
                .map(|each| each.count.unwrap_or(MAX_DEVICES).min(MAX_DEVICES))
                .max()
        };
        spec.requests.iter().filter_map(most).sum::<usize>() as i64
    };
    let claims = in_namespace(state.claims(), namespace);
    let mut total = Quantity::whole(claims.map(|(_, claim)| devices(&claim.spec)).sum());
    for (pod_key, pod) in state.pods().in_namespace(namespace) {
        let Some(amount) = pod
            .quota_usage
            .as_ref()
            .and_then(|usage| usage.amounts.get(key))
        else {
            continue;
        };
        let existing = state.existing_claims(pod_key, pod).map(|claim| &claim.spec);
        let claims = state.pod_claims(pod_key, pod);
        let claimed: i64 = existing
            .chain(claims.specs_without_claim())
            .map(|spec| devices(spec))
            .sum();
        total = total.plus(amount.plus(Quantity::whole(-claimed)).max(Quantity::ZERO));
    }
    total
}

pub fn add(used: &mut ResourceAmounts, usage: &QuotaUsage) {
    for (key, total) in used {
        *total = total.plus(usage.amounts.get(key).copied().unwrap_or_default());
    }
}

/// New figures for a quota's `status.used`.
#[derive(Debug, PartialEq)]
pub struct StatusUpdate {
    pub quota: ObjectKey,
    pub resource_version: String,
    pub used: BTreeMap<String, String>,
}

/// Decides when the status of a quota is corrected. Kubernetes resets it whenever a pod ends.
#[derive(Default)]
pub struct QuotaStatuses {
    /// The version of each quota whose status is too high, and when that was first seen.
    too_high_since: HashMap<(ObjectKey, String), Instant>,
}

impl QuotaStatuses {
    pub fn step(&mut self, state: &ClusterState, now: Instant) -> Vec<StatusUpdate> {
        let earlier = std::mem::take(&mut self.too_high_since);
        let mut updates = Vec::new();
        for (key, quota) in state.quotas() {
            let mut changed = BTreeMap::new();
            for (name, mut amount) in used(state, key.namespace(), quota) {
                // The API server accepts a fraction only under `requests.`.
                if name.starts_with("limits.") {
                    amount = amount.round_up(Quantity::ZERO, Quantity::whole(1));
                }
                let shown = quota.shown_as_used.get(&name).copied().unwrap_or_default();
                let is_due = if amount < shown {
                    let version = (key.clone(), quota.resource_version.clone());
                    let since = earlier.get(&version).copied().unwrap_or(now);
                    self.too_high_since.insert(version, since);
                    now - since >= LOWERING_DELAY
                } else {
                    amount > shown
                };
                if is_due {
                    changed.insert(name, format_amount(amount));
                }
            }
            if !changed.is_empty() {
                updates.push(StatusUpdate {
                    quota: key.clone(),
                    resource_version: quota.resource_version.clone(),
                    used: changed,
                });
            }
        }
        updates
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        state::fixtures::*,
        translate::{PodContext, TranslationOptions, translate_pod},
    };

    fn translated(name: &str, limits: &Value) -> core::Pod {
        let mut pod = json!({
            "metadata": {"namespace": "ns", "name": name, "uid": name},
            "spec": {"containers": [{"name": "a", "resources": {"limits": limits}}]},
        });
        let options = TranslationOptions {
            replicas: 1,
            ..Default::default()
        };
        translate_pod(&mut pod, options, &PodContext::default()).unwrap();
        parse(pod)
    }

    fn with_quota(spec: Value, used: Value) -> ClusterState {
        let mut state = cluster(&["t4"]);
        state.apply::<core::ResourceQuota>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "team"},
            "spec": spec,
            "status": {"used": used},
        })));
        state
    }

    /// Admits up to 9 such pods. Every other one is only reserved.
    fn admitted(spec: Value, limits: &Value) -> usize {
        let mut state = with_quota(spec, json!({}));
        let mut reservations = BTreeMap::new();
        for number in 0..9 {
            let name = format!("p{number}");
            let pod = translated(&name, limits);
            let quota = state.quotas().first_key_value().unwrap();
            if let Some(usage) = QuotaUsage::read(&pod) {
                if check(&state, quota, &usage, &reservations).is_err() {
                    return number;
                }
                reservations.insert(name.clone(), QuotaReservation::new(&key(&name), &usage, 0));
            }
            if number % 2 == 0 {
                state.apply(&pod);
            }
        }
        9
    }

    #[test]
    fn what_a_pod_wrote_counts_once_under_that_name() {
        let hami = json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "1000"});
        for (name, hard, limits, expected) in [
            (
                "requests.nvidia.com/gpu",
                "2",
                json!({"nvidia.com/gpumem": "14000"}),
                2,
            ),
            (
                "requests.nvidia.com/gpu",
                "2",
                json!({"nvidia.com/gpu": "1"}),
                2,
            ),
            (
                "requests.nvidia.com/gpu",
                "1",
                json!({"nvidia.com/gpu": "250m"}),
                4,
            ),
            (
                "requests.nvidia.com/gpu",
                "1",
                json!({"tranche.dev/gpu-milli": "500"}),
                2,
            ),
            (
                "requests.nvidia.com/gpu",
                "0",
                json!({"tranche.dev/gpu-memory": "1Gi"}),
                9,
            ),
            (
                "limits.nvidia.com/gpu",
                "0",
                json!({"nvidia.com/gpu": "1"}),
                0,
            ),
            (
                "requests.nvidia.com/gpu.shared",
                "3",
                json!({"nvidia.com/gpu.shared": "1"}),
                3,
            ),
            (
                "requests.nvidia.com/mig-1g.5gb",
                "4",
                json!({"nvidia.com/mig-1g.5gb": "2"}),
                2,
            ),
            ("requests.nvidia.com/gpumem", "4k", hami.clone(), 4),
            ("limits.nvidia.com/gpumem", "4k", hami, 2),
        ] {
            let spec = json!({"hard": {name: hard}});
            assert_eq!(admitted(spec, &limits), expected, "{name}: {limits}");
        }
    }

    #[test]
    fn a_quota_counts_only_the_pods_in_its_scopes() {
        let by_class = |operator| json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": ["high"]}]});
        for (field, value, expected) in [
            ("scopes", json!(["NotTerminating"]), 1),
            ("scopes", json!(["Terminating"]), 9),
            ("scopes", json!(["NotBestEffort"]), 9),
            ("scopeSelector", by_class("In"), 9),
            ("scopeSelector", by_class("NotIn"), 1),
        ] {
            let spec = json!({"hard": {"requests.nvidia.com/gpu": "1"}, field: value});
            assert_eq!(
                admitted(spec, &json!({"nvidia.com/gpu": "1"})),
                expected,
                "{value}"
            );
        }
    }

    #[test]
    fn a_status_is_raised_at_once_and_lowered_after_a_pause() {
        let name = "requests.nvidia.com/gpu";
        for (shown, expected) in [("0", [1, 1]), ("500m", [0, 0]), ("2", [0, 1])] {
            let mut state = with_quota(json!({"hard": {name: "2"}}), json!({name: shown}));
            state.apply(&translated("p", &json!({"nvidia.com/gpu": "0.5"})));
            let mut statuses = QuotaStatuses::default();
            let start = start_time();
            let updates =
                [0, 5].map(|seconds| statuses.step(&state, start.plus_seconds(seconds).instant));
            assert_eq!(updates.each_ref().map(Vec::len), expected, "{shown}");
            assert!(
                updates
                    .iter()
                    .flatten()
                    .all(|update| update.used[name] == "500m")
            );
        }
    }

    #[test]
    fn a_resource_that_a_class_stands_for_counts_its_claims_and_fractions_once_each() {
        use k8s_openapi::api::resource::v1::DeviceClass;

        let mut state = cluster(&[]);
        state.apply::<core::ResourceQuota>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "team"},
            "spec": {"hard": {"requests.nvidia.com/gpu": "9"}},
        })));
        state.add_pending_pod(whole_gpus(1));
        for (devices, limit) in [(whole_gpus(2), "2"), (share_of("1Gi"), "500m")] {
            let pod = state.add_pending_pod(devices);
            state.pod_mut(&pod).quota_usage = Some(std::sync::Arc::new(QuotaUsage {
                amounts: [("requests.nvidia.com/gpu".into(), limit.parse().unwrap())].into(),
                scopes: PodScopes::default(),
            }));
        }
        let figure = |state: &ClusterState| {
            format_amount(
                used(state, "ns", &state.quotas()[&key("team")])["requests.nvidia.com/gpu"],
            )
        };
        assert_eq!(figure(&state), "2500m");
        state.apply::<DeviceClass>(&parse(json!({
            "metadata": {"name": "exclusive.gpu.tranche.dev"},
            "spec": {"extendedResourceName": "nvidia.com/gpu"},
        })));
        assert_eq!(figure(&state), "3500m");
    }
}
