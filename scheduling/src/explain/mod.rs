//! This module says why a pod's claims cannot be allocated, with numbers and a remedy. The
//! scheduler's own message is only "cannot allocate all claims".

mod diagnosis;
mod explanation;
mod pod;
mod stuck_pods;
mod summary;

pub use explanation::{Explanation, Reason};
pub use pod::{candidate_nodes, explain};
pub use stuck_pods::{StuckPods, UnmetDemand};
pub use summary::{DeviceFit, device_fit};
