//! This file decides whether an allocation would take room that is kept for a preemptor, or for the
//! replacement of a pod that moves.

use jiff::Timestamp;
use tranche_api::kept_room::{KeptRoom, PodReference};

use crate::{
    model::{AllocatedDevice, Claim, Destination, ObjectKey, Pod},
    state::ClusterState,
};

/// An allocation that the scheduler is writing.
pub struct Allocation<'a> {
    pub key: &'a ObjectKey,
    pub claim: &'a Claim,
    /// Of the pod that it is for.
    pub pod_uid: &'a str,
    pub priority: i32,
}

#[derive(Debug, PartialEq)]
pub enum Guard {
    Open,
    /// While these victims are there, the scheduler counts their room as taken, and so has chosen
    /// other room. Only the API server can tell whether they still are.
    OpenWhileThere(Vec<PodReference>),
    Closed,
}

fn has_no_victim_left(state: &ClusterState, room: &KeptRoom) -> bool {
    room.victims
        .iter()
        .all(|victim| state.pod(victim).is_none())
}

impl Allocation<'_> {
    pub fn guard(&self, state: &ClusterState, now: Timestamp) -> Guard {
        let mut victims = Vec::new();
        for device in self.claim.allocated_devices() {
            if self.takes_destination(state, device, now) {
                return Guard::Closed;
            }
            let rooms = state
                .node(&device.node)
                .map_or(&[][..], |node| node.kept_rooms());
            let on_device = rooms.iter().filter(|room| {
                now <= room.until.0 && room.gpus.iter().any(|name| **name == *device.device)
            });
            let (own, others): (Vec<_>, Vec<_>) =
                on_device.partition(|room| self.is_for(state, room));
            // Until its own victims have gone, what is free there has been freed for another preemptor.
            if let Some(own) = own.iter().find(|room| has_no_victim_left(state, room)) {
                // The leader may have given both the same room, while a watch was late.
                if others
                    .iter()
                    .any(|other| self.comes_after(state, own, other, now))
                {
                    return Guard::Closed;
                }
                continue;
            }
            for room in others
                .into_iter()
                .filter(|room| self.has_to_respect(state, room, now))
            {
                if room.needs_free_room || room.victims.is_empty() {
                    return Guard::Closed;
                }
                victims.extend(room.victims.iter().cloned());
            }
        }
        if victims.is_empty() {
            Guard::Open
        } else {
            Guard::OpenWhileThere(victims)
        }
    }

    /// Of two preemptors that could both start on one GPU, the higher goes first, and then the one that
    /// has evicted.
    fn comes_after(
        &self,
        state: &ClusterState,
        own: &KeptRoom,
        other: &KeptRoom,
        now: Timestamp,
    ) -> bool {
        let is_ahead =
            |(_, pod): (_, &Pod)| (pod.priority, other.evicts()) > (self.priority, own.evicts());
        state.pod(&other.pod).is_some_and(is_ahead)
            && has_no_victim_left(state, other)
            && self.has_to_respect(state, other, now)
    }

    fn takes_destination(
        &self,
        state: &ClusterState,
        device: &AllocatedDevice,
        now: Timestamp,
    ) -> bool {
        let (Some(node), Some(gpu)) = (state.node(&device.node), state.gpu(device)) else {
            return false;
        };
        let kept = node.destinations().iter().filter(|each| {
            now <= each.until.0 && each.has_gpu(&device.device) && !state.has_arrived(each)
        });
        let is_replacement = |destination: &Destination| {
            let pod = self
                .claim
                .owner
                .as_ref()
                .and_then(|pod| state.pods().get(&self.key.sibling(&pod.name)));
            pod.is_some_and(|pod| pod.owner == Some(destination.owner))
        };
        let devices = kept
            .clone()
            .flat_map(Destination::devices)
            .filter(|(name, _)| **name == *device.device);
        let reserved = devices.map(|(_, used)| used).reduce(|sum, used| sum + used);
        reserved.is_some_and(|reserved| {
            (gpu.allocated + reserved + device.used).exceeds(gpu.model.total)
        }) && !kept.clone().any(is_replacement)
    }

    fn is_for(&self, state: &ClusterState, room: &KeptRoom) -> bool {
        let names_claim = state.pod(&room.pod).is_some_and(|(key, pod)| {
            let mut names = pod
                .claims
                .iter()
                .filter_map(|reference| reference.claim.as_deref());
            names.any(|name| key.sibling(name) == *self.key)
        });
        room.pod.uid == self.pod_uid || names_claim
    }

    fn has_to_respect(&self, state: &ClusterState, room: &KeptRoom, now: Timestamp) -> bool {
        // A higher pod that took this room in place of its own would cause needless victims.
        let has_own_room = || {
            let mut rooms = state.marked_nodes().flat_map(|node| node.kept_rooms());
            rooms.any(|own| own.pod.uid == self.pod_uid && now <= own.until.0)
        };
        state.pod(&room.pod).is_some_and(|(key, pod)| {
            (pod.priority >= self.priority || has_own_room())
                && pod.node.is_none()
                && !pod.is_terminating
                && !state.pod_claims(key, pod).open.is_empty()
        })
    }
}
