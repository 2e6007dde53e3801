//! This file reads whether a pod may preempt others, and what else it needs of a node.

use k8s_openapi::api::core::v1 as core;

use super::{quota_usage::limits_of, resource_names::is_gpu_resource};

/// How the scheduler's message counts the nodes that fail its last test, which is that of claims.
const ONLY_CLAIMS_FAIL: &str = " cannot allocate all claims";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Preemptor {
    /// False with `preemptionPolicy: Never`.
    pub may_evict: bool,
    /// Whether it has host ports, other extended resources or rules about other pods, which only
    /// the scheduler evaluates.
    pub has_other_constraints: bool,
    /// On how many nodes the scheduler has found nothing missing but devices.
    pub suitable_nodes: usize,
}

impl Preemptor {
    pub(super) fn read(spec: &core::PodSpec, status: &core::PodStatus) -> Self {
        let mut conditions = status.conditions.iter().flatten();
        let scheduled = conditions.find(|condition| condition.type_ == "PodScheduled");
        let message = scheduled.and_then(|condition| condition.message.as_deref());
        let is_unwanted =
            message.is_some_and(|message| message.contains("existing pods anti-affinity"));
        Self {
            may_evict: spec.preemption_policy.as_deref() != Some("Never"),
            has_other_constraints: is_unwanted || has_other_constraints(spec),
            suitable_nodes: message.and_then(nodes_that_lack_only_devices).unwrap_or(0),
        }
    }
}

fn nodes_that_lack_only_devices(message: &str) -> Option<usize> {
    let (before, _) = message.split_once(ONLY_CLAIMS_FAIL)?;
    before.rsplit(' ').next()?.parse().ok()
}

pub(super) fn has_other_constraints(spec: &core::PodSpec) -> bool {
    let affinity = spec.affinity.as_ref();
    let together = affinity.and_then(|all| {
        all.pod_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let apart = affinity.and_then(|all| {
        all.pod_anti_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let is_other_resource =
        |name: &str| !matches!(name, "cpu" | "memory") && !is_gpu_resource(name);
    let mut containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    together.is_some()
        || apart.is_some()
        || spec
            .topology_spread_constraints
            .iter()
            .flatten()
            .any(|each| each.when_unsatisfiable == "DoNotSchedule")
        || containers.any(|container| {
            container
                .ports
                .iter()
                .flatten()
                .any(|port| port.host_port > Some(0))
                || !limits_of(container, is_other_resource).is_empty()
        })
}
