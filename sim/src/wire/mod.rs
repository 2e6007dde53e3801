//! The protocol in which the simulated libraries and tools talk to the node's daemon. A request is
//! one line of JSON, and so is its reply.

mod code;
mod connection;
pub mod cuda_error;
mod messages;
pub mod nvml_error;

pub use self::{
    code::Code,
    connection::{Connection, Root, SOCKET},
    messages::{
        CheckpointStep, Condition, Engine, Fault, GpuView, MemoryInfo, Node, Process, Request,
        Role, ServerView,
    },
};
