//! This file reads what a pod prefers among nodes. The scheduler takes a nominated node without
//! scoring it, so a nomination would override that.

use k8s_openapi::api::core::v1 as core;

use super::node_constraints::NodeConstraints;

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Preferences {
    /// Whether it has topology spread constraints, or a preferred affinity to pods.
    pub about_pods: bool,
    /// One for each term of its preferred node affinity.
    pub about_nodes: Box<[NodeConstraints]>,
}

impl Preferences {
    pub fn read(spec: &core::PodSpec) -> Self {
        let affinity = spec.affinity.as_ref();
        let together = affinity.and_then(|all| {
            all.pod_affinity
                .as_ref()?
                .preferred_during_scheduling_ignored_during_execution
                .as_ref()
        });
        let apart = affinity.and_then(|all| {
            all.pod_anti_affinity
                .as_ref()?
                .preferred_during_scheduling_ignored_during_execution
                .as_ref()
        });
        let nodes = affinity.and_then(|all| {
            all.node_affinity
                .as_ref()?
                .preferred_during_scheduling_ignored_during_execution
                .as_ref()
        });
        let spread = spec
            .topology_spread_constraints
            .as_deref()
            .unwrap_or_default();
        let as_constraint = |term: &core::PreferredSchedulingTerm| NodeConstraints {
            terms: vec![term.preference.clone()],
            ..NodeConstraints::default()
        };
        Self {
            about_pods: !spread.is_empty()
                || together
                    .into_iter()
                    .chain(apart)
                    .any(|terms| !terms.is_empty()),
            about_nodes: nodes.into_iter().flatten().map(as_constraint).collect(),
        }
    }
}
