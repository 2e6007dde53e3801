//! Runs the driver: it starts all tasks, and answers the kubelet, the probes and Prometheus.

mod claim_status;
mod client;
mod early_mps;
mod http;
mod idle_trials;
pub mod kubelet;
mod metrics;
mod node_events;
mod node_state;
mod node_watch;
pub mod plugin;
mod tasks;
