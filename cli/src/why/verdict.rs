//! This file puts the queue's verdict on a pod into words.

use tranche_api::kept_room::{KeptRoom, Move};
use tranche_api::text::gpus_of_node;
use tranche_scheduling::{
    model::ObjectKey,
    queue::{Outcome, Verdict},
    state::ClusterState,
};

use super::report::{Cause, Placement};
use crate::chart_values::ChartValues;

/// Returns `None` if neither GPUs nor its budget keep the pod waiting.
pub fn cause(
    state: &ClusterState,
    key: &ObjectKey,
    verdict: &Verdict,
    values: &ChartValues,
) -> Option<Cause> {
    if let Outcome::Preempts(node, room) = &verdict.outcome
        && state
            .node(node)
            .is_some_and(|node| node.kept_rooms().iter().any(|kept| kept.pod == room.pod))
    {
        if !room.moves.is_empty() {
            let message = format!(
                "room on {} is kept for it while {}",
                gpus_of_node(node, &room.gpus),
                describe(&room.moves, "moves")
            );
            return Some(Cause::new("GpuMovingPods", message));
        }
        let message = match victims(room) {
            pods if pods.is_empty() => format!("room on {node} is kept for it"),
            pods => format!("room on {node} is kept for it until these have ended: {pods}"),
        };
        return Some(Cause::new("GpuPreempting", message));
    }
    let explanation = verdict.explanation.as_ref()?;
    let mut cause = Cause::new(explanation.reason.as_str(), &explanation.message)
        .with_remedy(&explanation.remedy);
    if let Some(prospect) = prospect(state, key, verdict) {
        cause = cause.and(&prospect);
    } else if let Some(hint) = setting_that_would_help(state, key, values.clone()) {
        cause = cause.and(&hint);
    }
    Some(cause)
}

fn setting_that_would_help(
    state: &ClusterState,
    key: &ObjectKey,
    mut values: ChartValues,
) -> Option<String> {
    (values.queue.may_preempt, values.queue.may_move) = (true, true);
    let Outcome::Preempts(_, room) = values.verdicts(state).remove(key)?.outcome else {
        return None;
    };
    Some(match room.moves.is_empty() {
        true => {
            "idle pods or pods of lower priority are in its way, and the chart value preemption is false".into()
        }
        false => format!(
            "with the chart value consolidation: whenBlocked, {}",
            describe(&room.moves, "would move")
        ),
    })
}

fn describe(moves: &[Move], verb: &str) -> String {
    let one = |each: &Move| {
        format!(
            "{} {verb} to {}",
            ObjectKey::from(&each.pod),
            each.destination()
        )
    };
    moves.iter().map(one).collect::<Vec<_>>().join(", and ")
}

/// The GPUs that a pod has, or is about to get.
pub fn placement(
    state: &ClusterState,
    key: &ObjectKey,
    verdict: Option<&Verdict>,
) -> Option<Placement> {
    let pod = state.pods().get(key)?;
    // The verdict on any other pod has only the first node that fits.
    let is_nominated = |node: &str| {
        pod.waiting
            .as_ref()
            .is_some_and(|waiting| match waiting.gated {
                true => !state.preferences_matter(&waiting.preferences, &waiting.node_constraints),
                false => waiting.nominated_node.as_deref() == Some(node),
            })
    };
    let claims = state.existing_claims(key, pod);
    let allocated: Vec<_> = claims.flat_map(|claim| claim.allocated_devices()).collect();
    let (node, gpus) = match (allocated.first(), verdict.map(|verdict| &verdict.outcome)) {
        (Some(first), _) => (
            &*first.node,
            allocated
                .iter()
                .map(|each| each.device.to_string())
                .collect(),
        ),
        (None, Some(Outcome::GoesTo(to))) if is_nominated(&to.node) => {
            (&*to.node, to.gpus.iter().map(ToString::to_string).collect())
        }
        (None, Some(Outcome::Preempts(node, room))) => (&**node, room.gpus.clone()),
        _ => return None,
    };
    Some(Placement {
        node: node.into(),
        gpus,
        is_allocated: !allocated.is_empty(),
    })
}

fn prospect(state: &ClusterState, key: &ObjectKey, verdict: &Verdict) -> Option<String> {
    let mut rooms = state.marked_nodes().flat_map(|node| node.kept_rooms());
    let own_room = rooms.find(|room| ObjectKey::from(&room.pod) == *key);
    match (&verdict.outcome, verdict.obstacle) {
        (_, Some(obstacle)) => Some(match own_room {
            Some(room) => format!("{obstacle}: {}", victims(room)),
            None => obstacle.to_string(),
        }),
        (Outcome::Preempts(_, room), _) if !room.moves.is_empty() => Some(format!(
            "it fits once {}",
            describe(&room.moves, "has moved")
        )),
        (Outcome::Preempts(_, room), _) if room.evicts() => {
            Some(format!("it can preempt {}", victims(room)))
        }
        (Outcome::Preempts(node, _), _) => {
            Some(format!("pods that are ending will leave room on {node}"))
        }
        (Outcome::GoesTo(nomination), _) => Some(format!(
            "pods that are ending will leave room on {}",
            nomination.node
        )),
        _ => None,
    }
}

fn victims(room: &KeptRoom) -> String {
    let names: Vec<_> = room
        .victims
        .iter()
        .map(|victim| {
            let idle = if room.is_idle_victim(&victim.uid) {
                " (idle)"
            } else {
                ""
            };
            format!("{}{idle}", ObjectKey::from(victim))
        })
        .collect();
    names.join(", ")
}
