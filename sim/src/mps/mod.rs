//! The simulated `nvidia-cuda-mps-control` and `nvidia-cuda-mps-server`. They copy the awkward
//! behaviour of the real tools too, because Tranche's driver has to cope with it.

mod command_line;
mod control;
mod daemon;
pub(crate) mod limits;
pub(crate) mod packets;
pub(crate) mod protocol;
mod server;
mod sockets;
mod v2;
mod v3;

pub use self::{command_line::run as run_control, server::run as run_server};
