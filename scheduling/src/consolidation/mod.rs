//! This module moves running pods for a pod that waits only because the free memory is scattered.
//!
//! A move is a preemption whose victims have somewhere to go. That room is recorded on its Node
//! before anyone is evicted, and is kept until the replacement has it.

mod clearings;
mod destinations;
mod movable;
mod search;

pub use destinations::Destinations;
pub use movable::Rules;
pub use search::{MoveSearch, Moves};
