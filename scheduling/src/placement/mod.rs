//! This module chooses a node and its GPUs for each GPU pod, because kube-scheduler scores neither.
//!
//! The webhook adds a scheduling gate to a new pod. Once its claims exist, the leader puts the chosen
//! GPUs first in their node's slice, writes the node to the pod's `nominatedNodeName`, and removes
//! the gate. The scheduler tries that node first, and all others if the pod does not fit there.

mod fragmentation;
pub mod free_gpu_taint;
mod gpu_choice;
mod gpu_load;
mod gpu_order;
mod history;
mod needed_room;
mod node_cost;
mod pacing;
mod planner;
pub mod release;
mod turns;

pub use gpu_order::{Reorder, order_for};
pub use needed_room::WaitingPods;
pub use planner::{PendingPod, Planner, choose_gpus, nomination_for};
