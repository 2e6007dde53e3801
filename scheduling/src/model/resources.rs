//! This file adds up the CPU and host memory that pods request, as the scheduler does.

use std::{collections::BTreeMap, ops};

use k8s_openapi::{
    api::core::v1 as core, apimachinery::pkg::api::resource::Quantity as ApiQuantity,
};
use tranche_api::{quantity::Quantity, units::Bytes};

use super::capacity::parse_quantity;

/// Amounts of a node's own resources, as opposed to those of its GPUs.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "camelCase")]
pub struct Resources {
    pub milli_cpu: u64,
    pub memory: Bytes,
    pub pods: u64,
}

impl Resources {
    pub fn read(list: Option<&BTreeMap<String, ApiQuantity>>) -> Self {
        let amount = |name| {
            let text = list.and_then(|list| list.get(name));
            text.map_or(Quantity::ZERO, parse_quantity)
        };
        Self {
            milli_cpu: amount("cpu").milli().max(0) as u64,
            memory: amount("memory").into(),
            pods: amount("pods").ceil(),
        }
    }

    pub fn fits_in(self, available: Self) -> bool {
        self.milli_cpu <= available.milli_cpu
            && self.memory <= available.memory
            && self.pods <= available.pods
    }

    /// The most that a pod requests at any one time.
    pub(super) fn of_pod(spec: &core::PodSpec) -> Self {
        // An init container runs beside the sidecars that are listed before it.
        let mut sidecars = Self::default();
        let mut peak_during_init = Self::default();
        for container in spec.init_containers.iter().flatten() {
            let running = sidecars + Self::requested(&container.resources);
            peak_during_init = peak_during_init.max(running);
            if container.restart_policy.as_deref() == Some("Always") {
                sidecars = running;
            }
        }
        let mut after_init = sidecars;
        for container in &spec.containers {
            after_init = after_init + Self::requested(&container.resources);
        }
        let pod_level = Self::requested(&spec.resources);
        let overhead = Self::read(spec.overhead.as_ref());
        let total = after_init.max(peak_during_init).max(pod_level) + overhead;
        Self { pods: 1, ..total }
    }

    /// A missing request defaults to the limit. The API server fills that in, but a manifest on
    /// disk has not been through it.
    fn requested(requirements: &Option<core::ResourceRequirements>) -> Self {
        let Some(requirements) = requirements else {
            return Self::default();
        };
        let mut list = requirements.limits.clone().unwrap_or_default();
        list.extend(requirements.requests.clone().unwrap_or_default());
        Self::read(Some(&list))
    }

    pub(crate) fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            milli_cpu: operation(self.milli_cpu, other.milli_cpu),
            memory: Bytes(operation(self.memory.0, other.memory.0)),
            pods: operation(self.pods, other.pods),
        }
    }
}

impl ops::Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl ops::Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}
