//! The functions that the simulated `libnvidia-ml.so.1` exports. They trust the caller to keep
//! NVML's contract, by which every pointer is valid for its documented size.
#![allow(unsafe_code, non_snake_case)]

mod devices;
mod events;
mod handles;
mod health;
mod memory;
mod mig;
mod output;
mod session;
mod system;
mod topology;
mod usage;
