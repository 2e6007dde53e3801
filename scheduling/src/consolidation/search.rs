//! This file finds the fewest moves that make room for a pod, and a place for each pod that moves.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use tranche_api::text::gpus_of_node;

use super::{
    clearings::{Clearing, clearings, fewest_moves},
    movable::{MovablePod, MovablePods, Rules},
};
use crate::{
    allocator::{Against, Allocator, Fit, NodeRoom, PodRequests},
    model::{CapacityName, ExpectedNode, GpuStrategy, Node, Strategy},
    placement::{PendingPod, WaitingPods, choose_gpus},
    preemption::BoundPods,
    state::{ClusterState, Nomination, UnboundPod},
};

const MAX_DESTINATIONS: usize = 64;
/// One search stops at this much work, with the best that it has found. Work is counted in nodes on
/// which a pod is tried once.
const MAX_WORK: usize = 20_000;
const WORK_OF_CLEARING: usize = 10;

/// The node that a pod gets, and where each pod goes that is in its way.
pub struct Moves<'a> {
    pub node: &'a Node,
    pub pods: Vec<(MovablePod<'a>, Nomination)>,
}

/// It lasts for one pass.
pub struct MoveSearch<'a> {
    state: &'a ClusterState,
    movable: MovablePods<'a>,
    /// For each kind of pod, the positions of nodes that had room for it. Room only shrinks.
    with_room: HashMap<u64, Rc<[usize]>>,
    pub work: usize,
}

impl<'a> MoveSearch<'a> {
    pub fn new(state: &'a ClusterState, rules: Rules) -> Self {
        Self {
            state,
            movable: MovablePods::new(state, rules),
            with_room: HashMap::new(),
            work: 0,
        }
    }

    /// `allowed` are the nodes that the pod may be given. `expected` are all nodes of the state, with
    /// what is promised to other pods.
    pub fn find(
        &mut self,
        bound_pods: &BoundPods<'a>,
        pod: &UnboundPod<'a>,
        allowed: &[&'a Node],
        expected: &[ExpectedNode<'a>],
    ) -> Option<Moves<'a>> {
        let allocator = Allocator::for_specs(self.state, pod.claims.specs()).ok()?;
        let may_move = |priority: i32| priority <= pod.pod.priority;
        let mut nodes: Vec<_> = allowed
            .iter()
            .filter(|node| {
                node.pods_with_claims
                    .iter()
                    .any(|each| each.may_move && may_move(each.priority))
            })
            .filter_map(|node| Some((fewest_moves(&allocator, node)?, *node)))
            .collect();
        // The work may run out, so nodes with more free memory go first.
        nodes.sort_by_cached_key(|(fewest, node)| {
            let free: u64 = node
                .real_gpus()
                .map(|gpu| gpu.free(gpu.expected).memory().floor_mib())
                .sum();
            (free == 0, *fewest, Reverse(free), &node.name)
        });
        self.work += allowed.len() / WORK_OF_CLEARING;

        let max_work = self.work + MAX_WORK;
        let mut best: Option<Moves> = None;
        for (fewest, node) in nodes {
            let to_beat = best.as_ref().map_or(usize::MAX, |best| best.pods.len());
            if self.work > max_work {
                break;
            }
            if fewest as usize >= to_beat {
                continue;
            }
            self.work += WORK_OF_CLEARING;
            let position = self.state.node_position(&node.name)?;
            let mut pods = self.movable.on(node);
            pods.retain(|each| {
                may_move(each.pod.priority)
                    && !bound_pods.is_ending(each.pod)
                    && bound_pods.may_evict(&[(each.key, each.pod)])
                    && !self.nodes_with_room(each, expected).is_empty()
            });
            let found = clearings(&allocator, &expected[position], &pods)
                .into_iter()
                .filter(|clearing| (1..to_beat).contains(&clearing.pods.len()))
                .find_map(|clearing| {
                    let leaving: Vec<_> = clearing.pods.iter().map(|each| &pods[*each]).collect();
                    let victims: Vec<_> = leaving.iter().map(|each| (each.key, each.pod)).collect();
                    if self.work > max_work || !bound_pods.may_evict(&victims) {
                        return None;
                    }
                    let cleared = self.with_pod(pod, &expected[position], &clearing, &leaving)?;
                    Some((
                        clearing.pods,
                        self.place_all(&leaving, (position, cleared), expected)?,
                    ))
                });
            if let Some((chosen, destinations)) = found {
                let leaving = pods
                    .into_iter()
                    .enumerate()
                    .filter(|(each, _)| chosen.contains(each));
                let pods = leaving.map(|(_, pod)| pod).zip(destinations).collect();
                best = Some(Moves { node, pods });
            }
        }
        best
    }

    /// The node as it is for the pods that move, if the waiting pod fits once they have left. Its
    /// GPUs are closed to them, since the room there is not free until they have ended.
    fn with_pod(
        &mut self,
        pod: &UnboundPod<'a>,
        node: &Node,
        clearing: &Clearing,
        leaving: &[&MovablePod],
    ) -> Option<Node> {
        self.work += 1;
        let gpus: Vec<String> = clearing
            .gpus
            .iter()
            .map(|each| node.gpus[*each].name().into())
            .collect();
        let mut room = NodeRoom::with_nominated_pods(node);
        let mut cleared = node.with_nominations();
        for each in leaving {
            room.remove(each.pod.resources, each.devices.iter().copied());
            cleared.requested = cleared.requested - each.pod.resources;
        }
        room.keep_only(&gpus);
        Nomination::of_whole_gpus(&node.name, &gpus, pod.pod.resources).add_to(&mut cleared);
        PodRequests::of(self.state, pod)
            .fit_on(room.node())
            .then_some(cleared)
    }

    /// The largest pod goes first, each to the fullest GPU that has room.
    fn place_all(
        &mut self,
        leaving: &[&MovablePod<'a>],
        cleared: (usize, Node),
        expected: &[ExpectedNode<'a>],
    ) -> Option<Vec<Nomination>> {
        let own_node = cleared.0;
        let mut changed = BTreeMap::from([cleared]);
        let mut destinations = Vec::new();
        for pod in leaving {
            let others = self.nodes_with_room(pod, expected);
            self.work += others.len();
            let options = others.iter().chain([&own_node]).filter_map(|position| {
                let node = changed.get(position).unwrap_or(&expected[*position]);
                let nomination = self.place_on(node, pod)?;
                let gpus = nomination
                    .positions(node)
                    .into_iter()
                    .map(|each| &node.gpus[each]);
                let free: f32 = gpus
                    .map(|gpu| {
                        gpu.model
                            .fraction(gpu.free(gpu.expected), CapacityName::Memory)
                    })
                    .sum();
                Some((
                    (
                        node.is_idle(),
                        (free * 1000.0) as u32,
                        *position != own_node,
                    ),
                    *position,
                    nomination,
                ))
            });
            let (_, position, nomination) = options.min_by_key(|(rank, ..)| *rank)?;
            nomination.add_to(
                changed
                    .entry(position)
                    .or_insert_with(|| expected[position].with_nominations()),
            );
            destinations.push(nomination);
        }
        Some(destinations)
    }

    fn place_on(&self, node: &Node, pod: &MovablePod<'a>) -> Option<Nomination> {
        if !node.satisfies(&pod.node_constraints)
            || !pod.pod.resources.fits_in(node.free_resources())
        {
            return None;
        }
        let pending = PendingPod {
            specs: pod.specs.clone(),
            resources: pod.pod.resources,
            node_constraints: &pod.node_constraints,
            strategy: Strategy::Pack,
            gpu_strategy: Some(GpuStrategy::Pack),
            owner: Some(pod.owner),
        };
        let nomination = choose_gpus(self.state, node, &pending, &WaitingPods::default())?;
        let place = gpus_of_node(&node.name, &nomination.gpus);
        let is_tainted = nomination
            .positions(node)
            .iter()
            .any(|each| node.gpus[*each].tainted);
        (!is_tainted && pod.pod.moved_from() != Some(&place)).then_some(nomination)
    }

    /// Nodes that lack CPU come last but still count, because a pod frees that on its own node.
    fn nodes_with_room(
        &mut self,
        pod: &MovablePod<'a>,
        expected: &[ExpectedNode<'a>],
    ) -> Rc<[usize]> {
        let (state, work) = (self.state, &mut self.work);
        let find = || {
            *work += expected.len() / WORK_OF_CLEARING;
            let Ok(allocator) = Allocator::for_specs(state, pod.specs.iter().copied()) else {
                return Rc::default();
            };
            let mut found: Vec<_> = (0..expected.len())
                .filter(|position| {
                    let node = &expected[*position];
                    node.satisfies(&pod.node_constraints)
                        && matches!(allocator.fit(node, Against::Expected), Fit::Yes(_))
                })
                .collect();
            found.sort_by_key(|position| {
                let node = &expected[*position];
                (
                    !pod.pod.resources.fits_in(node.free_resources()),
                    node.is_idle(),
                    &node.name,
                )
            });
            found.into_iter().take(MAX_DESTINATIONS).collect()
        };
        self.with_room
            .entry(pod.kind())
            .or_insert_with(find)
            .clone()
    }
}
