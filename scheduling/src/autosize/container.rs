//! This file gives one container of a workload its size, from its replicas' use and within its bounds.

use std::time::Duration;

use jiff::Timestamp;
use tranche_api::{sizing::round_up, units::Bytes};

use super::{
    bounds::{self, Budget},
    learning::{self, Observation},
};
use crate::{
    model::{ClaimUsage, ContainerSize, GivenSize},
    state::{ClusterState, SizedPod},
};

/// The container in one pod.
pub struct Replica<'a> {
    pub pod: &'a SizedPod<'a>,
    pub size: &'a GivenSize,
    pub usage: Option<&'a ClaimUsage>,
}

impl<'a> Replica<'a> {
    pub fn observation(&self, observe: Duration, now: Timestamp) -> Option<Observation<'a>> {
        let live = self.pod.live;
        Some(Observation {
            size: self.size,
            usage: self.usage?,
            is_settled: live.is_none_or(|live| live.age(now) >= observe),
            is_ready: live.is_some_and(|live| live.disruption.is_ready()),
        })
    }
}

pub struct Context<'a> {
    pub state: &'a ClusterState,
    pub budget: Option<Budget>,
    /// How long a workload has to run before its size shrinks.
    pub observe: Duration,
    /// Since the last update.
    pub elapsed: Duration,
    pub now: Timestamp,
}

impl Context<'_> {
    pub fn update(&self, learned: &mut ContainerSize, replicas: &[Replica]) {
        let Some(newest) = replicas.iter().max_by_key(|each| each.pod.created) else {
            return;
        };
        let find_largest =
            || bounds::largest_gpu(self.state, &newest.pod.autosized.node_constraints);
        let observations: Vec<_> = replicas
            .iter()
            .filter_map(|each| each.observation(self.observe, self.now))
            .collect();
        let most_needed = observations
            .iter()
            .map(Observation::needed)
            .max()
            .unwrap_or_default();
        // That search goes through all nodes, and most workloads do without it.
        let largest_gpu = (most_needed > Bytes(0)).then(find_largest).flatten();
        learning::learn(learned, &observations, largest_gpu, self.elapsed);

        let wanted = learning::wanted(learned, self.observe);
        let mut all_bounds = bounds::of_pod(
            &self.state.gpu_limits(newest.pod.key.namespace()),
            newest.size.limit_bytes,
        );
        if wanted.size > learned.written_bytes {
            all_bounds.extend(largest_gpu.or_else(find_largest).map(bounds::of_gpu));
            let is_staying =
                |each: &&Replica| each.pod.live.is_some_and(|live| !live.is_terminating);
            let count = replicas.iter().filter(is_staying).count();
            let own = replicas
                .iter()
                .filter(|each| each.pod.has_gpu(self.state))
                .map(|each| each.size.given_bytes)
                .sum();
            let needed = round_up(learned.need.peak_bytes.max(learned.need.refused_bytes));
            all_bounds.extend(
                self.budget
                    .into_iter()
                    .flat_map(|budget| budget.bounds(own, count, needed)),
            );
        }
        let wanted = bounds::within(wanted, learned.written_bytes, all_bounds);
        let beyond_gpus = largest_gpu
            .filter(|largest| most_needed > *largest)
            .map(|largest| {
                format!(
                    "an allocation needed {most_needed} in all, but the largest GPU has {largest}"
                )
            });
        (learned.size_bytes, learned.reason, learned.stopped_by) = (
            wanted.size,
            wanted.reason,
            wanted.stopped_by.or(beyond_gpus),
        );
    }
}
