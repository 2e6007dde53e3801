//! The watchdog measures each claim's GPU memory once a second, and kills a process of a claim that
//! stays over its limit. It is the backstop for whatever gets past MPS, the cgroup limit and the
//! shim.

mod attribution;
mod decisions;
mod identities;
mod pods;
mod readings;
mod target;
mod task;

pub(crate) use self::{
    attribution::{ClaimProcesses, TenantProcess},
    decisions::choose_offender,
    readings::WatchdogReport,
    target::Target,
    task::{Watchdog, blind_status, enforcement_status},
};
pub use self::{
    pods::{Pod, Pods},
    readings::{DeviceReading, Readings},
};
