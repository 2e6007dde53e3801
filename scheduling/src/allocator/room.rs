//! This file tries pods on a node without changing the cluster's state.

use std::sync::Arc;

use super::{
    fit::Allocator,
    search::{Against, AllocationResult, Fit},
};
use crate::{
    model::{AllocatedDevice, ClaimSpec, ConsumedCapacity, Node, Resources},
    state::{ClusterState, Nomination, UnboundPod},
};

/// What a pod needs of a node.
pub struct PodRequests<'a> {
    pub state: &'a ClusterState,
    /// The specs of its unallocated claims.
    pub specs: Vec<&'a Arc<ClaimSpec>>,
    pub resources: Resources,
}

impl<'a> PodRequests<'a> {
    pub fn of(state: &'a ClusterState, pod: &UnboundPod<'a>) -> Self {
        Self {
            state,
            specs: pod.claims.specs().collect(),
            resources: pod.pod.resources,
        }
    }

    /// Each try gets an allocator of its own, because an allocator's work is limited in total.
    pub fn allocation_on(&self, node: &Node) -> Option<Vec<AllocationResult>> {
        if !self.resources.fits_in(node.free_resources()) {
            return None;
        }
        let allocator = Allocator::for_specs(self.state, self.specs.iter().copied()).ok()?;
        match allocator.fit(node, Against::Allocated) {
            Fit::Yes(results) => Some(results),
            _ => None,
        }
    }

    pub fn fit_on(&self, node: &Node) -> bool {
        self.allocation_on(node).is_some()
    }
}

/// A node's devices and what is taken of them, to which pods can be added and from which they can be
/// removed.
#[derive(Clone)]
pub struct NodeRoom {
    node: Node,
    placed: Resources,
}

impl NodeRoom {
    /// Only the pods that are bound take room.
    pub fn of(node: &Node) -> Self {
        Self {
            node: node.without_slices(),
            placed: Resources::default(),
        }
    }

    /// The pods that are nominated take room too.
    pub fn with_nominated_pods(node: &Node) -> Self {
        let mut room = Self::of(node);
        room.node.requested = node.requested + node.nominated;
        for gpu in &mut room.node.gpus {
            gpu.allocated = gpu.expected;
        }
        room
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// What the pods that [`Self::try_place`] has placed request together.
    pub fn placed(&self) -> Resources {
        self.placed
    }

    /// Returns whether the pod fits.
    pub fn try_place(&mut self, pod: &PodRequests) -> bool {
        let Some(results) = pod.allocation_on(&self.node) else {
            return false;
        };
        self.placed = self.placed + pod.resources;
        self.node.requested = self.node.requested + pod.resources;
        for result in results {
            let gpu = &mut self.node.gpus[result.gpu];
            gpu.allocated = gpu.allocated + result.used;
        }
        true
    }

    /// Counts a pod whose devices have been chosen already.
    pub fn add(&mut self, nomination: &Nomination) {
        self.node.requested = self.node.requested + nomination.resources;
        for gpu in &mut self.node.gpus {
            for (_, used) in nomination
                .devices
                .iter()
                .filter(|(name, _)| **name == *gpu.info.name)
            {
                gpu.allocated = gpu.allocated + *used;
            }
        }
    }

    /// Makes all other devices look taken.
    pub fn keep_only(&mut self, devices: &[String]) {
        for gpu in self
            .node
            .gpus
            .iter_mut()
            .filter(|gpu| !devices.contains(&gpu.info.name))
        {
            gpu.allocated = gpu.allocated + ConsumedCapacity::whole_device();
        }
    }

    pub fn remove<'a>(
        &mut self,
        resources: Resources,
        devices: impl Iterator<Item = &'a AllocatedDevice>,
    ) {
        self.node.requested = self.node.requested - resources;
        self.change(devices, |allocated, used| allocated - used);
    }

    /// Undoes [`Self::remove`].
    pub fn put_back<'a>(
        &mut self,
        resources: Resources,
        devices: impl Iterator<Item = &'a AllocatedDevice>,
    ) {
        self.node.requested = self.node.requested + resources;
        self.change(devices, |allocated, used| allocated + used);
    }

    fn change<'a>(
        &mut self,
        devices: impl Iterator<Item = &'a AllocatedDevice>,
        operation: fn(ConsumedCapacity, ConsumedCapacity) -> ConsumedCapacity,
    ) {
        for device in devices {
            let mut gpus = self.node.gpus.iter_mut();
            if let Some(gpu) = gpus.find(|gpu| *gpu.name() == *device.device) {
                gpu.allocated = operation(gpu.allocated, device.used);
            }
        }
    }
}
