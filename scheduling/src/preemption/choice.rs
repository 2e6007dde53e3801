//! This file decides whether a pod can preempt, and on which node that does the least harm.

use std::fmt;

use super::{
    bound_pods::{BoundPods, PodsOfClaim},
    victims::{Harm, Search},
};
use crate::{
    allocator::{Against, Allocator, Fit, PodRequests},
    model::{Node, ObjectKey, Pod, Preemptor},
    state::ClusterState,
};

/// The victims are worked out on at most so many nodes, as in kube-scheduler.
const MAX_SEARCHED_NODES: usize = 100;

pub struct Choice<'a> {
    pub node: &'a Node,
    /// Empty if pods that are ending anyway leave enough room.
    pub victims: Vec<(ObjectKey, Pod)>,
}

/// Why nobody is evicted for a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// It may not preempt, it has no reason to, or it would not fit even then.
    NotHelpful,
    DisruptionBudget,
    OtherConstraints,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotHelpful => "no pods of lower priority are in its way",
            Self::DisruptionBudget => "pods of lower priority could make room, but a PodDisruptionBudget does not allow their eviction",
            Self::OtherConstraints => {
                "pods of lower priority could make room, but its volumes, host ports or rules about \
                 other pods may keep it off their node; give it a nodeSelector for the nodes that suit it"
            }
        })
    }
}

/// Returns `None` unless all the pod's claims can be had, and all are for our GPUs.
pub(super) fn requests_of<'a>(
    state: &'a ClusterState,
    key: &ObjectKey,
    pod: &'a Pod,
) -> Option<PodRequests<'a>> {
    let claims = state.pod_claims(key, pod);
    let are_ours = claims
        .specs()
        .flat_map(|spec| spec.sub_requests())
        .all(|each| state.mode_of(&each.class).is_some());
    (are_ours && claims.missing.is_empty() && !claims.open.is_empty()).then(|| PodRequests {
        state,
        specs: claims.specs().collect(),
        resources: pod.resources,
    })
}

/// `only_node` is the node that is kept for the pod already, if there is one.
pub fn choose<'a>(
    state: &'a ClusterState,
    bound_pods: &BoundPods,
    (key, pod): (&ObjectKey, &'a Pod),
    only_node: Option<&'a Node>,
) -> Result<Choice<'a>, Obstacle> {
    let waiting = pod
        .waiting
        .as_ref()
        .filter(|waiting| waiting.preemptor != Preemptor::Never);
    let (waiting, requests) = waiting
        .zip(requests_of(state, key, pod))
        .ok_or(Obstacle::NotHelpful)?;
    let tied_to = state.pod_claims(key, pod).tied_to;
    let mut nodes: Vec<&Node> = match only_node {
        Some(node) => vec![node],
        None => state.nodes().iter().collect(),
    };
    nodes.retain(|node| {
        tied_to.is_none_or(|name| *name == *node.name) && node.satisfies(&waiting.node_constraints)
    });
    if !is_short_of_gpus(&requests, &nodes) {
        return Err(Obstacle::NotHelpful);
    }

    let has_resources = |node: &&Node| {
        node.info
            .as_ref()
            .is_some_and(|info| pod.resources.fits_in(info.allocatable - node.requested))
    };
    // If the scheduler passes as many nodes as we do, the pod's other constraints rule out none.
    let mut is_certain = true;
    if let (Preemptor::Constrained { suitable_nodes }, None) = (waiting.preemptor, only_node) {
        nodes.retain(has_resources);
        is_certain = nodes.len() == suitable_nodes;
    }

    let own_claims: Vec<_> = state.existing_claims(key, pod).collect();
    let is_candidate = |tenant: &&PodsOfClaim| {
        let shares_claim = tenant
            .claims
            .iter()
            .any(|claim| own_claims.iter().any(|own| std::ptr::eq(*own, *claim)));
        !tenant.to_evict.is_empty()
            && !tenant.is_stuck
            && tenant.priority() < pod.priority
            && !shares_claim
    };
    let mut searches = Vec::new();
    for node in nodes {
        let candidates: Vec<_> = bound_pods.on(node).iter().filter(is_candidate).collect();
        if candidates.is_empty()
            && !bound_pods
                .on(node)
                .iter()
                .any(|tenant| tenant.is_leaving_for(pod))
        {
            continue;
        }
        let mut search = Search {
            preemptor: &requests,
            room: bound_pods.without_terminating(node, pod),
            candidates,
            disruption_budgets: &bound_pods.disruption_budgets,
        };
        if requests.fit_on(search.room.node()) {
            let victims = Vec::new();
            return is_certain
                .then_some(Choice { node, victims })
                .ok_or(Obstacle::NotHelpful);
        }
        searches.extend(
            search
                .lowest_priority_needed()
                .map(|priority| (priority, node, search)),
        );
    }
    if searches.is_empty() {
        return Err(Obstacle::NotHelpful);
    }
    if !is_certain {
        return Err(Obstacle::OtherConstraints);
    }
    searches
        .sort_by_key(|(priority, node, search)| (*priority, search.candidates.len(), &node.name));
    let found = searches
        .iter()
        .filter_map(|(_, node, search)| Some((*node, search.victims()?)));
    let (node, victims) = found
        .take(MAX_SEARCHED_NODES)
        .min_by_key(|(_, victims)| Harm::of(victims))
        .ok_or(Obstacle::DisruptionBudget)?;
    let pods = victims.iter().flat_map(|tenant| &tenant.to_evict);
    Ok(Choice {
        node,
        victims: pods
            .map(|(key, pod)| ((*key).clone(), (*pod).clone()))
            .collect(),
    })
}

/// False if the pod fits somewhere already, or if a selector's error keeps it off all nodes.
fn is_short_of_gpus(requests: &PodRequests, nodes: &[&Node]) -> bool {
    let Ok(allocator) = Allocator::for_specs(requests.state, requests.specs.iter().copied()) else {
        return false;
    };
    nodes
        .iter()
        .all(|node| match allocator.fit(node, Against::Allocated) {
            Fit::No => true,
            Fit::Yes(_) => !requests
                .resources
                .fits_in(node.free_resources() + node.nominated),
            Fit::Unknown | Fit::Error { .. } => false,
        })
}
