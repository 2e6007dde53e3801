//! This file paces the release of nominated pods to the scheduler.
//!
//! For a moment, the scheduler counts a share that it is writing twice. It would then take an
//! almost full node for full, and send the next pod to an empty one. So the less spare room a node
//! has, the fewer pods may be in flight to it. A pod is in flight from its release until it is
//! bound.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use crate::{model::ObjectKey, state::ClusterState};

/// A pod in flight that the scheduler never takes holds up the others no longer than this.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The pods that have been decided on and still have their gate, oldest first.
#[derive(Default)]
pub struct ReleaseQueue {
    pods: Vec<ObjectKey>,
    stall: Option<Stall>,
}

/// A time in which no pod was released and the number in flight did not change.
#[derive(Clone, Copy)]
struct Stall {
    since: Instant,
    in_flight: usize,
}

impl ReleaseQueue {
    pub fn push(&mut self, pod: ObjectKey) {
        self.pods.push(pod);
    }

    /// Removes and returns the pods that may be released now.
    pub fn take_due(&mut self, state: &ClusterState, now: Instant) -> Vec<ObjectKey> {
        let mut ahead_on_node = self.in_flight_by_node(state);
        let in_flight = ahead_on_node.values().sum();
        let stall = match self.stall {
            Some(stall) if in_flight > 0 && in_flight == stall.in_flight => stall,
            _ => Stall {
                since: now,
                in_flight,
            },
        };
        let has_timed_out = now - stall.since > STALL_TIMEOUT;

        let is_due = |pod: &mut ObjectKey| {
            let Some(nomination) = state.nominations().get(pod) else {
                return true;
            };
            let ahead = ahead_on_node.entry(&nomination.node).or_default();
            let has_spare_room = *ahead <= nomination.spare;
            *ahead += 1;
            has_spare_room || has_timed_out
        };
        let due: Vec<ObjectKey> = self.pods.extract_if(.., is_due).collect();
        self.stall = due.is_empty().then_some(stall);
        due
    }

    fn in_flight_by_node<'a>(&self, state: &'a ClusterState) -> HashMap<&'a str, usize> {
        let queued: HashSet<&ObjectKey> = self.pods.iter().collect();
        let mut counts = HashMap::new();
        for (pod, nomination) in state.nominations() {
            if !queued.contains(pod) {
                *counts.entry(&*nomination.node).or_default() += 1;
            }
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::Strategy, placement::planner::tests::nominate_quarters, state::fixtures::*,
    };

    #[test]
    fn the_pods_for_a_nodes_last_room_wait_for_those_ahead_but_not_for_ever() {
        let mut state = cluster(&["t4"]);
        let mut queue = ReleaseQueue::default();
        let start = start_time();
        let at = |seconds| start.plus_seconds(seconds).instant;
        // A quiet minute before the pods arrive is no stall.
        queue.take_due(&state, at(0));

        nominate_quarters(&mut state, 4, Strategy::Pack);
        for pod in state.nominations().keys() {
            queue.push(pod.clone());
        }
        assert_eq!(queue.take_due(&state, at(60)), [key("0"), key("1")]);

        state.set_nomination(&key("0"), None);
        assert_eq!(queue.take_due(&state, at(60)), [key("2")]);
        assert_eq!(queue.take_due(&state, at(61)), []);
        assert_eq!(queue.take_due(&state, at(72)), [key("3")]);
    }
}
