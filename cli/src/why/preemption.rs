//! This file says what preemption does, or would do, for a waiting pod.

use jiff::Timestamp;
use tranche_scheduling::{
    model::{ObjectKey, Pod},
    preemption::{BoundPods, Obstacle, choose, node_kept_for},
    state::ClusterState,
};

use super::report::Cause;

pub fn under_way(state: &ClusterState, pod: &Pod) -> Option<Cause> {
    let node = &node_kept_for(state, &pod.uid)?.name;
    let ending = state.pods().iter().filter(|(_, other)| {
        other.is_terminating && !other.claims.is_empty() && other.node.as_deref() == Some(node)
    });
    let message = match list(ending.map(|(key, _)| key)) {
        pods if pods.is_empty() => format!("{node} is kept for it"),
        pods => format!("{node} is kept for it until these have ended: {pods}"),
    };
    Some(Cause::new("GpuPreempting", message))
}

/// What to add to the explanation of a pod that finds no room.
pub fn prospect(state: &ClusterState, key: &ObjectKey, pod: &Pod, is_enabled: bool) -> String {
    let tenants = BoundPods::new(state, Timestamp::now(), |_| false);
    match choose(state, &tenants, (key, pod), None) {
        Err(Obstacle::NotHelpful) => String::new(),
        Ok(choice) if choice.victims.is_empty() => format!(
            "; pods that are ending will leave room on {}",
            choice.node.name
        ),
        _ if !is_enabled => {
            "; pods of lower priority are in its way, and the chart value preemption is false"
                .into()
        }
        Ok(choice) => format!(
            "; it can preempt {}",
            list(choice.victims.iter().map(|(key, _)| key))
        ),
        Err(obstacle) => format!("; {obstacle}"),
    }
}

fn list<'a>(pods: impl Iterator<Item = &'a ObjectKey>) -> String {
    pods.map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
