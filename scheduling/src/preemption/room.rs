//! This file turns the choice of a node and of victims into the room that is kept for the preemptor.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tranche_api::kept_room::KeptRoom;

use super::{
    bound_pods::{BoundPods, KeyedPod, PodsOfClaim},
    choice::Choice,
};
use crate::{
    allocator::PodRequests,
    placement::nomination_for,
    state::{Nomination, UnboundPod},
};

/// How long room is kept for a pod that could have it, and that the scheduler does not bind.
pub(super) const BINDING_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

/// A record keeps whole seconds.
pub(super) fn in_whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// Counts the victims as ending, and works out what the pod then gets. `for_budget` are pods
/// that end anyway, and whose budget it waits for.
pub fn room_for<'a>(
    bound_pods: &mut BoundPods<'a>,
    pod: &UnboundPod<'a>,
    choice: &Choice<'a>,
    for_budget: &[KeyedPod<'a>],
) -> Option<(Nomination, KeptRoom)> {
    let node = choice.node;
    choice
        .victims
        .iter()
        .for_each(|victim| bound_pods.add_victim(*victim));
    let future = bound_pods.future_room(node, pod.pod);
    let results = PodRequests::of(bound_pods.state, pod).allocation_on(future.node())?;
    let nomination = nomination_for(node, &results, pod.pod.resources);
    let mut gpus: Vec<String> = nomination
        .devices
        .iter()
        .map(|(name, _)| name.to_string())
        .collect();
    gpus.sort();
    gpus.dedup();

    let lacks_cpu = !pod.pod.resources.fits_in(node.free_resources());
    let is_awaited = |tenant: &&PodsOfClaim| {
        let mut devices = tenant.devices();
        tenant.is_leaving_for(pod.pod)
            && (lacks_cpu || devices.any(|device| gpus.iter().any(|name| **name == *device.device)))
    };
    let tenants = bound_pods.on(node);
    let in_its_room = tenants
        .iter()
        .filter(is_awaited)
        .flat_map(|tenant| &tenant.pods);
    let victims: BTreeMap<_, _> = in_its_room
        .chain(&choice.victims)
        .chain(for_budget)
        .copied()
        .collect();

    let mut with_pod = future;
    with_pod.add(&nomination);
    let needs_free_room = results.iter().any(|result| {
        let (before, after) = (&node.gpus[result.gpu], &with_pod.node().gpus[result.gpu]);
        let has_released_claim = tenants.iter().any(|tenant| tenant.pods.is_empty());
        has_released_claim
            || !before
                .free(before.allocated)
                .fits_in(after.free(after.allocated))
    });
    let grace = victims
        .values()
        .map(|pod| pod.grace_seconds.min(bound_pods.max_grace));
    let wait = SignedDuration::from_secs(grace.max().unwrap_or(0).into()) + BINDING_TIMEOUT;
    let room = KeptRoom {
        pod: pod.pod.reference(pod.key),
        gpus,
        victims: victims
            .iter()
            .map(|(key, pod)| pod.reference(key))
            .collect(),
        own_victims: choice
            .victims
            .iter()
            .map(|(_, victim)| victim.uid.to_string())
            .collect(),
        idle_victims: choice
            .victims
            .iter()
            .filter(|(_, victim)| bound_pods.idle_since(victim).is_some())
            .map(|(_, victim)| victim.uid.to_string())
            .collect(),
        moves: Vec::new(),
        needs_free_room,
        until: in_whole_seconds(bound_pods.now + wait),
    };
    Some((nomination, room))
}
