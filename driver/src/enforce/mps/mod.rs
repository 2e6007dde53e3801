//! Holds shares to their memory and their SMs through NVIDIA's Multi-Process Service (MPS).
//!
//! Each shared GPU has one MPS server, and every tenant's CUDA context lives in it. So the servers
//! are run by the keeper, a pod that stays when the driver is upgraded. The driver tells the keeper
//! what each claim needs, and mounts a gate to the server into the claim's containers. Where a trial
//! does not show that MPS keeps tenants apart, claims do without it.

pub mod client;
pub(crate) mod early;
mod enforcer;
pub(crate) mod idle_trial;
pub mod keeper;
pub mod protocol;
mod servers;
pub(crate) mod trial;
mod trials;

pub(crate) use self::{enforcer::Mps, servers::MpsServers};
