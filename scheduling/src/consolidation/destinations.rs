//! This file keeps the room for each pod that moves, until its replacement has it.

use std::{collections::BTreeMap, sync::Arc};

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tranche_api::kept_room::{KeptRoom, Move};

use super::search::Moves;
use crate::{
    allocator::{NodeRoom, PodRequests},
    model::{ConsumedCapacity, Destination, Node, Now, ObjectKey, Resources},
    preemption::{Action, Preemptions},
    state::{ClusterState, Nomination, UnboundPod},
};

/// How much longer a destination is kept than the room of the waiting pod.
const MARGIN: SignedDuration = SignedDuration::from_mins(2);
/// A StatefulSet creates a pod only once the one before is ready, which can take a model this long.
const TIME_TO_GET_READY: SignedDuration = SignedDuration::from_mins(15);

/// What the leader remembers. The records on the nodes follow it.
#[derive(Default)]
pub struct Destinations {
    /// By the UID of the pod that moves. It is `None` until the records of earlier leaders have been read.
    kept: Option<BTreeMap<String, (Arc<str>, Destination)>>,
}

impl Destinations {
    fn all(&self) -> impl Iterator<Item = &(Arc<str>, Destination)> {
        self.kept.iter().flat_map(BTreeMap::values)
    }

    /// Forgets the moves that are over, and calls off those that have lost a destination.
    pub fn start_pass(&mut self, state: &ClusterState, preemptions: &mut Preemptions, now: Now) {
        let kept = self.kept.get_or_insert_with(|| {
            let records = state
                .marked_nodes()
                .flat_map(|node| node.destinations().iter().map(move |each| (node, each)));
            records
                .map(|(node, each)| (each.pod.uid.clone(), (node.name.clone(), each.clone())))
                .collect()
        });
        kept.retain(|uid, (node, destination)| {
            destination
                .replacement
                .take_if(|pod| state.pod(pod).is_none());
            let is_needed = match destination
                .replacement
                .as_ref()
                .and_then(|pod| state.pod(pod))
            {
                Some((_, pod)) => pod.node.is_none() || pod.moved_from().is_none(),
                None if preemptions.is_untouched(state, &destination.pod) => {
                    preemptions
                        .rooms()
                        .any(|(_, room)| room.move_of(uid).is_some())
                        && is_still_open(state, node, destination)
                }
                None => true,
            };
            is_needed && now.timestamp <= destination.until.0
        });
        let has_nowhere_to_go = |each: &Move| {
            preemptions.is_untouched(state, &each.pod) && !kept.contains_key(&each.pod.uid)
        };
        let rooms = preemptions
            .rooms()
            .filter(|(_, room)| room.moves.iter().any(has_nowhere_to_go));
        let called_off: Vec<String> = rooms.map(|(_, room)| room.pod.uid.clone()).collect();
        called_off.iter().for_each(|uid| preemptions.end(uid));
    }

    /// The room that neither a nomination nor an allocation counts yet.
    pub fn promised(&self, state: &ClusterState) -> Vec<Nomination> {
        let is_counted = |destination: &Destination| {
            let replacement = destination.replacement.as_ref();
            state.has_arrived(destination)
                || replacement.is_some_and(|pod| state.nominations().contains_key(&pod.into()))
        };
        let open = self
            .all()
            .filter(|(_, destination)| !is_counted(destination));
        open.map(|(node, destination)| to_nomination(node, destination))
            .collect()
    }

    pub fn has_any_on(&self, node: &str) -> bool {
        self.all().any(|(name, _)| **name == *node)
    }

    /// Records the moves here, and in the room of the pod that they are for.
    pub fn keep(&mut self, moves: &Moves, room: &mut KeptRoom) {
        for (pod, nomination) in &moves.pods {
            let amount = |(name, used): &(Box<str>, ConsumedCapacity)| {
                (
                    name.to_string(),
                    (used.whole == 0).then(|| used.amounts.rounded()),
                )
            };
            let siblings = moves
                .pods
                .iter()
                .filter(|(other, _)| other.keeps_name && other.owner == pod.owner)
                .count();
            let destination = Destination {
                pod: pod.pod.reference(pod.key),
                owner: pod.owner,
                keeps_name: pod.keeps_name,
                from: pod.place(),
                gpus: nomination.devices.iter().map(amount).collect(),
                resources: nomination.resources,
                replacement: None,
                until: Time(
                    room.until.0 + MARGIN + TIME_TO_GET_READY * siblings.saturating_sub(1) as i32,
                ),
            };
            room.moves.push(Move {
                pod: destination.pod.clone(),
                node: nomination.node.to_string(),
                gpus: nomination.gpus.iter().map(ToString::to_string).collect(),
            });
            let kept = self.kept.get_or_insert_default();
            kept.insert(
                destination.pod.uid.clone(),
                (nomination.node.clone(), destination),
            );
        }
    }

    pub fn is_replacement(&self, pod: &UnboundPod) -> bool {
        self.all().any(|(_, destination)| is_for(destination, pod))
    }

    /// The room that is kept for a pod, if it replaces one that has moved and still fits there. The
    /// flag says whether it has to wait for the CPU of that other pod.
    pub fn claim(
        &mut self,
        state: &ClusterState,
        preemptions: &Preemptions,
        pod: &UnboundPod,
    ) -> Option<(Nomination, bool)> {
        let is_known = self.is_replacement(pod);
        let is_its_own = |destination: &Destination| match is_known {
            true => is_for(destination, pod),
            false => {
                destination.replacement.is_none()
                    && pod.waiting.gated
                    && pod.pod.owner == Some(destination.owner)
                    && (!destination.keeps_name || destination.pod.name == pod.key.name())
                    && !preemptions.is_untouched(state, &destination.pod)
            }
        };
        let (node, destination) = self
            .kept
            .as_mut()?
            .values_mut()
            .find(|(_, each)| is_its_own(each))?;
        destination.replacement = Some(pod.pod.reference(pod.key));
        let gpus: Vec<_> = destination
            .gpus
            .iter()
            .map(|(name, _)| name.clone())
            .collect();
        let room = state
            .node(node)
            .filter(|node| node.satisfies(&pod.node_constraints))
            .map(|node| {
                let mut room = NodeRoom::of(node);
                room.keep_only(&gpus);
                room
            });
        let requests = PodRequests::of(state, pod);
        if let Some(mut room) = room {
            let has_to_wait = !requests.fit_on(room.node());
            room.remove(
                held_by_old_pod(state, node, destination),
                std::iter::empty(),
            );
            if requests.fit_on(room.node()) {
                return Some((to_nomination(node, destination), has_to_wait));
            }
        }
        // The record stays until the pod has its mark, but keeps nothing.
        (destination.gpus, destination.resources) = Default::default();
        None
    }

    /// Asks for the writes that make the nodes' records match ours, and that mark the replacements.
    pub fn finish_pass(&self, state: &ClusterState, preemptions: &mut Preemptions, now: Now) {
        let mut annotate = |node: &Node, destination: &Destination, is_wanted: bool| {
            let (node, key) = (node.name.clone(), destination.annotation_key());
            let text = is_wanted.then(|| serde_json::json!(destination).to_string());
            preemptions.ask(Action::Annotate { node, key, text }, now.instant);
        };
        for (name, destination) in self.all() {
            if let Some(node) = state
                .node(name)
                .filter(|node| !node.destinations().contains(destination))
            {
                annotate(node, destination, true);
            }
        }
        for node in state.marked_nodes() {
            for recorded in node.destinations() {
                let ours = self
                    .kept
                    .as_ref()
                    .and_then(|kept| kept.get(&recorded.pod.uid));
                if ours.is_none_or(|(name, _)| *name != node.name) {
                    annotate(node, recorded, false);
                }
            }
        }
        for (_, destination) in self.all() {
            let replacement = destination
                .replacement
                .as_ref()
                .and_then(|pod| state.pod(pod));
            if let Some((key, _)) = replacement.filter(|(_, pod)| pod.moved_from().is_none()) {
                let (pod, from) = (ObjectKey::clone(key), destination.from.clone());
                preemptions.ask(Action::MarkMoved { pod, from }, now.instant);
            }
        }
    }
}

fn is_for(destination: &Destination, pod: &UnboundPod) -> bool {
    destination
        .replacement
        .as_ref()
        .is_some_and(|own| own.uid == *pod.pod.uid)
}

fn held_by_old_pod(state: &ClusterState, node: &str, destination: &Destination) -> Resources {
    let old = state
        .pod(&destination.pod)
        .filter(|(_, pod)| pod.node.as_deref() == Some(node));
    old.map(|(_, pod)| pod.resources).unwrap_or_default()
}

/// Another pod can be allocated in the moment before the webhook sees the record.
fn is_still_open(state: &ClusterState, node: &str, destination: &Destination) -> bool {
    let mobility = state
        .pod(&destination.pod)
        .and_then(|(_, pod)| pod.mobility.as_deref());
    let (Some(node), Some(mobility)) = (state.node(node), mobility) else {
        return false;
    };
    let has_room = |(name, _): (&str, _)| {
        let all = node
            .destinations()
            .iter()
            .filter(|other| other.pod != destination.pod && !state.has_arrived(other));
        let kept = all
            .chain([destination])
            .flat_map(Destination::devices)
            .filter(|(other, _)| *other == name);
        node.gpu(name).is_some_and(|gpu| {
            !gpu.tainted
                && !kept
                    .fold(gpu.allocated, |sum, (_, used)| sum + used)
                    .exceeds(gpu.model.total)
        })
    };
    let free = node.free_resources() + held_by_old_pod(state, &node.name, destination);
    node.satisfies(&mobility.node_constraints)
        && destination.resources.fits_in(free)
        && destination.devices().all(has_room)
}

fn to_nomination(node: &Arc<str>, destination: &Destination) -> Nomination {
    Nomination {
        node: node.clone(),
        resources: destination.resources,
        devices: destination
            .devices()
            .map(|(name, used)| (name.into(), used))
            .collect(),
        gpus: destination.devices().map(|(name, _)| name.into()).collect(),
        owner: Some(destination.owner),
        spare: 0,
        chosen_at: None,
    }
}
