//! This file finds the pods that have been idle for long enough to give way, and warns them of that.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    text::short_duration,
};

use crate::{
    model::{IDLE_AFTER_ANNOTATION, OwnerId},
    state::ClusterState,
};

/// An idle pod ranks as this priority among victims. Only "no victim at all" is lower.
pub(super) const IDLE_RANK: i32 = i32::MIN + 1;

#[derive(Default)]
pub(super) struct IdlePods<'a> {
    /// By UID.
    pub since: HashMap<&'a str, Timestamp>,
    /// For each node that has any: their lowest priority, and the earliest time.
    pub by_node: HashMap<&'a str, (i32, Timestamp)>,
    pub owners: HashSet<OwnerId>,
    pub lowest_priority: Option<i32>,
}

impl<'a> IdlePods<'a> {
    pub fn find(state: &'a ClusterState, now: Timestamp) -> Self {
        let mut found = Self::default();
        for (key, pod) in state.pods_with_idle_after() {
            let idleness = state
                .idleness(key, pod)
                .filter(|idleness| idleness.is_over(now));
            let Some((idleness, node)) = idleness.zip(pod.node.as_deref()) else {
                continue;
            };
            found.since.insert(&pod.uid, idleness.since);
            found.owners.extend(pod.owner);
            let (lowest, earliest) = found
                .by_node
                .entry(node)
                .or_insert((pod.priority, idleness.since));
            (*lowest, *earliest) = (pod.priority.min(*lowest), idleness.since.min(*earliest));
        }
        found.lowest_priority = found.by_node.values().map(|(lowest, _)| *lowest).min();
        found
    }
}

/// A pod is told when a fifth of its time is left, and if its annotation has no effect.
pub fn idle_events(state: &ClusterState, may_preempt: bool, now: Timestamp) -> Vec<EventSpec> {
    let mut events = Vec::new();
    for (key, pod) in state.pods_with_idle_after() {
        let subject = || InvolvedObject::pod(key.namespace(), key.name(), &pod.uid);
        let ignored = match state.idle_after_settings(key, pod) {
            [Some(Err(error)), _] => Some(error.clone()),
            [_, Some(Err(error))] => Some(format!("its namespace's {error}")),
            _ if !may_preempt => Some(format!(
                "{IDLE_AFTER_ANNOTATION} has no effect, because the chart value preemption is false"
            )),
            _ => None,
        };
        events.extend(
            ignored.map(|message| EventSpec::warning(subject(), "GpuSettingIgnored", message)),
        );
        let idleness = state.idleness(key, pod).filter(|_| may_preempt);
        if let Some(idleness) =
            idleness.filter(|idleness| idleness.idle_for(now) >= idleness.after / 5 * 4)
        {
            let message = format!(
                "it has not used its GPU since {}; once that has lasted {}, it can be evicted for a pod that waits; any work on the GPU starts that time anew",
                idleness.since.strftime("%FT%TZ"),
                short_duration(idleness.after)
            );
            events.push(EventSpec::warning(subject(), "GpuIdle", message));
        }
    }
    events
}
