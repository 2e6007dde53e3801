//! This file tells which waiting pods are alike, so that a result is worked out once for all of them.

use std::sync::Arc;

use super::pod_claims::PodClaims;
use crate::model::{ClaimSpec, NodeConstraints, Pod, Resources, Waiting};

/// Pods of one kind fit on the same nodes, as the replicas of a workload do.
#[derive(Hash)]
pub struct PodKind<'a> {
    specs: Vec<&'a Arc<ClaimSpec>>,
    tied_to: Option<&'a str>,
    resources: Resources,
    node_constraints: &'a NodeConstraints,
    is_one_per_node: bool,
}

impl<'a> PodKind<'a> {
    pub fn of(pod: &Pod, waiting: &'a Waiting, claims: &PodClaims<'a>) -> Self {
        Self {
            specs: claims.specs().collect(),
            tied_to: claims.tied_to,
            resources: pod.resources,
            node_constraints: &waiting.node_constraints,
            is_one_per_node: waiting.is_one_per_node,
        }
    }
}
