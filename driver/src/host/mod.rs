//! Everything that the driver reads from or runs on its node: files, processes, NVML and NVIDIA's
//! MPS tools. Nothing here speaks to Kubernetes.

pub(crate) mod cdi_hook;
pub mod child;
pub(crate) mod device_nodes;
pub(crate) mod driver_files;
pub(crate) mod failpoint;
pub(crate) mod files;
pub mod filesystem;
pub mod gpu;
mod kernel;
pub(crate) mod kernel_log;
pub mod mps;
pub(crate) mod nvml;
pub mod paths;
pub mod process;
pub mod root;
pub mod tenant;
