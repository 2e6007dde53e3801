//! This module owns the controller's Prometheus metrics. Only the leader reports on the cluster,
//! so that sums over all replicas are right.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tranche_api::units::Capacity;
use tranche_scheduling::{
    budget::{self, BudgetStatus},
    explain::Reason,
    model::{BudgetResource, Node, in_namespace},
    placement::release::Outcome,
    preemption::Victim,
    queue::UnmetDemand,
    state::ClusterState,
};

/// A label's name and its value.
type Label = [(&'static str, String); 1];

/// The figures that cannot be read from the cluster's state.
#[derive(Default)]
pub struct Metrics {
    repairs: Counter,
    preemptions: Counter,
    moves: Counter,
    reclaims: Counter,
    resizes: Counter,
    placements: Family<Label, Counter>,
    unmet: Mutex<BTreeMap<Reason, UnmetDemand>>,
}

impl Metrics {
    pub fn count_repair(&self) {
        self.repairs.inc();
    }

    pub fn count_victim(&self, victim: &Victim) {
        match victim.is_moved {
            true => self.moves.inc(),
            false if victim.idle_since.is_some() => self.reclaims.inc(),
            false => self.preemptions.inc(),
        };
    }

    pub fn count_resize(&self) {
        self.resizes.inc();
    }

    pub fn count_placement(&self, outcome: Outcome) {
        let value = match outcome {
            Outcome::Nominated => "advised",
            Outcome::NoFit => "no_fit",
            Outcome::NominationFailed => "nomination_failed",
        };
        self.placements
            .get_or_create(&label("outcome", value))
            .inc();
    }

    pub fn set_unmet(&self, unmet: BTreeMap<Reason, UnmetDemand>) {
        *self.unmet.lock() = unmet;
    }

    /// Returns OpenMetrics text. Only the leader passes `state`.
    pub fn render(&self, replica: &str, state: Option<&ClusterState>) -> String {
        let mut gauges = Gauges::default();
        gauges.set(LEADER, &label("replica", replica), state.is_some().into());
        if let Some(state) = state {
            for node in state.nodes().iter().filter(|node| !node.gpus.is_empty()) {
                gauges.add_node(node);
            }
            gauges.add_unmet(&self.unmet.lock());
            gauges.add_budgets(state);
        }

        let mut registry = Registry::with_prefix("tranche");
        for (metric, family) in gauges.families {
            registry.register(metric.name, metric.help, family);
        }
        registry.register(
            "repairs",
            "Surplus pods evicted from overbooked GPUs",
            self.repairs.clone(),
        );
        registry.register(
            "preemptions",
            "Pods evicted for a pod of higher priority",
            self.preemptions.clone(),
        );
        registry.register(
            "moves",
            "Pods moved to bring free GPU memory together",
            self.moves.clone(),
        );
        registry.register(
            "reclaims",
            "Idle pods evicted for a pod that waited",
            self.reclaims.clone(),
        );
        registry.register(
            "resizes",
            "Pods replaced to get their learned size",
            self.resizes.clone(),
        );
        if let Some(state) = state {
            registry.register(
                "namespace_label",
                "A label of a namespace that has claims",
                namespace_labels(state),
            );
        }
        registry.register(
            "placements",
            "Pods considered for advice",
            self.placements.clone(),
        );
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        text
    }
}

fn namespace_labels(state: &ClusterState) -> Family<[(&'static str, String); 3], Gauge> {
    let family: Family<_, Gauge> = Family::default();
    for (name, namespace) in state.namespaces() {
        if in_namespace(state.claims(), name.name()).next().is_some() {
            for (key, value) in &namespace.labels {
                family
                    .get_or_create(&[
                        ("namespace", name.name().into()),
                        ("key", key.clone()),
                        ("value", value.clone()),
                    ])
                    .set(1);
            }
        }
    }
    family
}

fn label(name: &'static str, value: &str) -> Label {
    [(name, value.into())]
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Metric {
    name: &'static str,
    help: &'static str,
}

const LEADER: Metric = Metric {
    name: "controller_leader",
    help: "Whether this replica leads",
};
const MEMORY_BOOKED: Metric = Metric {
    name: "node_memory_booked_bytes",
    help: "GPU memory that the scheduler has allocated",
};
const MEMORY_FREE: Metric = Metric {
    name: "node_memory_free_bytes",
    help: "GPU memory that is not allocated",
};
const SM_BOOKED: Metric = Metric {
    name: "node_sm_booked_percent",
    help: "SMs allocated, 100 for each GPU",
};
const SM_FREE: Metric = Metric {
    name: "node_sm_free_percent",
    help: "SMs not allocated, 100 for each GPU",
};
const OVERBOOKED: Metric = Metric {
    name: "node_overbooked_gpus",
    help: "GPUs with more allocated than they have",
};
const UNMET_PODS: Metric = Metric {
    name: "unmet_pods",
    help: "Pods that wait for a GPU",
};
const UNMET_MEMORY: Metric = Metric {
    name: "unmet_memory_bytes",
    help: "GPU memory that those pods wait for",
};
const BUDGET_LIMIT: Metric = Metric {
    name: "budget_limit_bytes",
    help: "A namespace's GPU memory budget",
};
const BUDGET_USED: Metric = Metric {
    name: "budget_used_bytes",
    help: "What its claims count for",
};
const SM_BUDGET_LIMIT: Metric = Metric {
    name: "budget_limit_sm_percent",
    help: "A namespace's budget of SMs, 100 for each GPU",
};
const SM_BUDGET_USED: Metric = Metric {
    name: "budget_used_sm_percent",
    help: "What its claims count for",
};
const GPU_BUDGET_LIMIT: Metric = Metric {
    name: "budget_limit_whole_gpus",
    help: "A namespace's budget of whole GPUs",
};
const GPU_BUDGET_USED: Metric = Metric {
    name: "budget_used_whole_gpus",
    help: "What its claims count for",
};
const BUDGET_OVERRUN: Metric = Metric {
    name: "budget_overrun",
    help: "Whether a namespace's claims hold more than its budget",
};

/// Gauges are built anew for each scrape, so that nodes and namespaces that have gone disappear.
#[derive(Default)]
struct Gauges {
    families: BTreeMap<Metric, Family<Label, Gauge>>,
}

impl Gauges {
    fn set(&mut self, metric: Metric, label: &Label, value: u64) {
        let family = self.families.entry(metric).or_default();
        family
            .get_or_create(label)
            .set(i64::try_from(value).unwrap_or(i64::MAX));
    }

    fn add_node(&mut self, node: &Node) {
        let mut allocated = Capacity::default();
        let mut free = Capacity::default();
        let mut overbooked = 0;
        for gpu in node.real_gpus() {
            let free_on_gpu = gpu.free(gpu.allocated).rounded();
            allocated = allocated + (gpu.model.total.rounded() - free_on_gpu);
            free = free + free_on_gpu;
            overbooked += u64::from(gpu.is_overbooked());
        }
        let label = label("node", &node.name);
        self.set(MEMORY_BOOKED, &label, allocated.memory.0);
        self.set(MEMORY_FREE, &label, free.memory.0);
        self.set(SM_BOOKED, &label, allocated.sm_percent);
        self.set(SM_FREE, &label, free.sm_percent);
        self.set(OVERBOOKED, &label, overbooked);
    }

    fn add_unmet(&mut self, unmet: &BTreeMap<Reason, UnmetDemand>) {
        for reason in Reason::ALL {
            let demand = unmet.get(&reason).copied().unwrap_or_default();
            let label = label("reason", reason.as_str());
            self.set(UNMET_PODS, &label, demand.pods);
            self.set(UNMET_MEMORY, &label, demand.memory.0);
        }
    }

    fn add_budgets(&mut self, state: &ClusterState) {
        let statuses = budget::statuses(state);
        for of_namespace in
            statuses.chunk_by(|left, right| left.quota.namespace() == right.quota.namespace())
        {
            let label = label("namespace", of_namespace[0].quota.namespace());
            let is_exceeded = of_namespace.iter().any(BudgetStatus::is_exceeded);
            self.set(BUDGET_OVERRUN, &label, is_exceeded.into());
            for status in of_namespace {
                let (limit, used) = match status.resource {
                    BudgetResource::Memory => (BUDGET_LIMIT, BUDGET_USED),
                    BudgetResource::SmPercent => (SM_BUDGET_LIMIT, SM_BUDGET_USED),
                    BudgetResource::WholeGpus => (GPU_BUDGET_LIMIT, GPU_BUDGET_USED),
                };
                self.set(limit, &label, status.limit);
                self.set(used, &label, status.used);
            }
        }
    }
}
