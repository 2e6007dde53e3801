//! This module goes through the waiting pods, by priority and then by age, and gives each one
//! verdict. What a pod is given is no longer there for those behind it.
//!
//! The leader acts on the verdicts. Events, metrics, stand-ins, `why` and `plan` all report them.

mod admission;
mod applicants;
mod budget_turns;
mod expected_nodes;
mod leader;
mod moving;
mod pass;
mod preempting;
mod prospects;
mod report;
mod settings;
mod verdict;

pub use admission::{budget_ahead, check_turn};
pub use leader::{Decisions, Queue};
pub use report::{Report, UnmetDemand};
pub use settings::Settings;
pub use verdict::{Outcome, Verdict, Verdicts};

#[cfg(test)]
mod tests;
