//! This module decides which pods make room for a waiting pod of higher priority. Kubernetes does
//! not preempt for the devices of DRA.
//!
//! While the victims end, their node has a taint that only the preemptor tolerates. That keeps the
//! room from their replacements. The taint names the preemptor, so any leader can finish the work.

mod bound_pods;
mod choice;
mod progress;
mod victims;

pub use bound_pods::{BoundPods, disruption_budgets_allow};
pub use choice::{Choice, Obstacle, choose};
pub use progress::{Action, Preemption, Preemptions, TAINT, Victim, node_kept_for};

#[cfg(test)]
mod tests;
