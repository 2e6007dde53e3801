//! This module says why a pod's claims cannot be allocated, with numbers and a remedy. The
//! scheduler's own message is only "cannot allocate all claims".

mod diagnosis;
mod explanation;
mod node_set;
mod other_scheduler;
mod pod;
mod summary;

pub use explanation::{Explanation, Reason};
pub use node_set::NodeSet;
pub use other_scheduler::OtherScheduler;
pub use pod::explain;
pub use summary::{DeviceFit, device_fit};
