//! This file paces the gated pods whose node the scheduler chooses.
//!
//! Such a pod takes the first GPU of whichever node it gets. So the replicas of a workload go one at
//! a time, each once the node of the one before has its next GPU first.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::gpu_order::GpuOrders;
use crate::{
    model::{ObjectKey, OwnerId},
    state::ClusterState,
};

/// No pod waits longer than this for its turn.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// The pods beyond so many of one workload do not wait. They come faster than they could take turns.
const MAX_WAITING: usize = 32;

#[derive(Default)]
struct Replicas {
    /// With the time at which each came.
    waiting: Vec<(ObjectKey, Instant)>,
    last_released: Option<(ObjectKey, Instant)>,
}

#[derive(Default)]
pub struct Turns(HashMap<Option<OwnerId>, Replicas>);

impl Turns {
    pub fn push(&mut self, pod: ObjectKey, owner: Option<OwnerId>, now: Instant) {
        self.0.entry(owner).or_default().waiting.push((pod, now));
    }

    pub fn take_due(
        &mut self,
        state: &ClusterState,
        orders: &GpuOrders,
        now: Instant,
    ) -> Vec<ObjectKey> {
        let is_on_its_way = |key: &ObjectKey| {
            state.pods().get(key).is_some_and(|pod| match &pod.node {
                Some(node) => {
                    state.pod_claims(key, pod).tied_to.is_none()
                        || !orders.is_settled(state, node, now)
                }
                None => pod
                    .waiting
                    .as_ref()
                    .is_some_and(|waiting| !waiting.unschedulable),
            })
        };
        let mut due = Vec::new();
        self.0.retain(
            |_,
             Replicas {
                 waiting,
                 last_released,
             }| {
                last_released.take_if(|(pod, time)| now - *time > MAX_WAIT || !is_on_its_way(pod));
                let overdue = waiting
                    .iter()
                    .take_while(|(_, since)| now - *since > MAX_WAIT)
                    .count();
                let count = overdue
                    .max(waiting.len().saturating_sub(MAX_WAITING))
                    .max(usize::from(last_released.is_none()).min(waiting.len()));
                for (pod, _) in waiting.drain(..count) {
                    *last_released = Some((pod.clone(), now));
                    due.push(pod);
                }
                last_released.is_some()
            },
        );
        due
    }
}
