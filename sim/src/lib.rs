//! The simulator: a driver root that behaves like NVIDIA's on a node that has no GPU.
//!
//! One daemon for each node holds the state, as the kernel module would. The libraries and tools
//! reach it through `run/nvidia-persistenced/socket`, which a GPU container is given on real nodes
//! too. So Tranche's driver needs no simulated mode. Built as a shared object, this crate is both
//! `libnvidia-ml.so.1` and `libcuda.so.1`.

mod cuda;
pub mod daemon;
mod ffi;
pub mod graphics;
pub mod hardware;
mod kernel;
pub mod layout;
mod machine;
pub mod mps;
mod nvml;
mod process;
pub mod smi;
mod version;
mod visible;
pub mod wire;
