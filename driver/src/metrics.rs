//! Prometheus metrics. Gauges are made afresh for each scrape, so a series goes when its claim
//! goes.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tranche_api::{status::Usage, units::Capacity};

use crate::{
    ledger::{Access, Entry},
    paths::ClaimUid,
    prepare::Driver,
    watchdog::Pods,
};

type Labels = Vec<(&'static str, String)>;

pub struct Counters {
    prepares: Family<[(&'static str, &'static str); 1], Counter>,
    latency: Histogram,
    violations: Mutex<BTreeMap<ClaimUid, u64>>,
}

impl Default for Counters {
    fn default() -> Self {
        let counters = Self {
            prepares: Family::default(),
            latency: Histogram::new(exponential_buckets(0.001, 2.0, 16)),
            violations: Mutex::default(),
        };
        // Present from the start, so that the first failure shows as an increase.
        for outcome in ["ok", "no_room", "error"] {
            counters
                .prepares
                .get_or_create(&[("outcome", outcome)])
                .inc_by(0);
        }
        counters
    }
}

impl Counters {
    pub fn prepared(&self, outcome: &'static str, took: Duration) {
        self.prepares.get_or_create(&[("outcome", outcome)]).inc();
        self.latency.observe(took.as_secs_f64());
    }

    pub fn violated(&self, claim: &ClaimUid) {
        *self.violations.lock().entry(claim.clone()).or_default() += 1;
    }

    pub fn retain(&self, entries: &[Arc<Entry>]) {
        self.violations
            .lock()
            .retain(|claim, _| entries.iter().any(|entry| entry.uid == *claim));
    }
}

#[derive(Default)]
struct Gauges(BTreeMap<(String, &'static str), Family<Labels, Gauge>>);

impl Gauges {
    fn set(
        &mut self,
        name: impl Into<String>,
        help: &'static str,
        labels: &Labels,
        value: Option<u64>,
    ) {
        if let Some(value) = value {
            self.0
                .entry((name.into(), help))
                .or_default()
                .get_or_create(labels)
                .set(i64::try_from(value).unwrap_or(i64::MAX));
        }
    }

    fn amounts(&mut self, of: &str, labels: &Labels, booked: Capacity, used: Usage) {
        self.set(
            format!("{of}_memory_booked_bytes"),
            "GPU memory booked",
            labels,
            Some(booked.memory.0),
        );
        self.set(
            format!("{of}_memory_used_bytes"),
            "GPU memory in use, by NVML",
            labels,
            used.memory_bytes.map(|bytes| bytes.0),
        );
        self.set(
            format!("{of}_sm_booked_percent"),
            "SMs booked",
            labels,
            Some(booked.sm_percent),
        );
        self.set(
            format!("{of}_sm_used_percent"),
            "SM utilisation, by NVML",
            labels,
            used.sm_percent.map(Into::into),
        );
    }
}

pub fn render(driver: &Driver, pods: &Pods) -> String {
    let (inventory, readings, entries) = (
        driver.inventory_now(),
        driver.readings.lock().clone(),
        driver.setup.ledger.entries(),
    );
    let (mut gauges, violations) = (Gauges::default(), Family::<Labels, Counter>::default());
    let node = vec![("node", driver.node.clone())];
    gauges.set(
        "driver_registered",
        "Whether the kubelet has registered the driver",
        &node,
        Some(driver.registered.load(Ordering::Relaxed).into()),
    );
    for problem in driver.problems() {
        gauges.set(
            "node_problem",
            "A reason why GPUs are missing or at risk",
            &[&node[..], &[("reason", problem.reason)]].concat(),
            Some(1),
        );
    }
    for offer in inventory.devices.iter().map(|device| &device.offer) {
        let gpu = [&node[..], &[("gpu", offer.name.clone())]].concat();
        let about = [
            ("uuid", offer.uuid.clone()),
            ("product", offer.product_name.clone()),
            ("sharing", offer.sharing.as_str().into()),
            ("simulated", offer.simulated.to_string()),
        ];
        let reading = readings.devices.get(&offer.name);
        let mut booked = Vec::new();
        for entry in &entries {
            let mut grants = entry
                .grants
                .iter()
                .filter(|grant| grant.device == offer.name && grant.access != Access::Admin)
                .peekable();
            if grants.peek().is_none() {
                continue;
            }
            let own: Capacity = grants.map(|grant| grant.booked).sum();
            let pod = pods
                .users_of(entry)
                .iter()
                .map(|pod| pod.name.clone())
                .min()
                .unwrap_or_default();
            let claim = [
                &gpu[..],
                &[
                    ("namespace", entry.namespace.clone()),
                    ("claim", entry.name.clone()),
                    ("pod", pod),
                ],
            ]
            .concat();
            gauges.amounts("claim", &claim, own, readings.of(&offer.name, &entry.uid));
            violations.get_or_create(&claim).inc_by(
                driver
                    .counters
                    .violations
                    .lock()
                    .get(&entry.uid)
                    .copied()
                    .unwrap_or(0),
            );
            booked.push(own);
        }
        gauges.set(
            "gpu_info",
            "What the GPU is",
            &[&gpu[..], &about].concat(),
            Some(1),
        );
        gauges.set(
            "gpu_healthy",
            "Whether the GPU is in service",
            &gpu,
            Some(offer.fault.is_none().into()),
        );
        gauges.set(
            "gpu_memory_capacity_bytes",
            "GPU memory on offer",
            &gpu,
            Some(offer.capacity.memory.0),
        );
        gauges.set(
            "gpu_memory_unclaimed_used_bytes",
            "GPU memory in use outside any claim",
            &gpu,
            reading.map(|r| r.unattributed.0),
        );
        gauges.set(
            "gpu_tenants",
            "Claims prepared on the GPU",
            &gpu,
            Some(booked.len() as u64),
        );
        gauges.amounts(
            "gpu",
            &gpu,
            booked.into_iter().sum(),
            reading.map(|reading| reading.used).unwrap_or_default(),
        );
    }
    let mut registry = Registry::with_prefix("tranche");
    gauges
        .0
        .into_iter()
        .for_each(|((name, help), family)| registry.register(name, help, family));
    registry.register(
        "claim_violations",
        "Times that a claim stayed over its memory",
        violations,
    );
    registry.register(
        "prepares",
        "Prepare calls for one claim",
        driver.counters.prepares.clone(),
    );
    registry.register(
        "prepare_duration_seconds",
        "Time to prepare one claim",
        driver.counters.latency.clone(),
    );
    let mut text = String::new();
    encode(&mut text, &registry).map_or_else(|_| String::new(), |()| text)
}
