//! A model of Kubernetes around two replicas of the controller, in steps of one second.
//!
//! It is as unhelpful as the real one can be. The scheduler and the claim controller take pods in a
//! random order, each webhook call goes to a random replica, and each watch can be late.

mod leader;
mod objects;

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde_json::{Value, json};
use tranche_api::{
    cluster::Cluster,
    kept_room::{KeptRoom, Move},
    names::{DRIVER, MEMORY_BUDGET_KEY},
    slices::slices,
};

use super::world_sizes::{Sizes, Sizing, add_sizing, usage_of};
use crate::{
    autoscaling::NodeTypes,
    budget::{self, ClaimReservation, NewClaim, RESERVATION_SECONDS},
    model::{
        Claim, Destination, IDLE_AFTER_ANNOTATION, MOVED_FROM_ANNOTATION, Now, ObjectKey, OwnerPod,
        POD_GROUP_ANNOTATION, SCHEDULING_GATE, WAKE_LABEL,
    },
    placement::{Reorder, release},
    preemption::{self, Allocation, Guard},
    queue::{Queue, Settings, Verdicts, check_turn},
    state::{ClusterState, fixtures::*},
};

/// What a T4 holds of pods whose sizes are whole.
pub const GPU_GIB: u64 = 14;

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub namespace: &'static str,
    pub priority: i32,
    pub gib: u64,
    /// How long it takes to end.
    pub grace: u64,
    pub never_ends: bool,
    pub never_preempts: bool,
    /// Whether its owner replaces it.
    pub is_owned: bool,
    /// The ReplicaSet that it belongs to.
    pub owner: Option<&'static str>,
    pub moved_from: Option<String>,
    pub gang: Option<&'static str>,
    pub created: u64,
    pub is_gated: bool,
    pub is_turned_down: bool,
    /// Whether the scheduler leaves it alone, for a reason that Tranche cannot see.
    pub is_passed_over: bool,
    pub nominated: Option<String>,
    pub claim: Option<String>,
    /// The node and the position of the GPU.
    pub gpu: Option<(String, usize)>,
    pub bound_at: u64,
    pub deadline: Option<u64>,
    /// In seconds.
    pub idle_after: Option<u64>,
    /// Whether it leaves its GPU alone, and the second since which it has.
    pub is_idle: bool,
    pub idle_since: Option<u64>,
    pub replaces_idle_pod: bool,
    pub sizing: Option<Sizing>,
}

pub fn pod(namespace: &'static str, priority: i32, gib: u64) -> Pod {
    Pod {
        namespace,
        priority,
        gib,
        grace: 4,
        ..Pod::default()
    }
}

#[derive(Clone, Default)]
pub struct Node {
    pub rooms: BTreeMap<String, KeptRoom>,
    pub destinations: BTreeMap<String, Destination>,
    pub reclaims: BTreeMap<String, String>,
    pub has_wake_label: bool,
    /// The positions of its GPUs, as its slice lists them.
    pub order: Vec<usize>,
}

#[derive(Clone)]
enum Change {
    Pod(ObjectKey, Option<Value>),
    Claim(ObjectKey, Option<Value>),
    Node(Value),
    Slice(Box<api::ResourceSlice>),
}

pub struct Replica {
    pub state: ClusterState,
    node_types: Option<NodeTypes>,
    /// For pods, claims, nodes and slices: the changes, each with the second at which it arrives.
    watches: [VecDeque<(u64, Change)>; 4],
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub second: u64,
    pub preemptor: String,
    pub victims: Vec<Pod>,
    pub moves: Vec<Move>,
}

pub struct World {
    pub rng: Rng,
    pub second: u64,
    pub max_delay: u64,
    /// How long the claim of a pod that has gone stays, unallocated, before it is deleted.
    pub claim_deletion_delay: u64,
    /// By name, which is also the UID.
    pub pods: BTreeMap<String, Pod>,
    pub nodes: BTreeMap<String, Node>,
    pub budgets: BTreeMap<&'static str, u64>,
    pub replicas: [Replica; 2],
    pub evictions: Vec<Eviction>,
    pub verdicts: Verdicts,
    pub stand_ins: usize,
    pub sizes: Sizes,
    /// The owners whose idle pods were about to be evicted, each with that second.
    pub reclaimed_owners: Vec<(u64, &'static str)>,
    /// The pods that got their claim, and those that were bound, in the last second.
    pub admitted: Vec<String>,
    pub bound: Vec<String>,
    /// Each with the second at which it is deleted.
    claims_to_delete: VecDeque<(u64, ObjectKey)>,
    gpus_per_node: usize,
    leader: usize,
    queue: Queue,
    settings: Settings,
    reservations: BTreeMap<String, ClaimReservation>,
    start: Now,
    names: usize,
}

impl World {
    pub fn new(nodes: usize, gpus_per_node: usize, settings: Settings) -> Self {
        let replica = || Replica {
            state: cluster(&[]),
            node_types: (settings.max_stand_ins > 0).then(NodeTypes::default),
            watches: Default::default(),
        };
        let mut world = Self {
            rng: Rng::with_seed(0),
            second: 0,
            max_delay: 0,
            claim_deletion_delay: 0,
            pods: BTreeMap::new(),
            nodes: BTreeMap::new(),
            budgets: BTreeMap::new(),
            replicas: [replica(), replica()],
            evictions: Vec::new(),
            verdicts: Verdicts::new(),
            stand_ins: 0,
            sizes: Sizes::default(),
            reclaimed_owners: Vec::new(),
            admitted: Vec::new(),
            bound: Vec::new(),
            claims_to_delete: VecDeque::new(),
            gpus_per_node,
            leader: 0,
            queue: Queue::new(settings),
            settings,
            reservations: BTreeMap::new(),
            start: start_time(),
            names: 0,
        };
        (0..nodes).for_each(|_| world.add_node());
        world
    }

    pub fn add_node(&mut self) {
        let name = format!("n{}", self.nodes.len());
        for replica in &mut self.replicas {
            replica
                .state
                .add_gpu_node(&name, &format!("t4:{}", self.gpus_per_node));
        }
        let order = (0..self.gpus_per_node).collect();
        self.nodes.insert(
            name,
            Node {
                order,
                ..Node::default()
            },
        );
    }

    pub fn set_budget(&mut self, namespace: &'static str, gib: u64) {
        self.budgets.insert(namespace, gib);
        for replica in &mut self.replicas {
            replica.state.apply::<core::ResourceQuota>(&parse(json!({
                "metadata": {"namespace": namespace, "name": "gpu"},
                "spec": {"hard": {MEMORY_BUDGET_KEY: format!("{gib}Gi")}},
            })));
        }
    }

    pub fn add(&mut self, mut pod: Pod) -> String {
        self.sizes.give_size(&mut pod);
        self.names += 1;
        let name = format!("p{:03}", self.names);
        for replica in &mut self.replicas {
            replica
                .state
                .apply::<api::ResourceClaimTemplate>(&parse(json!({
                    "metadata": {"namespace": pod.namespace, "name": format!("gib-{}", pod.gib)},
                    "spec": {"spec": {"devices": share_of(&format!("{}Gi", pod.gib))}},
                })));
        }
        self.pods.insert(
            name.clone(),
            Pod {
                created: self.second,
                is_gated: true,
                ..pod
            },
        );
        self.publish_pod(&name);
        name
    }

    /// Adds the pods, and waits until they run.
    pub fn start<const N: usize>(&mut self, pods: [Pod; N]) -> [String; N] {
        pods.map(|pod| {
            let name = self.add(pod);
            self.run(4);
            assert!(self.is_running(&name), "{:?}", self.verdicts);
            name
        })
    }

    /// Removes a pod at once.
    pub fn remove(&mut self, name: &str) {
        match self.pods[name].claim.clone() {
            Some(claim) if self.claim_deletion_delay > 0 => {
                let key = self.key(name).sibling(&claim);
                let unallocated = self.claim_object(name, &claim, None);
                self.publish(1, Change::Claim(key.clone(), Some(unallocated)));
                self.claims_to_delete
                    .push_back((self.second + self.claim_deletion_delay, key));
            }
            _ => self.delete_claim(name),
        }
        let pod = self.pods.remove(name).unwrap();
        self.publish(0, Change::Pod(ObjectKey::new(pod.namespace, name), None));
    }

    pub fn terminate(&mut self, name: &str, grace: u64) {
        let pod = self.pods.get_mut(name).unwrap();
        let is_first = pod.deadline.replace(self.second + grace).is_none();
        let Pod {
            namespace,
            priority,
            gib,
            grace,
            is_owned,
            owner,
            idle_after,
            is_idle,
            sizing,
            ..
        } = *pod;
        self.publish_pod(name);
        if (is_owned || owner.is_some()) && is_first {
            self.add(Pod {
                grace,
                is_owned,
                owner,
                idle_after,
                is_idle,
                sizing,
                ..self::pod(namespace, priority, gib)
            });
        }
    }

    pub fn set_idle(&mut self, name: &str, is_idle: bool) {
        let pod = self.pods.get_mut(name).unwrap();
        (pod.is_idle, pod.idle_since) = (is_idle, is_idle.then_some(self.second));
        self.publish_usage(name);
    }

    fn publish_usage(&mut self, name: &str) {
        if let Pod {
            claim: Some(claim),
            gpu: Some(gpu),
            ..
        } = &self.pods[name]
        {
            let change = Change::Claim(
                self.key(name).sibling(claim),
                Some(self.claim_object(name, claim, Some(gpu))),
            );
            self.publish(1, change);
        }
    }

    pub fn change_leader(&mut self) {
        let old = &mut self.replicas[self.leader].state;
        for key in old.nominations().keys().cloned().collect::<Vec<_>>() {
            old.set_nomination(&key, None);
        }
        self.leader = 1 - self.leader;
        self.queue = Queue::new(self.settings);
        self.sizes.change_leader();
        // The Lease takes longer to pass than any watch here is late.
        self.deliver(u64::MAX);
    }

    pub fn is_running(&self, name: &str) -> bool {
        self.pods
            .get(name)
            .is_some_and(|pod| pod.gpu.is_some() && pod.deadline.is_none())
    }

    pub fn victims(&self) -> usize {
        self.evictions
            .iter()
            .map(|eviction| eviction.victims.len())
            .sum()
    }

    pub fn key(&self, name: &str) -> ObjectKey {
        ObjectKey::new(self.pods[name].namespace, name)
    }

    pub fn budget_used(&self, namespace: &str) -> u64 {
        let with_claims = self
            .pods
            .values()
            .filter(|pod| pod.namespace == namespace && pod.claim.is_some());
        with_claims.map(|pod| pod.gib).sum()
    }

    pub fn pods_on<'a>(
        &'a self,
        node: &'a str,
        gpu: usize,
    ) -> impl Iterator<Item = (&'a String, &'a Pod)> {
        self.pods.iter().filter(move |(_, pod)| {
            pod.gpu
                .as_ref()
                .is_some_and(|(name, index)| name == node && *index == gpu)
        })
    }

    pub fn gpus(&self) -> impl Iterator<Item = (&String, usize)> {
        self.nodes
            .keys()
            .flat_map(|node| (0..self.gpus_per_node).map(move |gpu| (node, gpu)))
    }

    pub fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.second += 1;
            (self.admitted, self.bound) = Default::default();
            self.end_pods();
            self.create_claims();
            self.schedule();
            self.deliver(self.second);
            self.lead();
            self.deliver(self.second);
        }
    }

    /// Returns the second in which the condition came to hold.
    pub fn run_until(&mut self, condition: impl Fn(&Self) -> bool) -> u64 {
        let deadline = self.second + 20;
        while !condition(self) {
            assert!(self.second < deadline, "{:?}", self.verdicts);
            self.run(1);
        }
        self.second
    }

    pub fn run_until_room_is_kept(&mut self) {
        self.run_until(|world| world.nodes.values().any(|node| !node.rooms.is_empty()));
    }

    fn now(&self) -> Now {
        self.start.plus_seconds(self.second)
    }

    fn time(&self, second: u64) -> String {
        self.start.plus_seconds(second).timestamp.to_string()
    }

    fn publish(&mut self, watch: usize, change: Change) {
        for replica in &mut self.replicas {
            let due = self.second + self.rng.u64(..=self.max_delay);
            replica.watches[watch].push_back((due, change.clone()));
        }
    }

    fn deliver(&mut self, until: u64) {
        for Replica {
            state,
            watches,
            node_types,
        } in &mut self.replicas
        {
            for watch in watches {
                while let Some((_, change)) = watch.pop_front_if(|(due, _)| *due <= until) {
                    match change {
                        Change::Pod(_, Some(pod)) => state.apply::<core::Pod>(&parse(pod)),
                        Change::Pod(key, None) => state.delete::<core::Pod>(key),
                        Change::Claim(_, Some(claim)) => {
                            state.apply::<api::ResourceClaim>(&parse(claim))
                        }
                        Change::Claim(key, None) => state.delete::<api::ResourceClaim>(key),
                        Change::Slice(slice) => state.apply(&*slice),
                        Change::Node(node) => state.apply::<core::Node>(&parse(node)),
                    }
                }
            }
            node_types.iter_mut().for_each(|types| types.observe(state));
        }
    }

    fn delete_claim(&mut self, name: &str) {
        if let Some(claim) = self.pods.get_mut(name).unwrap().claim.take() {
            self.publish(1, Change::Claim(self.key(name).sibling(&claim), None));
        }
    }

    fn shuffled(&mut self, filter: impl Fn(&Pod) -> bool) -> Vec<String> {
        let mut names: Vec<_> = self
            .pods
            .iter()
            .filter(|(_, pod)| filter(pod))
            .map(|(name, _)| name.clone())
            .collect();
        self.rng.shuffle(&mut names);
        names
    }

    fn end_pods(&mut self) {
        let second = self.second;
        while let Some((_, key)) = self
            .claims_to_delete
            .pop_front_if(|(due, _)| *due <= second)
        {
            self.publish(1, Change::Claim(key, None));
        }
        for name in
            self.shuffled(|pod| !pod.never_ends && pod.deadline.is_some_and(|end| end <= second))
        {
            self.remove(&name);
        }
    }

    fn create_claims(&mut self) {
        let now = self.second as i64;
        self.reservations
            .retain(|_, reservation| reservation.expires > now);
        for name in self.shuffled(|pod| pod.claim.is_none()) {
            let claim = format!("{name}-{now}");
            let object = self.claim_object(&name, &claim, None);
            let key = self.key(&name).sibling(&claim);
            let Replica {
                state, node_types, ..
            } = &self.replicas[self.rng.usize(..2)];
            if state.has_budget(key.namespace()) {
                let owner = OwnerPod::new(&self.key(&name), &name);
                let new = NewClaim {
                    key: key.clone(),
                    spec: Claim::read(&parse(object.clone())).spec,
                    owner: Some(owner.clone()),
                };
                let admit =
                    |()| budget::admit(state, &new, &self.reservations, now + RESERVATION_SECONDS);
                let is_known = budget::knows_all_templates(state, key.namespace(), &owner);
                match check_turn(state, node_types.as_ref(), &new).and_then(admit) {
                    Ok(Some(reservation)) if is_known => {
                        self.reservations.insert(claim.clone(), reservation)
                    }
                    _ => continue,
                };
            }
            self.pods.get_mut(&name).unwrap().claim = Some(claim);
            self.publish(1, Change::Claim(key, Some(object)));
            self.publish_pod(&name);
            self.admitted.push(name);
        }
    }

    /// On each node, the scheduler takes the first GPU that has room.
    fn first_fit(&self, node: &str, gib: u64) -> Option<(String, usize)> {
        let gpus = self.nodes[node].order.clone();
        let has_room = |gpu: &usize| {
            self.pods_on(node, *gpu)
                .map(|(_, pod)| pod.gib)
                .sum::<u64>()
                + gib
                <= GPU_GIB
        };
        Some((node.into(), gpus.into_iter().find(has_room)?))
    }

    fn schedule(&mut self) {
        for name in self.shuffled(|pod| {
            pod.gpu.is_none() && pod.claim.is_some() && !pod.is_gated && !pod.is_passed_over
        }) {
            let pod = self.pods[&name].clone();
            let mut nodes: Vec<_> = self.nodes.keys().cloned().collect();
            self.rng.shuffle(&mut nodes);
            let gpu = pod
                .nominated
                .iter()
                .chain(&nodes)
                .find_map(|node| self.first_fit(node, pod.gib));
            let claim = pod.claim.unwrap();
            let object = self.claim_object(&name, &claim, gpu.as_ref());
            let key = self.key(&name).sibling(&claim);
            let gpu = gpu.filter(|_| self.webhook_allows(&key, &object, &name));
            if gpu.is_some() {
                self.publish(1, Change::Claim(key, Some(object)));
                self.bound.push(name.clone());
            }
            let nominated = pod
                .nominated
                .clone()
                .filter(|_| gpu.is_none() && pod.never_preempts);
            if gpu.is_some() || !pod.is_turned_down || nominated != pod.nominated {
                let stored = self.pods.get_mut(&name).unwrap();
                (stored.is_turned_down, stored.gpu, stored.nominated) =
                    (gpu.is_none(), gpu, nominated);
                stored.bound_at = self.second;
                if stored.is_idle && stored.gpu.is_some() {
                    self.set_idle(&name, true);
                }
                self.publish_pod(&name);
            }
        }
    }

    fn webhook_allows(&mut self, key: &ObjectKey, object: &Value, name: &str) -> bool {
        let state = &self.replicas[self.rng.usize(..2)].state;
        let claim = Claim::read(&parse(object.clone()));
        let allocation = Allocation {
            key,
            claim: &claim,
            pod_uid: name,
            priority: self.pods[name].priority,
        };
        budget::check_allocation(state, key, &claim).is_ok()
            && match allocation.guard(state, self.now().timestamp) {
                Guard::Open => true,
                Guard::OpenWhileThere(victims) => victims
                    .iter()
                    .all(|victim| self.pods.contains_key(&victim.name)),
                Guard::Closed => false,
            }
    }
}

pub fn reordered_slice(gpus: &str, reorder: &Reorder) -> api::ResourceSlice {
    let mut slice = slices(
        &reorder.node,
        &devices(&reorder.node, gpus),
        Cluster::OLDEST,
    )
    .remove(0);
    let turn = |device: &api::Device| reorder.to.iter().position(|name| *name == device.name);
    slice.spec.devices.as_mut().unwrap().sort_by_key(turn);
    slice
}
