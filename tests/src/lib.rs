//! This library drives real clusters from `hack/cluster`, for the end-to-end tests and the
//! benchmarks.
//!
//! Most tests start with a [`TestCluster`], create objects from [`manifest`], and then wait for a
//! condition with [`wait_eq`] or [`wait_text`]. A test that needs no Kubernetes uses a [`SimRoot`].
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod api;
pub mod autoscaling;
mod cluster;
mod command;
mod components;
mod gpus;
mod json;
mod maintenance;
pub mod manifest;
mod node;
mod own_gpu;
mod own_node;
mod paths;
mod pods;
mod pool;
mod sim_root;
mod test_cluster;
mod threads;
mod turn;
mod wait;

pub use api::object_path;
pub use cluster::{Cluster, SYSTEM_NAMESPACE};
pub use command::{CommandOutput, assert_has};
pub use json::{items, text};
pub use node::{LEDGER, SIM_ROOT};
pub use own_node::Node;
pub use paths::{built, checkout, kubernetes_minor, say_not_run, tool, tools, was_fetched};
pub use pods::{Pod, PodCounts};
pub use sim_root::SimRoot;
pub use test_cluster::TestCluster;
pub use threads::side_by_side;
pub use wait::{wait_eq, wait_for, wait_text};
