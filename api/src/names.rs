//! Names that users write in manifests. They never change.

pub const DRIVER: &str = "gpu.tranche.dev";

pub const SHARED_CLASS: &str = "shared.gpu.tranche.dev";
pub const EXCLUSIVE_CLASS: &str = "exclusive.gpu.tranche.dev";
pub const MIG_CLASS: &str = "mig.gpu.tranche.dev";

pub const MEMORY: &str = "memory";
pub const SM_PERCENT: &str = "smPercent";
pub const SHARES: &str = "shares";
pub const CAPACITIES: [&str; 3] = [MEMORY, SM_PERCENT, SHARES];

pub const GPU_MEMORY: &str = "tranche.dev/gpu-memory";
pub const GPU_SM_PERCENT: &str = "tranche.dev/sm-percent";
pub const GPU_MILLI: &str = "tranche.dev/gpu-milli";
/// Both the device plugin's resource and the taint that managed clusters put on GPU nodes.
pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
pub const BUDGET: &str = "requests.tranche.dev/gpu-memory";

pub const UNHEALTHY_TAINT: &str = "gpu.tranche.dev/unhealthy";
/// On a slice: the GPUs left out of it for their health, where the cluster has no device taints.
pub const WITHDRAWN_ANNOTATION: &str = "tranche.dev/withdrawn";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";

/// The condition in a claim's device status, and its reason when the node refused a surplus share.
pub const READY_CONDITION: &str = "Ready";
pub const NO_ROOM_REASON: &str = "NoRoom";

pub const CAPACITY_GATE: &str = "DRAConsumableCapacity";

/// `memory` for both `memory` and `gpu.tranche.dev/memory`.
pub fn bare(name: &str) -> &str {
    name.strip_prefix(DRIVER)
        .and_then(|rest| rest.strip_prefix('/'))
        .unwrap_or(name)
}
