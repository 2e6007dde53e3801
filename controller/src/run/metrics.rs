//! The controller's metrics. Only the leader reports on the cluster, so that sums over replicas are
//! right.

use std::collections::BTreeMap;

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tranche_api::units::Bytes;

use super::Controller;
use crate::{
    budget,
    explain::{Explanation, Reason},
};

/// Pods and their GPU memory, by why they wait.
#[derive(Default)]
pub struct Unmet(BTreeMap<Reason, (u64, Bytes)>);

impl Unmet {
    pub fn add(&mut self, explanation: &Explanation) {
        let (pods, memory) = self.0.entry(explanation.reason).or_default();
        (*pods, *memory) = (*pods + 1, *memory + explanation.memory);
    }
}

#[derive(Default)]
pub struct Counters {
    pub repairs: Counter,
    placements: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Counters {
    pub fn advised(&self, with_node: bool) {
        self.placements
            .get_or_create(&[("outcome", if with_node { "advised" } else { "no_fit" })])
            .inc();
    }
}

type Labels = Vec<(&'static str, String)>;

pub fn render(controller: &Controller) -> String {
    let mut gauges: BTreeMap<(&str, &str), Family<Labels, Gauge>> = BTreeMap::new();
    let mut set = |name, help, labels: &Labels, value: u64| {
        gauges
            .entry((name, help))
            .or_default()
            .get_or_create(labels)
            .set(i64::try_from(value).unwrap_or(i64::MAX));
    };
    set(
        "controller_leader",
        "Whether this replica leads",
        &vec![("replica", controller.options.identity.clone())],
        controller.is_leading().into(),
    );
    if controller.is_leading() {
        let (world, unmet) = (controller.world.read(), controller.unmet.lock());
        for node in world.nodes().iter().filter(|node| !node.gpus.is_empty()) {
            let (mut booked, mut free, mut overbooked) = (
                tranche_api::units::Capacity::default(),
                tranche_api::units::Capacity::default(),
                0,
            );
            for gpu in node.real_gpus() {
                let left = gpu.free(gpu.booked).rounded();
                (booked, free) = (booked + (gpu.model.total.rounded() - left), free + left);
                overbooked += u64::from(gpu.is_overbooked());
            }
            let labels = vec![("node", node.name.to_string())];
            set(
                "node_memory_booked_bytes",
                "GPU memory that the scheduler has allocated",
                &labels,
                booked.memory.0,
            );
            set(
                "node_memory_free_bytes",
                "GPU memory that is not allocated",
                &labels,
                free.memory.0,
            );
            set(
                "node_sm_booked_percent",
                "SMs allocated, 100 for each GPU",
                &labels,
                booked.sm_percent,
            );
            set(
                "node_sm_free_percent",
                "SMs not allocated, 100 for each GPU",
                &labels,
                free.sm_percent,
            );
            set(
                "node_overbooked_gpus",
                "GPUs with more allocated than they have",
                &labels,
                overbooked,
            );
        }
        for reason in Reason::ALL {
            let ((pods, memory), labels) = (
                unmet.0.get(&reason).copied().unwrap_or_default(),
                vec![("reason", reason.as_str().into())],
            );
            set("unmet_pods", "Pods that wait for a GPU", &labels, pods);
            set(
                "unmet_memory_bytes",
                "GPU memory that those pods wait for",
                &labels,
                memory.0,
            );
        }
        for namespace in world.budgets.keys().map(|key| key.namespace()) {
            let labels = vec![("namespace", namespace.into())];
            set(
                "budget_limit_bytes",
                "A namespace's GPU memory budget",
                &labels,
                budget::limit(&world, namespace).map_or(0, |(_, limit)| limit.0),
            );
            set(
                "budget_used_bytes",
                "What its claims count for",
                &labels,
                budget::used(&world, namespace).0,
            );
        }
    }
    let mut registry = Registry::with_prefix("tranche");
    gauges
        .into_iter()
        .for_each(|((name, help), family)| registry.register(name, help, family));
    registry.register(
        "repairs",
        "Surplus pods evicted from overbooked GPUs",
        controller.counters.repairs.clone(),
    );
    registry.register(
        "placements",
        "Pods considered for advice",
        controller.counters.placements.clone(),
    );
    let mut text = String::new();
    encode(&mut text, &registry).map_or_else(|_| String::new(), |()| text)
}
