//! This file finds the pods on each node that hold GPUs, and what their end would free.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, HashMap, HashSet},
    rc::Rc,
};

use jiff::{SignedDuration, Timestamp};

use super::idle_pods::{IDLE_RANK, IdlePods};
use crate::{
    allocator::{NodeRoom, PodRequests},
    model::{
        AllocatedDevice, Claim, Disruption, DisruptionBudget, Node, ObjectKey, OwnerId, Pod,
        Reclaim, Resources, fingerprint, in_namespace,
    },
    state::{ClusterState, Nomination, UnboundPod},
};

/// A pod that is still there so long after its grace period is not expected to go.
pub(super) const OVERDUE: SignedDuration = SignedDuration::from_secs(30);
pub(super) const LONG_GRACE: SignedDuration = SignedDuration::from_secs(60);

pub type KeyedPod<'a> = (&'a ObjectKey, &'a Pod);

/// Pods that share claims, and so free their GPUs only together. It is usually one pod.
#[derive(Default)]
pub(super) struct PodsOfClaim<'a> {
    pub pods: Vec<KeyedPod<'a>>,
    pub claims: Vec<&'a Claim>,
    /// Those of the pods that are not ending already.
    pub to_evict: Vec<KeyedPod<'a>>,
    /// Whether one of the pods does not end although it should.
    pub is_stuck: bool,
    /// Whether one has much of its grace period left.
    is_slow: bool,
    /// Present if all the pods to evict have been idle for long enough: the latest of their times.
    pub idle_since: Option<Timestamp>,
}

impl PodsOfClaim<'_> {
    /// Idle pods go before all others.
    pub fn priority(&self) -> i32 {
        if self.idle_since.is_some() {
            return IDLE_RANK;
        }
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

/// The cluster as it will be once the pods that are ending have gone, and those that are ahead in
/// the queue have come.
pub struct BoundPods<'a> {
    pub(super) state: &'a ClusterState,
    pub(super) now: Timestamp,
    /// The longest grace period that a victim gets, in seconds.
    pub(super) max_grace: u32,
    /// The pods that have been chosen as victims, by their UIDs.
    victims: HashMap<&'a str, KeyedPod<'a>>,
    /// The UIDs of the pods that are being moved or reclaimed. They need not be lower than the pod that
    /// gets their room, and are waited for however long they take.
    awaited: HashSet<&'a str>,
    /// Found when a pod first needs them.
    idle: OnceCell<IdlePods<'a>>,
    reclaims: HashMap<OwnerId, Vec<&'a Reclaim>>,
    /// Filled for each node when it is first looked at.
    by_node: HashMap<&'a str, Rc<[PodsOfClaim<'a>]>>,
    changes: HashMap<&'a str, NodeChanges<'a>>,
    /// What the disruption budgets still allow.
    pub(super) disruption_budgets: BTreeMap<ObjectKey, DisruptionBudget>,
}

#[derive(Default)]
struct NodeChanges<'a> {
    count: usize,
    has_victim: bool,
    /// Those whose pod has gone, and that Kubernetes is about to free.
    released_claims: Vec<&'a Claim>,
    coming: Vec<Nomination>,
}

impl<'a> BoundPods<'a> {
    pub fn new(state: &'a ClusterState, now: Timestamp, max_grace: u32) -> Self {
        let mut changes: HashMap<&str, NodeChanges> = HashMap::new();
        for (_, claim) in state.released_claims() {
            if let Some(device) = claim.allocated_devices().first() {
                changes
                    .entry(&device.node)
                    .or_default()
                    .released_claims
                    .push(claim);
            }
        }
        let mut awaited = HashSet::new();
        let mut reclaims: HashMap<_, Vec<_>> = HashMap::new();
        for node in state.marked_nodes() {
            let idle = node.kept_rooms().iter().flat_map(|room| &room.idle_victims);
            awaited.extend(idle.map(String::as_str));
            for reclaim in node.reclaims() {
                reclaims.entry(reclaim.owner).or_default().push(reclaim);
            }
            let moves = node.kept_rooms().iter().flat_map(|room| &room.moves);
            awaited.extend(moves.map(|each| &*each.pod.uid));
            awaited.extend(node.destinations().iter().map(|each| &*each.pod.uid));
        }
        Self {
            awaited,
            idle: OnceCell::new(),
            reclaims,
            state,
            now,
            max_grace,
            victims: HashMap::new(),
            by_node: HashMap::new(),
            changes,
            disruption_budgets: state.disruption_budgets().clone(),
        }
    }

    pub(super) fn idle(&self) -> &IdlePods<'a> {
        self.idle
            .get_or_init(|| IdlePods::find(self.state, self.now))
    }

    /// Returns `None` unless the pod has been idle for long enough to give way.
    pub(super) fn idle_since(&self, pod: &Pod) -> Option<Timestamp> {
        self.idle().since.get(&*pod.uid).copied()
    }

    pub fn has_idle_pods(&self, up_to_priority: i32) -> bool {
        self.idle()
            .lowest_priority
            .is_some_and(|lowest| lowest <= up_to_priority)
    }

    /// A replica would gain nothing by taking the place of another.
    pub(super) fn gives_way(&self, victim: &Pod, preemptor: &Pod) -> bool {
        let is_replica = victim.owner.is_some() && victim.owner == preemptor.owner;
        victim.priority < preemptor.priority
            || (victim.priority == preemptor.priority
                && !is_replica
                && self.idle_since(victim).is_some())
    }

    pub fn replaces_idle_pod(&self, pod: &Pod) -> bool {
        let mut reclaims = pod
            .owner
            .and_then(|owner| self.reclaims.get(&owner))
            .into_iter()
            .flatten();
        reclaims.any(|reclaim| reclaim.covers(pod.created))
    }

    pub fn may_preempt(&self, pod: &UnboundPod) -> bool {
        pod.waiting.preemptor.may_evict && !self.replaces_idle_pod(pod.pod)
    }

    /// Preemptors for which this is equal have the same victims.
    pub fn kind_of(&self, pod: &UnboundPod) -> u64 {
        let owner = pod
            .pod
            .owner
            .filter(|owner| self.idle().owners.contains(owner));
        fingerprint((
            pod.kind,
            pod.pod.priority,
            pod.waiting.preemptor,
            owner,
            self.replaces_idle_pod(pod.pod),
        ))
    }

    /// Whether it is being deleted, and has no longer to end than a victim would get.
    pub(super) fn is_terminating_soon(&self, pod: &Pod) -> bool {
        let latest = SignedDuration::from_secs(self.max_grace.into()) + OVERDUE;
        pod.is_terminating
            && pod
                .deadline()
                .is_none_or(|end| end.duration_since(self.now) <= latest)
    }

    pub fn is_ending(&self, pod: &Pod) -> bool {
        self.victims.contains_key(&*pod.uid) || self.is_terminating_soon(pod)
    }

    pub fn is_overdue(&self, pod: &Pod) -> bool {
        pod.deadline()
            .is_some_and(|end| self.now.duration_since(end) > OVERDUE)
    }

    pub(super) fn is_slow(&self, pod: &Pod) -> bool {
        pod.deadline()
            .is_some_and(|end| end.duration_since(self.now) > LONG_GRACE)
            && !self.awaited.contains(&*pod.uid)
    }

    /// Whether the disruption budgets allow these pods to be evicted together.
    pub fn may_evict(&self, victims: &[KeyedPod]) -> bool {
        let pods = victims.iter().map(|(key, pod)| (*key, &pod.disruption));
        disruption_budgets_allow(&self.disruption_budgets, pods)
    }

    /// From now on, the pod counts as ending.
    pub(super) fn add_victim(&mut self, (key, pod): KeyedPod<'a>) {
        if self.is_ending(pod) {
            return;
        }
        self.victims.insert(&pod.uid, (key, pod));
        if !pod.is_terminating {
            DisruptionBudget::count_eviction(&mut self.disruption_budgets, key, &pod.disruption);
        }
        self.note_victim_on_node_of(pod);
    }

    /// Takes back [`Self::add_victim`].
    pub fn spare(&mut self, victims: &[KeyedPod<'a>]) {
        if victims.is_empty() {
            return;
        }
        for (_, pod) in victims {
            self.victims.remove(&*pod.uid);
            self.note_victim_on_node_of(pod);
        }
        self.disruption_budgets = self.state.disruption_budgets().clone();
        for (key, pod) in self.victims.values().filter(|(_, pod)| !pod.is_terminating) {
            DisruptionBudget::count_eviction(&mut self.disruption_budgets, key, &pod.disruption);
        }
    }

    fn note_victim_on_node_of(&mut self, pod: &'a Pod) {
        if let Some(node) = pod.node.as_deref() {
            self.by_node.remove(node);
            let changes = self.changes.entry(node).or_default();
            changes.count += 1;
            changes.has_victim = true;
        }
    }

    /// Counts a pod that is ahead in the queue.
    pub fn add_coming(&mut self, nomination: &Nomination) {
        if let Some(node) = self.state.node(&nomination.node) {
            let changes = self.changes.entry(&node.name).or_default();
            changes.count += 1;
            changes.coming.push(nomination.clone());
        }
    }

    /// Changes whenever a victim or a coming pod is added on the node.
    pub(super) fn version_of(&self, node: &Node) -> usize {
        self.changes
            .get(&*node.name)
            .map_or(0, |changes| changes.count)
    }

    /// False if it is certain that no room is about to be freed on the node.
    pub(super) fn may_free_room(&self, node: &Node) -> bool {
        let changes = self.changes.get(&*node.name);
        changes.is_some_and(|changes| changes.has_victim || !changes.released_claims.is_empty())
            || node.pods_with_claims.iter().any(|pod| pod.is_terminating)
    }

    /// The node without all pods that could give way to the preemptor. This is much cheaper than
    /// [`Self::on`] where few are.
    pub(super) fn without_lower_pods(&self, node: &Node, preemptor: &Pod) -> NodeRoom {
        let mut room = NodeRoom::of(node);
        let has_idle_pods = self.idle().by_node.contains_key(&*node.name);
        let lower = node
            .pods_with_claims
            .iter()
            .filter(|pod| pod.priority < preemptor.priority || has_idle_pods);
        let lower = lower.filter_map(|pod| self.state.pods().get_key_value(&pod.key));
        let mut claims: Vec<&Claim> = Vec::new();
        for (key, pod) in lower.filter(|(_, pod)| self.gives_way(pod, preemptor)) {
            room.remove(pod.resources, std::iter::empty());
            claims.extend(self.state.existing_claims(key, pod));
        }
        claims.sort_by_key(|claim| std::ptr::from_ref(*claim));
        claims.dedup_by(|left, right| std::ptr::eq(*left, *right));
        let devices = claims.iter().flat_map(|claim| claim.allocated_devices());
        room.remove(Resources::default(), devices);
        room
    }

    pub(super) fn on(&mut self, node: &'a Node) -> Rc<[PodsOfClaim<'a>]> {
        if let Some(known) = self.by_node.get(&*node.name) {
            return known.clone();
        }
        let mut tenants = Vec::new();
        let keys = node.pods_with_claims.iter().map(|pod| &pod.key);
        for (key, pod) in keys.filter_map(|key| self.state.pods().get_key_value(key)) {
            let mut claims: Vec<_> = self.state.existing_claims(key, pod).collect();
            claims.retain(|claim| !claim.allocated_devices().is_empty());
            if !claims.is_empty() {
                let tenant = PodsOfClaim {
                    pods: vec![(key, pod)],
                    claims,
                    to_evict: (!self.is_ending(pod))
                        .then_some((key, pod))
                        .into_iter()
                        .collect(),
                    is_slow: self.is_slow(pod),
                    is_stuck: self.is_overdue(pod),
                    idle_since: None,
                };
                join(&mut tenants, tenant);
            }
        }
        let changes = self.changes.get(&*node.name).into_iter();
        for claim in changes.flat_map(|changes| &changes.released_claims) {
            join(
                &mut tenants,
                PodsOfClaim {
                    claims: vec![claim],
                    ..PodsOfClaim::default()
                },
            );
        }
        for tenant in &mut tenants {
            let times: Option<Vec<_>> = tenant
                .to_evict
                .iter()
                .map(|(_, pod)| self.idle_since(pod))
                .collect();
            tenant.idle_since = times.into_iter().flatten().max();
        }
        self.by_node
            .entry(&node.name)
            .or_insert(tenants.into())
            .clone()
    }

    /// Whether the pod fits on the node once the pods that are ending have gone.
    pub fn has_room_soon(&mut self, node: &'a Node, pod: &Pod, requests: &PodRequests) -> bool {
        self.may_free_room(node) && requests.fit_on(self.future_room(node, pod).node())
    }

    pub(super) fn without_leaving_pods(&mut self, node: &'a Node, preemptor: &Pod) -> NodeRoom {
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

    /// The node as it will be for this preemptor, if nobody else is evicted.
    pub(super) fn future_room(&mut self, node: &'a Node, preemptor: &Pod) -> NodeRoom {
        let mut room = self.without_leaving_pods(node, preemptor);
        let changes = self.changes.get(&*node.name).into_iter();
        changes
            .flat_map(|changes| &changes.coming)
            .for_each(|coming| room.add(coming));
        room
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
    new.claims.sort_by_key(|claim| std::ptr::from_ref(*claim));
    new.claims
        .dedup_by(|left, right| std::ptr::eq(*left, *right));
    bound_pods.push(new);
}

/// Whether the disruption budgets allow all these pods to be evicted together.
pub fn disruption_budgets_allow<'a>(
    disruption_budgets: &BTreeMap<ObjectKey, DisruptionBudget>,
    victims: impl IntoIterator<Item = (&'a ObjectKey, &'a Disruption)>,
) -> bool {
    let mut counts: HashMap<&ObjectKey, usize> = HashMap::new();
    victims.into_iter().all(|(key, pod)| {
        let covering: Vec<_> = in_namespace(disruption_budgets, key.namespace())
            .filter(|(_, budget)| !pod.ignores_budgets() && budget.covers(&pod.labels))
            .collect();
        match covering[..] {
            [] => true,
            [(name, budget)] => {
                let count = counts.entry(name).or_default();
                *count += usize::from(budget.counts(pod));
                *count <= budget.allowed
            }
            // The API server evicts no pod that has several.
            _ => false,
        }
    })
}
