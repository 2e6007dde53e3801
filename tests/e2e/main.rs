//! These are the end-to-end tests. Kubernetes and containerd are real, and the GPUs are simulated.
//! Run them with `hack/test FILTER`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod activity;
mod admission;
mod autoscaling;
mod autosize;
mod availability;
mod budgets;
mod bursts;
mod chart;
mod cli;
mod cordon;
mod crashes;
mod early_mps;
mod examples;
mod explanations;
mod gangs;
mod gpu_placement;
mod guarantee;
mod hardware_check;
mod health;
mod idle;
mod images;
mod isolation;
mod limits;
mod logs;
mod maintenance;
mod monitoring;
mod moving;
mod mps_contract;
mod mps_gate;
mod oracle;
mod outages;
mod placement;
mod platforms;
mod preemption;
mod prometheus;
mod release;
mod selftest;
mod sharing;
mod shim;
mod simulator;
mod teams;
mod timeslice;
mod translation;
mod troubles;
mod upgrade;
mod watchdog;

mod prelude {
    pub use serde_json::{Value, json};
    pub use tranche_api::names::*;
    pub use tranche_tests::{manifest::*, *};

    /// Gives a test a node whose GPUs return to service a second after a fault has ended.
    pub fn with_quick_recovery(node: Node) -> TestCluster {
        let health = json!({"recoverSeconds": 1});
        TestCluster::on_own_node_with_values(
            node,
            json!({"driver": {"config": {"health": health}}}),
        )
    }
}
