//! A small binding to the CUDA driver API, which it loads at run time. It has only what the
//! driver's self-tests and `gpu-load` need to check that a GPU's limits hold.
#![allow(unsafe_code)]

mod allocators;
mod checkpoints;
mod context;
mod error;
mod library;
mod simulated_work;

pub use self::allocators::{Allocation, AllocationMethod};
pub use self::{
    checkpoints::CheckpointStep,
    context::{Block, Context, MemoryInfo, Module},
    error::{Error, OUT_OF_MEMORY},
    library::Lookup,
    simulated_work::SimulatedWork,
};
