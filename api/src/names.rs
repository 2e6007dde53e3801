//! The names of Tranche's driver, classes, capacities, resources and labels. Users write them in
//! manifests, so they never change.

pub const DRIVER: &str = "gpu.tranche.dev";
pub const NVIDIA_DRIVER: &str = "gpu.nvidia.com";

// The DeviceClasses.
pub const SHARED_CLASS: &str = "shared.gpu.tranche.dev";
pub const EXCLUSIVE_CLASS: &str = "exclusive.gpu.tranche.dev";
pub const MIG_CLASS: &str = "mig.gpu.tranche.dev";

/// The attributes that say which GPUs of a node are near each other.
pub const NVLINK_GROUP: &str = "nvlinkGroup";
pub const PCIE_SWITCH: &str = "pcieSwitch";
pub const PCIE_ROOT: &str = "resource.kubernetes.io/pcieRoot";
pub const NUMA_NODE: &str = "resource.kubernetes.io/numaNode";

// A device's capacities.
pub const MEMORY: &str = "memory";
pub const SM_PERCENT: &str = "smPercent";
pub const SHARES: &str = "shares";
pub const CAPACITIES: [&str; 3] = [MEMORY, SM_PERCENT, SHARES];

// The resources that a container can name in `resources.limits`.
pub const GPU_MEMORY: &str = "tranche.dev/gpu-memory";
pub const GPU_SM_PERCENT: &str = "tranche.dev/sm-percent";
pub const GPU_MEMORY_LIMIT: &str = "tranche.dev/gpu-memory-limit";
pub const GPU_SM_LIMIT: &str = "tranche.dev/sm-limit";
pub const GPU_MILLI: &str = "tranche.dev/gpu-milli";
/// This is both the device plugin's resource and the taint that managed clusters put on GPU nodes.
pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
/// The keys of a ResourceQuota that set a namespace's budget.
pub const MEMORY_BUDGET_KEY: &str = "requests.tranche.dev/gpu-memory";
pub const SM_BUDGET_KEY: &str = "requests.tranche.dev/sm-percent";
pub const WHOLE_GPU_BUDGET_KEY: &str = "requests.tranche.dev/whole-gpus";

/// A Node has this label while Tranche stands in for the device plugin on it.
pub const GPU_NODE_LABEL: &str = "tranche.dev/gpu-node";
/// A Node has this label while another program gives it `nvidia.com/gpu`. Stand-ins keep off it.
pub const DEVICE_PLUGIN_LABEL: &str = "tranche.dev/device-plugin";

pub const UNHEALTHY_TAINT: &str = "gpu.tranche.dev/unhealthy";
pub const CORDONED_TAINT: &str = "gpu.tranche.dev/cordoned";
/// A Node has an annotation with this prefix and the device's name for each cordoned device.
pub const CORDON_ANNOTATION_PREFIX: &str = "cordon.tranche.dev/";
/// Where the cluster has no device taints, a GPU that is out of service is left out of its slice
/// and listed in this annotation.
pub const WITHDRAWN_ANNOTATION: &str = "tranche.dev/withdrawn";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";

/// Before it evicts an idle pod, the controller sets this annotation of the pod to a new value. The
/// driver repeats it in the claims' status, which shows that the status is fresh.
pub const IDLE_CHECK_ANNOTATION: &str = "tranche.dev/idle-check";

/// The condition in a claim's device status.
pub const READY_CONDITION: &str = "Ready";
/// That condition's reason when the node has refused a share that does not fit on its GPU.
pub const NO_ROOM_REASON: &str = "NoRoom";

/// The feature gate that lets several claims share one device.
pub const CAPACITY_GATE: &str = "DRAConsumableCapacity";

/// Removes the driver's prefix, so that `gpu.tranche.dev/memory` and `memory` both give `memory`.
pub fn bare(name: &str) -> &str {
    name.strip_prefix(DRIVER)
        .and_then(|rest| rest.strip_prefix('/'))
        .unwrap_or(name)
}
