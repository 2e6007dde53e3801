//! This file lists the kinds that a cluster may lack, or may serve in one of several versions.

use kube_core::{DynamicObject, ResourceExt};

use super::cluster::ClusterState;
use crate::model::{ObjectKey, PodGroup, TaintRule};

#[derive(Clone, Copy)]
pub struct OptionalKind {
    pub group: &'static str,
    pub name: &'static str,
    /// The newest comes first.
    pub versions: &'static [&'static str],
    /// Stores these objects in place of all earlier ones.
    pub replace_all: fn(&mut ClusterState, Vec<&DynamicObject>),
}

pub const OPTIONAL_KINDS: [OptionalKind; 2] = [
    OptionalKind {
        group: "resource.k8s.io",
        name: "DeviceTaintRule",
        versions: &["v1", "v1beta2", "v1alpha3"],
        replace_all: |state, rules| {
            let read = |rule: &DynamicObject| TaintRule::read(&rule.name_any(), &rule.data["spec"]);
            state.set_taint_rules(rules.into_iter().filter_map(read).collect());
        },
    },
    OptionalKind {
        group: "scheduling.k8s.io",
        name: "PodGroup",
        versions: &["v1", "v1beta1", "v1alpha2"],
        replace_all: |state, groups| {
            let read =
                |group: &DynamicObject| (ObjectKey::of(group), PodGroup::read(&group.data["spec"]));
            state.set_pod_groups(groups.into_iter().map(read).collect());
        },
    },
];
