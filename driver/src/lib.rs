//! The node side of Tranche: the DRA plugin, the MPS keeper and the self-test.
//!
//! Each module imports only those before it in this list.
//!
//! 1. `config` reads the driver's settings, and `events` sends Kubernetes Events.
//! 2. `host` speaks to the node: its files, its processes, NVML and NVIDIA's MPS tools.
//! 3. `inventory` decides which GPUs the node has to offer, and publishes them.
//! 4. `claims` prepares and unprepares claims, and keeps the ledger of them.
//! 5. `enforce` holds each share to its size.
//! 6. `usage` follows what each claim does on its GPU.
//! 7. `selftest` checks a GPU without a cluster.
//! 8. `serve` starts all tasks, and answers the kubelet and Prometheus.

pub mod claims;
pub mod config;
pub mod enforce;
mod events;
pub mod host;
pub mod inventory;
pub mod selftest;
pub mod serve;
mod usage;
