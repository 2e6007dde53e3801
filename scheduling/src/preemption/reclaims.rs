//! This file decides when the record of an idle victim is written, and when it is removed.

use std::{collections::HashMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{bound_pods::KeyedPod, room::in_whole_seconds};
use crate::{
    model::{Node, OwnerId, Reclaim},
    state::ClusterState,
};

/// The API server's clock, which stamps the replacement, may be behind ours.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(10);
/// How long after the victim's end its owner may take to replace it.
const REPLACEMENT_TIME: SignedDuration = SignedDuration::from_secs(60);

/// Returns the record that the node still lacks for this victim.
pub(super) fn missing(
    node: &Node,
    (key, victim): KeyedPod,
    max_grace: u32,
    now: Timestamp,
) -> Option<Reclaim> {
    let grace = SignedDuration::from_secs(victim.grace_seconds.min(max_grace).into());
    let needed_until = now + grace + REPLACEMENT_TIME;
    let is_recorded =
        |each: &Reclaim| *each.victim.uid == *victim.uid && each.until.0 >= needed_until;
    let owner = victim
        .owner
        .filter(|_| !node.reclaims().iter().any(is_recorded))?;
    Some(Reclaim {
        victim: victim.reference(key),
        owner,
        from: in_whole_seconds(now - CLOCK_SKEW),
        until: in_whole_seconds(needed_until + REPLACEMENT_TIME),
    })
}

/// The records that are no longer needed, each as its node and its key.
pub(super) fn outdated(state: &ClusterState, now: Timestamp) -> Vec<(Arc<str>, String)> {
    let mut waiting: Option<HashMap<OwnerId, Vec<Timestamp>>> = None;
    let mut found = Vec::new();
    for node in state.marked_nodes() {
        for reclaim in node.reclaims() {
            let victim = &reclaim.victim;
            let has_stayed = state
                .pod(victim)
                .is_some_and(|(_, pod)| !pod.is_terminating)
                && !node
                    .kept_rooms()
                    .iter()
                    .any(|room| room.is_idle_victim(&victim.uid));
            let is_over = reclaim.until.0 + CLOCK_SKEW < now && {
                let waiting = waiting.get_or_insert_with(|| creation_times(state));
                let mut created = waiting.get(&reclaim.owner).into_iter().flatten();
                !created.any(|time| reclaim.covers(*time))
            };
            if has_stayed || is_over {
                found.push((node.name.clone(), reclaim.annotation_key()));
            }
        }
    }
    found
}

/// When the pods of each owner that wait for a node were created.
fn creation_times(state: &ClusterState) -> HashMap<OwnerId, Vec<Timestamp>> {
    let mut times: HashMap<_, Vec<_>> = HashMap::new();
    for (_, pod, _) in state.waiting_pods() {
        if let Some(owner) = pod.owner.filter(|_| pod.node.is_none()) {
            times.entry(owner).or_default().push(pod.created);
        }
    }
    times
}
