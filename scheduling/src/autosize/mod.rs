//! This module lets a workload find its own size.
//!
//! The leader learns from the status of the workload's claims, and stores a size for each container.
//! The webhook writes that size into each new pod before it translates the pod, so that LimitRanges,
//! budgets and admission policies see it. The workload itself is never changed.

mod bounds;
mod container;
mod leader;
mod learning;
mod new_pods;
mod replacing;

pub use leader::{Action, Autosizer, Decisions};
pub use new_pods::{give_sizes, is_wanted, keep_written_sizes, workload_to_size};
