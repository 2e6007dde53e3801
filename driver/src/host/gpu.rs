//! What NVML says about the node's GPUs, as plain values.

use tranche_api::{device::Version, status::Usage, units::Bytes};

/// All of the node's GPUs at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NvmlSnapshot {
    pub driver_version: Version,
    pub cuda_version: Version,
    pub cards: Vec<PhysicalGpu>,
    /// The index and the error of each GPU that did not answer.
    pub unreadable: Vec<(u32, String)>,
}

/// One GPU. A field that NVML cannot fill is empty or zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PhysicalGpu {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub brand: String,
    pub compute_capability: Version,
    pub cores: u32,
    /// The number in its device node, `/dev/nvidia<minor>`.
    pub minor: Option<u32>,
    pub bus_id: String,
    pub total_memory: Bytes,
    /// The total, less what NVIDIA's driver reserves for itself.
    pub usable_memory: Option<Bytes>,
    /// This is `Some` in MIG mode, even if the GPU has no instance.
    pub instances: Option<Vec<MigInstance>>,
    pub compute_processes: usize,
    /// Whether it has memory pages that only a reset can retire.
    pub awaits_reset: bool,
    /// Whether NVIDIA's driver can limit a cgroup's memory on it.
    pub cgroup_limits: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MigInstance {
    pub uuid: String,
    /// A name such as `1g.5gb`.
    pub profile: String,
    pub memory: Bytes,
    pub sm_count: u32,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// The use of one GPU or MIG instance at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub used: Usage,
    pub processes: Vec<SampledProcess>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledProcess {
    /// The PID on the host.
    pub pid: u32,
    pub used: Usage,
    pub mps_client: bool,
}
