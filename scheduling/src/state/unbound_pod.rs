//! This file gathers what decides where a pod that has no node yet can run.

use std::{borrow::Cow, hint::black_box};

use super::{cluster::ClusterState, pod_claims::PodClaims, volumes::Volumes};
use crate::model::{
    NodeConstraints, ObjectKey, Pod, Waiting, fingerprint, read_ahead, touch_waiting_pod,
};

pub struct UnboundPod<'a> {
    pub key: &'a ObjectKey,
    pub pod: &'a Pod,
    pub waiting: &'a Waiting,
    pub claims: PodClaims<'a>,
    /// Its own, and those of its volumes.
    pub node_constraints: Cow<'a, NodeConstraints>,
    pub volumes: Volumes,
    /// Pods of one kind fit on the same nodes, as the replicas of a workload do. So a result is
    /// worked out once for all of them.
    pub kind: u64,
}

impl UnboundPod<'_> {
    pub fn lacks_claim(&self) -> bool {
        self.claims.lacks_any()
    }

    /// Whether the scheduler has tried it as it is now, and found no node.
    pub fn is_turned_down(&self) -> bool {
        self.waiting.unschedulable && !self.lacks_claim()
    }
}

impl ClusterState {
    /// Returns `None` unless the pod waits for a node, and has claims or our scheduling gate.
    pub fn unbound_pod(&self, key: &ObjectKey) -> Option<UnboundPod<'_>> {
        self.as_unbound(self.pods.waiting().get_key_value(key)?)
    }

    fn as_unbound<'a>(&'a self, (key, pod): (&'a ObjectKey, &'a Pod)) -> Option<UnboundPod<'a>> {
        let waiting = pod.waiting.as_deref().filter(|_| pod.node.is_none())?;
        let claims = self.pod_claims(key, pod);
        let (node_constraints, volumes) =
            self.with_volumes(key, &waiting.node_constraints, &waiting.volume_claims);
        let kind = fingerprint((
            claims.fingerprint(),
            pod.resources,
            &node_constraints,
            volumes,
            waiting.is_one_per_node,
        ));
        Some(UnboundPod {
            key,
            pod,
            waiting,
            claims,
            node_constraints,
            volumes,
            kind,
        })
    }

    /// In the order of their keys.
    pub fn unbound_pods(&self) -> impl Iterator<Item = UnboundPod<'_>> {
        let pods = read_ahead(self.pods.waiting().iter(), |(key, pod)| {
            touch_waiting_pod(key, pod);
            let waiting = pod.waiting.as_ref();
            black_box(waiting.map(|waiting| {
                (
                    waiting.node_constraints.labels.len(),
                    waiting.node_constraints.terms.len(),
                    waiting.volume_claims.len(),
                )
            }));
        });
        pods.filter_map(|pod| self.as_unbound(pod))
    }

    pub fn unbound_pods_in<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = UnboundPod<'a>> {
        self.waiting_pods_in(namespace)
            .filter_map(|pod| self.as_unbound(pod))
    }
}
