//! This file finds the pods on each node that hold GPUs, and what their end would free.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use crate::{
    allocator::NodeRoom,
    model::{
        AllocatedDevice, Claim, DisruptionBudget, Node, ObjectKey, Pod, PodLabels, Resources,
        in_namespace,
    },
    state::ClusterState,
};

/// A pod that is still there so long after its grace period is not expected to go.
const OVERDUE: SignedDuration = SignedDuration::from_secs(30);
const LONG_GRACE: SignedDuration = SignedDuration::from_secs(60);

/// Pods that share claims, and so free their GPUs only together. It is usually one pod.
#[derive(Default)]
pub(super) struct PodsOfClaim<'a> {
    pub pods: Vec<(&'a ObjectKey, &'a Pod)>,
    pub claims: Vec<&'a Claim>,
    /// Those of the pods that are not ending already.
    pub to_evict: Vec<(&'a ObjectKey, &'a Pod)>,
    /// Whether one of the pods does not end although it should.
    pub is_stuck: bool,
    /// Whether one has much of its grace period left.
    is_slow: bool,
}

impl PodsOfClaim<'_> {
    pub fn priority(&self) -> i32 {
        self.to_evict
            .iter()
            .map(|(_, pod)| pod.priority)
            .max()
            .unwrap_or(i32::MIN)
    }

    /// Whether a preemptor should count on its room. It waits for a slow one only as it would for a
    /// victim.
    pub fn is_leaving_for(&self, preemptor: &Pod) -> bool {
        let is_lower = self
            .pods
            .iter()
            .all(|(_, pod)| pod.priority < preemptor.priority);
        self.to_evict.is_empty() && !self.is_stuck && (is_lower || !self.is_slow)
    }

    pub fn devices(&self) -> impl Iterator<Item = &AllocatedDevice> {
        self.claims
            .iter()
            .flat_map(|claim| claim.allocated_devices())
    }

    fn resources(&self) -> Resources {
        self.pods
            .iter()
            .fold(Resources::default(), |sum, (_, pod)| sum + pod.resources)
    }

    pub fn remove_from(&self, room: &mut NodeRoom) {
        room.remove(self.resources(), self.devices());
    }

    pub fn add_to(&self, room: &mut NodeRoom) {
        room.put_back(self.resources(), self.devices());
    }
}

pub struct BoundPods<'a> {
    by_node: HashMap<&'a str, Vec<PodsOfClaim<'a>>>,
    /// What the disruption budgets still allow.
    pub(super) disruption_budgets: BTreeMap<ObjectKey, DisruptionBudget>,
}

impl<'a> BoundPods<'a> {
    /// `was_evicted` tells of a pod's UID what the watch may not have brought yet.
    pub fn new(
        state: &'a ClusterState,
        now: Timestamp,
        was_evicted: impl Fn(&str) -> bool,
    ) -> Self {
        let mut by_node: HashMap<&str, Vec<PodsOfClaim>> = HashMap::new();
        for (key, pod) in state.pods() {
            let mut claims: Vec<_> = state.existing_claims(key, pod).collect();
            claims.retain(|claim| !claim.allocated_devices().is_empty());
            let Some(node) = pod.node.as_deref().filter(|_| !claims.is_empty()) else {
                continue;
            };
            let is_ending = pod.is_terminating || was_evicted(&pod.uid);
            let tenant = PodsOfClaim {
                pods: vec![(key, pod)],
                claims,
                to_evict: (!is_ending).then_some((key, pod)).into_iter().collect(),
                is_slow: pod
                    .deadline
                    .is_some_and(|deadline| deadline.duration_since(now) > LONG_GRACE),
                is_stuck: pod
                    .deadline
                    .is_some_and(|deadline| now.duration_since(deadline) > OVERDUE),
            };
            join(by_node.entry(node).or_default(), tenant);
        }
        Self {
            by_node,
            disruption_budgets: state.disruption_budgets().clone(),
        }
    }

    /// Counts a claim whose pod has gone, and that Kubernetes is about to free.
    pub(super) fn add_leaving_claim(&mut self, claim: &'a Claim) {
        if let Some(device) = claim.allocated_devices().first() {
            self.by_node
                .entry(&device.node)
                .or_default()
                .push(PodsOfClaim {
                    claims: vec![claim],
                    ..PodsOfClaim::default()
                });
        }
    }

    pub(super) fn on(&self, node: &Node) -> &[PodsOfClaim<'a>] {
        self.by_node.get(&*node.name).map_or(&[], Vec::as_slice)
    }

    /// A node as it will be once the pods that are ending have gone.
    pub(super) fn without_terminating(&self, node: &Node, preemptor: &Pod) -> NodeRoom {
        // A pod that is only nominated cannot pass the taint.
        let mut room = NodeRoom::of(node);
        for tenant in self
            .on(node)
            .iter()
            .filter(|tenant| tenant.is_leaving_for(preemptor))
        {
            tenant.remove_from(&mut room);
        }
        room
    }

    pub(super) fn count_eviction(&mut self, victim: &ObjectKey, labels: &PodLabels) {
        DisruptionBudget::count_eviction(&mut self.disruption_budgets, victim, labels);
    }
}

fn join<'a>(bound_pods: &mut Vec<PodsOfClaim<'a>>, mut new: PodsOfClaim<'a>) {
    let own = new.claims.clone();
    let shares_claim = |other: &mut PodsOfClaim| {
        other
            .claims
            .iter()
            .any(|claim| own.iter().any(|own| std::ptr::eq(*own, *claim)))
    };
    for other in bound_pods.extract_if(.., shares_claim) {
        new.pods.extend(other.pods);
        new.claims.extend(other.claims);
        new.to_evict.extend(other.to_evict);
        new.is_stuck |= other.is_stuck;
        new.is_slow |= other.is_slow;
    }
    let mut seen = HashSet::new();
    new.claims
        .retain(|claim| seen.insert(std::ptr::from_ref(*claim)));
    bound_pods.push(new);
}

/// Whether the disruption budgets allow all these pods to be evicted together.
pub fn disruption_budgets_allow<'a>(
    disruption_budgets: &BTreeMap<ObjectKey, DisruptionBudget>,
    victims: impl IntoIterator<Item = (&'a ObjectKey, &'a PodLabels)>,
) -> bool {
    let mut counts: HashMap<&ObjectKey, usize> = HashMap::new();
    victims.into_iter().all(|(key, labels)| {
        let covering: Vec<_> = in_namespace(disruption_budgets, key.namespace())
            .filter(|(_, budget)| budget.covers(labels))
            .collect();
        match covering[..] {
            [] => true,
            [(name, budget)] => {
                let count = counts.entry(name).or_default();
                *count += 1;
                *count <= budget.allowed
            }
            // The API server evicts no pod that has several.
            _ => false,
        }
    })
}
