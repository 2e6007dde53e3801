//! This file paces the release of nominated pods to the scheduler. A pod is in flight from its
//! release until it is bound.
//!
//! A pod is released when the order of its node's GPUs leads to those that were chosen for it. That
//! order changes only while no pod is about to be allocated by it.
//!
//! For a moment, the scheduler counts a share that it is writing twice. It would then take an almost
//! full GPU or node for full, and go on to the next. So the less spare room there is, the fewer pods
//! may be in flight.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use super::gpu_order::{GpuOrders, order_for, starting_with};
use crate::{
    allocator::{Against, Allocator, Fit},
    model::{Node, ObjectKey},
    state::{ClusterState, Nomination},
};

/// A pod in flight that the scheduler never takes holds up the others no longer than this.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Nor does it keep the order of the GPUs from changing for longer than this.
const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(3);
/// A pod that has waited so long for its GPUs takes any.
const GPU_TIMEOUT: Duration = Duration::from_secs(10);

/// The pods that have been decided on and still have their gate, oldest first.
#[derive(Default)]
pub struct ReleaseQueue {
    pods: Vec<ObjectKey>,
    released_at: HashMap<ObjectKey, Instant>,
    stall: Option<Stall>,
}

/// A time in which no pod was released and the number in flight did not change.
#[derive(Clone, Copy)]
struct Stall {
    since: Instant,
    in_flight: usize,
}

type NominatedPod<'a> = (&'a ObjectKey, &'a Nomination);

/// The nominated pods of one node.
#[derive(Default)]
struct NodeQueue<'a> {
    queued: Vec<NominatedPod<'a>>,
    in_flight: Vec<NominatedPod<'a>>,
    /// Those in flight that the scheduler is expected to allocate at any moment.
    awaited: Vec<&'a Nomination>,
}

impl ReleaseQueue {
    pub fn push(&mut self, pod: ObjectKey) {
        self.pods.push(pod);
    }

    /// Removes and returns the pods that may be released now.
    pub fn take_due(
        &mut self,
        state: &ClusterState,
        orders: &mut GpuOrders,
        now: Instant,
    ) -> Vec<ObjectKey> {
        self.released_at
            .retain(|_, time| now - *time < ALLOCATION_TIMEOUT);
        let by_node = self.by_node(state);
        let in_flight = by_node.values().map(|queue| queue.in_flight.len()).sum();
        let stall = match self.stall {
            Some(stall) if in_flight > 0 && in_flight == stall.in_flight => stall,
            _ => Stall {
                since: now,
                in_flight,
            },
        };
        let mut held = HashSet::new();
        if now - stall.since <= STALL_TIMEOUT {
            for (name, queue) in by_node {
                if let Some(node) = state.node(name) {
                    held.extend(queue.pods_to_hold(state, node, orders, now));
                }
            }
        }
        let due: Vec<ObjectKey> = self
            .pods
            .extract_if(.., |pod| !held.contains(pod))
            .collect();
        self.released_at
            .extend(due.iter().map(|pod| (pod.clone(), now)));
        self.stall = (due.is_empty() && !self.pods.is_empty()).then_some(stall);
        due
    }

    fn by_node<'a>(&self, state: &'a ClusterState) -> BTreeMap<&'a str, NodeQueue<'a>> {
        let mut by_node: BTreeMap<&str, NodeQueue> = BTreeMap::new();
        for pod in self
            .pods
            .iter()
            .filter_map(|key| state.nominations().get_key_value(key))
        {
            by_node.entry(&pod.1.node).or_default().queued.push(pod);
        }
        let queued: HashSet<&ObjectKey> = self.pods.iter().collect();
        for (key, nomination) in state
            .nominations()
            .iter()
            .filter(|(key, _)| !queued.contains(key))
        {
            let queue = by_node.entry(&nomination.node).or_default();
            queue.in_flight.push((key, nomination));
            let is_being_scheduled = state.pods().get(key).is_some_and(|pod| {
                pod.node.is_none()
                    && pod
                        .waiting
                        .as_ref()
                        .is_some_and(|waiting| !waiting.unschedulable)
            });
            if self.released_at.contains_key(key)
                && is_being_scheduled
                && !nomination.devices.is_empty()
            {
                queue.awaited.push(nomination);
            }
        }
        by_node
    }
}

impl<'a> NodeQueue<'a> {
    fn pods_to_hold(
        mut self,
        state: &ClusterState,
        node: &Node,
        orders: &mut GpuOrders,
        now: Instant,
    ) -> Vec<&'a ObjectKey> {
        let chooses_gpus =
            orders.can_change(node, now) && !self.fills_node_with_equal_pods(state, node);
        let mut held = Vec::new();
        let mut is_first = true;
        for (position, &(key, nomination)) in self.queued.iter().enumerate() {
            let has_waited = nomination
                .chosen_at
                .is_some_and(|time| now - time > GPU_TIMEOUT);
            let is_due = if !chooses_gpus || has_waited {
                self.in_flight.len() + position <= nomination.spare
            } else if !orders.is_changing(node) && order_suits(state, node, (key, nomination)) {
                is_first = false;
                self.has_spare_room(node, nomination)
            } else if is_first {
                // Later pods would keep the order in use for ever.
                let rest = &self.queued[position..];
                if self.awaited.is_empty() && !orders.is_changing(node) {
                    let wanted: Vec<_> = rest
                        .iter()
                        .flat_map(|(_, each)| each.positions(node))
                        .collect();
                    orders.change(node, &starting_with(node, &wanted), now);
                }
                held.extend(rest.iter().map(|(key, _)| *key));
                break;
            } else {
                false
            };
            if is_due {
                self.awaited.push(nomination);
            } else {
                held.push(key);
            }
        }
        held
    }

    /// Each GPU then ends with the same tenants, whichever pod takes which.
    fn fills_node_with_equal_pods(&self, state: &ClusterState, node: &Node) -> bool {
        let pods = self.queued.iter().chain(&self.in_flight);
        let unallocated = pods.filter(|(_, nomination)| !nomination.devices.is_empty());
        let mut kinds = unallocated
            .filter_map(|(key, _)| state.unbound_pod(key))
            .map(|pod| (pod.kind, pod.pod.owner));
        self.queued
            .last()
            .is_some_and(|(_, last)| last.spare == 0 && last.gpus.len() == 1)
            && node.destinations().is_empty()
            && kinds.next().is_some_and(|first| {
                let mut others = kinds.peekable();
                others.peek().is_some() && others.all(|other| other == first)
            })
    }

    fn has_spare_room(&self, node: &Node, nomination: &Nomination) -> bool {
        nomination.devices.iter().all(|(name, own)| {
            let ahead = self
                .awaited
                .iter()
                .flat_map(|other| &other.devices)
                .filter(|(other, _)| other == name);
            let Some(gpu) = node.gpu(name).filter(|_| ahead.clone().next().is_some()) else {
                return true;
            };
            let counted_twice =
                ahead.fold(gpu.allocated + *own, |sum, (_, used)| sum + *used + *used);
            !counted_twice.exceeds(gpu.model.total)
        })
    }
}

/// Whether the pod gets in the present order what it would get in the best one for it. The pods in
/// flight are left out, because the scheduler may take this one first.
fn order_suits(state: &ClusterState, node: &Node, (key, nomination): NominatedPod) -> bool {
    let best = order_for(node, nomination);
    let Some(pod) = state.unbound_pod(key).filter(|_| *node.order != best) else {
        return true;
    };
    let Ok(allocator) = Allocator::for_specs(state, pod.claims.specs()) else {
        return true;
    };
    let found_in = |order: &[usize]| match allocator.fit_in_order(node, order, Against::Allocated) {
        Fit::Yes(results) => {
            let mut gpus: Vec<_> = results.iter().map(|result| result.gpu).collect();
            gpus.sort();
            gpus
        }
        _ => Vec::new(),
    };
    found_in(&node.order) == found_in(&best)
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
        let orders = &mut GpuOrders::default();
        let start = start_time();
        let at = |seconds| start.plus_seconds(seconds).instant;
        // A quiet minute before the pods arrive is no stall.
        queue.take_due(&state, orders, at(0));

        nominate_quarters(&mut state, 4, Strategy::Pack);
        for pod in state.nominations().keys() {
            queue.push(pod.clone());
        }
        assert_eq!(queue.take_due(&state, orders, at(60)), [key("0"), key("1")]);

        state.set_nomination(&key("0"), None);
        assert_eq!(queue.take_due(&state, orders, at(60)), [key("2")]);
        assert_eq!(queue.take_due(&state, orders, at(61)), []);
        assert_eq!(queue.take_due(&state, orders, at(72)), [key("3")]);
    }
}
