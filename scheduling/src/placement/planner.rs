//! This file scores the nodes that a pod fits on, and nominates the best.
//!
//! `Pack` weighs what the pod adds to a node's fragmentation against what it adds to the node's time
//! in use. `Spread` takes the node with the most free GPU memory. One placement changes only one
//! node, so scores are cached.

use std::{borrow::Borrow, collections::HashMap, sync::Arc};

use super::{
    fragmentation::Forecast,
    gpu_choice::{Criteria, GpuChoice},
    gpu_load,
    history::WorkloadHistory,
    needed_room::WaitingPods,
    node_cost,
};
use crate::{
    allocator::{Against, AllocationResult, Allocator, Fit},
    model::{
        Amounts, CapacityName, ClaimSpec, GpuStrategy, Node, NodeConstraints, OwnerId, Resources,
        Strategy, fingerprint,
    },
    state::{ClusterState, Nomination},
};

const MAX_CACHED_POD_KINDS: usize = 128;
/// One placement measures the fragmentation of at most so many nodes, those in use first. The next
/// pod of its kind finds those cached, and goes on from there.
const MAX_NEW_SCORES: usize = 700;
/// These two are in GPUs, and too small to be worth an idle node. The first is for each step by which
/// a pod's GPUs are further apart.
const DISTANCE_COST: f32 = 0.08;
const MIXED_TENANTS_COST: f32 = 0.2;

/// A pod to be placed.
pub struct PendingPod<'a> {
    /// The specs of its unallocated claims.
    pub specs: Vec<&'a Arc<ClaimSpec>>,
    pub resources: Resources,
    /// Which nodes it may run on.
    pub node_constraints: &'a NodeConstraints,
    pub strategy: Strategy,
    /// Without one, it takes the first GPUs that fit.
    pub gpu_strategy: Option<GpuStrategy>,
    pub owner: Option<OwnerId>,
}

/// All fields are in GPUs, and lower is better.
#[derive(Clone, Copy, Default)]
struct Score {
    cost: f32,
    /// See [`node_cost`].
    node_cost: f32,
    /// What the node has free before the pod.
    free: f32,
}

/// A value that holds for one version of a node. No node has the default version, 0.
#[derive(Clone, Copy, Default)]
struct Cached<T> {
    node_version: u64,
    value: T,
}

pub struct Planner {
    /// Whether the nodes may get the taint of [`super::free_gpu_taint`].
    has_free_gpu_taint: bool,
    /// A hash of the classes and of the cluster's version, for which all below was worked out.
    rules: u64,
    history: WorkloadHistory,
    forecast: Forecast,
    /// The fragmentation of each node under the present forecast, by the node's position.
    fragmentation: Vec<Cached<f32>>,
    /// For each kind of pod, its score on each node. `None` where it does not fit.
    scores: HashMap<u64, Vec<Cached<Option<Score>>>>,
}

impl Planner {
    pub fn new(has_free_gpu_taint: bool) -> Self {
        Self {
            has_free_gpu_taint,
            rules: 0,
            history: WorkloadHistory::default(),
            forecast: Forecast::default(),
            fragmentation: Vec::new(),
            scores: HashMap::new(),
        }
    }

    /// For one who has seen no arrivals, the bound pods are the history.
    pub fn for_bound_pods(state: &ClusterState, has_free_gpu_taint: bool) -> Self {
        let mut planner = Self::new(has_free_gpu_taint);
        for (key, pod) in state.pods().iter().filter(|(_, pod)| pod.node.is_some()) {
            let specs = state.existing_claims(key, pod).map(|claim| &claim.spec);
            let ours: Vec<_> = specs.filter(|spec| state.uses_our_classes(spec)).collect();
            if !ours.is_empty() {
                planner.learn(&ours, pod.resources);
            }
        }
        planner
    }

    /// Counts a pod towards the forecast of future pods.
    pub fn learn(&mut self, specs: &[&Arc<ClaimSpec>], resources: Resources) {
        self.history.record(specs, resources);
    }

    /// Returns `None` if the pod fits nowhere, or if that cannot be told.
    pub fn nominate(&mut self, state: &ClusterState, pod: &PendingPod) -> Option<Nomination> {
        self.nominate_among(state, state.nodes(), pod, &WaitingPods::default())
    }

    /// `nodes` are the state's, in their order. One that is a changed copy has a version of its own.
    pub fn nominate_among(
        &mut self,
        state: &ClusterState,
        nodes: &[impl Borrow<Node>],
        pod: &PendingPod,
        waiting: &WaitingPods,
    ) -> Option<Nomination> {
        self.forget_outdated(state);
        let allocator = Allocator::for_specs(state, pod.specs.iter().copied()).ok()?;
        let node_count = nodes.len();
        let scores = self.scores.entry(cache_key(pod)).or_default();
        scores.resize(node_count, Cached::default());
        self.fragmentation.resize(node_count, Cached::default());

        let mut scorer = Scorer {
            state,
            pod,
            allocator: &allocator,
            forecast: &mut self.forecast,
            fragmentation: &mut self.fragmentation,
            new_scores: 0,
        };
        let keeps_nodes_empty = self.has_free_gpu_taint || !node_cost::empty_nodes_are_lost(state);
        let node = scorer.best_node(
            nodes,
            scores,
            keeps_nodes_empty || pod.strategy == Strategy::Spread,
        )?;
        choose_gpus(state, node, pod, waiting)
    }

    fn forget_outdated(&mut self, state: &ClusterState) {
        let classes = state.classes().iter();
        let selectors: Vec<_> = classes
            .map(|(name, class)| (name, &class.selectors, class.ours))
            .collect();
        let rules = fingerprint((selectors, state.cluster()));
        let kinds = self.history.new_forecast();
        if kinds.is_some() || rules != self.rules {
            self.rules = rules;
            self.forecast.forget_models();
            self.fragmentation.clear();
            self.scores.clear();
        }
        if let Some(kinds) = kinds {
            self.forecast = Forecast::new(kinds);
        }
        if self.scores.len() >= MAX_CACHED_POD_KINDS {
            self.scores.clear();
        }
    }
}

/// Returns `None` if the pod's claims do not fit on the node.
pub fn choose_gpus(
    state: &ClusterState,
    node: &Node,
    pod: &PendingPod,
    waiting: &WaitingPods,
) -> Option<Nomination> {
    let allocator = Allocator::for_specs(state, pod.specs.iter().copied()).ok()?;
    let Fit::Yes(first_fit) = allocator.fit(node, Against::Expected) else {
        return None;
    };
    let replicas = pod.owner.map(|owner| state.gpus_with_replicas(node, owner));
    let (waiting, replicas) = (waiting.needs_on(node), replicas.unwrap_or_default());
    let criteria = pod.gpu_strategy.map(|strategy| Criteria {
        waiting: &waiting,
        replicas: &replicas,
        ..Criteria::new(strategy, state.recent_sizes())
    });
    let choice = GpuChoice::new(criteria, &allocator, node, first_fit);
    Some(Nomination {
        owner: pod.owner,
        ..nomination_for(node, &choice.results, pod.resources)
    })
}

/// What a score depends on of the pod. Its node constraints are left out, because they are checked
/// apart from the score. The recent sizes change too often to be included, and count from the next forecast on.
fn cache_key(pod: &PendingPod) -> u64 {
    fingerprint((&pod.specs, pod.resources, pod.strategy, pod.gpu_strategy))
}

/// Scores nodes for one pod.
struct Scorer<'a> {
    state: &'a ClusterState,
    pod: &'a PendingPod<'a>,
    allocator: &'a Allocator<'a>,
    forecast: &'a mut Forecast,
    fragmentation: &'a mut [Cached<f32>],
    new_scores: usize,
}

impl<'a> Scorer<'a> {
    fn best_node(
        &mut self,
        nodes: &'a [impl Borrow<Node>],
        scores: &mut [Cached<Option<Score>>],
        keeps_nodes_empty: bool,
    ) -> Option<&'a Node> {
        let mut candidates = Vec::new();
        let mut gpus_of_nodes_in_use = 0;
        let mut room = 0.0;
        for idle in [false, true] {
            for (index, node) in nodes.iter().map(Borrow::borrow).enumerate() {
                if node.is_idle() != idle {
                    continue;
                }
                if !idle {
                    gpus_of_nodes_in_use += node.gpu_count();
                }
                let cached = &mut scores[index];
                if cached.node_version != node.version {
                    if self.new_scores == MAX_NEW_SCORES
                        || !node.satisfies(self.pod.node_constraints)
                    {
                        continue;
                    }
                    *cached = self.score(index, node);
                }
                if let Some(score) = cached.value {
                    room += if idle { 0.0 } else { score.free };
                    candidates.push((score, idle, node));
                }
            }
        }

        let weight = node_cost::weight(room, gpus_of_nodes_in_use as f32);
        let mut best: Option<((i32, i32), &Node)> = None;
        for (score, idle, node) in candidates {
            let cost = match (keeps_nodes_empty, idle) {
                (true, _) => score.cost + weight * score.node_cost,
                (false, true) => score.cost - node_cost::BONUS_FOR_EMPTY_NODE,
                (false, false) => score.cost,
            };
            let rank = (thousandths(cost), thousandths(score.free));
            let is_better = best.is_none_or(|(best_rank, best_node)| {
                (rank, &node.name) < (best_rank, &best_node.name)
            });
            if is_better && node.satisfies(self.pod.node_constraints) {
                best = Some((rank, node));
            }
        }
        best.map(|(_, node)| node)
    }

    fn score(&mut self, index: usize, node: &Node) -> Cached<Option<Score>> {
        let has_room = !node.gpus.is_empty() && self.pod.resources.fits_in(node.free_resources());
        let fit = if has_room {
            self.allocator.fit(node, Against::Expected)
        } else {
            Fit::No
        };
        let value = match fit {
            Fit::Yes(first_fit) => {
                let recent = self.state.recent_sizes();
                let criteria = self
                    .pod
                    .gpu_strategy
                    .map(|strategy| Criteria::new(strategy, recent));
                let choice = GpuChoice::new(criteria, self.allocator, node, first_fit);
                let mut score = self.score_results(index, node, &choice.results);
                score.cost += cost_of_neighbours(node, &choice);
                Some(score)
            }
            Fit::No => None,
            // The next pod may get an answer, so this is not cached.
            Fit::Unknown | Fit::Error { .. } => return Cached::default(),
        };
        Cached {
            node_version: node.version,
            value,
        }
    }

    fn score_results(&mut self, index: usize, node: &Node, results: &[AllocationResult]) -> Score {
        if self.pod.strategy == Strategy::Spread {
            return Score {
                cost: -free_gpus_after(node, results),
                ..Score::default()
            };
        }
        self.new_scores += 1;
        let before = &mut self.fragmentation[index];
        if before.node_version != node.version {
            before.node_version = node.version;
            before.value = self
                .forecast
                .fragmentation(self.state, node, &[], Resources::default());
        }
        let after = self
            .forecast
            .fragmentation(self.state, node, results, self.pod.resources);
        let gain = match self.pod.gpu_strategy {
            Some(GpuStrategy::Auto | GpuStrategy::Spread) => {
                node_cost::gain_from_idle_gpu(node, results)
            }
            _ => 0.0,
        };
        Score {
            cost: after - before.value,
            node_cost: node_cost::of_one_more_pod(node) - gain,
            free: free_gpus_after(node, &[]),
        }
    }
}

fn cost_of_neighbours(node: &Node, choice: &GpuChoice) -> f32 {
    let mut results = choice.results.iter();
    let mixes = results.any(|result| gpu_load::mixes_tenants(&node.gpus[result.gpu], result.used));
    DISTANCE_COST * choice.distance as f32 + if mixes { MIXED_TENANTS_COST } else { 0.0 }
}

fn thousandths(gpus: f32) -> i32 {
    (gpus * 1000.0).round() as i32
}

/// The node's free GPU memory once `results` are taken, in GPUs.
fn free_gpus_after(node: &Node, results: &[AllocationResult]) -> f32 {
    let mut free = 0.0;
    for gpu in node.real_gpus() {
        free += gpu
            .model
            .fraction(gpu.free(gpu.expected), CapacityName::Memory);
    }
    let mut taken = 0.0;
    for result in results {
        taken += node.gpus[result.gpu]
            .model
            .fraction(result.amounts, CapacityName::Memory);
    }
    free - taken
}

/// The nomination of a pod that would get `results` and `resources` on `node`.
pub fn nomination_for(
    node: &Node,
    results: &[AllocationResult],
    resources: Resources,
) -> Nomination {
    let device = |result: &AllocationResult| (node.gpus[result.gpu].name().into(), result.used);
    let per_device = results
        .first()
        .map(|result| result.amounts)
        .unwrap_or_default();
    let devices_that_fit: usize = node
        .real_gpus()
        .map(|gpu| times_that_fit(per_device, gpu.free(gpu.expected)))
        .sum();
    let pods_that_fit = devices_that_fit / results.len().max(1);
    Nomination {
        node: node.name.clone(),
        resources,
        devices: results.iter().map(device).collect(),
        gpus: results.iter().map(|result| device(result).0).collect(),
        owner: None,
        spare: pods_that_fit.saturating_sub(1),
        chosen_at: None,
    }
}

fn times_that_fit(amounts: Amounts, free: Amounts) -> usize {
    let times = |name: CapacityName| free[name].ceil().checked_div(amounts[name].ceil());
    CapacityName::ALL
        .into_iter()
        .filter_map(times)
        .min()
        .unwrap_or(0) as usize
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeSet;

    use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
    use serde_json::json;
    use tranche_api::{
        names::{EXCLUSIVE_CLASS, SHARED_CLASS},
        units::Bytes,
    };

    use super::*;
    use crate::{model::ObjectKey, state::fixtures::*};

    /// Nominates pods `0`, `1`, ..., of which a T4 holds four. Returns the nodes of those that fit.
    pub fn nominate_quarters(
        state: &mut ClusterState,
        pods: usize,
        strategy: Strategy,
    ) -> Vec<String> {
        let spec = Arc::new(claim_spec(share(
            json!({"memory": "3Gi", "smPercent": "25"}),
        )));
        let pod = PendingPod {
            specs: vec![&spec],
            resources: Resources {
                pods: 1,
                ..Resources::default()
            },
            node_constraints: &NodeConstraints::default(),
            strategy,
            gpu_strategy: Some(GpuStrategy::Pack),
            owner: None,
        };
        let mut planner = Planner::new(true);
        let mut nodes = Vec::new();
        for number in 0..pods {
            planner.learn(&pod.specs, pod.resources);
            if let Some(nomination) = planner.nominate(state, &pod) {
                nodes.push(nomination.node.to_string());
                state.set_nomination(&key(&number.to_string()), Some(nomination));
            }
        }
        nodes
    }

    #[test]
    fn nominations_count_so_64_quarters_take_two_nodes_or_all_32() {
        for (strategy, expected) in [(Strategy::Pack, 2), (Strategy::Spread, 32)] {
            let nodes = nominate_quarters(&mut cluster(&["t4:8"; 32]), 64, strategy);
            assert_eq!(BTreeSet::from_iter(nodes).len(), expected, "{strategy:?}");
        }
    }

    #[test]
    fn pods_of_two_sizes_take_the_fewest_nodes_whatever_the_size_of_a_node() {
        let spec = |memory| Arc::new(claim_spec(share_of(memory)));
        let (half, quarter) = (spec("7424Mi"), spec("3712Mi"));
        for (gpus, scale, expected) in [
            ("t4:8", 1, 2),
            ("t4", 1, 16),
            ("t4:2", 1, 8),
            ("t4:8", 10, 20),
            ("t4", 8, 128),
        ] {
            let mut state = cluster(&vec![gpus; 2 * expected + 8]);
            let mut planner = Planner::new(true);
            let specs = [vec![&half; 16 * scale], vec![&quarter; 32 * scale]].concat();
            for (number, spec) in specs.into_iter().enumerate() {
                let pod = PendingPod {
                    specs: vec![spec],
                    resources: Resources {
                        pods: 1,
                        ..Resources::default()
                    },
                    node_constraints: &NodeConstraints::default(),
                    strategy: Strategy::Pack,
                    gpu_strategy: Some(GpuStrategy::Auto),
                    owner: None,
                };
                planner.learn(&pod.specs, pod.resources);
                let nomination = planner.nominate(&state, &pod);
                state.set_nomination(&key(&number.to_string()), nomination);
            }
            let in_use = state.nodes().iter().filter(|node| !node.is_idle());
            assert_eq!(in_use.count(), expected, "{gpus}, {scale} times");
        }
    }

    #[test]
    fn a_node_in_use_is_found_behind_more_idle_ones_than_are_scored() {
        let mut state = cluster(&["t4"; MAX_NEW_SCORES + 1]);
        let last = format!("n{MAX_NEW_SCORES}");
        state.allocate(&last, "g0", "3Gi", 25);
        assert_eq!(nominate_quarters(&mut state, 1, Strategy::Pack), [last]);
    }

    #[test]
    fn a_pod_that_fits_nowhere_gets_no_nomination_and_removed_ones_leave_nothing() {
        let mut state = cluster(&["t4"]);
        assert_eq!(nominate_quarters(&mut state, 5, Strategy::Pack).len(), 4);

        for number in 0..5 {
            state.set_nomination(&key(&number.to_string()), None);
        }
        for gpu in &state.nodes()[0].gpus {
            assert_eq!(gpu.expected, Default::default());
        }
    }

    #[test]
    fn a_pod_that_gets_another_gpu_than_expected_is_counted_once_and_frees_no_room() {
        let mut state = cluster(&["t4:2"]);
        nominate_quarters(&mut state, 8, Strategy::Pack);

        // The last pod was expected on g1.
        state.apply::<ResourceClaim>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "c"},
            "spec": {},
            "status": {
                "allocation": {"devices": {"results": [allocation_result("n0", "g0", "3Gi", 0)]}},
                "reservedFor": [{"resource": "pods", "name": "7", "uid": "u"}],
            },
        })));
        for gpu in state.nodes()[0].real_gpus() {
            assert_eq!(gpu.expected.amounts.memory(), Bytes::gib(12));
        }
    }

    #[test]
    fn after_a_class_has_changed_nothing_that_was_worked_out_for_the_old_one_is_used() {
        let mut state = cluster(&["t4:2"]);
        state.allocate("n0", "g0", "12Gi", 0);
        let spec = Arc::new(claim_spec(share_of("6Gi")));
        let other = Arc::new(claim_spec(
            json!({"requests": [{"name": "a", "exactly": {"deviceClassName": EXCLUSIVE_CLASS}}]}),
        ));
        let fragmentation = |planner: &mut Planner, state: &ClusterState| {
            let pod = PendingPod {
                specs: vec![&other],
                resources: Resources::default(),
                node_constraints: &NodeConstraints::default(),
                strategy: Strategy::Pack,
                gpu_strategy: None,
                owner: None,
            };
            planner.nominate(state, &pod).unwrap();
            planner.fragmentation[0].value
        };
        let [mut planner, mut fresh] = [(); 2].map(|()| Planner::new(true));
        planner.learn(&[&spec], Resources::default());
        fresh.learn(&[&spec], Resources::default());
        let expected = fragmentation(&mut fresh, &state);

        state.delete::<DeviceClass>(ObjectKey::new("", SHARED_CLASS));
        assert!(fragmentation(&mut planner, &state) > expected);
        state.add_builtin_classes();
        assert_eq!(fragmentation(&mut planner, &state), expected);
    }
}
