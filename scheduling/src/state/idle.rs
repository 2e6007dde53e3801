//! This file says which pods give way when they are idle, and from when on.

use std::time::Duration;

use jiff::Timestamp;

use super::cluster::ClusterState;
use crate::model::{IdleAfter, ObjectKey, Pod};

/// Of a pod that is idle and has an `idle-after`.
#[derive(Clone, Copy)]
pub struct Idleness {
    pub since: Timestamp,
    pub after: Duration,
}

impl Idleness {
    pub fn idle_for(self, now: Timestamp) -> Duration {
        now.duration_since(self.since)
            .try_into()
            .unwrap_or_default()
    }

    pub fn is_over(self, now: Timestamp) -> bool {
        self.idle_for(now) >= self.after
    }
}

impl ClusterState {
    /// The pod's value, and then its namespace's.
    pub fn idle_after_settings<'a>(
        &'a self,
        key: &ObjectKey,
        pod: &'a Pod,
    ) -> [Option<&'a Result<IdleAfter, String>>; 2] {
        let namespace = self.namespaces.get(&ObjectKey::new("", key.namespace()));
        [
            pod.idle_after(),
            namespace.and_then(|namespace| namespace.idle_after.as_ref()),
        ]
    }

    /// The pods with claims that have such a value, or whose namespace has.
    pub fn pods_with_idle_after(&self) -> impl Iterator<Item = (&ObjectKey, &Pod)> {
        let namespaces = self
            .namespaces
            .iter()
            .filter(|(_, namespace)| namespace.idle_after.is_some());
        let by_namespace = namespaces.flat_map(|(key, _)| self.pods.in_namespace(key.name()));
        let by_own = self
            .with_idle_after
            .iter()
            .filter_map(|key| self.pods.get_key_value(key));
        by_namespace
            .filter(|(_, pod)| pod.idle_after().is_none())
            .chain(by_own)
            .filter(|(_, pod)| !pod.claims.is_empty())
    }

    /// Returns `None` unless the pod runs, gives way when idle, and is known to be idle on all its GPUs.
    pub fn idleness(&self, key: &ObjectKey, pod: &Pod) -> Option<Idleness> {
        if pod.node.is_none() || pod.waiting.is_some() || pod.is_terminating {
            return None;
        }
        let IdleAfter(after) = *self
            .idle_after_settings(key, pod)
            .into_iter()
            .flatten()
            .flatten()
            .min()?;
        let mut latest = None;
        for reference in &pod.claims {
            let claim = self.claims.get(&key.sibling(reference.claim.as_ref()?))?;
            if !claim.allocated_devices().is_empty() {
                // A driver that has not answered the latest check may be down.
                let usage = claim
                    .usage
                    .as_ref()
                    .filter(|usage| usage.idle_check.as_deref() >= pod.idle_check())?;
                latest = latest.max(Some(usage.idle_since?));
            }
        }
        Some(Idleness {
            since: latest?.max(pod.created),
            after,
        })
    }
}
