//! Advises the scheduler which node a pod should take. No I/O.
//!
//! The advice is only a node: within it the scheduler takes the first GPU that fits, and so does
//! the reckoning here.

mod mix;
pub mod pace;
mod waste;

use std::{collections::HashMap, sync::Arc, time::Instant};

use serde_json::{Value, json};

use self::{mix::Mix, waste::Forecast};
use crate::{
    eval::{Against, Evaluator, Fit, Pick},
    translate::{ASKS_ANNOTATION, set},
    world::{Advice, Demand, Gpu, Key, Node, Reach, Resources, World, fingerprint},
};

pub const GATE: &str = "tranche.dev/placement";
pub const PLACEMENT_ANNOTATION: &str = "tranche.dev/placement";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Strategy {
    Pack,
    Spread,
    Off,
}

impl std::str::FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(text.trim(), true).map_err(|_| {
            format!("annotation {PLACEMENT_ANNOTATION} is {text:?}; write pack, spread or \"off\"")
        })
    }
}

/// Holds a new pod back for advice, if it has claims of ours and advice can help it.
pub fn gate(
    world: &World,
    namespace: &str,
    pod: &mut Value,
    default: Strategy,
) -> Result<(), String> {
    let (spec, annotations) = (&pod["spec"], &pod["metadata"]["annotations"]);
    let strategy = annotations[PLACEMENT_ANNOTATION]
        .as_str()
        .map_or(Ok(default), str::parse)?;
    let ours = |claim: &Value| {
        let key = |field: &str| Key::new(namespace, claim[field].as_str().unwrap_or_default());
        let template = world
            .templates
            .get(&key("resourceClaimTemplateName"))
            .map(|template| &template.demand);
        let named = world
            .claims
            .get(&key("resourceClaimName"))
            .filter(|claim| claim.bookings.is_none())
            .map(|claim| &claim.demand);
        // A template that came in the same file may not have been seen yet.
        let unseen = claim["resourceClaimTemplateName"].is_string();
        template
            .or(named)
            .map_or(unseen, |demand| world.concerns_us(demand))
    };
    // A nominated node is taken without scoring, which would override the pod's own preferences.
    let preferences = [
        "/topologySpreadConstraints/0",
        "/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution/0",
        "/affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution/0",
        "/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution/0",
    ];
    let mut gates = spec["schedulingGates"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    let helps = strategy != Strategy::Off
        && spec["nodeName"].as_str().is_none_or(str::is_empty)
        && spec["schedulerName"]
            .as_str()
            .is_none_or(|name| name == "default-scheduler")
        && preferences
            .iter()
            .all(|pointer| spec.pointer(pointer).is_none())
        && (annotations[ASKS_ANNOTATION].is_string()
            || spec["resourceClaims"]
                .as_array()
                .is_some_and(|claims| claims.iter().any(ours)))
        && world
            .nodes()
            .iter()
            .filter(|node| !node.gpus.is_empty())
            .nth(1)
            .is_some();
    if helps && gates.iter().all(|gate| gate["name"] != GATE) && pod.is_object() {
        gates.push(json!({"name": GATE}));
        set(&mut pod["spec"], "schedulingGates", gates.into());
    }
    Ok(())
}

/// A pod to be placed.
pub struct Arrival<'a> {
    pub demands: Vec<&'a Arc<Demand>>,
    pub resources: Resources,
    pub reach: &'a Reach,
    pub strategy: Strategy,
}

/// Lower is better. `None` where the pod does not fit.
type Score = Option<(i32, i32)>;

#[derive(Default)]
pub struct Planner {
    mix: Mix,
    forecast: Forecast,
    /// For the present forecast, by node position: the node's version, and its waste.
    waste: Vec<(u64, f32)>,
    /// The same for each kind of arrival's score, since one placement changes only one node.
    scores: HashMap<u64, Vec<(u64, Score)>>,
}

const REMEMBERED_ARRIVALS: usize = 128;
/// One placement scores at most so many nodes afresh, those in use first. The next of its kind goes
/// on from there.
const FRESH_SCORES: usize = 1000;

impl Planner {
    pub fn learn(&mut self, demands: &[&Arc<Demand>], resources: Resources) {
        self.mix.learn(demands, resources);
    }

    /// `None` if the pod fits nowhere, or if that cannot be told.
    pub fn advise(&mut self, world: &World, arrival: &Arrival) -> Option<Advice> {
        if let Some(shapes) = self.mix.forecast() {
            (self.forecast, self.waste, self.scores) =
                (Forecast::new(shapes), Vec::new(), HashMap::new());
        }
        if self.scores.len() >= REMEMBERED_ARRIVALS {
            self.scores.clear();
        }
        let evaluator = Evaluator::new(
            world,
            arrival.demands.iter().map(|demand| &***demand).collect(),
        )
        .ok()?;
        let selectors: Vec<_> = evaluator
            .needs
            .iter()
            .flat_map(|need| &need.matchers)
            .map(|m| {
                world
                    .classes
                    .get(&m.alternative.class)
                    .map(|c| &c.selectors)
            })
            .collect();
        let scores = self
            .scores
            .entry(fingerprint((
                &arrival.demands,
                arrival.resources,
                arrival.strategy,
                selectors,
            )))
            .or_default();
        scores.resize(world.nodes().len(), (0, None));
        self.waste.resize(world.nodes().len(), (0, 0.0));
        let (mut best, mut fresh): (Option<((i32, i32), &Node)>, _) = (None, 0);
        let those = |idle| {
            world
                .nodes()
                .iter()
                .enumerate()
                .filter(move |(_, node)| node.is_idle() == idle)
        };
        for (at, node) in those(false).chain(those(true)) {
            let (score, waste) = (&mut scores[at], &mut self.waste[at]);
            if score.0 != node.version {
                if fresh == FRESH_SCORES || !node.is_within(arrival.reach) {
                    continue;
                }
                let fit = if !node.gpus.is_empty() && arrival.resources.fits_in(node.room()) {
                    evaluator.fit(node, Against::Expected)
                } else {
                    Fit::No
                };
                *score = match fit {
                    Fit::Yes(picks) if arrival.strategy == Strategy::Spread => (
                        node.version,
                        Some((-thousandths(free_after(node, &picks)), 0)),
                    ),
                    Fit::Yes(picks) => {
                        fresh += 1;
                        if waste.0 != node.version {
                            *waste = (
                                node.version,
                                self.forecast.waste(world, node, &[], Resources::default()),
                            );
                        }
                        let added =
                            self.forecast.waste(world, node, &picks, arrival.resources) - waste.1;
                        (
                            node.version,
                            Some((thousandths(added), thousandths(free_after(node, &picks)))),
                        )
                    }
                    Fit::No => (node.version, None),
                    Fit::Unknown | Fit::Error { .. } => (0, None),
                };
            }
            if let Some(score) = score.1
                && best.is_none_or(|(other, rival)| {
                    score < other || (score == other && node.name < rival.name)
                })
                && node.is_within(arrival.reach)
            {
                best = Some((score, node));
            }
        }
        let node = best?.1;
        let Fit::Yes(picks) = evaluator.fit(node, Against::Expected) else {
            return None;
        };
        Some(advice(node, &picks, arrival.resources))
    }
}

pub fn advice(node: &Node, picks: &[Pick], resources: Resources) -> Advice {
    let devices = picks
        .iter()
        .map(|pick| (node.gpus[pick.gpu].card.name.as_str().into(), pick.used))
        .collect();
    let amounts = picks.first().map(|pick| pick.amounts).unwrap_or_default();
    let times = |gpu: &Gpu| {
        let pairs = gpu.free(gpu.expected).0.into_iter().zip(amounts.0);
        pairs
            .filter_map(|(free, each)| free.ceil().checked_div(each.ceil()))
            .min()
            .unwrap_or(0) as usize
    };
    let spare = (node.real_gpus().map(times).sum::<usize>() / picks.len().max(1)).saturating_sub(1);
    Advice {
        node: node.name.clone(),
        resources,
        devices,
        spare,
        given: Instant::now(),
    }
}

fn thousandths(gpus: f32) -> i32 {
    (gpus * 1000.0).round() as i32
}

/// In GPUs.
fn free_after(node: &Node, picks: &[Pick]) -> f32 {
    let part = |amount: tranche_api::quantity::Quantity, at: usize| {
        (amount.as_f64() / node.gpus[at].model.total.0[0].as_f64()) as f32
    };
    let free: f32 = node
        .gpus
        .iter()
        .enumerate()
        .filter(|(_, gpu)| !gpu.placeholder)
        .map(|(at, gpu)| part(gpu.free(gpu.expected).0[0], at))
        .sum();
    free - picks
        .iter()
        .map(|pick| part(pick.amounts.0[0], pick.gpu))
        .sum::<f32>()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::world::fixtures::*;

    fn place(world: &mut World, pods: usize, strategy: Strategy) -> Vec<Option<Arc<str>>> {
        let demand = Arc::new(Demand::read(&parse(
            json!({"devices": share(json!({"memory": "3Gi", "smPercent": "25"}))}),
        )));
        let (mut planner, resources) = (
            Planner::default(),
            Resources {
                pods: 1,
                ..Resources::default()
            },
        );
        let one = |n: usize| {
            planner.learn(&[&demand], resources);
            let advice = planner.advise(
                world,
                &Arrival {
                    demands: vec![&demand],
                    resources,
                    reach: &Reach::default(),
                    strategy,
                },
            );
            world.set_advice(&Key::new("ns", &n.to_string()), advice.clone());
            advice.map(|advice| advice.node)
        };
        (0..pods).map(one).collect()
    }

    #[test]
    fn advice_in_flight_counts_so_64_quarters_take_two_nodes_or_all_32() {
        let nodes = |strategy| {
            place(&mut world(&["t4:8"; 32]), 64, strategy)
                .into_iter()
                .flatten()
                .collect::<BTreeSet<_>>()
                .len()
        };
        assert_eq!([nodes(Strategy::Pack), nodes(Strategy::Spread)], [2, 32]);
    }

    #[test]
    fn a_node_in_use_is_found_behind_more_idle_ones_than_are_scored() {
        let (mut world, last) = (world(&["t4"; FRESH_SCORES + 1]), format!("n{FRESH_SCORES}"));
        world.book(&last, "g0", "3Gi", 25);
        assert_eq!(place(&mut world, 1, Strategy::Pack), [Some(last.into())]);
    }

    #[test]
    fn a_pod_that_fits_nowhere_gets_no_advice_and_withdrawn_advice_leaves_nothing() {
        let mut world = world(&["t4"]);
        assert_eq!(
            place(&mut world, 5, Strategy::Pack)
                .iter()
                .flatten()
                .count(),
            4
        );
        (0..5).for_each(|n| world.set_advice(&Key::new("ns", &n.to_string()), None));
        assert!(
            world.nodes()[0]
                .gpus
                .iter()
                .all(|gpu| gpu.expected == Default::default())
        );
    }

    #[test]
    fn advice_that_comes_true_on_another_gpu_is_counted_once_and_frees_no_place() {
        let mut world = world(&["t4:2"]);
        place(&mut world, 8, Strategy::Pack);
        let result = json!({"request": "gpu", "driver": "gpu.tranche.dev", "pool": "n0", "device": "g0", "shareID": "s", "consumedCapacity": {"memory": "3Gi"}});
        let status = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"resource": "pods", "name": "7", "uid": "u"}]});
        let claim =
            json!({"metadata": {"namespace": "ns", "name": "c"}, "spec": {}, "status": status});
        world.apply(&parse::<k8s_openapi::api::resource::v1::ResourceClaim>(
            claim,
        ));
        let expected = world.nodes()[0]
            .real_gpus()
            .map(|gpu| gpu.expected.amounts.memory().to_string());
        assert_eq!(expected.collect::<Vec<_>>(), ["12Gi", "12Gi"]);
    }

    #[test]
    fn the_pods_for_a_nodes_last_places_wait_for_those_ahead_but_not_for_ever() {
        let (mut world, mut queue, now) = (world(&["t4"]), pace::Queue::default(), Instant::now());
        // A quiet time before them is no stall.
        queue.take_due(&world, now);
        let now = now + std::time::Duration::from_secs(60);
        place(&mut world, 4, Strategy::Pack);
        world
            .advice()
            .keys()
            .for_each(|pod| queue.push(pod.clone()));
        assert_eq!(queue.take_due(&world, now).len(), 2);
        world.set_advice(&Key::new("ns", "0"), None);
        assert_eq!(queue.take_due(&world, now), [Key::new("ns", "2")]);
        assert_eq!(
            [1, 12].map(|seconds| queue
                .take_due(&world, now + std::time::Duration::from_secs(seconds))
                .len()),
            [0, 1]
        );
    }

    #[test]
    fn a_pod_with_preferences_of_its_own_is_not_gated() {
        let gated = |spec: Value| {
            let mut pod =
                json!({"metadata": {"annotations": {ASKS_ANNOTATION: "{}"}}, "spec": spec});
            gate(&world(&["t4", "t4"]), "ns", &mut pod, Strategy::Pack).unwrap();
            pod["spec"]["schedulingGates"].is_array()
        };
        assert_eq!(
            [
                json!({}),
                json!({"topologySpreadConstraints": [{}]}),
                json!({"nodeName": "n0"})
            ]
            .map(gated),
            [true, false, false]
        );
    }
}
