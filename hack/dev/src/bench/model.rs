//! This module is a model of a cluster, on which the controller's placement code can be compared
//! with other policies. Unless a policy says otherwise, a pod takes the first GPUs of its node that fit.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, anyhow};
use fastrand::Rng;
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use tranche_scheduling::{
    allocator::{Against, Allocator, Fit},
    model::{
        self, CapacityName, ClaimSpec, Gpu, GpuSizes, GpuStrategy, Node, NodeConstraints,
        ObjectKey, Resources, Strategy,
    },
    placement::{PendingPod, Planner, free_gpu_taint, nomination_for},
    state::{ClusterState, Nomination},
    translate::{PodContext, TranslationOptions, translate_pod},
};

use super::trace::Task;
use crate::hollow::{self, HollowNode};

/// The sizes that pods hold are observed once for so many arrivals.
pub const ARRIVALS_PER_OBSERVATION: usize = 20;
/// What kube-scheduler gives a node that has no taint which the pod would rather avoid.
const UNTAINTED_SCORE: i64 = 300;

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// A model of kube-scheduler places every pod.
    SchedulerOnly,
    /// Every pod takes the node that it leaves fullest.
    BestFit,
    /// HAMi's default: the fullest node, and its emptiest GPUs.
    Hami,
    /// Tranche chooses the node and the GPUs of the pods that ask for one, and its taint steers the others.
    Pack,
    /// The same without the choice of GPUs.
    PackFirstFit,
    /// `pack` with `taintFreeGpus: false`.
    PackWithoutTaint,
    /// Tranche places every pod, as the policy does in the paper that the traces come from.
    PackAll,
}

pub struct ModelCluster<'a> {
    state: ClusterState,
    policy: Policy,
    planner: Planner,
    rng: Rng,
    sizes: GpuSizes,
    translated: HashMap<&'a Task, Requests>,
}

impl<'a> ModelCluster<'a> {
    pub fn new(nodes: &[HollowNode], policy: Policy, seed: u64) -> Result<Self> {
        let state = hollow::cluster_state(nodes)?;
        Ok(Self {
            sizes: state.gpu_sizes(),
            state,
            policy,
            planner: Planner::new(policy != Policy::PackWithoutTaint),
            rng: Rng::with_seed(seed),
            translated: HashMap::new(),
        })
    }

    /// Returns the pod's node, or `None` if it fits nowhere.
    pub fn add_pod(&mut self, number: usize, task: &'a Task) -> Result<Option<Arc<str>>> {
        if !self.translated.contains_key(task) {
            self.translated.insert(task, translate(task, &self.sizes)?);
        }
        let Requests { claim, resources } = &self.translated[task];
        let pod = PendingPod {
            specs: claim.iter().collect(),
            resources: *resources,
            node_constraints: &NodeConstraints::default(),
            strategy: Strategy::Pack,
            gpu_strategy: (self.policy != Policy::PackFirstFit).then_some(GpuStrategy::Auto),
            owner: None,
        };
        let nomination = match (self.policy, claim) {
            (Policy::BestFit, _) => highest_score(&self.state, &pod, best_fit),
            (Policy::Hami, _) => as_hami(&self.state, &pod),
            (Policy::PackAll, None) => self.planner.nominate(&self.state, &pod),
            (
                Policy::Pack | Policy::PackFirstFit | Policy::PackWithoutTaint | Policy::PackAll,
                Some(claim),
            ) => {
                self.planner.learn(&[claim], *resources);
                self.planner.nominate(&self.state, &pod)
            }
            _ => {
                let has_taints = matches!(self.policy, Policy::Pack | Policy::PackFirstFit)
                    && free_gpu_taint::is_needed(&self.state);
                highest_score(&self.state, &pod, |node| {
                    let is_tainted = has_taints && free_gpu_taint::has_free_gpu(node);
                    let score =
                        least_allocated(node, &pod) + if is_tainted { 0 } else { UNTAINTED_SCORE };
                    (score, self.rng.u32(..))
                })
            }
        };
        let node = nomination
            .as_ref()
            .map(|nomination| nomination.node.clone());
        if claim.is_some() {
            self.state.set_nomination(&key(number), nomination);
        } else if let Some(node) = &node {
            let mut bound = task.pod(&number.to_string());
            bound["spec"]["nodeName"] = (**node).into();
            self.state.apply::<Pod>(&serde_json::from_value(bound)?);
        }
        Ok(node)
    }

    /// Does what the leader does between placements.
    pub fn observe_sizes(&mut self, now: Timestamp) {
        let held = self.state.held_sizes();
        self.state.recent_sizes_mut().observe(&held, now);
    }

    /// How many GPUs of a node have a tenant.
    pub fn gpus_at_work(&self, node: &str) -> i64 {
        let gpus = self.state.node(node).into_iter().flat_map(Node::real_gpus);
        gpus.filter(|gpu| gpu.expected != Default::default())
            .count() as i64
    }

    pub fn remove_pod(&mut self, number: usize) {
        self.state.delete::<Pod>(key(number));
        self.state.set_nomination(&key(number), None);
    }
}

fn key(number: usize) -> ObjectKey {
    ObjectKey::new("", &number.to_string())
}

/// What a pod asks for once the webhook has translated it.
struct Requests {
    claim: Option<Arc<ClaimSpec>>,
    resources: Resources,
}

fn translate(task: &Task, sizes: &GpuSizes) -> Result<Requests> {
    let options = TranslationOptions {
        replicas: 0,
        ..Default::default()
    };
    let mut manifest = task.pod("p");
    translate_pod(&mut manifest, options, &PodContext::default())
        .map_err(|error| anyhow!(error))?;
    let pod = model::Pod::read(&serde_json::from_value(manifest)?).context("no pod")?;
    let claim = pod.waiting.and_then(|waiting| {
        waiting
            .gpu_requests
            .values()
            .next()?
            .claim_spec(sizes, tranche_api::cluster::Cluster::CURRENT)
    });
    Ok(Requests {
        claim: claim.map(Arc::new),
        resources: pod.resources,
    })
}

/// The second part of a score breaks ties.
fn highest_score(
    state: &ClusterState,
    pod: &PendingPod,
    mut score: impl FnMut(&Node) -> (i64, u32),
) -> Option<Nomination> {
    let allocator = Allocator::for_specs(state, pod.specs.iter().copied()).ok()?;
    let mut best = None;
    let mut best_score = None;
    for node in state
        .nodes()
        .iter()
        .filter(|node| pod.resources.fits_in(node.free_resources()))
    {
        let score = Some(score(node));
        if score > best_score
            && let Fit::Yes(results) = allocator.fit(node, Against::Expected)
        {
            best_score = score;
            best = Some((node, results));
        }
    }
    let (node, results) = best?;
    Some(nomination_for(node, &results, pod.resources))
}

/// HAMi scores a GPU by the sum of the parts that are taken of its memory, its SMs and its ten
/// places for tenants, and a node by the mean of that.
fn as_hami(state: &ClusterState, pod: &PendingPod) -> Option<Nomination> {
    let used = |gpu: &Gpu| {
        let amounts = gpu.expected.amounts;
        let memory = gpu.model.fraction(amounts, CapacityName::Memory);
        let sm_percent = if memory == 1.0 {
            100
        } else {
            amounts.sm_percent()
        };
        (1000.0 * memory) as i64 + 10 * sm_percent as i64 + 100 * amounts.shares() as i64
    };
    let fullest = highest_score(state, pod, |node| {
        (
            node.real_gpus().map(used).sum::<i64>() / node.gpu_count() as i64,
            0,
        )
    })?;
    let node = state.node(&fullest.node)?;
    let mut order: Vec<usize> = node.real_positions().collect();
    order.sort_by_key(|position| used(&node.gpus[*position]));
    let allocator = Allocator::for_specs(state, pod.specs.iter().copied()).ok()?;
    match allocator.fit_in_order(node, &order, Against::Expected) {
        Fit::Yes(results) => Some(nomination_for(node, &results, pod.resources)),
        _ => None,
    }
}

/// Models kube-scheduler's default score: the CPU and the memory that are left, in whole percent.
fn least_allocated(node: &Node, pod: &PendingPod) -> i64 {
    let left = node.free_resources() - pod.resources;
    let total = node
        .info
        .as_ref()
        .map(|info| info.allocatable)
        .unwrap_or_default();
    let cpu_percent = left.milli_cpu * 100 / total.milli_cpu;
    let memory_percent = left.memory.0 * 100 / total.memory.0;
    (cpu_percent + memory_percent) as i64 / 2
}

/// As in Weng et al., 128 cores that are left over weigh as much as 8 GPUs.
fn best_fit(node: &Node) -> (i64, u32) {
    let free_gpus = node.real_gpus().map(|gpu| {
        gpu.model
            .fraction(gpu.free(gpu.expected), CapacityName::Memory)
    });
    let milli_gpus = (free_gpus.sum::<f32>() * 1000.0).round() as i64;
    (
        -(16 * milli_gpus + node.free_resources().milli_cpu as i64),
        0,
    )
}
