//! This file keeps the method names of the first release, which `tranche-controller` exported.
//! Our own code does not use them.

use std::{cell::Cell, collections::BTreeMap, ops::Range};

use tranche_api::event::InvolvedObject;

use crate::{
    allocator::{Against, Allocator, DeviceMatch, Fit, Matcher},
    model::{
        ClaimSpec, Gpu, GpuRequest, GpuSizes, Node, NodeConstraints, ObjectKey, Pod, Resources,
        SubRequest,
    },
    placement::{PendingPod, Planner},
    state::{ClusterState, Nomination, PodClaims},
};

#[doc(hidden)]
impl ClusterState {
    #[deprecated(note = "use `one_gpu_per_model`")]
    pub fn specimens(&self) -> Vec<&Gpu> {
        self.one_gpu_per_model()
    }

    #[deprecated(note = "use `uses_our_classes`")]
    pub fn concerns_us(&self, spec: &ClaimSpec) -> bool {
        self.uses_our_classes(spec)
    }

    #[deprecated(note = "use `pod_claims`")]
    pub fn wants<'a>(&'a self, key: &ObjectKey, pod: &'a Pod) -> PodClaims<'a> {
        self.pod_claims(key, pod)
    }

    #[deprecated(note = "use `nominations`")]
    pub fn advice(&self) -> &BTreeMap<ObjectKey, Nomination> {
        self.nominations()
    }

    #[deprecated(note = "use `set_nomination`")]
    pub fn set_advice(&mut self, pod: &ObjectKey, nomination: Option<Nomination>) {
        self.set_nomination(pod, nomination);
    }

    #[deprecated(note = "use `InvolvedObject::pod`")]
    pub fn subject(key: &ObjectKey, pod: &Pod) -> InvolvedObject {
        InvolvedObject::pod(key.namespace(), key.name(), &pod.uid)
    }
}

#[doc(hidden)]
impl Node {
    #[deprecated(note = "use `free_resources`")]
    pub fn room(&self) -> Resources {
        self.free_resources()
    }

    #[deprecated(note = "use `satisfies`")]
    pub fn is_within(&self, constraints: &NodeConstraints) -> bool {
        self.satisfies(constraints)
    }
}

#[doc(hidden)]
impl ClaimSpec {
    #[deprecated(note = "use `sub_requests`")]
    pub fn alternatives(&self) -> impl Iterator<Item = &SubRequest> {
        self.sub_requests()
    }
}

#[doc(hidden)]
impl GpuSizes {
    #[deprecated(note = "use `ClusterState::gpu_sizes`")]
    pub fn of(state: &ClusterState) -> Self {
        state.gpu_sizes()
    }
}

#[doc(hidden)]
impl GpuRequest {
    #[deprecated(note = "use `claim_spec`")]
    pub fn demand(&self, sizes: &GpuSizes) -> Option<ClaimSpec> {
        self.claim_spec(sizes)
    }
}

#[doc(hidden)]
impl Matcher<'_> {
    #[deprecated(note = "use `match_device`")]
    pub fn suit(&self, gpu: &Gpu, cost_budget: &Cell<u64>) -> DeviceMatch {
        self.match_device(gpu, cost_budget)
    }
}

#[doc(hidden)]
impl<'a> Allocator<'a> {
    #[deprecated(note = "use `only_request`")]
    pub fn sole_need(&self) -> Option<&[Matcher<'a>]> {
        self.only_request()
    }

    #[deprecated(note = "use `fit_requests`")]
    pub fn fit_needs(&self, range: Range<usize>, node: &Node, against: Against) -> Fit {
        self.fit_requests(range, node, against)
    }
}

#[doc(hidden)]
impl Planner {
    #[deprecated(note = "use `nominate`")]
    pub fn advise(&mut self, state: &ClusterState, pod: &PendingPod) -> Option<Nomination> {
        self.nominate(state, pod)
    }
}
