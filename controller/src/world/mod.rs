//! The cluster as the controller and the plugin see it, kept up to date one object at a time.

mod advice;
mod claim;
mod device;
#[cfg(test)]
pub(crate) mod fixtures;
mod node;
mod objects;
mod pod;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fmt,
    sync::Arc,
    time::Instant,
};

pub use advice::Advice;
pub use claim::*;
pub use device::*;
pub use node::{Machine, Node};
pub use objects::Tracked;
pub use pod::*;
use tranche_api::{cluster::Cluster, config::Mode, event::InvolvedObject, units::Bytes};

use crate::eval::Selectors;

/// `namespace/name`, or `/name` for what has no namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Box<str>);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn of(object: &impl kube::Resource) -> Self {
        let meta = object.meta();
        Self::new(
            meta.namespace.as_deref().unwrap_or_default(),
            meta.name.as_deref().unwrap_or_default(),
        )
    }

    pub fn namespace(&self) -> &str {
        self.0
            .split_once('/')
            .map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }

    pub fn sibling(&self, name: &str) -> Self {
        Self::new(self.namespace(), name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

pub fn in_namespace<'a, T>(
    map: &'a BTreeMap<Key, T>,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a Key, &'a T)> {
    map.range(Key::new(namespace, "")..)
        .take_while(move |(key, _)| key.namespace() == namespace)
}

pub struct World {
    pub cluster: Cluster,
    pub classes: BTreeMap<String, Class>,
    pub claims: BTreeMap<Key, Claim>,
    pub templates: BTreeMap<Key, Template>,
    pub pods: BTreeMap<Key, Pod>,
    /// The pods that have [`Pod::waiting`].
    pub waiting: BTreeSet<Key>,
    /// By ResourceQuota.
    pub budgets: BTreeMap<Key, Bytes>,
    /// The UIDs of claims deleted lately from namespaces with a budget.
    pub deleted_claims: HashMap<Box<str>, Instant>,
    pub selectors: Selectors,
    /// Changes whenever anything here does.
    pub version: u64,
    nodes: Vec<Node>,
    node_index: HashMap<Arc<str>, usize>,
    advice: BTreeMap<Key, Advice>,
    slice_nodes: HashMap<Key, Arc<str>>,
    models: HashMap<u64, Arc<Model>>,
    demands: HashSet<Arc<Demand>>,
}

/// What is asked for, with the claim if it exists yet.
pub type OpenClaim<'a> = (&'a Arc<Demand>, Option<(Key, &'a Claim)>);

/// A pod's claims, as far as they can be known.
#[derive(Default)]
pub struct Wants<'a> {
    /// Those still to be allocated.
    pub open: Vec<OpenClaim<'a>>,
    /// The node that an allocated one ties the pod to.
    pub tied_to: Option<&'a str>,
    /// Claims and templates that do not exist.
    pub missing: Vec<&'a str>,
}

impl World {
    pub fn new(cluster: Cluster) -> Self {
        let (classes, claims, templates, pods, waiting, budgets, deleted_claims, selectors) =
            Default::default();
        let (nodes, node_index, advice, slice_nodes, models, demands) = Default::default();
        Self {
            cluster,
            classes,
            claims,
            templates,
            pods,
            waiting,
            budgets,
            deleted_claims,
            selectors,
            version: 0,
            nodes,
            node_index,
            advice,
            slice_nodes,
            models,
            demands,
        }
    }

    /// In no particular order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.node_index.get(name).map(|at| &self.nodes[*at])
    }

    pub fn gpu(&self, booking: &Booking) -> Option<&Gpu> {
        self.node(&booking.node)?
            .gpus
            .iter()
            .find(|gpu| gpu.card.name == *booking.device)
    }

    /// One device of each model that is published, placeholders aside.
    pub fn specimens(&self) -> Vec<&Gpu> {
        let mut found: Vec<&Gpu> = Vec::new();
        for gpu in self.nodes.iter().flat_map(Node::real_gpus) {
            if !found
                .iter()
                .any(|known| Arc::ptr_eq(&known.model, &gpu.model))
            {
                found.push(gpu);
            }
        }
        found
    }

    /// The mode of a class of ours. The chart's own classes count even before they are seen.
    pub fn mode_of(&self, class: &str) -> Option<Mode> {
        self.classes.get(class).map_or_else(
            || Class::builtin(class).map(|class| class.mode),
            |class| class.ours.then_some(class.mode),
        )
    }

    pub fn concerns_us(&self, demand: &Demand) -> bool {
        demand
            .alternatives()
            .any(|alternative| self.mode_of(&alternative.class).is_some())
    }

    pub fn wants<'a>(&'a self, key: &Key, pod: &'a Pod) -> Wants<'a> {
        let mut wants = Wants::default();
        for ClaimRef { claim, template } in &pod.claims {
            let made = claim
                .as_ref()
                .map(|name| key.sibling(name))
                .and_then(|key| self.claims.get(&key).map(|claim| (key, claim)));
            match (
                made,
                template
                    .as_ref()
                    .and_then(|name| self.templates.get(&key.sibling(name))),
            ) {
                (
                    Some((
                        _,
                        Claim {
                            bookings: Some(bookings),
                            ..
                        },
                    )),
                    _,
                ) => wants.tied_to = bookings.first().map(|b| &*b.node).or(wants.tied_to),
                (Some((key, claim)), _) => wants.open.push((&claim.demand, Some((key, claim)))),
                (None, Some(template)) => wants.open.push((&template.demand, None)),
                (None, None) => wants
                    .missing
                    .extend(template.as_deref().or(claim.as_deref())),
            }
        }
        wants
    }

    pub fn waiting_pods(&self) -> impl Iterator<Item = (&Key, &Pod, &Waiting)> {
        self.waiting.iter().filter_map(|key| {
            self.pods
                .get(key)
                .and_then(|pod| Some((key, pod, pod.waiting.as_deref()?)))
        })
    }

    pub fn subject(key: &Key, pod: &Pod) -> InvolvedObject {
        InvolvedObject::pod(key.namespace(), key.name(), &pod.uid)
    }

    fn change_node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let at = self.node_index.get(name).copied().unwrap_or_else(|| {
            let name: Arc<str> = name.into();
            self.nodes.push(Node {
                name: name.clone(),
                ..Node::default()
            });
            self.node_index.insert(name, self.nodes.len() - 1);
            self.nodes.len() - 1
        });
        self.version += 1;
        self.nodes[at].version = self.version;
        change(&mut self.nodes[at]);
        if self.nodes[at].is_empty() {
            self.node_index.remove(name);
            self.nodes.swap_remove(at);
            self.node_index
                .extend(self.nodes.get(at).map(|moved| (moved.name.clone(), at)));
        }
    }

    /// Equal demands share one allocation: a Deployment's thousand claims cost one.
    fn intern(&mut self, demand: Arc<Demand>) -> Arc<Demand> {
        if let Some(known) = self.demands.get(&demand) {
            return known.clone();
        }
        if self.demands.len() == self.demands.capacity() {
            self.demands.retain(|demand| Arc::strong_count(demand) > 1);
            self.demands.reserve(self.demands.len());
        }
        self.demands.insert(demand.clone());
        demand
    }
}
