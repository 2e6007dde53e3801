//! This file reads what a ResourceQuota says about GPUs: a budget, and limits on the
//! resources that translation replaces.

use k8s_openapi::{
    api::core::v1::{ResourceQuota, ResourceQuotaSpec, ScopedResourceSelectorRequirement},
    apimachinery::pkg::api::resource::Quantity,
};
use tranche_api::{
    names::{GPU_MEMORY, GPU_SM_PERCENT, MEMORY_BUDGET_KEY, SM_BUDGET_KEY, WHOLE_GPU_BUDGET_KEY},
    units::Bytes,
};

use super::{
    capacity::parse_quantity,
    quota_usage::{CLASS_KEY_SUFFIX, PodScopes, ResourceAmounts},
    resource_names::is_gpu_resource,
};

/// What a budget can limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BudgetResource {
    Memory,
    SmPercent,
    WholeGpus,
}

impl BudgetResource {
    pub const ALL: [Self; 3] = [Self::Memory, Self::SmPercent, Self::WholeGpus];

    /// Its key in a ResourceQuota.
    pub fn key(self) -> &'static str {
        match self {
            Self::Memory => MEMORY_BUDGET_KEY,
            Self::SmPercent => SM_BUDGET_KEY,
            Self::WholeGpus => WHOLE_GPU_BUDGET_KEY,
        }
    }

    /// A quota with scopes sets no budget, because scopes select pods and budgets count claims.
    fn limit_in(self, quota: &ResourceQuota) -> Option<u64> {
        let spec = quota.spec.as_ref()?;
        if has_scopes(spec) {
            return None;
        }
        Some(parse_quantity(spec.hard.as_ref()?.get(self.key())?).ceil())
    }

    pub fn format(self, amount: u64) -> String {
        match self {
            Self::Memory => Bytes(amount).to_string(),
            Self::SmPercent | Self::WholeGpus => amount.to_string(),
        }
    }
}

fn has_scopes(spec: &ResourceQuotaSpec) -> bool {
    !Scopes::read(spec).0.is_empty()
}

/// Says of each line of a quota that is about GPUs and would limit nothing what to write instead.
pub fn ignored_lines(quota: &ResourceQuota) -> Vec<String> {
    let Some(spec) = &quota.spec else {
        return Vec::new();
    };
    let budget_keys = BudgetResource::ALL.map(BudgetResource::key);
    let problem = |(key, amount): (&String, &Quantity)| {
        if budget_keys.contains(&key.as_str()) {
            return has_scopes(spec).then(|| {
                format!(
                    "{key} would limit nothing, because scopes select pods and a budget counts \
                     claims; write {key}: {} in a ResourceQuota without scopes",
                    amount.0
                )
            });
        }
        if is_gpu_key(key) || !(key.contains("tranche.dev/") || is_gpu_resource(key)) {
            return None;
        }
        let name = key
            .trim_start_matches("requests.")
            .trim_start_matches("limits.");
        let mut right = format!("requests.{name}");
        if !is_gpu_key(&right) {
            let nearest = budget_keys
                .iter()
                .min_by_key(|known| strsim::levenshtein(known, &right));
            right = nearest?.to_string();
        }
        Some(format!(
            "{key} would limit nothing; write {right}: {}",
            amount.0
        ))
    };
    spec.hard.iter().flatten().filter_map(problem).collect()
}

/// The limits that one ResourceQuota sets on what a namespace's claims hold.
#[derive(Clone, Copy, Debug)]
pub struct Budget([Option<u64>; BudgetResource::ALL.len()]);

impl Budget {
    /// Returns `None` for a quota that sets no such limit.
    pub fn read(quota: &ResourceQuota) -> Option<Self> {
        let limits = BudgetResource::ALL.map(|resource| resource.limit_in(quota));
        limits.iter().any(Option::is_some).then_some(Self(limits))
    }

    pub fn limit(&self, resource: BudgetResource) -> Option<u64> {
        self.0[resource as usize]
    }
}

/// The part of a ResourceQuota that is about GPU resources, such as `requests.nvidia.com/gpu`.
#[derive(Clone, Debug)]
pub struct GpuQuota {
    pub hard: ResourceAmounts,
    /// What its status shows. It is empty until Kubernetes has written the status.
    pub shown_as_used: ResourceAmounts,
    pub resource_version: String,
    pub scopes: Scopes,
}

impl GpuQuota {
    /// Returns `None` for a quota that has no such key.
    pub fn read(quota: &ResourceQuota) -> Option<Self> {
        let spec = quota.spec.as_ref()?;
        let gpu_amounts = |list: Option<_>| -> ResourceAmounts {
            let entries = list.into_iter().flatten();
            entries
                .filter(|(key, _): &(&String, _)| is_gpu_key(key))
                .map(|(key, amount)| (key.clone(), parse_quantity(amount)))
                .collect()
        };
        let hard = gpu_amounts(spec.hard.as_ref());
        (!hard.is_empty()).then(|| Self {
            hard,
            shown_as_used: gpu_amounts(
                quota
                    .status
                    .as_ref()
                    .and_then(|status| status.used.as_ref()),
            ),
            resource_version: quota.metadata.resource_version.clone().unwrap_or_default(),
            scopes: Scopes::read(spec),
        })
    }
}

/// Which pods a quota counts.
#[derive(Clone, Debug)]
pub struct Scopes(Vec<ScopedResourceSelectorRequirement>);

impl Scopes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn read(spec: &ResourceQuotaSpec) -> Self {
        let plain = spec.scopes.iter().flatten();
        let plain = plain.map(|scope| ScopedResourceSelectorRequirement {
            scope_name: scope.clone(),
            operator: "Exists".into(),
            values: None,
        });
        let selectors = spec.scope_selector.iter();
        let selected = selectors.flat_map(|selector| selector.match_expressions.iter().flatten());
        Self(plain.chain(selected.cloned()).collect())
    }

    pub fn cover(&self, pod: &PodScopes) -> bool {
        self.0.iter().all(|scope| is_in_scope(scope, pod))
    }
}

fn is_gpu_key(key: &str) -> bool {
    let name = key
        .strip_prefix("requests.")
        .or(key.strip_prefix("limits."));
    name.is_some_and(|name| is_gpu_resource(name) && name != GPU_MEMORY && name != GPU_SM_PERCENT)
        || matches!(
            key.strip_suffix(CLASS_KEY_SUFFIX),
            Some("gpu.nvidia.com" | "mig.nvidia.com")
        )
}

fn is_in_scope(scope: &ScopedResourceSelectorRequirement, pod: &PodScopes) -> bool {
    let mut values = scope.values.iter().flatten();
    let is_listed = values.any(|value| Some(value) == pod.priority_class.as_ref());
    match (scope.scope_name.as_str(), scope.operator.as_str()) {
        ("Terminating", _) => pod.has_deadline,
        ("NotTerminating", _) => !pod.has_deadline,
        ("BestEffort", _) => pod.is_best_effort,
        ("NotBestEffort", _) => !pod.is_best_effort,
        ("CrossNamespacePodAffinity", _) => pod.has_cross_namespace_affinity,
        ("PriorityClass", "In") => is_listed,
        ("PriorityClass", "NotIn") => !is_listed,
        ("PriorityClass", "Exists") => pod.priority_class.is_some(),
        ("PriorityClass", "DoesNotExist") => pod.priority_class.is_none(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_line_that_would_limit_nothing_is_told_the_right_one() {
        let memory = "write requests.tranche.dev/gpu-memory: 10";
        for (key, scopes, expected) in [
            ("tranche.dev/gpu-memory", json!(null), Some(memory)),
            ("limits.tranche.dev/gpu-memory", json!(null), Some(memory)),
            ("requests.tranche.dev/gpumem", json!(null), Some(memory)),
            (
                "limits.tranche.dev/whole-gpus",
                json!(null),
                Some("write requests.tranche.dev/whole-gpus: 10"),
            ),
            (
                "nvidia.com/gpu",
                json!(null),
                Some("write requests.nvidia.com/gpu: 10"),
            ),
            (
                MEMORY_BUDGET_KEY,
                json!(["Terminating"]),
                Some("without scopes"),
            ),
            (MEMORY_BUDGET_KEY, json!([]), None),
            ("requests.nvidia.com/gpu", json!(["Terminating"]), None),
            ("requests.tranche.dev/gpu-milli", json!(null), None),
            (
                "shared.gpu.tranche.dev.deviceclass.resource.k8s.io/devices",
                json!(null),
                None,
            ),
            ("cpu", json!(null), None),
        ] {
            let quota =
                from_value(json!({"spec": {"hard": {key: "10"}, "scopes": scopes}})).unwrap();
            let line = ignored_lines(&quota).pop();
            assert_eq!(line.is_some(), expected.is_some(), "{key}: {line:?}");
            assert!(
                line.unwrap_or_default()
                    .ends_with(expected.unwrap_or_default()),
                "{key}"
            );
        }
    }
}
