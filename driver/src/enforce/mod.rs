//! The ways in which a share is held to its size.
//!
//! MPS, the cgroup limit and the shim refuse an allocation that would pass the limit. Each of them
//! implements the `Enforcer` trait. The watchdog is the backstop: it measures every claim, and
//! kills a process of one that has got past the others. `bursts` lends memory that nobody has
//! booked, and takes it back. `shm` gives each pod a `/dev/shm` that is large enough.

pub(crate) mod bursts;
pub mod cgroup;
pub(crate) mod hook_program;
pub mod mps;
pub mod shim;
pub mod shm;
pub mod watchdog;
