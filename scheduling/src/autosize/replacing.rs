//! This file decides which pod of a workload is replaced, so that the next gets the learned size.

use std::time::Duration;

use jiff::Timestamp;
use tranche_api::units::Bytes;

use super::container::Replica;
use crate::{
    model::{AllocatedDevice, Autosize, ContainerSize, Deletion, GivenSize, Learned, Pod},
    state::{ClusterState, SizedPod},
};

/// A pod is far too large if it has twice the learned size, and at least this much more.
const MIN_SAVING: Bytes = Bytes::gib(1);
/// A pod that waits for less may only be seeing the end of the one before it.
const LONG_WAIT: Duration = Duration::from_secs(30);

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
    /// What the namespace's pods that wait for the budget ask for.
    pub held_by_budget: Bytes,
    /// What the pods that wait for a GPU ask for. They are ahead of a replacement.
    pub waited_for: Bytes,
}

/// Returns the container that is of the wrong size, with what it has and what it should have.
fn misfit<'a>(
    state: &ClusterState,
    (pod, live): (&'a SizedPod, &Pod),
    learned: &'a Learned,
    observe: Duration,
    now: Timestamp,
) -> Option<(&'a GivenSize, &'a ContainerSize)> {
    pod.containers().find_map(|(container, usage)| {
        let size = &container.size;
        let known = learned
            .of(&container.name, size.written_bytes)
            .filter(|known| known.size_bytes != size.learned_bytes)?;
        let (has, gets) = (size.given_bytes, known.size_bytes);
        let observation = Replica { pod, size, usage }.observation(observe, now);
        let needed = observation.map_or(Bytes(0), |each| each.needed());
        // One that has grown before and still works may only be filling a cache, which takes time to tell.
        let may_grow = has <= size.written_bytes || live.age(now) >= observe;
        // A Job's pod that gets on with its work would lose it.
        let can_go =
            !live.disruption.is_ready() || (live.deletion == Deletion::Harmless && may_grow);
        let is_too_small = needed > has && gets >= needed && can_go;
        let is_too_large = known.fixed_bytes.is_none()
            && has >= gets + gets.max(MIN_SAVING)
            && gets >= known.need.size()
            && live.deletion == Deletion::Harmless;
        let waits_in_vain = has > gets
            && known.stopped_by.is_some()
            && live.deletion != Deletion::MayFailOwner
            && live.age(now) >= LONG_WAIT
            && live.node.is_none()
            && !pod.has_gpu(state);
        (is_too_small || is_too_large || waits_in_vain).then_some((size, known))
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
    // A pod that cannot be moved may depend on its node in ways that are not known here.
    let allowed = state.nodes().iter().filter(|node| {
        let can_move = live
            .mobility
            .as_ref()
            .is_some_and(|mobility| mobility.volume_claims.is_empty());
        (can_move || live.node.as_deref() == Some(&node.name))
            && node.satisfies(&pod.autosized.node_constraints)
    });
    allowed
        .flat_map(|node| node.real_gpus().map(move |gpu| (node, gpu)))
        .any(|(node, gpu)| {
            let is_here = |device: &&&AllocatedDevice| {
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
    observe: Duration,
    now: Timestamp,
) -> Option<Replacement<'a>> {
    let live_pods = || pods.iter().filter_map(|pod| Some((pod, pod.live?)));
    let misfit = |pod, live| misfit(state, (pod, live), learned, observe, now);
    let is_under_way = |(pod, live): (&'a SizedPod, &'a Pod)| {
        let was_resized = pod
            .containers()
            .any(|(container, _)| container.size.given_bytes != container.size.written_bytes);
        live.is_terminating
            || (was_resized && !live.disruption.is_ready() && misfit(pod, live).is_none())
    };
    if live_pods().any(is_under_way) {
        return None;
    }
    let candidates = live_pods().filter(|(pod, _)| pod.autosized.mode == Autosize::Recreate);
    let misfits = candidates.filter_map(|(pod, live)| Some((pod, live, misfit(pod, live)?)));
    let (pod, live, (size, known)) =
        misfits.min_by_key(|(pod, live, _)| (live.disruption.is_ready(), pod.created))?;
    let (has, gets) = (size.given_bytes, known.size_bytes);
    // A pod that does not work has nothing to lose.
    let obstacle = if !live.disruption.is_ready() {
        None
    } else if live_pods().any(|(pod, _)| {
        pod.containers()
            .any(|(container, _)| container.size.is_refused)
    }) {
        Some("a pod with the learned size has been refused")
    } else if room
        .free_budget
        .is_some_and(|free| gets + room.held_by_budget > free + has)
    {
        Some("the namespace's budget has no room for that")
    } else {
        (!has_room(state, pod, live, gets, room.waited_for))
            .then_some("no GPU is sure to have room for its replacement")
    };
    Some(Replacement {
        pod,
        message: format!(
            "container {} has {has} and should have {gets}, because {}",
            known.name, known.reason
        ),
        obstacle,
    })
}
