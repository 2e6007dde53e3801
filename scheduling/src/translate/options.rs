//! This file defines the chart values and the feature gate that translation depends on.

use tranche_api::names::CAPACITY_GATE;

/// How the device plugin that Tranche replaces named its resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args)]
pub struct ResourceNaming {
    /// Call a replica nvidia.com/gpu.shared, so that nvidia.com/gpu is a whole GPU
    #[arg(long)]
    pub rename_by_default: bool,
    /// With single, nvidia.com/gpu also stands for any MIG instance
    #[arg(long, value_enum, default_value = "mixed")]
    pub mig_strategy: MigStrategy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum MigStrategy {
    None,
    Single,
    #[default]
    Mixed,
}

/// Whether the administrator lets a claim do without MPS on a GPU that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimesliceClaims {
    Allowed,
    Forbidden,
}

#[derive(Clone, Copy, Debug)]
pub struct TranslationOptions {
    /// What `nvidia.com/gpu: 1` means. 0 leaves it alone, 1 is a whole GPU, and N is 1/N of one.
    pub replicas: u32,
    /// The most whole GPUs for one container.
    pub max_devices: u32,
    pub naming: ResourceNaming,
    pub timeslice_claims: TimesliceClaims,
    /// The SM limit of a fraction that names none, or 0.
    pub fraction_sm_limit: u32,
    /// Whether the gate `DRAConsumableCapacity` is on. Without it, no GPU can be shared.
    pub consumable_capacity: bool,
}

impl Default for TranslationOptions {
    /// The chart's defaults.
    fn default() -> Self {
        Self {
            replicas: 0,
            max_devices: 8,
            naming: ResourceNaming::default(),
            timeslice_claims: TimesliceClaims::Allowed,
            fraction_sm_limit: 0,
            consumable_capacity: true,
        }
    }
}

/// Says that `subject` cannot work because `DRAConsumableCapacity` is off.
pub fn capacity_gate_message(subject: &str) -> String {
    format!(
        "{subject} needs the feature gate {CAPACITY_GATE}, which is off in this cluster and on by default from Kubernetes 1.36"
    )
}
