//! The simulated `libcuda.so.1`. It has enough of the driver API to open contexts, allocate memory
//! with each of CUDA's allocating functions, and keep a GPU busy.

mod driver;
mod exports;
mod memory;
mod mps_client;
mod records;
