//! Describes a device that a node publishes, and turns it into the attributes, capacities and
//! taints of a ResourceSlice. It also gives devices their names, and parses their versions.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::{
    api::resource::v1::{
        CapacityRequestPolicy, CapacityRequestPolicyRange, Device, DeviceAttribute, DeviceCapacity,
        DeviceTaint,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::Cluster,
    names,
    text::{clip, stable_hash},
    topology::Topology,
    units::{Bytes, Capacity, MIN_SHARE},
};

/// The memory that is set aside on a GPU with MPS for the server's own context, which takes 25 to
/// 60 MiB.
pub const MPS_HEADROOM: Bytes = Bytes::mib(64);

/// How the value of a PCI attribute starts if it is not known.
pub const UNKNOWN_PREFIX: &str = "unknown-";

/// The value of a device's `type` attribute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Gpu,
    Mig,
    /// A published device with no GPU behind it. See [`Cluster::placeholders`] for why a slice has
    /// them.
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

/// How a device's tenants share it. This is its `sharing` attribute.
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

/// A major, a minor and a patch number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    pub fn major(self) -> u32 {
        self.0
    }

    pub fn minor(self) -> u32 {
        self.1
    }

    /// Parses a version that need not be semver, such as NVIDIA's `580.65.06`. A missing or
    /// unreadable part becomes zero.
    pub fn lenient(text: &str) -> Self {
        let mut parts = text.trim().split('.').map(|part| part.parse().unwrap_or(0));
        let major = parts.next().unwrap_or(0);
        let minor = parts.next().unwrap_or(0);
        let patch = parts.next().unwrap_or(0);
        Self(major, minor, patch)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(major, minor, patch) = self;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// The compute capability from which MPS limits work.
pub const VOLTA: Version = Version(7, 0, 0);

/// The number of clients that an MPS server accepts.
pub const MPS_CLIENTS: u64 = 48;

/// The default limit on the number of shares of one GPU, which is the number of clients that an MPS
/// server accepts.
pub fn default_shares(compute_capability: Version) -> u64 {
    if compute_capability >= VOLTA {
        MPS_CLIENTS
    } else {
        16
    }
}

/// A device's name in its slice. It comes from the UUID, because a GPU's index can change when
/// another GPU disappears.
pub fn device_name(kind: Kind, uuid: &str) -> String {
    let without_prefix = uuid.split_once('-').map_or(uuid, |(_, rest)| rest);
    let digits: String = without_prefix.chars().take(8).collect();
    if digits.len() == 8 && digits.chars().all(|c| c.is_ascii_hexdigit()) {
        format!("{}-{}", kind.as_str(), digits.to_ascii_lowercase())
    } else {
        format!("{}-{:08x}", kind.as_str(), stable_hash(uuid) >> 32)
    }
}

/// A GPU, a MIG instance or a placeholder, as its node publishes it.
///
/// A field that NVML cannot report is empty or zero. It is still published, because a selector that
/// reads a missing attribute aborts scheduling. Only the topology is left out where it is unknown, so
/// that no constraint on it passes.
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
    #[serde(flatten)]
    pub topology: Topology,
    pub parent_uuid: String,
    pub profile: String,
    pub simulated: bool,
    pub capacity: Capacity,
    /// What `nvidia-smi` shows as its size, which is more than tenants can use.
    pub total_memory: Bytes,
    /// Why the device is out of service, as a label value such as `xid-79`.
    pub fault: Option<String>,
    /// Whether an administrator has closed the device to new claims.
    pub cordoned: bool,
}

impl PublishedDevice {
    pub fn to_device(&self, cluster: Cluster) -> Device {
        let shared = self.kind == Kind::Gpu && cluster.consumable_capacity;
        Device {
            name: self.name.clone(),
            allow_multiple_allocations: shared.then_some(true),
            attributes: Some(self.attributes()),
            capacity: Some(self.capacities(shared)),
            taints: self.taints(cluster),
            ..Device::default()
        }
    }

    fn taints(&self, cluster: Cluster) -> Option<Vec<DeviceTaint>> {
        if !cluster.device_taints {
            return None;
        }
        let taint = |key: &str, value| DeviceTaint {
            key: key.into(),
            value,
            effect: "NoSchedule".into(),
            time_added: None,
        };
        let mut taints = Vec::new();
        if self.fault.is_some() {
            taints.push(taint(names::UNHEALTHY_TAINT, self.fault.clone()));
        }
        if self.cordoned {
            taints.push(taint(names::CORDONED_TAINT, None));
        }
        (!taints.is_empty()).then_some(taints)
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
        let boolean = |value: bool| DeviceAttribute {
            bool: Some(value),
            ..Default::default()
        };
        // Selectors rely on these two being there, and two empty ones would pass a `matchAttribute`.
        let pci = |value: &str| match value {
            "" => text(&format!("{UNKNOWN_PREFIX}{}", self.name)),
            value => text(value),
        };
        let total_memory = format!("{}Mi", self.total_memory.floor_mib());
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
            ("totalMemory", text(&total_memory)),
            ("sharing", text(self.sharing.as_str())),
            ("parentUUID", text(&self.parent_uuid)),
            ("profile", text(&self.profile)),
            ("simulated", boolean(self.simulated)),
            (names::PCIE_ROOT, pci(&self.pcie_root)),
            ("resource.kubernetes.io/pciBusID", pci(&self.pci_bus_id)),
        ];
        let Topology {
            nvlink_group,
            pcie_switch,
            numa_node,
        } = &self.topology;
        let where_known = [
            nvlink_group
                .as_ref()
                .map(|name| (names::NVLINK_GROUP, text(name))),
            pcie_switch
                .as_ref()
                .map(|name| (names::PCIE_SWITCH, text(name))),
            numa_node.map(|number| (names::NUMA_NODE, int(number))),
        ];
        attributes
            .into_iter()
            .chain(where_known.into_iter().flatten())
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }

    /// Only a device that can be shared says how much of each capacity a request may ask for.
    fn capacities(&self, shared: bool) -> BTreeMap<String, DeviceCapacity> {
        let capacity = |value: String, range: RequestRange| DeviceCapacity {
            value: Quantity(value),
            request_policy: shared.then(|| range.to_policy()),
        };
        let whole_gpu = self.capacity.memory.to_quantity();
        let memory_range = RequestRange {
            min: &MIN_SHARE.to_quantity(),
            default: &whole_gpu,
            max: &whole_gpu,
        };
        let memory = capacity(whole_gpu.clone(), memory_range);
        let sm_percent = capacity(self.capacity.sm_percent.to_string(), SM_PERCENT_RANGE);
        let shares = capacity(self.capacity.shares.to_string(), SHARES_RANGE);
        BTreeMap::from([
            (names::MEMORY.into(), memory),
            (names::SM_PERCENT.into(), sm_percent),
            (names::SHARES.into(), shares),
        ])
    }
}

/// How much of a capacity a request may ask for, and what it gets if it does not ask.
struct RequestRange<'a> {
    min: &'a str,
    default: &'a str,
    max: &'a str,
}

const SM_PERCENT_RANGE: RequestRange = RequestRange {
    min: "0",
    default: "0",
    max: "100",
};

/// Each request uses 1 of the capacity `shares`, which limits how many a GPU serves at once.
const SHARES_RANGE: RequestRange = RequestRange {
    min: "1",
    default: "1",
    max: "1",
};

impl RequestRange<'_> {
    fn to_policy(&self) -> CapacityRequestPolicy {
        CapacityRequestPolicy {
            default: Some(Quantity(self.default.into())),
            valid_range: Some(CapacityRequestPolicyRange {
                min: Quantity(self.min.into()),
                max: Some(Quantity(self.max.into())),
                // The scheduler rounds a request up to the step, which overflows for a huge one
                // such as `8Ei`. It then loses count of what is allocated on the GPU.
                step: None,
            }),
            valid_values: None,
        }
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
        let semver = |text| Version::lenient(text).to_string();
        assert_eq!(semver("580.65.06"), "580.65.6");
        assert_eq!(semver("535.54"), "535.54.0");
        assert_eq!(semver("?"), "0.0.0");
    }
}
