//! This module describes a hollow node, and adds it to a real cluster or to a model of one.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tranche_api::{
    cluster::Cluster, device::PublishedDevice, products::GpuProduct, slices::slices,
    topology::Nvlink, units::Bytes,
};
use tranche_driver::inventory::publish;
use tranche_scheduling::state::ClusterState;
/// Every hollow node has this label. Tranche's own pods do not land on these nodes, because the
/// nodes lack the label `kubernetes.io/os`.
pub const LABEL: &str = "tranche.dev/hollow";

#[derive(Clone)]
pub struct HollowNode {
    pub name: String,
    pub milli_cpu: u64,
    pub memory: Bytes,
    pub devices: Vec<PublishedDevice>,
}

impl HollowNode {
    /// A node with so much CPU and memory that its GPUs fill up first.
    pub fn large(name: String, cards: &[GpuProduct]) -> Self {
        let devices = (0..)
            .zip(cards)
            .map(|(index, card)| card.to_published_device(&name, index))
            .collect();
        Self {
            name,
            milli_cpu: 96_000,
            memory: Bytes::gib(768),
            devices,
        }
    }

    /// As in the simulator, only GPUs of one model are linked.
    pub fn with_nvlink(mut self, nvlink: Nvlink) -> Self {
        for same in self
            .devices
            .chunk_by_mut(|left, right| left.product_name == right.product_name)
        {
            let uuids: Vec<&str> = same.iter().map(|device| &*device.uuid).collect();
            let topologies = nvlink.lay_out(&uuids);
            for (device, topology) in same.iter_mut().zip(topologies) {
                device.topology = topology;
            }
        }
        self
    }

    pub fn manifest(&self) -> Value {
        let resources = json!({
            "cpu": format!("{}m", self.milli_cpu),
            "memory": self.memory.to_quantity(),
            "pods": "256",
        });
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": self.name,
                "labels": {LABEL: "true", "kubernetes.io/hostname": self.name},
            },
            "status": {
                "capacity": resources,
                "allocatable": resources,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        })
    }

    /// Adds the node and its slices to a controller's view of a cluster.
    pub fn add_to(&self, state: &mut ClusterState) -> Result<()> {
        state.apply(&serde_json::from_value::<Node>(self.manifest())?);
        for slice in slices(&self.name, &self.devices, state.cluster()) {
            state.apply(&slice);
        }
        Ok(())
    }

    /// Creates the node and its slices in a real cluster.
    pub async fn register(&self, client: &Client) -> Result<()> {
        self.register_kubelet(client).await?;
        self.start_driver(client).await
    }

    pub async fn register_kubelet(&self, client: &Client) -> Result<()> {
        let nodes = Api::<Node>::all(client.clone());
        let create = Patch::Apply(self.manifest());
        nodes
            .patch(&self.name, &PatchParams::apply("hollow"), &create)
            .await?;
        // The API server taints a new node as not ready, and nothing here would remove that taint.
        let untaint = Patch::Merge(json!({"spec": {"taints": null}}));
        nodes
            .patch(&self.name, &PatchParams::default(), &untaint)
            .await?;
        Ok(())
    }

    pub async fn start_driver(&self, client: &Client) -> Result<()> {
        publish::sync(client, &self.name, &self.devices, &mut None).await
    }
}

/// Returns what a controller would know of an empty cluster with these nodes.
pub fn cluster_state(nodes: &[HollowNode]) -> Result<ClusterState> {
    let mut state = ClusterState::new(Cluster::CURRENT);
    state.add_builtin_classes();
    for node in nodes {
        node.add_to(&mut state)?;
    }
    Ok(state)
}
