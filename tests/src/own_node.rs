//! This module lets several tests run on one cluster at the same time, each on a real node of its
//! own. Such a test may disturb its node's driver, keeper, kubelet and GPUs. None gets the first
//! node, which runs the control plane and the controller.

use std::{
    sync::{Arc, OnceLock},
    thread::{self, ThreadId},
};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use crate::{
    Cluster,
    gpus::{POOL_LABEL, expected_products, simulator_values},
    manifest, object_path,
    turn::Turn,
};

/// More would starve each other on two cores.
const TESTS_AT_ONCE: usize = 4;
/// The GPUs that a test can ask for. The chart is installed once, with a pool for each.
const POOLS: [&str; 8] = [
    "t4",
    "t4:2",
    "t4:3",
    "t4:4",
    "m4000",
    "m4000:2",
    "m4000,h100",
    "m4000,t4,a100,h100",
];

/// The node that a test asks for, by its GPUs.
#[derive(Clone, Copy, PartialEq)]
pub enum Node {
    /// The test leaves it as it found it, and fails if anything of a claim is left on it.
    Reused(&'static str),
    /// It has runc, and stops when the test ends, so the test may leave it in any state.
    Fresh(&'static str),
}

impl Node {
    fn gpus(self) -> &'static str {
        let (Self::Reused(gpus) | Self::Fresh(gpus)) = self;
        gpus
    }
}

/// Where a test's node comes from.
enum Source {
    Idle(Box<Cluster>),
    Join { name: String },
}

/// The tests that want the same chart values. They share a cluster until the last has ended.
struct Group {
    values: Value,
    waiting: Vec<(ThreadId, Node)>,
    running: usize,
    joined: u8,
    /// Fields are dropped in order, so the nodes stop before their cluster.
    idle: Vec<(Node, Cluster)>,
    turn: Arc<OnceLock<Turn>>,
}

static GROUPS: Mutex<Vec<Group>> = Mutex::new(Vec::new());
static GROUPS_CHANGED: Condvar = Condvar::new();

impl Group {
    fn find<'a>(groups: &'a mut Vec<Self>, values: &Value) -> &'a mut Self {
        let found = groups.iter().position(|group| group.values == *values);
        let index = found.unwrap_or_else(|| {
            groups.push(Self {
                values: values.clone(),
                waiting: Vec::new(),
                running: 0,
                joined: 0,
                idle: Vec::new(),
                turn: Arc::default(),
            });
            groups.len() - 1
        });
        &mut groups[index]
    }

    /// A test goes first if an idle node already has its GPUs.
    fn next_test(&self) -> Option<ThreadId> {
        let needs_change = |wanted: &Node| self.idle.iter().all(|(idle, _)| idle != wanted);
        let next = self
            .waiting
            .iter()
            .min_by_key(|(_, node)| needs_change(node));
        next.filter(|_| self.running < TESTS_AT_ONCE)
            .map(|(thread, _)| *thread)
    }

    /// Takes the idle node that suits best, or else the name of a node that has yet to join.
    fn take_node(&mut self, wanted: Node) -> Source {
        let nearest = (0..self.idle.len()).min_by_key(|index| self.idle[*index].0 != wanted);
        if let (Node::Reused(_), Some(index)) = (wanted, nearest) {
            return Source::Idle(self.idle.remove(index).1.into());
        }
        self.joined += 1;
        let name = format!("node-{}", char::from(b'a' + self.joined));
        Source::Join { name }
    }
}

/// The right to run as one of a group's tests. Dropping it lets the next start, even after a panic.
struct Permit {
    values: Value,
    turn: Arc<OnceLock<Turn>>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut groups = GROUPS.lock();
        Group::find(&mut groups, &self.values).running -= 1;
        let has_ended = |group: &mut Group| group.running == 0 && group.waiting.is_empty();
        let ended: Vec<Group> = groups.extract_if(.., has_ended).collect();
        GROUPS_CHANGED.notify_all();
        // Stopping a cluster takes a moment, and other tests need the lock.
        drop(groups);
        drop(ended);
    }
}

/// The use of one node, until this is dropped.
pub struct OwnNode {
    kind: Node,
    /// This is `None` only once `drop` has given the node back.
    node: Option<Cluster>,
    permit: Permit,
}

impl OwnNode {
    pub fn acquire(kind: Node, values: Value) -> Self {
        let gpus = kind.gpus();
        assert!(POOLS.contains(&gpus), "add {gpus} to POOLS");
        let (permit, source) = wait_for_permit(kind, values);
        let turn = permit.turn.get_or_init(|| start_cluster(&permit.values));

        let pool = pool_name(gpus);
        let node = match (source, kind) {
            (Source::Idle(node), _) => *node,
            (Source::Join { name }, Node::Reused(_)) => turn.join(&name, &["--pool", &pool]),
            (Source::Join { name }, Node::Fresh(_)) => {
                turn.join(&name, &["--pool", &pool, "--runtime=runc"])
            }
        };
        let label = json!({"metadata": {"labels": {POOL_LABEL: pool}}});
        node.patch("Node", "", &node.node, label);
        node.wait_node_ready(&pool);
        node.wait_products(expected_products(&pool, turn.values()));
        Self {
            kind,
            node: Some(node),
            permit,
        }
    }

    pub fn cluster(&self) -> &Cluster {
        self.node.as_ref().unwrap()
    }

    /// A test that has failed may have left its node in any state, so that node stops.
    pub fn is_reusable(&self) -> bool {
        matches!(self.kind, Node::Reused(_)) && !thread::panicking()
    }
}

impl Drop for OwnNode {
    fn drop(&mut self) {
        let node = self.node.take().unwrap();
        if self.is_reusable() {
            node.wait_clean();
            node.delete_node_events();
            let mut groups = GROUPS.lock();
            let group = Group::find(&mut groups, &self.permit.values);
            group.idle.push((self.kind, node));
        } else {
            let path = object_path("Node", "", &node.node);
            drop(node);
            let turn = self.permit.turn.get().unwrap();
            // A second panic would abort the other tests too.
            let _ = turn.request("DELETE", &path, &json!({}));
        }
    }
}

fn wait_for_permit(kind: Node, values: Value) -> (Permit, Source) {
    let thread = thread::current().id();
    let mut groups = GROUPS.lock();
    let group = Group::find(&mut groups, &values);
    group.waiting.push((thread, kind));
    GROUPS_CHANGED.wait_while(&mut groups, |groups| {
        Group::find(groups, &values).next_test() != Some(thread)
    });
    let group = Group::find(&mut groups, &values);
    group.waiting.retain(|(waiting, _)| *waiting != thread);
    group.running += 1;
    GROUPS_CHANGED.notify_all();
    let turn = group.turn.clone();
    (Permit { values, turn }, group.take_node(kind))
}

fn start_cluster(values: &Value) -> Turn {
    let pools = POOLS.map(|gpus| simulator_values(&pool_name(gpus), gpus.into()));
    let first_node = simulator_values("default", "t4".into());
    let all = pools.into_iter().chain([values.clone()]);
    let mut turn = Turn::for_nodes(all.fold(first_node, manifest::with));
    turn.permit.holder = format!("all the tests on nodes of their own with the values {values}");
    turn
}

fn pool_name(gpus: &str) -> String {
    gpus.replace(':', "x").replace(',', "-")
}
