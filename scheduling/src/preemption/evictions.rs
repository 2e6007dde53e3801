//! This file describes the evictions that are made for one pod, with their Events.

use tranche_api::{
    event::{EventSpec, InvolvedObject},
    kept_room::{KeptRoom, PodReference},
    text::{plural, short_duration},
};

use super::bound_pods::{BoundPods, KeyedPod};
use crate::{
    model::{Deletion, Disruption, ObjectKey, Pod},
    state::UnboundPod,
};

#[derive(Clone, Debug)]
pub struct Victim {
    pub key: ObjectKey,
    pub uid: Box<str>,
    pub disruption: Disruption,
    pub deletion: Deletion,
    /// Set if its own grace period is longer than a victim's may be.
    pub grace_seconds: Option<u32>,
    pub is_moved: bool,
    /// Present if it goes because it is idle. The status of its claims then has to confirm that.
    pub idle_since: Option<jiff::Timestamp>,
    pub claims: Vec<Box<str>>,
    pub event: EventSpec,
}

#[derive(Clone, Debug)]
pub struct Preemption {
    pub pod: PodReference,
    pub victims: Vec<Victim>,
    pub event: EventSpec,
}

impl Preemption {
    pub(super) fn new(
        bound_pods: &BoundPods,
        pod: &UnboundPod,
        (node, room): (&str, &KeptRoom),
        victims: &[KeyedPod],
    ) -> Self {
        let count = plural(victims.len(), "pod");
        let idle = victims
            .iter()
            .filter(|(_, victim)| room.is_idle_victim(&victim.uid))
            .count();
        let which = match idle {
            0 => format!("{count} of lower priority"),
            _ if idle == victims.len() => plural(idle, "idle pod"),
            _ => format!(
                "{} and {} of lower priority",
                plural(idle, "idle pod"),
                victims.len() - idle
            ),
        };
        let is_on_node = |(_, victim): &KeyedPod| victim.node.as_deref() == Some(node);
        let (reason, message) = if !room.moves.is_empty() {
            (
                "GpuMovingPods",
                format!("it moves {count} to other GPUs, and room on {node} is kept for it"),
            )
        } else if victims.iter().all(is_on_node) {
            (
                "GpuPreempting",
                format!("it evicts {which} from {node}, where room is kept for it"),
            )
        } else {
            (
                "GpuPreempting",
                format!("it evicts {which} to get their budget, and room on {node} is kept for it"),
            )
        };
        Self {
            pod: pod.pod.reference(pod.key),
            victims: victims
                .iter()
                .map(|victim| to_victim(bound_pods, *victim, pod, room))
                .collect(),
            event: EventSpec::normal(subject(pod.key, pod.pod), reason, message),
        }
    }
}

fn subject(key: &ObjectKey, pod: &Pod) -> InvolvedObject {
    InvolvedObject::pod(key.namespace(), key.name(), &pod.uid)
}

fn to_victim(
    bound_pods: &BoundPods,
    (key, victim): KeyedPod,
    preemptor: &UnboundPod,
    room: &KeptRoom,
) -> Victim {
    let max_grace = bound_pods.max_grace;
    // The victim's owner may not be allowed to see the other namespace.
    let name = if key.namespace() == preemptor.key.namespace() {
        preemptor.key.name()
    } else {
        &preemptor.pod.uid
    };
    let node = victim.node.as_deref().unwrap_or_default();
    let moved = room.move_of(&victim.uid);
    let idle_since = bound_pods
        .idle_since(victim)
        .filter(|_| room.is_idle_victim(&victim.uid));
    let claims = victim.claims.iter().filter_map(|each| each.claim.clone());
    let mut message = match moved {
        Some(to) => format!(
            "it was evicted from {node} to make room for the pod {name}, and room on {} is kept for its replacement",
            to.destination()
        ),
        None if let Some(since) = idle_since => format!(
            "it has not used its GPU for {}, and was evicted from {node} to make room for the pod {name}",
            short_duration(bound_pods.now.duration_since(since).unsigned_abs())
        ),
        None => format!(
            "it has priority {}, and was evicted from {node} to make room for the pod {name}, which has priority {}",
            victim.priority, preemptor.pod.priority
        ),
    };
    let grace_seconds =
        (victim.is_terminating || victim.grace_seconds > max_grace).then_some(max_grace);
    if grace_seconds.is_some() {
        message += &format!("; it has {max_grace} s to end, which is the most that a victim gets");
    }
    Victim {
        key: key.clone(),
        uid: victim.uid.clone(),
        disruption: victim.disruption.clone(),
        deletion: victim.deletion,
        grace_seconds,
        is_moved: moved.is_some(),
        idle_since,
        claims: claims.collect(),
        event: match moved {
            Some(_) => EventSpec::normal(subject(key, victim), "GpuMoved", message),
            None if idle_since.is_some() => {
                EventSpec::warning(subject(key, victim), "GpuReclaimed", message)
            }
            None => EventSpec::warning(subject(key, victim), "GpuPreempted", message),
        },
    }
}
