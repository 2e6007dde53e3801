//! This file decides on which node a preemption does the least harm.

use std::{collections::HashMap, fmt};

use super::{
    bound_pods::{BoundPods, KeyedPod, PodsOfClaim},
    idle_pods::IDLE_RANK,
    victims::{Harm, Search},
};
use crate::{
    allocator::PodRequests,
    model::{Node, fingerprint},
    state::{UnboundPod, Volumes},
};

/// Once victims have been found on so many nodes, only victims of a lower priority are looked for.
const ENOUGH_NODES: usize = 32;
/// Work is counted in nodes on which a pod is tried once.
const WORK_OF_FINDING_VICTIMS: usize = 50;
const NODES_SKIPPED_PER_WORK: usize = 100;

pub struct Choice<'a> {
    pub node: &'a Node,
    /// Empty if the pods that are ending anyway leave enough room.
    pub victims: Vec<KeyedPod<'a>>,
}

/// Why nobody is evicted for a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// It may not preempt, or it would not fit even then.
    NotHelpful,
    DisruptionBudget,
    OtherConstraints,
    Gang,
    ReplacesIdlePod,
    VictimDoesNotEnd,
    EvictionRefused,
    NotBound,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotHelpful => "no pods of lower priority are in its way",
            Self::DisruptionBudget => {
                "pods that are idle or of lower priority could make room, but a PodDisruptionBudget does not allow \
                 their eviction"
            }
            Self::OtherConstraints => {
                "pods of lower priority could make room, but its host ports, volumes or rules \
                 about other pods may keep it off their node; give it a nodeSelector for the nodes \
                 that suit it"
            }
            Self::Gang => {
                "nobody is evicted for it, because the rest of its gang might still not fit"
            }
            Self::ReplacesIdlePod => "it replaces a pod that gave way because it was idle, so it evicts nobody, and waits for room",
            Self::VictimDoesNotEnd => {
                "a pod that was evicted for it does not end, and no other is evicted until it has"
            }
            Self::EvictionRefused => "an eviction was refused, or its pod was no longer known to be idle; it will try again",
            Self::NotBound => {
                "it did not get the room that was made for it; it will try again later"
            }
        })
    }
}

/// Whose pods may be victims.
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Scope<'a> {
    Cluster,
    Namespace(&'a str),
}

/// What is known of one kind of preemptor on one version of a node.
#[derive(Default)]
struct Finding<'a> {
    /// Up to which priority pods have to go. It is the lowest of all if none has to.
    priority_needed: Option<i32>,
    /// The outer `None` is for a search that has not been made.
    victims: Option<Option<(Harm, Vec<KeyedPod<'a>>)>>,
}

/// Remembers its findings, so that the replicas of a workload cost little more than the first.
#[derive(Default)]
pub struct Chooser<'a> {
    findings: HashMap<(u64, &'a str, usize), Finding<'a>>,
    pub work: usize,
}

impl<'a> Chooser<'a> {
    /// `nodes` are those that the pod may run on. `may_fit_now` is false if it is certain that none
    /// of them has room.
    pub fn choose(
        &mut self,
        bound_pods: &mut BoundPods<'a>,
        pod: &UnboundPod<'a>,
        (nodes, may_fit_now): (&[&'a Node], bool),
        scope: Scope,
    ) -> Result<Choice<'a>, Obstacle> {
        self.work += nodes.len() / NODES_SKIPPED_PER_WORK;
        let requests = PodRequests::of(bound_pods.state, pod);
        let (suitable, is_certain) = suitable_nodes(pod, nodes);
        let may_preempt = bound_pods.may_preempt(pod);
        let idle_on = |node: &Node| {
            let (lowest, since) = bound_pods.idle().by_node.get(&*node.name)?;
            (*lowest <= pod.pod.priority).then_some(*since)
        };
        let lowest_possible = |node: &Node| {
            if bound_pods.may_free_room(node) || (may_fit_now && requests.fit_on(node)) {
                return Some(i32::MIN);
            }
            let lowest = node
                .pods_with_claims
                .iter()
                .map(|other| other.priority)
                .min();
            let lowest = match idle_on(node) {
                Some(_) => Some(IDLE_RANK),
                None => lowest.filter(|lowest| *lowest < pod.pod.priority),
            };
            lowest.filter(|_| may_preempt)
        };
        let mut nodes: Vec<_> = suitable
            .into_iter()
            .filter_map(|node| Some((lowest_possible(node)?, node)))
            .collect();
        nodes.sort_by_cached_key(|(lowest, node)| {
            (
                *lowest,
                idle_on(node),
                node.pods_with_claims.len(),
                &node.name,
            )
        });

        let mut on_node = OnNode {
            kind: fingerprint((bound_pods.kind_of(pod), scope)),
            bound_pods,
            pod,
            requests: &requests,
            scope,
            chooser: self,
        };
        let mut obstacle = Obstacle::NotHelpful;
        let mut best: Option<(Harm, Choice)> = None;
        let mut found = 0;
        for (lowest, node) in nodes {
            let is_of_interest = |priority: i32| {
                best.as_ref().is_none_or(|(harm, choice)| {
                    priority < harm.highest_priority
                        || (priority == harm.highest_priority
                            && found < ENOUGH_NODES
                            && !choice.victims.is_empty())
                })
            };
            if !is_of_interest(lowest) {
                break;
            }
            let Some(priority) = on_node
                .priority_needed(node)
                .filter(|priority| is_of_interest(*priority))
            else {
                continue;
            };
            if !is_certain {
                return Err(if priority == i32::MIN {
                    Obstacle::NotHelpful
                } else {
                    Obstacle::OtherConstraints
                });
            }
            obstacle = Obstacle::DisruptionBudget;
            if let Some((harm, victims)) = on_node.victims(node) {
                found += 1;
                if best.as_ref().is_none_or(|(least, _)| harm < *least) {
                    best = Some((harm, Choice { node, victims }));
                }
            }
        }
        best.map(|(_, choice)| choice).ok_or(obstacle)
    }
}

/// The flag says whether the pod is certain to pass the scheduler's other tests on all of them.
pub fn suitable_nodes<'a>(pod: &UnboundPod, nodes: &[&'a Node]) -> (Vec<&'a Node>, bool) {
    let mut nodes = nodes.to_vec();
    let preemptor = pod.waiting.preemptor;
    if !preemptor.has_other_constraints && pod.volumes == Volumes::Known {
        return (nodes, true);
    }
    // If the scheduler passes as many nodes as we do, the pod's other constraints rule out none.
    nodes.retain(|node| {
        pod.pod
            .resources
            .fits_in(node.free_resources() + node.nominated)
    });
    let is_certain = nodes.len() == preemptor.suitable_nodes;
    (nodes, is_certain)
}

/// Tries one preemptor on single nodes.
struct OnNode<'a, 'c> {
    chooser: &'c mut Chooser<'a>,
    bound_pods: &'c mut BoundPods<'a>,
    pod: &'c UnboundPod<'a>,
    requests: &'c PodRequests<'a>,
    scope: Scope<'c>,
    kind: u64,
}

impl<'a> OnNode<'a, '_> {
    fn key(&self, node: &'a Node) -> (u64, &'a str, usize) {
        (self.kind, &node.name, self.bound_pods.version_of(node))
    }

    fn priority_needed(&mut self, node: &'a Node) -> Option<i32> {
        let key = self.key(node);
        if let Some(finding) = self.chooser.findings.get(&key) {
            return finding.priority_needed;
        }
        self.chooser.work += 1;
        let may_help = self.bound_pods.may_free_room(node) || {
            let emptied = self.bound_pods.without_lower_pods(node, self.pod.pod);
            self.requests.fit_on(emptied.node())
        };
        let lowest = |search: &mut Search| {
            if search.preemptor.fit_on(search.room.node()) {
                return Some(i32::MIN);
            }
            search.lowest_priority_needed()
        };
        let priority_needed = may_help.then(|| self.search(node, lowest)).flatten();
        self.chooser.findings.insert(
            key,
            Finding {
                priority_needed,
                victims: None,
            },
        );
        priority_needed
    }

    fn victims(&mut self, node: &'a Node) -> Option<(Harm, Vec<KeyedPod<'a>>)> {
        let key = self.key(node);
        let known = self
            .chooser
            .findings
            .get(&key)
            .and_then(|finding| finding.victims.clone());
        // Victims on other nodes may have used up a disruption budget since.
        if let Some(known) = known.filter(|known| {
            known
                .as_ref()
                .is_none_or(|(_, victims)| self.bound_pods.may_evict(victims))
        }) {
            return known;
        }
        self.chooser.work += WORK_OF_FINDING_VICTIMS;
        let found = self.search(node, |search| {
            let fits = search.preemptor.fit_on(search.room.node());
            let victims = if fits { Vec::new() } else { search.victims()? };
            let pods = victims
                .iter()
                .flat_map(|tenant| tenant.to_evict.iter().copied());
            Some((Harm::of(&victims), pods.collect()))
        });
        self.chooser.findings.entry(key).or_default().victims = Some(found.clone());
        found
    }

    fn search<T>(&mut self, node: &'a Node, work: impl FnOnce(&mut Search<'a, '_>) -> T) -> T {
        let room = self.bound_pods.future_room(node, self.pod.pod);
        let tenants = self.bound_pods.on(node);
        // If one pod of a node cannot end, the others probably cannot either.
        let may_evict =
            self.bound_pods.may_preempt(self.pod) && !tenants.iter().any(|tenant| tenant.is_stuck);
        let own_claims: Vec<_> = self
            .bound_pods
            .state
            .existing_claims(self.pod.key, self.pod.pod)
            .collect();
        let is_candidate = |tenant: &&PodsOfClaim| {
            let mut claims = tenant.claims.iter();
            let shares_claim =
                claims.any(|claim| own_claims.iter().any(|own| std::ptr::eq(*own, *claim)));
            let is_in_scope = |(key, _): &KeyedPod| {
                [Scope::Cluster, Scope::Namespace(key.namespace())].contains(&self.scope)
            };
            may_evict
                && tenant.to_evict.first().is_some_and(is_in_scope)
                && tenant
                    .to_evict
                    .iter()
                    .all(|(_, victim)| self.bound_pods.gives_way(victim, self.pod.pod))
                && !shares_claim
        };
        work(&mut Search {
            preemptor: self.requests,
            room,
            candidates: tenants.iter().filter(is_candidate).collect(),
            disruption_budgets: &self.bound_pods.disruption_budgets,
        })
    }
}
