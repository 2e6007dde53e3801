//! The keeper runs the node's MPS daemons. It has a pod of its own, so that replacing the driver
//! does not end the tenants' CUDA contexts.

mod compute_mode;
mod decisions;
mod gates;
mod gpu;
mod record;
mod server;
mod service;

pub use service::run;
