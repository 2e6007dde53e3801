//! This module chooses a node for each GPU pod, because kube-scheduler does not score GPUs.
//!
//! The webhook adds a scheduling gate to a new pod. Once its claims exist, the leader writes the chosen node to the
//! pod's `nominatedNodeName` and removes the gate. The scheduler tries that node first, and all
//! others if the pod does not fit there. Within the node it takes the first GPU that fits.

mod fragmentation;
pub mod free_gpu_taint;
mod history;
mod node_cost;
mod pacing;
mod planner;
pub mod release;

pub use pacing::ReleaseQueue;
pub use planner::{PendingPod, Planner, nomination_for};
