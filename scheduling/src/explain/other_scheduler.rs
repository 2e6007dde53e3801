//! This file explains a GPU pod whose own scheduler does not give it a GPU.

use crate::{
    model::{ObjectKey, Pod},
    state::ClusterState,
};

/// What is wrong, and what to do.
pub struct OtherScheduler {
    pub message: String,
    pub remedy: String,
}

impl OtherScheduler {
    pub const REASON: &str = "OtherScheduler";

    /// For a pod that is bound, or for which a GPU has room.
    pub fn of(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Option<Self> {
        let waiting = pod
            .waiting
            .as_deref()
            .filter(|waiting| !waiting.held_by_others)?;
        let name = waiting.other_scheduler.as_deref()?;
        if !state
            .pod_claims(key, pod)
            .specs()
            .any(|spec| state.uses_our_classes(spec))
        {
            return None;
        }
        let needs = "has to support Dynamic Resource Allocation (DRA), and for a share also the feature gate DRAConsumableCapacity";
        let remedy = format!("turn those on in {name}, or remove schedulerName");
        Some(match &pod.node {
            Some(node) => Self {
                message: format!(
                    "the scheduler {name} has bound it to {node} without allocating its GPU, so it can never start; a scheduler {needs}"
                ),
                remedy: format!("{remedy}; then create the pod again"),
            },
            None => Self {
                message: format!("it waits for the scheduler {name}, which {needs}"),
                remedy,
            },
        })
    }
}
