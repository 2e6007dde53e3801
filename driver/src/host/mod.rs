//! Everything that the driver reads from or runs on its node: files, processes, NVML and NVIDIA's
//! MPS tools. Nothing here speaks to Kubernetes. This module is internal, and its API may change.

pub mod child;
pub(crate) mod failpoint;
pub(crate) mod files;
pub mod filesystem;
pub mod gpu;
pub mod mps;
pub(crate) mod nvml;
pub mod paths;
pub mod process;
pub mod root;
pub mod tenant;
