//! The JSON that a node's driver serves at `/v1/status`, and that the kubectl plugin reads.

use serde::{Deserialize, Serialize};

use crate::{device::PublishedDevice, units::Bytes};

pub const DRIVER_PORT: u16 = 9420;
pub const STATUS_PATH: &str = "/v1/status";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeStatus {
    pub node: String,
    /// Whether the kubelet has confirmed the plugin's registration.
    pub registered: bool,
    pub driver_root: Option<String>,
    pub keeper_running: bool,
    pub problems: Vec<Problem>,
    /// What an administrator should know, although no GPU is missing or at risk.
    pub notices: Vec<Problem>,
    pub devices: Vec<DeviceStatus>,
    /// The rules of `driver.config.gpus`.
    pub gpu_rules: Vec<RuleStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RuleStatus {
    /// The rule's position, and what it matches on.
    pub rule: String,
    /// Whether it matches any GPU of this node.
    pub matches: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub reason: String,
    /// What is wrong, and how to fix it.
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DeviceStatus {
    #[serde(rename = "offer")]
    pub published: PublishedDevice,
    /// Why the device's `sharing` attribute has its value.
    pub sharing_reason: String,
    /// Whether the driver has let go of the GPU, so that it can be reset.
    pub released: bool,
    pub used: Usage,
    pub claims: Vec<ClaimUsage>,
}

/// What is in use now. A figure that NVML cannot report is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Usage {
    pub memory_bytes: Option<Bytes>,
    pub sm_percent: Option<u32>,
}

/// What one claim uses. The claim is named only by its UID, so that only those who may read it can
/// tell whose it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClaimUsage {
    pub uid: String,
    pub used: Usage,
    pub active_percent: Option<u32>,
    pub idle_seconds: Option<u64>,
}
