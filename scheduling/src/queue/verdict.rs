//! This file defines what the queue decides about one waiting pod.

use std::{collections::HashMap, sync::Arc};

use tranche_api::kept_room::KeptRoom;

use crate::{explain::Explanation, model::ObjectKey, preemption::Obstacle, state::Nomination};

#[derive(Clone, Debug)]
pub enum Outcome {
    HeldByBudget,
    /// With the GPUs that it is expected to get there.
    GoesTo(Box<Nomination>),
    /// Room is kept for it on this node, while the victims end.
    Preempts(Arc<str>, Box<KeptRoom>),
    /// It fits nowhere until a pod ends or a node comes.
    NeedsNode,
    /// It would not fit even if all other pods ended, nor on any node that an autoscaler is known
    /// to have.
    NeverRuns,
    /// It asks for no GPU of ours, or a later pass will get to it.
    Undecided,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub outcome: Outcome,
    /// Why it cannot start now, if GPUs or its budget are the reason.
    pub explanation: Option<Arc<Explanation>>,
    /// Why it does not preempt, although there are pods of lower priority in its way.
    pub obstacle: Option<Obstacle>,
}

impl Verdict {
    pub(super) fn new(outcome: Outcome, explanation: Option<Arc<Explanation>>) -> Self {
        Self {
            outcome,
            explanation,
            obstacle: None,
        }
    }
}

pub type Verdicts = HashMap<ObjectKey, Verdict>;
