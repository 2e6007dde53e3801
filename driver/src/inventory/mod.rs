//! The inventory is the list of devices that this node offers. This module keeps it up to date from
//! NVML, and publishes it as ResourceSlices.

mod controls;
mod decision;
mod devices;
mod health;
mod installation;
mod missed_xids;
pub mod monitor;
mod mps_probe;
mod mps_trials;
mod outputs;
mod own_processes;
pub mod publish;
mod tracker;
mod unavailable;
mod watch;
mod xid_file;

pub use self::devices::{Device, Inventory, problem};
pub use self::watch::InventoryReceiver;
pub(crate) use self::{
    controls::NodeControls,
    decision::{GpuTenants, TenantsByUuid},
    health::remedy,
    mps_trials::{MpsTrials, TrialOutcome},
    outputs::{Outputs, Samples},
    watch::InventoryWatch,
};
