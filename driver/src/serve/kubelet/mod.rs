//! The gRPC services that the kubelet calls, and the Unix sockets on which it finds them.

pub mod proto;
mod services;
mod sockets;

pub(crate) use self::{services::KubeletService, sockets::serve};
pub use sockets::{Sockets, dra_socket};
