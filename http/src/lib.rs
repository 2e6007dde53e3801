//! The HTTP ports of the driver and of the controller.
//!
//! Metrics and status name every team's pods, so they need a caller that Kubernetes has authorised.
//! On the HTTPS port, the caller shows a token. On the plain port, it has to come from the pod's own
//! loopback address, which only `kubectl port-forward` and its like can do.

mod access;
mod certificate;
mod listener;
mod ports;

pub use self::{
    certificate::{parse_key, tls_config},
    listener::TlsListener,
    ports::Ports,
};
