//! This file decides which pod of a workload is replaced, so that the next gets the learned size.

use tranche_api::units::Bytes;

use super::learning::Observation;
use crate::{
    model::{Autosize, ContainerSize, Deletion, GivenSize, Learned, Pod},
    state::{ClusterState, SizedPod},
};

/// A pod is far too large if it has twice the learned size, and at least this much more.
const MIN_SAVING: Bytes = Bytes::gib(1);

pub struct Replacement<'a> {
    pub pod: &'a SizedPod<'a>,
    pub message: String,
    /// Why it has to wait, if it does.
    pub obstacle: Option<&'static str>,
}

/// What a replacement can count on.
#[derive(Clone, Copy)]
pub struct Room {
    pub free_budget: Option<Bytes>,
    /// What the pods that wait for a GPU ask for. They are ahead of a replacement.
    pub waited_for: Bytes,
}

/// Returns the container that is of the wrong size, with what it has and what it should have.
fn misfit<'a>(
    pod: &'a SizedPod,
    live: &Pod,
    learned: &'a Learned,
) -> Option<(&'a str, &'a GivenSize, &'a ContainerSize)> {
    pod.containers().find_map(|(container, usage)| {
        let size = &container.size;
        let known = learned.containers.get(&container.name).filter(|known| {
            known.written_bytes == size.written_bytes && known.size_bytes != size.learned_bytes
        })?;
        let (has, gets) = (size.given_bytes, known.size_bytes);
        let needed = usage.map_or(Bytes(0), |usage| {
            Observation {
                size,
                usage,
                is_settled: false,
            }
            .needed()
        });
        let is_too_small = needed > has && gets >= needed;
        // A Job's pod that gets on with its work would lose it.
        let loses_no_work = live.deletion == Deletion::Harmless || !live.disruption.is_ready();
        let is_too_large = known.fixed_bytes.is_none() && has >= gets + gets.max(MIN_SAVING);
        let waits_in_vain = live.node.is_none() && has > gets && known.stopped_by.is_some();
        let is_wrong = (is_too_small && loses_no_work)
            || (is_too_large && live.deletion == Deletion::Harmless)
            || waits_in_vain;
        is_wrong.then_some((&*container.name, size, known))
    })
}

/// Counts only memory. The pod's own GPU is the first choice of the pods that wait, too.
fn has_room(
    state: &ClusterState,
    pod: &SizedPod,
    live: &Pod,
    size: Bytes,
    waited_for: Bytes,
) -> bool {
    let own: Vec<_> = state
        .existing_claims(pod.key, live)
        .flat_map(|claim| claim.allocated_devices())
        .collect();
    let allowed = state.nodes().iter().filter(|node| {
        live.mobility
            .as_ref()
            .is_none_or(|own| node.satisfies(&own.node_constraints))
    });
    allowed
        .flat_map(|node| node.real_gpus().map(move |gpu| (node, gpu)))
        .any(|(node, gpu)| {
            let is_here = |device: &&&crate::model::AllocatedDevice| {
                *device.node == *node.name && *device.device == *gpu.name()
            };
            let freed = own
                .iter()
                .filter(is_here)
                .map(|device| device.used.amounts.memory())
                .max();
            let free = gpu.free(gpu.expected).memory();
            !gpu.tainted
                && (free >= size || freed.is_some_and(|freed| free + freed >= size + waited_for))
        })
}

/// Returns nothing while an earlier replacement is under way.
pub fn choose<'a>(
    state: &ClusterState,
    pods: &'a [SizedPod<'a>],
    learned: &Learned,
    room: Room,
) -> Option<Replacement<'a>> {
    let live_pods = || pods.iter().filter_map(|pod| Some((pod, pod.live?)));
    let is_under_way = |(pod, live): (&SizedPod, &Pod)| {
        let was_resized = pod
            .containers()
            .any(|(container, _)| container.size.given_bytes != container.size.written_bytes);
        live.is_terminating
            || (was_resized && !live.disruption.is_ready() && misfit(pod, live, learned).is_none())
    };
    if live_pods().any(is_under_way) {
        return None;
    }
    let candidates = live_pods().filter(|(pod, _)| pod.autosized.mode == Autosize::Recreate);
    let misfits =
        candidates.filter_map(|(pod, live)| Some((pod, live, misfit(pod, live, learned)?)));
    let (pod, live, (name, size, known)) =
        misfits.min_by_key(|(pod, live, _)| (live.disruption.is_ready(), pod.created))?;
    let (has, gets) = (size.given_bytes, known.size_bytes);
    // A pod that does not work has nothing to lose.
    let obstacle = if !live.disruption.is_ready() {
        None
    } else if room.free_budget.is_some_and(|free| gets - has > free) {
        Some("the namespace's budget has no room for that")
    } else {
        (!has_room(state, pod, live, gets, room.waited_for))
            .then_some("no GPU is sure to have room for its replacement")
    };
    Some(Replacement {
        pod,
        message: format!(
            "container {name} has {has} and should have {gets}, because {}",
            known.reason
        ),
        obstacle,
    })
}
