//! The inventory and its devices, as plain values.

use serde::Serialize;
use tranche_api::{
    device::{Kind, PublishedDevice},
    status::{Problem, RuleStatus},
    units::Bytes,
};

use crate::host::root::DriverRoot;

/// A GPU or a MIG instance of this node.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    /// What the ResourceSlice says about it.
    #[serde(rename = "offer")]
    pub published: PublishedDevice,
    /// Its own device nodes, relative to `/dev`.
    pub nodes: Vec<String>,
    /// What CUDA reports as its total memory.
    pub total_memory: Bytes,
    /// Why it is shared through MPS, or why not.
    pub sharing_reason: String,
    /// Why a container on it gets no cgroup memory limit, if it gets none.
    pub no_cgroup_limit: Option<String>,
    /// What is set aside for processes outside any claim.
    pub reserved_memory: Bytes,
    /// Whether the driver has let go of the GPU, so that it can be reset.
    pub is_released: bool,
    /// Whether it is published with MPS although the trial has had no outcome yet.
    #[serde(skip)]
    pub awaits_mps_trial: bool,
}

impl Device {
    /// The UUID of the physical GPU, which for a MIG instance is its parent's.
    pub(crate) fn gpu_uuid(&self) -> &str {
        match self.published.kind {
            Kind::Mig => &self.published.parent_uuid,
            _ => &self.published.uuid,
        }
    }

    /// A device that is no longer offered stays in the inventory for as long as it has tenants, so
    /// that they are still watched. It has no shares, and is left out of the ResourceSlices.
    pub(crate) fn is_published(&self) -> bool {
        self.published.capacity.shares > 0
    }

    pub(crate) fn is_in_service(&self) -> bool {
        self.is_published()
            && !self.is_released
            && !self.published.cordoned
            && self.published.fault.is_none()
    }

    pub(super) fn unpublished(mut self) -> Self {
        self.published.capacity.shares = 0;
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Inventory {
    pub root: Option<DriverRoot>,
    pub devices: Vec<Device>,
    /// The reasons why GPUs are missing from `devices`.
    pub problems: Vec<Problem>,
    /// What an administrator should know, although no GPU is missing.
    pub notices: Vec<Problem>,
    #[serde(skip)]
    pub gpu_rules: Vec<RuleStatus>,
    /// How many GPUs the configuration leaves to others.
    #[serde(skip)]
    pub excluded_gpus: u64,
    /// Whether the Node has yet to be read, so that cordons may be missing.
    #[serde(skip)]
    pub is_provisional: bool,
}

pub fn problem(reason: &str, message: String) -> Problem {
    Problem {
        reason: reason.into(),
        message,
    }
}

impl Inventory {
    pub fn empty(problems: Vec<Problem>) -> Self {
        Self {
            problems,
            ..Self::default()
        }
    }

    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices
            .iter()
            .find(|device| device.published.name == name)
    }

    /// The devices that belong in the ResourceSlices. One that is out of service is named there
    /// even if it is no longer offered, so that the controller can tell that it is lost.
    pub(crate) fn for_slices(&self) -> Vec<PublishedDevice> {
        let is_named = |device: &&Device| {
            device.is_published() || device.published.fault.is_some() || device.published.cordoned
        };
        self.devices
            .iter()
            .filter(is_named)
            .map(|device| device.published.clone())
            .collect()
    }

    /// The devices on which a new claim can be prepared.
    pub(crate) fn published(&self) -> impl Iterator<Item = &PublishedDevice> {
        self.devices
            .iter()
            .filter(|device| device.is_published())
            .map(|device| &device.published)
    }
}
