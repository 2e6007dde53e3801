//! A node with its devices and what is taken of both.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1 as core;

use super::{Gpu, Reach, Resources, Taint, Use, barring};

/// What the Node object says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
}

impl Machine {
    pub fn read(node: &core::Node) -> Self {
        let taint = |t: &core::Taint| Taint {
            key: t.key.clone(),
            value: t.value.clone().unwrap_or_default(),
            effect: t.effect.clone(),
        };
        let spec = node.spec.clone().unwrap_or_default();
        let cordon = Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            value: String::new(),
            effect: "NoSchedule".into(),
        };
        Self {
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints: spec
                .taints
                .iter()
                .flatten()
                .map(taint)
                .chain((spec.unschedulable == Some(true)).then_some(cordon))
                .collect(),
            allocatable: Resources::read(
                node.status
                    .as_ref()
                    .and_then(|status| status.allocatable.as_ref()),
            ),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Slice {
    pub generation: i64,
    pub pool_size: i64,
    pub gpus: Vec<Gpu>,
    pub withdrawn: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: Arc<str>,
    pub machine: Option<Machine>,
    /// The devices of the pool's newest generation, in the order that the scheduler tries them.
    pub gpus: Vec<Gpu>,
    /// How many placeholders these start with. They are alike, so a pass over the cluster need not
    /// read each.
    pub(super) leading_placeholders: usize,
    /// Whether all slices of that generation are there.
    pub complete: bool,
    /// The devices left out for their health, as the driver lists them.
    pub withdrawn: Option<String>,
    pub requested: Resources,
    /// What pods were advised to take here and are not yet bound with.
    pub advised: Resources,
    /// Changes whenever anything here does.
    pub version: u64,
    pub(super) slices: BTreeMap<String, Slice>,
    /// By device, booked and advised. It outlives the slices, which the kubelet wipes at each
    /// start.
    pub(super) uses: BTreeMap<Box<str>, (Use, Use)>,
}

impl Node {
    pub(super) fn list_devices(&mut self) {
        let newest = self.slices.values().map(|slice| slice.generation).max();
        let current: Vec<&Slice> = self
            .slices
            .values()
            .filter(|slice| Some(slice.generation) == newest)
            .collect();
        self.complete = current
            .iter()
            .all(|slice| slice.pool_size == current.len() as i64);
        self.withdrawn = current.iter().find_map(|slice| slice.withdrawn.clone());
        self.gpus = current
            .iter()
            .flat_map(|slice| slice.gpus.clone())
            .collect();
        self.leading_placeholders = self.gpus.iter().take_while(|gpu| gpu.placeholder).count();
        for gpu in &mut self.gpus {
            let (booked, advised) = self
                .uses
                .get(gpu.card.name.as_str())
                .copied()
                .unwrap_or_default();
            (gpu.booked, gpu.expected) = (booked, booked + advised);
        }
    }

    pub(super) fn change_use(&mut self, device: &str, change: impl FnOnce(&mut (Use, Use))) {
        let uses = self.uses.entry(device.into()).or_default();
        change(uses);
        let (booked, advised) = *uses;
        if *uses == Default::default() {
            self.uses.remove(device);
        }
        if let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.card.name == device) {
            (gpu.booked, gpu.expected) = (booked, booked + advised);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.machine.is_none()
            && self.slices.is_empty()
            && self.uses.is_empty()
            && (self.requested + self.advised).pods == 0
    }

    /// Whether a share is booked on a device that is not known to be time-sliced.
    pub fn may_use_mps(&self) -> bool {
        let timesliced = |name: &str| {
            self.gpus
                .iter()
                .any(|gpu| gpu.card.name == name && gpu.model.text("sharing") == "timeslice")
        };
        self.uses
            .iter()
            .any(|(name, (booked, _))| booked.amounts != Default::default() && !timesliced(name))
    }

    pub fn real_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus
            .iter()
            .skip(self.leading_placeholders)
            .filter(|gpu| !gpu.placeholder)
    }

    /// Whether nothing is booked on its GPUs, or advised to be.
    pub fn is_idle(&self) -> bool {
        self.uses.is_empty()
    }

    /// What is left of the host's resources, after advice.
    pub fn room(&self) -> Resources {
        self.machine
            .as_ref()
            .map_or(Resources::default(), |machine| {
                machine.allocatable - self.requested - self.advised
            })
    }

    pub fn is_within(&self, reach: &Reach) -> bool {
        let Some(machine) = &self.machine else {
            return false;
        };
        let term = |term: &core::NodeSelectorTerm| {
            let labels = term
                .match_expressions
                .iter()
                .flatten()
                .map(|rule| holds(rule, machine.labels.get(&rule.key).map(String::as_str)));
            let mut rules = labels
                .chain(
                    term.match_fields
                        .iter()
                        .flatten()
                        .map(|rule| holds(rule, Some(&self.name))),
                )
                .peekable();
            rules.peek().is_some() && rules.all(|holds| holds)
        };
        barring(&machine.taints, &reach.tolerations).is_none()
            && reach
                .labels
                .iter()
                .all(|(key, value)| machine.labels.get(key) == Some(value))
            && (reach.terms.is_empty() || reach.terms.iter().any(term))
    }
}

fn holds(rule: &core::NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let order = || {
        Some(
            value?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match rule.operator.as_str() {
        "In" => listed,
        "NotIn" => !listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}
