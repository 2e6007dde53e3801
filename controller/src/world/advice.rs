//! What pods are expected to take, between the advice and the scheduler's decision.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::{Gpu, Key, Resources, Use, World};

/// What a pod was advised to take, until the scheduler has had its say.
#[derive(Clone, Debug)]
pub struct Advice {
    pub node: Arc<str>,
    pub resources: Resources,
    pub devices: Vec<(Box<str>, Use)>,
    /// How many more such pods the node's GPUs would take afterwards.
    pub spare: usize,
    pub given: Instant,
}

impl World {
    pub fn advice(&self) -> &BTreeMap<Key, Advice> {
        &self.advice
    }

    /// Replaces what a pod is expected to take.
    pub fn set_advice(&mut self, pod: &Key, advice: Option<Advice>) {
        if let Some(old) = self.advice.remove(pod) {
            self.change_node(&old.node, |node| {
                node.advised = node.advised - old.resources;
                old.devices.iter().for_each(|(device, used)| {
                    node.change_use(device, |uses| uses.1 = uses.1 - *used)
                });
            });
        }
        if let Some(new) = advice {
            self.change_node(&new.node, |node| {
                node.advised = node.advised + new.resources;
                new.devices.iter().for_each(|(device, used)| {
                    node.change_use(device, |uses| uses.1 = uses.1 + *used)
                });
            });
            self.advice.insert(pod.clone(), new);
        }
    }

    /// Takes out of a pod's advice the part that has come true, so that it is never counted twice.
    pub(super) fn amend_advice(&mut self, pod: &Key, change: impl FnOnce(&mut Advice)) {
        if let Some(mut advice) = self.advice.get(pod).cloned() {
            change(&mut advice);
            self.set_advice(pod, Some(advice));
        }
    }

    /// Pods reach the scheduler in another order than they were advised in, and so take each
    /// other's GPUs. Without this, the GPU that one of them did not take would look free.
    pub(super) fn reseat_advice(&mut self, node: &str) {
        let fits = |gpu: &Gpu, more: Use| {
            let total = gpu.expected + more;
            total.whole <= 1 && total.amounts.fits_in(gpu.model.total)
        };
        let next_move = |world: &Self| {
            let gpus = &world.node(node)?.gpus;
            gpus.iter()
                .filter(|gpu| gpu.expected != gpu.booked && !fits(gpu, Use::default()))
                .find_map(|full| {
                    world
                        .advice
                        .iter()
                        .filter(|(_, advice)| *advice.node == *node)
                        .find_map(|(pod, advice)| {
                            let at = advice
                                .devices
                                .iter()
                                .position(|(name, _)| **name == full.card.name)?;
                            let other = gpus.iter().find(|gpu| {
                                gpu.model.id == full.model.id && fits(gpu, advice.devices[at].1)
                            })?;
                            Some((pod.clone(), at, other.card.name.as_str().into()))
                        })
                })
        };
        while let Some((pod, at, device)) = next_move(self) {
            self.amend_advice(&pod, |advice| advice.devices[at].0 = device);
        }
    }
}
