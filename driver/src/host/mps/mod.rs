//! Runs and controls NVIDIA's Multi-Process Service (MPS).
//!
//! MPS has a control daemon, which takes commands, and a server, through which all client
//! processes reach the GPU. The server holds each client to its memory and to its part of the SMs.

mod control;
mod daemon;
pub mod gate;
mod listeners;
pub mod packets;
mod probe;
pub mod reply;

pub use control::{Control, Error, Namespace, Protocol, SERVER, ServerInfo};
pub use daemon::{Daemon, Launch};
pub use probe::{ProbeError, check_multi_user};
