//! This file lets the webhook hand out a budget in the order of the queue.

use jiff::Timestamp;

use super::{
    budget_turns::{BudgetTurns, Turn},
    prospects::Prospects,
};
use crate::{
    autoscaling::NodeTypes,
    budget::{Charge, Charges, NewClaim, Refusal},
    model::ObjectKey,
    preemption::Stage,
    state::{ClusterState, UnboundPod},
};

fn turns_in<'a>(
    charges: &Charges<'a>,
    prospects: &mut Prospects,
    namespace: &'a str,
    without: Option<&ObjectKey>,
) -> BudgetTurns<'a> {
    let state = charges.state;
    let pods: Vec<_> = state
        .unbound_pods_in(namespace)
        .filter(|pod| Some(pod.key) != without)
        .collect();
    let rooms = state.marked_nodes().flat_map(|node| node.kept_rooms());
    let rooms: Vec<_> = rooms
        .filter(|room| room.pod.namespace == namespace)
        .collect();
    let stage_of = |pod: &UnboundPod| {
        let room = rooms.iter().find(|room| room.pod.uid == *pod.pod.uid);
        Stage::of(room.copied(), |victim| {
            state
                .pod(victim)
                .is_some_and(|(_, pod)| !pod.is_terminating)
        })
    };
    // The time matters only for the claims that are taken back.
    BudgetTurns::new(
        (charges, prospects),
        namespace,
        &pods,
        stage_of,
        Timestamp::MIN,
    )
}

/// Checks that a new claim takes nothing that a pod ahead of its own is to get. A claim of no
/// waiting pod comes last among those of priority 0.
pub fn check_turn(
    state: &ClusterState,
    node_types: Option<&NodeTypes>,
    claim: &NewClaim,
) -> Result<(), Refusal> {
    let charges = Charges::new(state);
    let mut prospects = Prospects::new(state, node_types);
    let turns = turns_in(&charges, &mut prospects, claim.key.namespace(), None);
    let owner = claim.owner.as_ref().and_then(|owner| {
        let pod = state.unbound_pod(&claim.key.sibling(&owner.name))?;
        (pod.pod.uid == owner.uid).then_some(pod)
    });
    let Some(pod) = owner else {
        let asked = turns.limits.count(charges.of_spec(&claim.spec), 1);
        return Ok(turns
            .limits
            .check_behind(turns.ahead_of(0), turns.used, asked)?);
    };
    match turns.turn_of(pod.key) {
        Turn::Granted | Turn::Next(_) => Ok(()),
        Turn::Waits { exceeded, .. } => Err(exceeded.clone().into()),
        Turn::TooBig => {
            let explanation = prospects.of(&pod).explanation.clone();
            Err(Refusal::NeverRuns(
                explanation
                    .map(|each| each.message.clone())
                    .unwrap_or_default(),
            ))
        }
    }
}

/// How much of its namespace's budget the newest pod, which has no claims yet, has to leave to
/// others.
pub fn budget_ahead(state: &ClusterState, pod: &ObjectKey, priority: i32) -> Charge {
    let mut prospects = Prospects::new(state, None);
    turns_in(
        &Charges::new(state),
        &mut prospects,
        pod.namespace(),
        Some(pod),
    )
    .ahead_of(priority)
}
