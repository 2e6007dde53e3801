//! This file puts the queue's verdict on a pod into words.

use tranche_api::kept_room::KeptRoom;
use tranche_scheduling::{
    model::ObjectKey,
    queue::{Outcome, Verdict},
    state::ClusterState,
};

use super::report::Cause;
use crate::chart_values::ChartValues;

/// Returns `None` if neither GPUs nor its budget keep the pod waiting.
pub fn cause(state: &ClusterState, key: &ObjectKey, mut values: ChartValues) -> Option<Cause> {
    let verdict = values.verdicts(state).remove(key)?;
    if let Outcome::Preempts(node, room) = &verdict.outcome
        && state
            .node(node)
            .is_some_and(|node| node.kept_rooms().iter().any(|kept| kept.pod == room.pod))
    {
        let message = match victims(room) {
            pods if pods.is_empty() => format!("room on {node} is kept for it"),
            pods => format!("room on {node} is kept for it until these have ended: {pods}"),
        };
        return Some(Cause::new("GpuPreempting", message));
    }
    let explanation = verdict.explanation.as_ref()?;
    let mut cause = Cause::new(explanation.reason.as_str(), &explanation.message)
        .with_remedy(&explanation.remedy);
    if let Some(prospect) = prospect(state, key, &verdict) {
        cause = cause.and(&prospect);
    } else if !values.queue.may_preempt {
        values.queue.may_preempt = true;
        if let Outcome::Preempts(..) = values.verdicts(state).remove(key)?.outcome {
            cause = cause.and(
                "pods of lower priority are in its way, and the chart value preemption is false",
            );
        }
    }
    Some(cause)
}

fn prospect(state: &ClusterState, key: &ObjectKey, verdict: &Verdict) -> Option<String> {
    let mut rooms = state.nodes().iter().flat_map(|node| node.kept_rooms());
    let own_room = rooms.find(|room| ObjectKey::from(&room.pod) == *key);
    match (&verdict.outcome, verdict.obstacle) {
        (_, Some(obstacle)) => Some(match own_room {
            Some(room) => format!("{obstacle}: {}", victims(room)),
            None => obstacle.to_string(),
        }),
        (Outcome::Preempts(_, room), _) if room.evicts => {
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
        .map(|victim| ObjectKey::from(victim).to_string())
        .collect();
    names.join(", ")
}
