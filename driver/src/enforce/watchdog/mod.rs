//! The watchdog measures each claim's GPU memory once a second, and kills a process of a claim that
//! stays over its limit. It is the backstop for whatever gets past MPS, the cgroup limit and the
//! shim.

mod attribution;
mod decisions;
mod pods;
mod readings;
mod task;

pub use self::{
    pods::{Pod, Pods},
    readings::{DeviceReading, Readings},
};
pub(crate) use self::{
    readings::WatchdogReport,
    task::{Watchdog, blind_status, enforcement_status},
};
