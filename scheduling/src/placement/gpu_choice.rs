//! This file chooses a pod's GPUs within one node.
//!
//! The scheduler takes the first GPUs that fit. So a choice is an order of the node's GPUs, and what
//! the allocator finds in that order.

use super::{
    gpu_load,
    needed_room::{Need, NeededRoom, free_of},
};
use crate::{
    allocator::{Against, AllocationResult, Allocator, Fit},
    model::{ConsumedCapacity, Gpu, GpuStrategy, Node, RecentSizes},
};

/// For a GPU that has a replica of the same workload, in the unit of [`gpu_load`].
const BESIDE_REPLICA: f32 = 12.0;
/// There are four attributes of nearness. After them come GPUs of one model, and then any.
const SAME_MODEL: usize = 4;

/// What decides among GPUs, apart from their tenants.
#[derive(Clone, Copy)]
pub struct Criteria<'a> {
    pub strategy: GpuStrategy,
    pub recent: &'a RecentSizes,
    pub waiting: &'a [Need<'a>],
    /// The positions of the GPUs that have a replica of the pod.
    pub replicas: &'a [usize],
}

pub struct GpuChoice {
    pub results: Vec<AllocationResult>,
    /// From 0 for one GPU or one NVLink group, to 5 for GPUs of different models.
    pub distance: usize,
}

impl<'a> Criteria<'a> {
    /// For a pod of which only the strategy is known.
    pub fn new(strategy: GpuStrategy, recent: &'a RecentSizes) -> Self {
        Self {
            strategy,
            recent,
            waiting: &[],
            replicas: &[],
        }
    }

    /// The positions of the node's GPUs, each with its cost, from the best to the worst. Among equals
    /// the lowest index comes first. The cost is infinite where the tenant does not fit.
    pub fn rank(
        &self,
        node: &Node,
        consumed_of: impl Fn(&Gpu) -> Option<ConsumedCapacity>,
    ) -> Vec<(usize, f32)> {
        let mut needed: Option<NeededRoom> = None;
        let mut ranked = Vec::with_capacity(node.gpu_count());
        for position in node.real_positions() {
            let gpu = &node.gpus[position];
            let fits = |new: &ConsumedCapacity| !(gpu.expected + *new).exceeds(gpu.model.total);
            let Some(new) = consumed_of(gpu).filter(fits) else {
                ranked.push((position, f32::INFINITY));
                continue;
            };
            let mut cost = match self.strategy {
                GpuStrategy::Pack => free_of(gpu),
                _ if self.replicas.contains(&position) => gpu_load::load(gpu, new) + BESIDE_REPLICA,
                _ => gpu_load::load(gpu, new),
            };
            if self.strategy == GpuStrategy::Auto {
                needed.take_if(|needed| needed.model_id != gpu.model.id);
                let needed = needed.get_or_insert_with(|| {
                    NeededRoom::new(node, (gpu, new), self.recent, self.waiting)
                });
                cost += needed.cost(gpu);
            }
            // Rounding errors must not decide among equals.
            ranked.push((position, (cost * 1000.0 + 0.5) as i32 as f32));
        }
        ranked.sort_by(|left, right| left.1.total_cmp(&right.1));
        ranked
    }
}

impl GpuChoice {
    /// `first_fit` is what the pod would get in the node's present order.
    pub fn new(
        criteria: Option<Criteria>,
        allocator: &Allocator,
        node: &Node,
        first_fit: Vec<AllocationResult>,
    ) -> Self {
        let choice = |results, distance| Self { results, distance };
        let Some(criteria) = criteria.filter(|_| node.gpu_count() > 1) else {
            return choice(first_fit, 0);
        };
        let ranked = criteria.rank(node, |gpu| allocator.consumed_of(gpu));
        let order: Vec<usize> = ranked.iter().map(|(position, _)| *position).collect();
        let results = match allocator.fit_in_order(node, &order, Against::Expected) {
            Fit::Yes(results) => results,
            _ => first_fit,
        };
        if results.iter().all(|result| result.gpu == results[0].gpu) {
            return choice(results, 0);
        }
        (0..=SAME_MODEL)
            .find_map(|distance| {
                Some(choice(
                    best_group(allocator, node, &ranked, distance)?,
                    distance,
                ))
            })
            .unwrap_or(choice(results, SAME_MODEL + 1))
    }
}

/// The best GPUs of one model that are no further apart than `distance`. Among equals it takes the
/// group that has the fewest to offer, and leaves the larger ones whole.
fn best_group(
    allocator: &Allocator,
    node: &Node,
    ranked: &[(usize, f32)],
    distance: usize,
) -> Option<Vec<AllocationResult>> {
    let group_of = |position: usize| {
        let gpu = &node.gpus[position];
        Some((
            gpu.model.product,
            gpu.info.groups.get(distance).copied().unwrap_or(Some(0))?,
        ))
    };
    let mut tried = Vec::new();
    let mut best: Option<((f32, usize), Vec<AllocationResult>)> = None;
    for group in ranked
        .iter()
        .filter_map(|(position, _)| group_of(*position))
    {
        if tried.contains(&group) {
            continue;
        }
        tried.push(group);
        let members = ranked
            .iter()
            .filter(|(position, _)| group_of(*position) == Some(group));
        let order: Vec<usize> = members.clone().map(|(position, _)| *position).collect();
        if let Fit::Yes(results) = allocator.fit_in_order(node, &order, Against::Expected)
            && results.iter().all(|result| order.contains(&result.gpu))
        {
            let open = members.filter(|(_, cost)| cost.is_finite());
            let taken = open
                .clone()
                .filter(|(position, _)| results.iter().any(|result| result.gpu == *position));
            let rank = (taken.map(|(_, cost)| cost).sum(), open.count());
            if best.as_ref().is_none_or(|(least, _)| rank < *least) {
                best = Some((rank, results));
            }
        }
    }
    best.map(|(_, results)| results)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};
    use tranche_api::{
        config::{API_VERSION, KIND},
        names::DRIVER,
        topology::Nvlink,
    };

    use crate::{
        model::{GpuStrategy, NodeConstraints, OwnerId, Strategy},
        placement::{PendingPod, Planner},
        state::{ClusterState, fixtures::*},
    };

    /// Nominates a pod, and returns its node and GPUs.
    fn place_as(
        state: &mut ClusterState,
        devices: Value,
        strategy: GpuStrategy,
        owner: Option<&str>,
    ) -> String {
        let spec = Arc::new(claim_spec(devices));
        let pod = PendingPod {
            specs: vec![&spec],
            resources: Default::default(),
            node_constraints: &NodeConstraints::default(),
            strategy: Strategy::Pack,
            gpu_strategy: Some(strategy),
            owner: owner.map(OwnerId::of_uid),
        };
        observe(state, 0);
        let nomination = Planner::new(true).nominate(state, &pod).unwrap();
        let place = format!("{}/{}", nomination.node, nomination.gpus.join(","));
        state.set_nomination(&key(&state.version().to_string()), Some(nomination));
        place
    }

    fn place(state: &mut ClusterState, devices: Value) -> String {
        place_as(state, devices, GpuStrategy::Auto, None)
    }

    fn observe(state: &mut ClusterState, seconds: u64) {
        let held = state.held_sizes();
        state
            .recent_sizes_mut()
            .observe(&held, start_time().plus_seconds(seconds).timestamp);
    }

    fn tenants(state: &ClusterState) -> Vec<u64> {
        state.nodes()[0]
            .real_gpus()
            .map(|gpu| gpu.expected.amounts.shares())
            .collect()
    }

    #[test]
    fn spread_takes_the_least_loaded_gpu_and_pack_the_fullest_that_fits() {
        for (strategy, size, expected) in [
            (GpuStrategy::Spread, "1Gi", "n0/g3"),
            (GpuStrategy::Pack, "1Gi", "n0/g1"),
            (GpuStrategy::Pack, "4Gi", "n0/g2"),
        ] {
            let mut state = cluster(&["t4:4"]);
            for (gpu, size) in [
                ("g0", "1Gi"),
                ("g0", "1Gi"),
                ("g1", "12Gi"),
                ("g2", "6Gi"),
                ("g3", "4Gi"),
            ] {
                state.allocate("n0", gpu, size, 0);
            }
            assert_eq!(
                place_as(&mut state, share_of(size), strategy, None),
                expected
            );
        }
    }

    #[test]
    fn auto_keeps_a_gpu_whole_for_an_hour_after_a_pod_had_one_of_that_model() {
        for (node, seconds, expected) in [
            ("n0", 3599, [4, 0]),
            ("n0", 3600, [2, 2]),
            ("n1", 0, [2, 2]),
        ] {
            let mut state = cluster(&["t4:2", "l4"]);
            let whole = state.allocate_exclusive(node, "g0", "14848Mi");
            observe(&mut state, 0);
            state.set_claim(whole, None);
            state.delete_node_and_slices("n1");
            observe(&mut state, seconds);
            for _ in 0..4 {
                place(&mut state, share_of("3Gi"));
            }
            assert_eq!(tenants(&state), expected, "{node} after {seconds} s");
        }
    }

    #[test]
    fn pods_that_burst_use_all_gpus_and_most_go_where_there_is_most_to_borrow() {
        let mut state = cluster(&["t4:2,a100:2"]);
        let mut notebook = share_of("2Gi");
        let parameters = json!({"apiVersion": API_VERSION, "kind": KIND, "memoryLimit": "20Gi"});
        notebook["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
        assert_eq!(place(&mut state, notebook.clone()), "n0/g2");
        for _ in 1..20 {
            place(&mut state, notebook.clone());
        }
        assert_eq!(tenants(&state), [3, 3, 7, 7]);
    }

    #[test]
    fn replicas_prefer_different_gpus_even_to_fewer_neighbours() {
        let mut state = cluster(&["t4:2"]);
        for _ in 0..4 {
            state.allocate("n0", "g0", "1Gi", 0);
        }
        let mut replica =
            |owner| place_as(&mut state, share_of("1Gi"), GpuStrategy::Auto, Some(owner));
        assert_eq!(
            ["a", "b", "a", "a"].map(&mut replica),
            ["n0/g1", "n0/g1", "n0/g0", "n0/g1"]
        );
    }

    #[test]
    fn a_pod_that_books_no_sms_keeps_away_from_one_that_does_but_takes_no_idle_node() {
        for (nodes, crowded, expected) in [
            (&["t4:2"][..], Some(("n0", "g1")), "n0/g1"),
            (&["t4", "t4"], Some(("n1", "g0")), "n1/g0"),
            (&["t4", "t4"], None, "n0/g0"),
        ] {
            let mut state = cluster(nodes);
            state.allocate("n0", "g0", "8Gi", 10);
            for (node, gpu) in crowded.into_iter().cycle().take(3) {
                state.allocate(node, gpu, "1Gi", 0);
            }
            assert_eq!(place(&mut state, share_of("1Gi")), expected);
        }
    }

    #[test]
    fn the_gpus_of_one_pod_are_of_one_model_and_as_near_as_free_ones_are() {
        for (gpus, nvlink, taken, count, expected) in [
            ("a100:2,t4:2", Nvlink::None, &["g0"][..], 2, "n0/g2,g3"),
            ("a6000:4", Nvlink::Bridges, &["g0"], 2, "n0/g2,g3"),
            ("a6000:4", Nvlink::None, &["g0"], 2, "n0/g1,g2"),
            (
                "a6000:8",
                Nvlink::Bridges,
                &["g0", "g2", "g3", "g4", "g6"],
                2,
                "n0/g5,g7",
            ),
            ("a6000:8", Nvlink::Bridges, &["g0"], 4, "n0/g4,g5,g6,g7"),
            ("h100:8", Nvlink::Nvswitch, &["g0"], 5, "n0/g1,g2,g3,g4,g5"),
        ] {
            let mut state = cluster(&[gpus]);
            let mut published = devices("n0", gpus);
            let uuids: Vec<&str> = published.iter().map(|device| &*device.uuid).collect();
            for (topology, device) in nvlink.lay_out(&uuids).into_iter().zip(&mut published) {
                device.topology = topology;
            }
            state.publish("n0", &published);
            for gpu in taken {
                state.allocate("n0", gpu, "1Gi", 0);
            }
            assert_eq!(
                place(&mut state, whole_gpus(count)),
                expected,
                "{gpus}, {nvlink:?}"
            );
        }
    }
}
