//! This file works out, once for each kind of pod, whether GPUs have room for it and whether any
//! ever could.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use crate::{
    allocator::{Against, Allocator, DeviceMatch, Fit, Matcher},
    autoscaling::{NewNodes, NodeTypes, fits_on_new_node},
    explain::{Explanation, NodeSet, Reason, explain},
    model::{Node, fingerprint},
    state::{ClusterState, UnboundPod, Volumes},
};

/// If none of so many nodes could hold a pod, all are looked at.
const NODES_SAMPLED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chance {
    MayRun,
    /// No node that is known could hold it, but one that is not known might.
    Unlikely,
    /// It is larger than the GPUs or the nodes that it asks for.
    TooBig,
}

pub struct Prospect<'a> {
    pub nodes: Rc<NodeSet<'a>>,
    /// Present if it is certain that none of those nodes has GPUs for it now.
    pub explanation: Option<Arc<Explanation>>,
    pub chance: Chance,
}

pub struct Prospects<'a> {
    state: &'a ClusterState,
    /// `None` if nothing is known of an autoscaler.
    pub new_nodes: Option<NewNodes<'a>>,
    by_kind: HashMap<u64, Rc<Prospect<'a>>>,
    kinds_that_may_run: HashSet<u64>,
    nodes_by_constraints: HashMap<u64, Rc<NodeSet<'a>>>,
    /// Many different constraints allow the same nodes.
    nodes_by_members: HashMap<u64, Rc<NodeSet<'a>>>,
    explanations: HashMap<u64, Option<Arc<Explanation>>>,
}

impl<'a> Prospects<'a> {
    pub fn new(state: &'a ClusterState, node_types: Option<&'a NodeTypes>) -> Self {
        Self {
            state,
            new_nodes: node_types.map(|types| NewNodes::new(types, state.cluster())),
            by_kind: HashMap::new(),
            kinds_that_may_run: HashSet::new(),
            nodes_by_constraints: HashMap::new(),
            nodes_by_members: HashMap::new(),
            explanations: HashMap::new(),
        }
    }

    pub fn of(&mut self, pod: &UnboundPod) -> Rc<Prospect<'a>> {
        if let Some(known) = self.by_kind.get(&pod.kind) {
            return known.clone();
        }
        let nodes = self.allowed_nodes(pod);
        let key = fingerprint((pod.claims.fingerprint(), Rc::as_ptr(&nodes)));
        let entry = self.explanations.entry(key);
        let explanation = entry
            .or_insert_with(|| explain(self.state, pod, &nodes).map(Arc::new))
            .clone();
        let chance = self.chance(pod, &nodes, explanation.as_deref());
        let prospect = Rc::new(Prospect {
            nodes,
            explanation,
            chance,
        });
        self.by_kind.entry(pod.kind).or_insert(prospect).clone()
    }

    /// A budget's webhook needs no more than this, and it usually takes a look at one node.
    pub fn chance_of(&mut self, pod: &UnboundPod) -> Chance {
        let is_new = !self.by_kind.contains_key(&pod.kind);
        if self.kinds_that_may_run.contains(&pod.kind) || (is_new && self.fits_on_emptied_node(pod))
        {
            self.kinds_that_may_run.insert(pod.kind);
            return Chance::MayRun;
        }
        self.of(pod).chance
    }

    /// It may say no for a pod that does.
    fn fits_on_emptied_node(&self, pod: &UnboundPod) -> bool {
        let Ok(allocator) = Allocator::for_specs(self.state, pod.claims.specs()) else {
            return false;
        };
        // A selector that fails on any GPU keeps the pod off all nodes.
        let never_fails = |matcher: &Matcher| {
            let mut models = self.state.one_gpu_per_model().into_iter();
            !matcher.per_device
                && !models.any(|gpu| {
                    matches!(
                        matcher.match_device(gpu, &allocator.cel_cost_left),
                        DeviceMatch::Failed(..)
                    )
                })
        };
        let could_hold = |node: &Node| {
            node.info
                .as_ref()
                .is_some_and(|info| pod.pod.resources.fits_in(info.allocatable))
                && matches!(
                    allocator.fit(&node.as_new(), Against::Allocated),
                    Fit::Yes(_)
                )
        };
        let allowed = self
            .state
            .nodes()
            .iter()
            .filter(|node| !node.gpus.is_empty() && node.satisfies(&pod.node_constraints));
        pod.volumes != Volumes::Missing
            && pod.claims.missing.is_empty()
            && pod.claims.tied_to.is_none()
            && allocator
                .requests
                .iter()
                .flat_map(|request| &request.matchers)
                .all(never_fails)
            && allowed.take(NODES_SAMPLED).any(could_hold)
    }

    fn allowed_nodes(&mut self, pod: &UnboundPod) -> Rc<NodeSet<'a>> {
        let key = fingerprint((&pod.node_constraints, pod.claims.tied_to));
        let entry = self.nodes_by_constraints.entry(key).or_insert_with(|| {
            let nodes = NodeSet::allowed_for(self.state, pod);
            let same = self.nodes_by_members.entry(fingerprint(&nodes.positions));
            same.or_insert_with(|| Rc::new(nodes)).clone()
        });
        entry.clone()
    }

    fn chance(
        &self,
        pod: &UnboundPod,
        nodes: &NodeSet,
        explanation: Option<&Explanation>,
    ) -> Chance {
        // The watch may not have brought a generated template yet.
        let is_generated = |name: &&str| pod.waiting.gpu_requests.contains_key(*name);
        if pod.volumes == Volumes::Missing || !pod.claims.missing.iter().all(is_generated) {
            return Chance::Unlikely;
        }
        let mut infos = nodes.nodes.iter().filter_map(|node| node.info.as_ref());
        let is_small_enough = infos.any(|info| pod.pod.resources.fits_in(info.allocatable));
        let is_final = explanation.is_some_and(Explanation::is_final);
        let fits_on_new_node = || {
            let new_nodes = self.new_nodes.as_ref();
            new_nodes.is_some_and(|new_nodes| fits_on_new_node(self.state, pod, new_nodes))
        };
        if (is_small_enough && !is_final) || fits_on_new_node() {
            Chance::MayRun
        } else if explanation.is_some_and(|explanation| explanation.reason == Reason::TooBig) {
            Chance::TooBig
        } else {
            Chance::Unlikely
        }
    }
}
