//! Reads what an administrator or NVIDIA's GPU Operator asks of the driver through its Node.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tranche_api::service::cordoned_devices;

/// The Operator has a label with this prefix for each of its own programs that use NVML.
const OPERATOR_LABEL_PREFIX: &str = "nvidia.com/gpu.deploy.";
/// It sends them off the node with a value such as `paused-for-driver-upgrade`.
const PAUSE_MARK: &str = "paused-for-";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeControls {
    /// Whether the Operator needs every program to close NVML.
    pub is_paused: bool,
    /// The names of the cordoned devices.
    pub cordoned: BTreeSet<String>,
}

impl NodeControls {
    pub fn read(node: &Node) -> Self {
        let is_pause = |(key, value): (&String, &String)| {
            key.starts_with(OPERATOR_LABEL_PREFIX) && value.contains(PAUSE_MARK)
        };
        Self {
            is_paused: node.labels().iter().any(is_pause),
            cordoned: cordoned_devices(node),
        }
    }
}
