//! Follows the driver's own Node, for its cordons, the GPU Operator's labels and any device plugin.

use std::path::Path;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::Value;
use tokio::sync::watch;
use tranche_api::{advertised::Advertised, names::NVIDIA_GPU, quantity::Quantity};

use crate::{
    host::filesystem::Host,
    inventory::{Inventory, NodeControls},
};

/// The kubelet keeps this file here whatever its `--root-dir` is.
const DEVICE_CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

/// What a device plugin advertises as `nvidia.com/gpu` on this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DevicePlugin {
    count: u64,
    /// Those of its device IDs that start with a UUID. Some plugins use other IDs.
    ids: Vec<String>,
}

impl DevicePlugin {
    fn new(count: u64, checkpoint: &[u8]) -> Self {
        let checkpoint: Value = serde_json::from_slice(checkpoint).unwrap_or_default();
        let registered = checkpoint["Data"]["RegisteredDevices"][NVIDIA_GPU].as_array();
        let ids = registered.into_iter().flatten().filter_map(Value::as_str);
        let with_uuid = ids.filter(|id| id.starts_with("GPU-") || id.starts_with("MIG-"));
        Self {
            count,
            ids: with_uuid.map(Into::into).collect(),
        }
    }

    fn read(node: &Node, host: &Host) -> Self {
        let status = node.status.as_ref();
        let count = status
            .and_then(|status| status.allocatable.as_ref()?.get(NVIDIA_GPU))
            .and_then(|count| count.0.parse::<Quantity>().ok())
            .map_or(0, Quantity::ceil);
        if count == 0 {
            return Self::default();
        }
        let checkpoint = std::fs::read(host.local(Path::new(DEVICE_CHECKPOINT)));
        // The controller advertises the resource too. A plugin then shows only in its device IDs.
        let is_ours = Advertised::recorded_on(node).resources.get(NVIDIA_GPU) == Some(&count);
        Self::new(
            if is_ours { 0 } else { count },
            &checkpoint.unwrap_or_default(),
        )
    }

    /// Whether it can hand out a GPU that Tranche offers too.
    pub fn overlaps(&self, inventory: &Inventory) -> bool {
        inventory.published().any(|device| {
            if self.ids.is_empty() {
                return self.count > inventory.excluded_gpus;
            }
            self.ids.iter().any(|id| id.starts_with(&device.uuid))
        })
    }
}

pub struct NodeWatch {
    pub client: Client,
    pub node: String,
    pub host: Host,
    pub controls: watch::Sender<Option<NodeControls>>,
    pub device_plugin: watch::Sender<DevicePlugin>,
}

impl NodeWatch {
    pub async fn run(self) {
        let own_node = watcher::Config::default().fields(&format!("metadata.name={}", self.node));
        let mut updates = watcher(Api::<Node>::all(self.client), own_node)
            .default_backoff()
            .applied_objects()
            .boxed();
        while let Some(update) = updates.next().await {
            let Ok(node) = update else { continue };
            self.controls.send_replace(Some(NodeControls::read(&node)));
            let device_plugin = DevicePlugin::read(&node, &self.host);
            if *self.device_plugin.borrow() != device_plugin {
                self.device_plugin.send_replace(device_plugin);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::inventory::Device;

    #[test]
    fn a_plugin_that_has_only_excluded_gpus_does_not_overlap() {
        let mut offered = Device::default();
        offered.published.uuid = "GPU-aaaa".into();
        offered.published.capacity.shares = 48;
        let inventory = Inventory {
            devices: vec![offered],
            excluded_gpus: 1,
            ..Inventory::default()
        };
        for (ids, expected) in [
            (&["GPU-bbbb::0", "GPU-bbbb::1"][..], false),
            (&["GPU-aaaa"], true),
            (&["nvidia1"], false),
            (&["nvidia0", "nvidia1"], true),
        ] {
            let checkpoint = json!({"Data": {"RegisteredDevices": {NVIDIA_GPU: ids}}});
            let plugin = DevicePlugin::new(ids.len() as u64, checkpoint.to_string().as_bytes());
            assert_eq!(plugin.overlaps(&inventory), expected, "{ids:?}");
        }
    }
}
