//! The type of the status codes that the simulator returns.

/// An NVML status for a caller that uses NVML, and a CUDA status for one that uses CUDA.
pub type Code = u32;
