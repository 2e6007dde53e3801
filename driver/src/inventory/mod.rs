//! The inventory is the list of devices that this node offers. This module keeps it up to date from
//! NVML, and publishes it as ResourceSlices.

mod decision;
mod devices;
mod health;
#[doc(hidden)]
pub mod monitor;
mod mps_probe;
#[doc(hidden)]
pub mod publish;
mod tracker;
mod watch;

pub use self::devices::{Device, Inventory, problem};
#[doc(hidden)]
pub use self::watch::InventoryReceiver;
pub(crate) use self::{
    decision::{GpuTenants, InventoryInputs, TenantsByUuid, decide_inventory},
    watch::InventoryWatch,
};
#[doc(hidden)]
pub use crate::compat::inventory::*;
