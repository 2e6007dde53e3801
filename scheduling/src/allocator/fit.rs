//! This file prepares a pod's claims once, and then tries them on any number of nodes within a
//! fixed amount of work.

use std::{cell::Cell, ops::Range, sync::Arc};

use tranche_api::cluster::Cluster;

use super::{
    matcher::{DeviceMatch, Matcher, RequestMatchers},
    search::{Against, Fit, Search},
};
use crate::{
    model::{ClaimSpec, ConsumedCapacity, Gpu, Node},
    selector::CEL_COST_LIMIT,
    state::ClusterState,
};

/// A step is one look at one device.
const MAX_STEPS_PER_NODE: u32 = 20_000;
const MAX_STEPS_IN_TOTAL: u32 = 2_000_000;

pub struct Allocator<'a> {
    cluster: Cluster,
    specs: Vec<&'a ClaimSpec>,
    /// The requests of all claims, without those that are only for other drivers.
    pub requests: Vec<RequestMatchers<'a>>,
    /// The CEL cost that selectors may still have.
    pub cel_cost_left: Cell<u64>,
    steps_left: Cell<u32>,
    /// Whether another driver could satisfy one of the requests. A "no" is then not final.
    has_other_drivers: bool,
}

impl<'a> Allocator<'a> {
    /// Fails with the name of a class that does not exist.
    pub fn new(state: &'a ClusterState, specs: Vec<&'a ClaimSpec>) -> Result<Self, &'a str> {
        let cel_cost_left = Cell::new(CEL_COST_LIMIT);
        let mut requests = Vec::new();
        let mut has_other_drivers = false;
        for (claim, spec) in specs.iter().enumerate() {
            for request in &spec.requests {
                let mut matchers = Vec::new();
                for sub_request in &request.sub_requests {
                    let class_name = sub_request.class.as_str();
                    let class = state.classes().get(class_name).ok_or(class_name)?;
                    if class.ours {
                        matchers.push(Matcher::new(state, sub_request, &cel_cost_left));
                    }
                }
                if !matchers.is_empty() {
                    has_other_drivers |= matchers.len() < request.sub_requests.len();
                    requests.push(RequestMatchers { claim, matchers });
                }
            }
        }
        Ok(Self {
            cluster: state.cluster(),
            specs,
            requests,
            cel_cost_left,
            steps_left: Cell::new(MAX_STEPS_IN_TOTAL),
            has_other_drivers,
        })
    }

    /// Like [`Self::new`], for specs as the cluster's state stores them.
    pub fn for_specs(
        state: &'a ClusterState,
        specs: impl IntoIterator<Item = &'a Arc<ClaimSpec>>,
    ) -> Result<Self, &'a str> {
        Self::new(state, specs.into_iter().map(Arc::as_ref).collect())
    }

    /// The matchers of the only request, provided that a node cannot fit unless one of them finds a
    /// device with room there.
    pub fn only_request(&self) -> Option<&[Matcher<'a>]> {
        let [request] = &self.requests[..] else {
            return None;
        };
        let has_admin_access = request
            .matchers
            .iter()
            .any(|matcher| matcher.sub_request.admin);
        if self.has_other_drivers || has_admin_access {
            return None;
        }
        Some(&request.matchers)
    }

    /// Tries all requests on a node.
    pub fn fit(&self, node: &Node, against: Against) -> Fit {
        self.fit_requests(0..self.requests.len(), node, against)
    }

    /// Tries only the requests at these positions.
    pub fn fit_requests(&self, range: Range<usize>, node: &Node, against: Against) -> Fit {
        self.search(range, (node, &node.order), against)
    }

    /// As if the node's slice listed the devices at these positions, in this order.
    pub fn fit_in_order(&self, node: &Node, order: &[usize], against: Against) -> Fit {
        self.search(0..self.requests.len(), (node, order), against)
    }

    /// What the first request would take of a device, if it could have it once that is empty.
    pub fn consumed_of(&self, gpu: &Gpu) -> Option<ConsumedCapacity> {
        self.requests.first()?.matchers.iter().find_map(|matcher| {
            match matcher.match_device(gpu, &self.cel_cost_left) {
                DeviceMatch::Yes(amounts) if matcher.tolerates(gpu) => {
                    Some(matcher.consumed(gpu, amounts))
                }
                _ => None,
            }
        })
    }

    fn search(
        &self,
        range: Range<usize>,
        (node, order): (&Node, &[usize]),
        against: Against,
    ) -> Fit {
        // From Kubernetes 1.35, the scheduler skips a pool that is being rewritten.
        if !node.complete && self.cluster.minor > 34 && !range.is_empty() {
            return Fit::No;
        }
        if let Some(error) = self.selector_error_in_mode_all(range.clone(), node) {
            return error;
        }
        let allowed_steps = self.steps_left.get().min(MAX_STEPS_PER_NODE);
        let mut search = Search {
            cluster: self.cluster,
            specs: &self.specs,
            requests: &self.requests[..range.end],
            cel_cost_left: &self.cel_cost_left,
            node,
            order,
            against,
            results: Vec::new(),
            steps_left: allowed_steps,
        };
        let outcome = search.allocate_from(range.start);
        let used_steps = allowed_steps - search.steps_left;
        self.steps_left.set(self.steps_left.get() - used_steps);
        match outcome {
            Ok(true) => Fit::Yes(search.results),
            Ok(false) if self.has_other_drivers => Fit::Unknown,
            Ok(false) => Fit::No,
            Err(fit) => *fit,
        }
    }

    /// The scheduler runs the selectors of `allocationMode: All` on every device before it
    /// searches, so their errors come first.
    fn selector_error_in_mode_all(&self, range: Range<usize>, node: &Node) -> Option<Fit> {
        let matchers = self.requests[range]
            .iter()
            .flat_map(|request| &request.matchers);
        for matcher in matchers.filter(|matcher| matcher.sub_request.count.is_none()) {
            for gpu in &node.gpus {
                if let DeviceMatch::Failed(index, message) =
                    matcher.match_device(gpu, &self.cel_cost_left)
                {
                    return Some(Fit::selector_error(matcher, index, message));
                }
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::state::fixtures::*;

    /// The names of the devices that a claim would get on the first node.
    fn allocate(state: &ClusterState, devices: Value) -> Result<Vec<&str>, Fit> {
        let spec = claim_spec(devices);
        let node = &state.nodes()[0];
        let allocator = Allocator::new(state, vec![&spec]).unwrap();
        match allocator.fit(node, Against::Allocated) {
            Fit::Yes(results) => Ok(results
                .iter()
                .map(|result| node.gpus[result.gpu].name())
                .collect()),
            other => Err(other),
        }
    }

    #[test]
    fn whole_gpus_skip_those_with_tenants() {
        let mut state = cluster(&["t4:3"]);
        state.allocate("n0", "g0", "128Mi", 0);
        assert_eq!(allocate(&state, whole_gpus(2)), Ok(vec!["g1", "g2"]));
        assert_eq!(allocate(&state, whole_gpus(3)), Err(Fit::No));
        assert_eq!(allocate(&state, whole_gpus(i64::MAX)), Err(Fit::No));
    }

    #[test]
    fn a_share_skips_a_gpu_that_has_grown_under_an_exclusive_claim() {
        let mut state = cluster(&["t4:2"]);
        state.allocate_exclusive("n0", "g0", "12Gi");
        assert_eq!(allocate(&state, share_of("1Gi")), Ok(vec!["g1"]));
    }

    #[test]
    fn from_136_one_request_never_gets_a_device_twice() {
        let mut state = cluster(&["t4:2"]);
        let mut two_shares = share_of("1Gi");
        two_shares["requests"][0]["exactly"]["count"] = 2.into();
        assert_eq!(allocate(&state, two_shares.clone()), Ok(vec!["g0", "g0"]));

        state.update_cluster(|cluster| cluster.minor = 36);
        assert_eq!(allocate(&state, two_shares), Ok(vec!["g0", "g1"]));
    }

    #[test]
    fn a_search_that_takes_too_long_is_unknown() {
        // Only 24 of these fit, and there are very many ways to arrange those.
        let mut requests = Vec::new();
        for number in 0..25 {
            let mut request = share_of("4Gi")["requests"][0].take();
            request["name"] = format!("r{number}").into();
            requests.push(request);
        }
        let state = cluster(&["t4:8"]);
        assert_eq!(
            allocate(&state, json!({"requests": requests})),
            Err(Fit::Unknown)
        );
    }

    #[test]
    fn later_versions_fail_mode_all_on_a_full_gpu_and_accept_a_qualified_capacity() {
        let mut state = cluster(&["t4:2"]);
        state.allocate("n0", "g0", "1Gi", 0);
        let all = json!({"deviceClassName": "exclusive.gpu.tranche.dev", "allocationMode": "All"});
        let all = claim_spec(json!({"requests": [{"name": "gpu", "exactly": all}]}));
        let qualified = claim_spec(share(json!({"gpu.tranche.dev/memory": "1Gi"})));
        for (minor, expected) in [
            (36, [true, false]),
            (37, [false, false]),
            (38, [false, true]),
        ] {
            state.update_cluster(|cluster| cluster.minor = minor);
            let fits = [&all, &qualified].map(|spec| {
                let allocator = Allocator::new(&state, vec![spec]).unwrap();
                allocator.fit(&state.nodes()[0], Against::Allocated) != Fit::No
            });
            assert_eq!(fits, expected, "1.{minor}");
        }
    }
}
