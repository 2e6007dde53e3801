//! A device that a node offers, and its form in a ResourceSlice.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::{
    api::resource::v1::{
        CapacityRequestPolicy, CapacityRequestPolicyRange, Device, DeviceAttribute, DeviceCapacity,
        DeviceTaint,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use serde::{Deserialize, Serialize};

#[doc(hidden)]
pub use crate::compat::Offer;
use crate::{
    cluster::Cluster,
    names,
    text::{clip, stable_hash},
    units::{Bytes, Capacity, MIN_SHARE},
};

/// Set aside on an MPS GPU for the server's own context, which takes 25 to 60 MiB.
pub const MPS_HEADROOM: Bytes = Bytes::mib(64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Gpu,
    Mig,
    Placeholder,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Mig => "mig",
            Self::Placeholder => "placeholder",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    Mps,
    Timeslice,
    #[default]
    None,
}

impl Sharing {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mps => "mps",
            Self::Timeslice => "timeslice",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    pub fn major(self) -> u32 {
        self.0
    }

    pub fn minor(self) -> u32 {
        self.1
    }

    /// NVIDIA's versions, such as `580.65.06`, are not semver. A missing or unreadable part is
    /// zero.
    pub fn lenient(text: &str) -> Self {
        let mut parts = text.trim().split('.').map(|part| part.parse().unwrap_or(0));
        let mut next = || parts.next().unwrap_or(0);
        Self(next(), next(), next())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// The compute capability from which MPS limits work.
pub const VOLTA: Version = Version(7, 0, 0);

/// The most clients that an MPS server takes.
pub fn default_shares(compute_capability: Version) -> u64 {
    if compute_capability >= VOLTA { 48 } else { 16 }
}

/// From the UUID, because an index shifts when a GPU drops out.
pub fn device_name(kind: Kind, uuid: &str) -> String {
    let digits: String = uuid
        .split_once('-')
        .map_or(uuid, |(_, rest)| rest)
        .chars()
        .take(8)
        .collect();
    if digits.len() == 8 && digits.chars().all(|c| c.is_ascii_hexdigit()) {
        format!("{}-{}", kind.as_str(), digits.to_ascii_lowercase())
    } else {
        format!("{}-{:08x}", kind.as_str(), stable_hash(uuid) >> 32)
    }
}

/// Whatever NVML cannot tell has its neutral value: a missing attribute would abort scheduling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PublishedDevice {
    pub name: String,
    pub kind: Kind,
    pub uuid: String,
    pub index: u32,
    pub product_name: String,
    pub brand: String,
    pub architecture: String,
    pub compute_capability: Version,
    pub driver_version: Version,
    pub cuda_driver_version: Version,
    pub sm_count: u32,
    pub sharing: Sharing,
    pub pcie_root: String,
    pub pci_bus_id: String,
    pub parent_uuid: String,
    pub profile: String,
    pub simulated: bool,
    pub capacity: Capacity,
    /// Why the device is out of service, as a label value such as `xid-79`.
    pub fault: Option<String>,
}

impl PublishedDevice {
    pub fn to_device(&self, cluster: Cluster) -> Device {
        let shared = self.kind == Kind::Gpu && cluster.consumable_capacity;
        let taint = |value: &String| DeviceTaint {
            key: names::UNHEALTHY_TAINT.into(),
            value: Some(value.clone()),
            effect: "NoSchedule".into(),
            time_added: None,
        };
        Device {
            name: self.name.clone(),
            allow_multiple_allocations: shared.then_some(true),
            attributes: Some(self.attributes()),
            capacity: Some(self.capacities(shared)),
            taints: self
                .fault
                .as_ref()
                .filter(|_| cluster.device_taints)
                .map(|fault| vec![taint(fault)]),
            ..Device::default()
        }
    }

    fn attributes(&self) -> BTreeMap<String, DeviceAttribute> {
        let text = |value: &str| DeviceAttribute {
            string: Some(clip(value, 64)),
            ..Default::default()
        };
        let int = |value: u32| DeviceAttribute {
            int: Some(value.into()),
            ..Default::default()
        };
        let version = |value: Version| DeviceAttribute {
            version: Some(value.to_string()),
            ..Default::default()
        };
        let attributes = [
            ("type", text(self.kind.as_str())),
            ("uuid", text(&self.uuid)),
            ("index", int(self.index)),
            ("productName", text(&self.product_name)),
            ("brand", text(&self.brand)),
            ("architecture", text(&self.architecture)),
            ("cudaComputeCapability", version(self.compute_capability)),
            ("driverVersion", version(self.driver_version)),
            ("cudaDriverVersion", version(self.cuda_driver_version)),
            ("smCount", int(self.sm_count)),
            ("sharing", text(self.sharing.as_str())),
            ("parentUUID", text(&self.parent_uuid)),
            ("profile", text(&self.profile)),
            (
                "simulated",
                DeviceAttribute {
                    bool: Some(self.simulated),
                    ..Default::default()
                },
            ),
            ("resource.kubernetes.io/pcieRoot", text(&self.pcie_root)),
            ("resource.kubernetes.io/pciBusID", text(&self.pci_bus_id)),
        ];
        attributes
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }

    /// No range has a step: rounding `8Ei` up to one overflows in the scheduler and turns off the
    /// GPU's accounting.
    fn capacities(&self, shared: bool) -> BTreeMap<String, DeviceCapacity> {
        let capacity = |value: String, min: &str, default: &str, max: &str| DeviceCapacity {
            value: Quantity(value),
            request_policy: shared.then(|| CapacityRequestPolicy {
                default: Some(Quantity(default.into())),
                valid_range: Some(CapacityRequestPolicyRange {
                    min: Quantity(min.into()),
                    max: Some(Quantity(max.into())),
                    step: None,
                }),
                valid_values: None,
            }),
        };
        let memory = self.capacity.memory.to_quantity();
        BTreeMap::from([
            (
                names::MEMORY.into(),
                capacity(memory.clone(), &MIN_SHARE.to_quantity(), &memory, &memory),
            ),
            (
                names::SM_PERCENT.into(),
                capacity(self.capacity.sm_percent.to_string(), "0", "0", "100"),
            ),
            (
                names::SHARES.into(),
                capacity(self.capacity.shares.to_string(), "1", "1", "1"),
            ),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_dns_labels_whatever_the_uuid() {
        assert_eq!(device_name(Kind::Gpu, "GPU-1F3A9C20-aaaa"), "gpu-1f3a9c20");
        assert_eq!(device_name(Kind::Mig, "MIG-0a1b2c3d-aaaa"), "mig-0a1b2c3d");
        assert_eq!(device_name(Kind::Gpu, "abc"), "gpu-ba7816bf");
    }

    #[test]
    fn driver_versions_become_semver() {
        assert_eq!(
            ["580.65.06", "535.54", "?"].map(|v| Version::lenient(v).to_string()),
            ["580.65.6", "535.54.0", "0.0.0"]
        );
    }
}
