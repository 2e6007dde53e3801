//! This module decides which stand-in pods should exist.
//!
//! An autoscaler cannot tell that a new node would satisfy a claim. A stand-in has no claim. It asks
//! for `nvidia.com/gpu` in place of the waiting pods that would share one new node.

mod node_types;
mod stand_ins;
mod waiting;

pub use node_types::{NewNodes, NodeGroup, NodeTypes};
pub use stand_ins::{StandIn, fits_on_new_node, stand_ins};
