//! This module predicts what kube-scheduler would allocate for some claims on one node.
//!
//! It never allocates anything. Placement, explanations and budgets use its predictions, and an
//! end-to-end test compares them with the real scheduler.

mod fit;
mod matcher;
mod room;
mod search;

pub use fit::Allocator;
pub use matcher::{DeviceMatch, Matcher, RequestMatchers};
pub use room::{NodeRoom, PodRequests};
pub use search::{Against, AllocationResult, Fit};
