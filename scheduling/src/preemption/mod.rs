//! This module decides which pods make room for a waiting pod: idle ones, and those of lower
//! priority. Kubernetes does not preempt for the devices of DRA.
//!
//! Before anyone is evicted, the GPUs that the preemptor is to get are recorded on their Node. The
//! webhook then refuses to let the scheduler allocate that room to a rival. Any leader can finish
//! the work from the record.

mod bound_pods;
mod budget_victims;
mod choice;
mod evictions;
mod guard;
mod idle_pods;
mod progress;
mod reclaims;
mod room;
mod stage;
mod victims;

pub use bound_pods::{BoundPods, KeyedPod, disruption_budgets_allow};
pub use budget_victims::BudgetVictims;
pub use choice::{Choice, Chooser, Obstacle, Scope, suitable_nodes};
pub use evictions::{Preemption, Victim};
pub use guard::{Allocation, Guard};
pub use idle_pods::idle_events;
pub use progress::{Action, Preemptions, Progress};
pub use room::room_for;
pub use stage::Stage;
