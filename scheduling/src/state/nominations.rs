//! This file counts nominated pods against their nodes, until the scheduler has placed them.

use std::collections::BTreeMap;

use super::cluster::{ClusterState, Nomination};
use crate::model::{Gpu, Node, ObjectKey};

/// A change to the device on which a nominated pod is expected.
struct Move {
    pod: ObjectKey,
    /// The position in the nomination's `devices`.
    index: usize,
    to_device: Box<str>,
}

impl ClusterState {
    pub fn nominations(&self) -> &BTreeMap<ObjectKey, Nomination> {
        &self.nominations
    }

    /// Replaces or removes a pod's nomination.
    pub fn set_nomination(&mut self, pod: &ObjectKey, nomination: Option<Nomination>) {
        if let Some(old) = self.nominations.remove(pod) {
            self.update_node(&old.node, |node| old.remove_from(node));
        }
        if let Some(new) = nomination {
            self.update_node(&new.node, |node| new.add_to(node));
            self.nominations.insert(pod.clone(), new);
        }
    }

    /// Changes a pod's nomination, if it has one.
    pub(super) fn update_nomination(
        &mut self,
        pod: &ObjectKey,
        update: impl FnOnce(&mut Nomination),
    ) {
        if let Some(mut nomination) = self.nominations.get(pod).cloned() {
            update(&mut nomination);
            self.set_nomination(pod, Some(nomination));
        }
    }

    /// Moves nominated pods off the GPUs that other pods have filled.
    ///
    /// Pods reach the scheduler in another order than they were nominated in, and so take each
    /// other's GPUs. Without this, the GPU that one of them did not take would look free.
    pub(super) fn rebalance_nominations(&mut self, node: &str) {
        while let Some(next) = self.next_move(node) {
            self.update_nomination(&next.pod, |nomination| {
                let (device, _) = &mut nomination.devices[next.index];
                *device = next.to_device;
            });
        }
    }

    fn next_move(&self, node: &str) -> Option<Move> {
        let node = self.node(node)?;
        node.gpus
            .iter()
            .filter(|gpu| gpu.expected != gpu.allocated && gpu.expected.exceeds(gpu.model.total))
            .find_map(|full| self.move_off(node, full))
    }

    fn move_off(&self, node: &Node, full: &Gpu) -> Option<Move> {
        for (pod, nomination) in &self.nominations {
            if nomination.node != node.name {
                continue;
            }
            let devices = &nomination.devices;
            let Some(index) = devices.iter().position(|(name, _)| **name == *full.name()) else {
                continue;
            };
            let (_, consumed) = devices[index];
            let target = node.gpus.iter().find(|gpu| {
                gpu.model.id == full.model.id && !(gpu.expected + consumed).exceeds(gpu.model.total)
            });
            if let Some(target) = target {
                return Some(Move {
                    pod: pod.clone(),
                    index,
                    to_device: target.name().into(),
                });
            }
        }
        None
    }
}
