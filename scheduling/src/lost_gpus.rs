//! This module decides what to do about the tenants of a GPU that no longer answers.
//!
//! Kubernetes leaves such pods where they are, and restarts their containers in vain. A pod that an
//! owner would replace on another GPU is evicted, once the GPU has had time to come back. That time
//! is short if another GPU has room for the pod.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    allocator::PodRequests,
    model::{AllocatedDevice, Node, ObjectKey, Pod, Resources},
    state::ClusterState,
};

/// How often an eviction is tried while a disruption budget refuses it.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// A pod on a lost GPU.
#[derive(Debug)]
pub struct LostTenant {
    pub pod: ObjectKey,
    pub uid: Box<str>,
    /// The text of its Event.
    pub message: String,
    pub evict_now: bool,
}

/// How long a GPU has to stay lost before its pods are evicted.
#[derive(Clone, Copy)]
pub struct Delays {
    pub with_room_elsewhere: Duration,
    pub without: Duration,
}

#[derive(Clone, Copy)]
struct LostDevice {
    since: Instant,
    /// When its tenants are next considered for eviction.
    next_try: Instant,
}

#[derive(Default)]
pub struct LostGpus {
    /// By node, and then by device name.
    devices: BTreeMap<String, BTreeMap<String, LostDevice>>,
}

fn has_room_elsewhere(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> bool {
    let claims = state
        .existing_claims(key, pod)
        .filter(|claim| !claim.allocated_devices().is_empty());
    let specs: Vec<_> = claims.map(|claim| &claim.spec).collect();
    let fits = |node: &Node| {
        let is_own = pod.node.as_deref() == Some(&node.name);
        let resources = if is_own {
            Resources::default()
        } else {
            pod.resources
        };
        pod.mobility
            .as_ref()
            .is_none_or(|mobility| node.satisfies(&mobility.node_constraints))
            && PodRequests {
                state,
                specs: specs.clone(),
                resources,
            }
            .fit_on(node)
    };
    state.nodes().iter().any(fits)
}

impl LostGpus {
    /// `delays` is `None` if no pod is to be evicted.
    pub fn step(
        &mut self,
        state: &ClusterState,
        delays: Option<Delays>,
        now: Instant,
    ) -> Vec<LostTenant> {
        let shortest = delays.map(|delays| delays.with_room_elsewhere.min(delays.without));
        self.find_lost_devices(
            state,
            LostDevice {
                since: now,
                next_try: now + shortest.unwrap_or_default(),
            },
        );
        if self.devices.is_empty() {
            return Vec::new();
        }
        let pods = state.pods().iter().filter(|(_, pod)| !pod.is_terminating);
        let tenants = pods
            .filter_map(|(key, pod)| self.assess(state, key, pod, delays, now))
            .collect();
        let devices = self.devices.values_mut().flat_map(BTreeMap::values_mut);
        for device in devices.filter(|device| device.next_try <= now) {
            let end = delays
                .map(|delays| device.since + delays.without)
                .filter(|end| *end > now);
            device.next_try = end.into_iter().fold(now + RETRY_INTERVAL, Instant::min);
        }
        tenants
    }

    /// A device that has come back is forgotten, so its time starts anew if it is lost again.
    fn find_lost_devices(&mut self, state: &ClusterState, new: LostDevice) {
        let earlier = std::mem::take(&mut self.devices);
        for node in state.nodes_with_gpus_out_of_service() {
            for (device, _) in node.out_of_service().filter(|(_, why)| why.is_lost()) {
                let known = earlier
                    .get(&*node.name)
                    .and_then(|devices| devices.get(device));
                self.devices
                    .entry(node.name.to_string())
                    .or_default()
                    .insert(device.into(), *known.unwrap_or(&new));
            }
        }
    }

    fn assess(
        &self,
        state: &ClusterState,
        key: &ObjectKey,
        pod: &Pod,
        delays: Option<Delays>,
        now: Instant,
    ) -> Option<LostTenant> {
        let on_node = self.devices.get(pod.node.as_deref()?)?;
        let (reference, AllocatedDevice { node, device, .. }, lost) =
            pod.claims.iter().find_map(|reference| {
                let claim = state
                    .claims()
                    .get(&key.sibling(reference.claim.as_ref()?))?;
                let mut devices = claim.allocated_devices().iter();
                devices.find_map(|allocated| {
                    Some((reference, allocated, *on_node.get(&*allocated.device)?))
                })
            })?;

        let mut evict_now = false;
        let outcome = match delays {
            _ if pod.owner.is_none() => "it has no owner to replace it, so recreate it".into(),
            // A replacement would use the same claim, and keep it allocated on the same GPU.
            _ if reference.template.is_none() => "its claim stays on that GPU while any pod uses \
                                                  it, so stop all pods of the claim"
                .into(),
            None => "delete the pod to have it placed elsewhere".into(),
            Some(delays) => {
                evict_now = lost.next_try <= now
                    && (now - lost.since >= delays.without || has_room_elsewhere(state, key, pod));
                format!(
                    "the pod is evicted if that lasts {} s, or {} s if another GPU has room, as far as its disruption budget allows",
                    delays.without.as_secs(),
                    delays.with_room_elsewhere.min(delays.without).as_secs()
                )
            }
        };
        Some(LostTenant {
            pod: key.clone(),
            uid: pod.uid.clone(),
            message: format!("its GPU {node}/{device} no longer answers; {outcome}"),
            evict_now,
        })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
    use serde_json::json;
    use tranche_api::{device::PublishedDevice, products, slices::slices};

    use super::*;
    use crate::state::fixtures::*;

    const MINUTE: Option<Delays> = Some(Delays {
        with_room_elsewhere: Duration::from_secs(30),
        without: Duration::from_secs(60),
    });

    fn set_fault(state: &mut ClusterState, fault: Option<&str>) {
        let gpu = PublishedDevice {
            name: "g0".into(),
            fault: fault.map(Into::into),
            ..products::find("t4").unwrap().to_published_device("n0", 0)
        };
        for slice in slices("n0", &[gpu], state.cluster()) {
            state.apply(&slice);
        }
    }

    /// One node with one GPU, and a running pod on it.
    fn with_tenant(is_owned: bool, has_template: bool) -> ClusterState {
        let mut state = cluster(&["t4"]);
        let claim = state.allocate("n0", "g0", "1Gi", 0);
        state.claim_mut(&claim).spec = claim_spec(share_of("1Gi")).into();
        let field = if has_template {
            "resourceClaimTemplateName"
        } else {
            "resourceClaimName"
        };
        state.apply::<core::Pod>(&parse(json!({
            "metadata": {
                "namespace": "ns",
                "name": "p",
                "ownerReferences": [{"kind": "ReplicaSet", "controller": is_owned}],
            },
            "spec": {
                "nodeName": "n0",
                "containers": [],
                "resourceClaims": [{"name": "gpu", field: claim.name()}],
            },
            "status": {
                "phase": "Running",
                "resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": claim.name()}],
            },
        })));
        state
    }

    /// Each step has a time in seconds, the GPU's fault, and what happens to the pod.
    fn check(
        mut state: ClusterState,
        evict_after: Option<Delays>,
        steps: &[(u64, Option<&str>, &str)],
    ) {
        let start = Instant::now();
        let mut lost_gpus = LostGpus::default();
        for &(seconds, fault, expected) in steps {
            set_fault(&mut state, fault);
            let tenants = lost_gpus.step(&state, evict_after, start + Duration::from_secs(seconds));
            let outcome = tenants
                .first()
                .map_or("", |tenant| if tenant.evict_now { "evict" } else { "tell" });
            assert_eq!(outcome, expected, "at {seconds} s");
        }
    }

    #[test]
    fn a_pod_is_evicted_only_when_its_gpu_has_stayed_lost() {
        for device_taints in [true, false] {
            let mut state = with_tenant(true, true);
            state.update_cluster(|cluster| cluster.device_taints = device_taints);
            let steps = [
                (0, Some("xid-48"), ""),
                (100, Some("lost"), "tell"),
                (130, None, ""),
                (140, Some("xid-79"), "tell"),
                (199, Some("lost"), "tell"),
                (200, Some("lost"), "evict"),
                (201, Some("lost"), "tell"),
                (205, Some("lost"), "evict"),
            ];
            check(state, MINUTE, &steps);
        }
    }

    #[test]
    fn a_pod_is_only_told_if_eviction_is_off_or_would_not_move_it() {
        for (state, evict_after) in [
            (with_tenant(false, true), MINUTE),
            (with_tenant(true, false), MINUTE),
            (with_tenant(true, true), None),
        ] {
            check(
                state,
                evict_after,
                &[(0, Some("lost"), "tell"), (999, Some("lost"), "tell")],
            );
        }
    }

    #[test]
    fn a_pod_leaves_sooner_if_another_gpu_has_room() {
        for (taken, at_30) in [("1Gi", "evict"), ("14Gi", "tell")] {
            let mut state = with_tenant(true, true);
            state.add_gpu_node("n1", "t4");
            state.allocate("n1", "g0", taken, 0);
            check(
                state,
                MINUTE,
                &[
                    (0, Some("xid-79"), "tell"),
                    (29, Some("xid-79"), "tell"),
                    (30, Some("xid-79"), at_30),
                ],
            );
        }
    }
}
