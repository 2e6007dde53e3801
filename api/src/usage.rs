//! What the driver says in a claim's status about its use and about its GPU.
//!
//! The controller decides from this, and it is all that a user of one namespace can read. So it
//! names no other tenant.

use k8s_openapi::{api::resource::v1::ResourceClaim, apimachinery::pkg::apis::meta::v1::Time};
use serde::{Deserialize, Serialize};

use crate::{
    device::Sharing,
    names::DRIVER,
    units::{Bytes, Capacity},
};

/// A figure that is not known is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TenantUsage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<Bytes>,
    /// See [`crate::sizing::Need::peak_bytes`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<Bytes>,
    /// The part of the recent time in which it had work on the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_percent: Option<u32>,
    /// Present only if it is known to be idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_since: Option<Time>,
    /// The pod's [`crate::names::IDLE_CHECK_ANNOTATION`] when the driver last looked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_check: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<Refused>,
    /// Whether a process has read its total before it took much of it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reads_total: bool,
}

/// The allocations that have failed for lack of memory. The sizes are of the one that needed most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Refused {
    pub count: u64,
    pub held_bytes: Bytes,
    pub asked_bytes: Bytes,
}

impl Refused {
    pub fn needed(self) -> Bytes {
        self.held_bytes + self.asked_bytes
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuSummary {
    pub product_name: String,
    /// Of a MIG instance.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub profile: String,
    pub sharing: Sharing,
    pub simulated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    pub capacity: Capacity,
    /// By all its tenants together.
    pub booked: Capacity,
    /// The tenants that are active for a tenth of the time or more, or may be.
    pub active_tenants: usize,
    /// NVML's utilization, over the same time as a tenant's activity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busy_percent: Option<u32>,
}

/// From this activity on, a tenant counts among those that compete for its GPU.
pub const ACTIVE_FROM_PERCENT: u32 = 10;

/// The two fields in the `data` of a device's status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceReport {
    pub usage: TenantUsage,
    pub gpu: GpuSummary,
}

impl DeviceReport {
    /// Returns `None` until the driver has reported on this device of the claim.
    pub fn read(claim: &ResourceClaim, device: &str) -> Option<Self> {
        let mut statuses = claim.status.as_ref()?.devices.iter().flatten();
        let status = statuses.find(|status| status.driver == DRIVER && status.device == device)?;
        Self::deserialize(&status.data.as_ref()?.0).ok()
    }
}
