//! This file decides in which order each node's ResourceSlice lists its GPUs.
//!
//! The scheduler takes the first GPU that fits, so the order is how a pod gets the GPU that was
//! chosen for it. While no such pod is on its way, the order is the best one for any small pod,
//! which serves those that have no gate.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tranche_api::units::MIN_SHARE;

use super::gpu_choice::Criteria;
use crate::{
    model::{ConsumedCapacity, Gpu, GpuStrategy, Node, fingerprint},
    state::{ClusterState, Nomination},
};

/// A write that the watch has not brought by then counts as failed.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// After a failure, a node's pods go without the choice of a GPU for so long. For the writes that no
/// pod waits for, it doubles with each failure.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const MAX_DOUBLINGS: u32 = 6;
/// The driver of 0.2.0 undoes every order. A write is remembered so long, to see that.
const UNDONE_WITHIN: Duration = Duration::from_secs(30);
/// This limits only the writes that no pod waits for.
const MAX_WRITES_PER_SECOND: usize = 20;

/// A change to the order of one slice.
#[derive(Clone, Debug, PartialEq)]
pub struct Reorder {
    pub node: Arc<str>,
    pub slice: String,
    /// The names of all its devices, as they are and as they should be.
    pub from: Vec<String>,
    pub to: Vec<String>,
}

struct Written {
    at: Instant,
    generation: i64,
    /// A hash of the devices, whatever their order.
    devices: u64,
    /// The order that it replaces, until the watch has brought another.
    replaces: Option<Arc<[usize]>>,
}

struct Failure {
    at: Instant,
    doublings: u32,
}

impl Failure {
    fn long_pause(&self) -> Duration {
        PAUSE_AFTER_FAILURE * 2_u32.pow(self.doublings)
    }
}

#[derive(Default)]
pub struct GpuOrders {
    written: HashMap<Arc<str>, Written>,
    failures: HashMap<Arc<str>, Failure>,
    in_last_second: Vec<Instant>,
    /// By a node's position: its version when its order was last found right.
    checked: Vec<u64>,
    writes: Vec<Reorder>,
}

impl GpuOrders {
    pub fn record_failure(&mut self, node: Arc<str>, now: Instant) {
        self.written.remove(&node);
        let doublings = self
            .failures
            .get(&node)
            .map_or(0, |earlier| (earlier.doublings + 1).min(MAX_DOUBLINGS));
        self.failures.insert(node, Failure { at: now, doublings });
    }

    /// Finds out what has become of the writes.
    pub fn observe(&mut self, state: &ClusterState, now: Instant) {
        self.failures
            .retain(|_, failure| now - failure.at < 4 * failure.long_pause());
        self.in_last_second
            .retain(|time| now - *time < Duration::from_secs(1));
        let mut failed = Vec::new();
        self.written.retain(|name, written| {
            let slice = state
                .node(name)
                .and_then(|node| Some((node, node.only_slice()?.1)));
            let Some((node, generation)) = slice else {
                return false;
            };
            written.replaces.take_if(|old| *old != node.order);
            let (age, is_awaited) = (now - written.at, written.replaces.is_some());
            let is_undone = generation > written.generation && devices_of(node) == written.devices;
            if is_undone || (is_awaited && age > WRITE_TIMEOUT) {
                failed.push(name.clone());
            }
            generation == written.generation && age < UNDONE_WITHIN
        });
        failed
            .into_iter()
            .for_each(|node| self.record_failure(node, now));
    }

    pub fn can_change(&self, node: &Node, now: Instant) -> bool {
        node.gpu_count() > 1
            && node.only_slice().is_some()
            && self
                .failures
                .get(&node.name)
                .is_none_or(|failure| now - failure.at >= PAUSE_AFTER_FAILURE)
    }

    /// Whether the node's order has been looked at since the node last changed, or cannot be changed.
    pub fn is_settled(&self, state: &ClusterState, name: &str, now: Instant) -> bool {
        state.node_position(name).is_none_or(|position| {
            let node = &state.nodes()[position];
            !self.can_change(node, now)
                || self.is_resting(node, now)
                || self.checked.get(position) == Some(&node.version)
        })
    }

    fn is_resting(&self, node: &Node, now: Instant) -> bool {
        self.failures
            .get(&node.name)
            .is_some_and(|failure| now - failure.at < failure.long_pause())
    }

    pub fn is_changing(&self, node: &Node) -> bool {
        self.written
            .get(&node.name)
            .is_some_and(|written| written.replaces.is_some())
    }

    pub fn change(&mut self, node: &Node, order: &[usize], now: Instant) {
        let Some((slice, generation)) = node.only_slice().filter(|_| *node.order != *order) else {
            return;
        };
        let names = |order: &[usize]| {
            order
                .iter()
                .map(|each| node.gpus[*each].name().into())
                .collect()
        };
        self.writes.push(Reorder {
            node: node.name.clone(),
            slice: slice.into(),
            from: names(&node.order),
            to: names(order),
        });
        let (replaces, devices) = (Some(node.order.clone()), devices_of(node));
        self.in_last_second.push(now);
        self.written.insert(
            node.name.clone(),
            Written {
                at: now,
                generation,
                devices,
                replaces,
            },
        );
    }

    /// Orders the nodes that no pod is on its way to, and returns all writes of this pass.
    pub fn finish_pass(
        &mut self,
        state: &ClusterState,
        strategy: GpuStrategy,
        now: Instant,
    ) -> Vec<Reorder> {
        let on_their_way = state
            .nominations()
            .values()
            .filter(|each| !each.devices.is_empty());
        let busy: HashSet<&str> = on_their_way.map(|nomination| &*nomination.node).collect();
        self.checked.resize(state.nodes().len(), 0);
        for (position, node) in state.nodes().iter().enumerate() {
            if self.checked[position] == node.version
                || !self.can_change(node, now)
                || self.is_changing(node)
            {
                continue;
            }
            let around_kept_room = starting_with(node, &[]);
            if *node.order != around_kept_room {
                self.change(node, &around_kept_room, now);
            } else if self.in_last_second.len() < MAX_WRITES_PER_SECOND
                && !self.is_resting(node, now)
                && !busy.contains(&*node.name)
            {
                match for_any_pod(state, node, strategy) {
                    Some(order) => self.change(node, &order, now),
                    None => self.checked[position] = node.version,
                }
            }
        }
        std::mem::take(&mut self.writes)
    }
}

fn devices_of(node: &Node) -> u64 {
    fingerprint(Vec::from_iter(
        node.gpus
            .iter()
            .map(|gpu| (gpu.info.id, gpu.info.taints.len())),
    ))
}

/// The order in which a pod gets the GPUs that were chosen for it.
pub fn order_for(node: &Node, nomination: &Nomination) -> Vec<usize> {
    starting_with(node, &nomination.positions(node))
}

/// The node's order with these positions first. GPUs that are kept for a preemptor stay last, or the
/// scheduler would be refused such a one again and again, and never try the others. That also goes for
/// a preemptor at another's room, so the room that has been free for longest comes first among them.
pub fn starting_with(node: &Node, first: &[usize]) -> Vec<usize> {
    let closed = node
        .kept_rooms()
        .iter()
        .filter(|room| room.needs_free_room || room.victims.is_empty());
    let mut order = node.order.to_vec();
    order.sort_by_key(|position| {
        let gpu = &node.gpus[*position];
        let own = closed
            .clone()
            .filter(|room| room.gpus.contains(&gpu.info.name));
        let kept = own
            .map(|room| (!room.victims.is_empty(), room.until.0))
            .min();
        let turn = first.iter().position(|each| each == position);
        (!gpu.placeholder, kept, turn.unwrap_or(usize::MAX))
    });
    order
}

/// Returns `None` if the present order gives the smallest pod the same GPU.
fn for_any_pod(state: &ClusterState, node: &Node, strategy: GpuStrategy) -> Option<Vec<usize>> {
    // Whether it books SMs is not known, so it counts as keeping away from nobody.
    let smallest = |gpu: &Gpu| {
        let amounts = gpu.model.consume(&[Some(MIN_SHARE.into()), None, None])?;
        (gpu.model.shareable && !gpu.tainted).then(|| ConsumedCapacity {
            amounts,
            ..ConsumedCapacity::default()
        })
    };
    let is_destination = |gpu: &Gpu| {
        node.destinations()
            .iter()
            .any(|each| each.has_gpu(gpu.name()))
    };
    let mut ranked = Criteria::new(strategy, state.recent_sizes()).rank(node, smallest);
    // The webhook may refuse a pod the room that is kept there.
    ranked.sort_by_key(|(position, _)| is_destination(&node.gpus[*position]));
    let with_room: Vec<usize> = ranked
        .iter()
        .filter(|(_, cost)| cost.is_finite())
        .map(|(position, _)| *position)
        .collect();
    let order = starting_with(node, &with_room);
    let first_with_room =
        |order: &[usize]| order.iter().copied().find(|each| with_room.contains(each));
    (first_with_room(&order) != first_with_room(&node.order)).then_some(order)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use serde_json::json;

    use crate::state::fixtures::*;

    #[test]
    fn open_gpus_come_before_free_rooms_by_age_and_those_before_rooms_with_victims() {
        let mut state = cluster(&["t4:4"]);
        let room = |gpu: &str, minute: u32, victims: usize| {
            let pod = json!({"namespace": "ns", "name": gpu, "uid": gpu});
            let until = format!("2026-01-01T00:0{minute}:00Z");
            let room = json!({"pod": pod, "gpus": [gpu], "victims": vec![&pod; victims], "ownVictims": [], "needsFreeRoom": true, "until": until});
            (
                format!("preemption.tranche.dev/{gpu}"),
                json!(room.to_string()),
            )
        };
        let annotations =
            serde_json::Map::from_iter([room("g0", 1, 1), room("g1", 3, 0), room("g2", 2, 0)]);
        state.apply::<core::Node>(&parse(
            json!({"metadata": {"name": "n0", "annotations": annotations}}),
        ));
        let node = state.node("n0").unwrap();
        let names = super::starting_with(node, &[])
            .into_iter()
            .map(|position| node.gpus[position].name());
        assert_eq!(
            Vec::from_iter(names.filter(|name| name.starts_with('g'))),
            ["g3", "g2", "g1", "g0"]
        );
    }
}
