//! What NVML says about the node's GPUs, as plain values.

use std::collections::BTreeSet;

use tranche_api::{device::Version, status::Usage, units::Bytes};

/// All of the node's GPUs at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NvmlSnapshot {
    pub driver_version: Version,
    pub cuda_version: Version,
    pub gpus: Vec<PhysicalGpu>,
    /// The index and the error of each GPU that did not answer.
    pub unreadable: Vec<(u32, String)>,
    /// The indexes of those among them that answered only that they need a reset.
    pub reset_required: BTreeSet<u32>,
}

impl NvmlSnapshot {
    pub(crate) fn indexes(&self) -> BTreeSet<u32> {
        let unreadable = self.unreadable.iter().map(|(index, _)| *index);
        self.gpus
            .iter()
            .map(|gpu| gpu.index)
            .chain(unreadable)
            .collect()
    }

    /// Whether a GPU or a MIG instance with this UUID has answered.
    pub(crate) fn has_device(&self, uuid: &str) -> bool {
        self.gpus.iter().any(|gpu| {
            gpu.uuid == uuid
                || gpu
                    .instances
                    .iter()
                    .flatten()
                    .any(|instance| instance.uuid == uuid)
        })
    }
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
    pub nvlink_group: Option<String>,
    pub pcie_switch: Option<String>,
    pub total_memory: Bytes,
    /// The total, less what NVIDIA's driver reserves for itself.
    pub usable_memory: Option<Bytes>,
    /// This is `Some` in MIG mode, even if the GPU has no instance.
    pub instances: Option<Vec<MigInstance>>,
    pub compute_processes: usize,
    /// Whether it has memory pages or rows that only a reset can take out of use. That alone is no
    /// fault.
    pub awaits_reset: bool,
    /// Whether it had no spare row left for a bad one. The card has to be replaced.
    pub remap_failed: bool,
    pub recovery_action: RecoveryAction,
    /// Whether NVIDIA's driver has the calls that limit a cgroup's memory.
    pub cgroup_limits: bool,
}

/// What NVIDIA's driver says that a GPU needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RecoveryAction {
    #[default]
    None,
    Reset,
    Reboot,
    /// Only its links to other GPUs need attention, and it still works by itself.
    RecoverLinks,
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
    /// Whether NVML gave no list of the processes, so that there may be more than these.
    pub lacks_processes: bool,
    /// Whether it gave no list of the MPS clients.
    pub lacks_mps_clients: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledProcess {
    /// The PID on the host.
    pub pid: u32,
    pub used: Usage,
    pub mps_client: bool,
    /// Whether it uses the GPU through Vulkan or OpenGL.
    pub draws: bool,
    /// How busy it keeps the video encoder or the decoder.
    pub video_percent: u32,
}
