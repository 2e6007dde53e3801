//! The driver's Prometheus metrics. The gauges are made afresh for each scrape, so a claim's series
//! go when the claim goes.

use std::{collections::BTreeMap, sync::atomic::AtomicU64, time::Duration};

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
use tranche_api::{
    device::PublishedDevice,
    status::Usage,
    units::{Bytes, Capacity},
};

use super::node_state::NodeState;
use crate::{claims::ledger::PreparedClaim, inventory::Device, usage::ClaimFigures};

type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Copy)]
pub enum PrepareOutcome {
    Ok,
    NoRoom,
    Error,
}

impl PrepareOutcome {
    fn labels(self) -> [(&'static str, &'static str); 1] {
        let name = match self {
            Self::Ok => "ok",
            Self::NoRoom => "no_room",
            Self::Error => "error",
        };
        [("outcome", name)]
    }
}

/// All clones count into the same series.
#[derive(Clone)]
pub struct PrepareMetrics {
    calls: Family<[(&'static str, &'static str); 1], Counter>,
    duration: Histogram,
}

impl Default for PrepareMetrics {
    fn default() -> Self {
        let calls: Family<_, Counter> = Family::default();
        // Each series exists from the start, so that the first failure shows as an increase.
        for outcome in [
            PrepareOutcome::Ok,
            PrepareOutcome::NoRoom,
            PrepareOutcome::Error,
        ] {
            calls.get_or_create(&outcome.labels()).inc_by(0);
        }
        Self {
            calls,
            duration: Histogram::new(exponential_buckets(0.001, 2.0, 16)),
        }
    }
}

impl PrepareMetrics {
    pub fn record(&self, outcome: PrepareOutcome, duration: Duration) {
        self.calls.get_or_create(&outcome.labels()).inc();
        self.duration.observe(duration.as_secs_f64());
    }
}

struct GaugeFamily {
    help: &'static str,
    series: Family<Labels, Gauge>,
}

/// The series of one scrape.
#[derive(Default)]
struct Page {
    gauges: BTreeMap<String, GaugeFamily>,
    violations: Family<Labels, Counter>,
    refusals: Family<Labels, Counter>,
    active_seconds: Family<Labels, Counter<f64, AtomicU64>>,
}

fn with_labels<const N: usize>(labels: &Labels, more: [(&'static str, &str); N]) -> Labels {
    let more = more.map(|(name, value)| (name, value.to_owned()));
    labels.iter().cloned().chain(more).collect()
}

impl Page {
    /// A value of `None` is a figure that is not known, and its series is left out.
    fn set(
        &mut self,
        name: &str,
        help: &'static str,
        labels: &Labels,
        value: impl Into<Option<u64>>,
    ) {
        let Some(value) = value.into() else { return };
        let new = || GaugeFamily {
            help,
            series: Family::default(),
        };
        let family = self.gauges.entry(name.into()).or_insert_with(new);
        family
            .series
            .get_or_create(labels)
            .set(i64::try_from(value).unwrap_or(i64::MAX));
    }

    /// `prefix` is `gpu` or `claim`.
    fn add_amounts(&mut self, prefix: &str, labels: &Labels, booked: Capacity, used: Usage) {
        let used_memory = used.memory_bytes.map(|bytes| bytes.0);
        let used_sms = used.sm_percent.map(u64::from);
        for (name, help, value) in [
            (
                "memory_booked_bytes",
                "GPU memory booked",
                Some(booked.memory.0),
            ),
            (
                "memory_used_bytes",
                "GPU memory in use, by NVML",
                used_memory,
            ),
            ("sm_booked_percent", "SMs booked", Some(booked.sm_percent)),
            ("sm_used_percent", "SM utilisation, by NVML", used_sms),
        ] {
            self.set(&format!("{prefix}_{name}"), help, labels, value);
        }
    }

    fn add_node(&mut self, state: &NodeState) {
        let labels = vec![("node", state.node.clone())];
        let help = "Whether the kubelet has registered the driver";
        self.set(
            "driver_registered",
            help,
            &labels,
            u64::from(state.is_registered),
        );
        for problem in state.problems() {
            let labels = with_labels(&labels, [("reason", &problem.reason)]);
            self.set(
                "node_problem",
                "A reason why GPUs are missing or at risk",
                &labels,
                1,
            );
        }
        for pod in state
            .pods
            .iter()
            .filter(|pod| state.claims.iter().any(|claim| pod.uses(claim)))
        {
            let of_pod = with_labels(&labels, [("namespace", &pod.namespace), ("pod", &pod.name)]);
            self.set(
                "pod_info",
                "The workload of a pod that has a GPU",
                &with_labels(&of_pod, [("workload", &pod.workload)]),
                1,
            );
            for (key, value) in &pod.labels {
                self.set(
                    "pod_label",
                    "A label of such a pod",
                    &with_labels(&of_pod, [("key", key), ("value", value)]),
                    1,
                );
            }
        }
        for device in &state.inventory.devices {
            self.add_gpu(
                state,
                device,
                &with_labels(&labels, [("gpu", &device.published.name)]),
            );
        }
    }

    fn add_gpu(&mut self, state: &NodeState, device: &Device, labels: &Labels) {
        let gpu = &device.published;
        let info_labels = with_labels(
            labels,
            [
                ("uuid", &gpu.uuid),
                ("product", &gpu.product_name),
                ("sharing", gpu.sharing.as_str()),
                ("simulated", &gpu.simulated.to_string()),
            ],
        );
        self.set("gpu_info", "What the GPU is", &info_labels, 1);
        self.set(
            "gpu_size_milli",
            "Thousandths of a physical GPU",
            labels,
            size_milli(gpu),
        );
        let is_healthy = u64::from(gpu.fault.is_none());
        self.set(
            "gpu_healthy",
            "Whether the GPU has no fault",
            labels,
            is_healthy,
        );
        self.set(
            "gpu_cordoned",
            "Whether the GPU is cordoned",
            labels,
            u64::from(gpu.cordoned),
        );
        let capacity = if device.is_published() {
            gpu.capacity.memory
        } else {
            Bytes(0)
        };
        self.set(
            "gpu_memory_capacity_bytes",
            "GPU memory on offer",
            labels,
            capacity.0,
        );

        let mut tenants: u64 = 0;
        let mut booked = Capacity::default();
        for claim in &state.claims {
            let on_gpu = claim
                .booking()
                .filter(|prepared| prepared.device == gpu.name);
            if let Some(by_claim) = on_gpu.map(|prepared| prepared.booked).reduce(|a, b| a + b) {
                self.add_claim(state, claim, &gpu.name, by_claim, labels);
                tenants += 1;
                booked = booked + by_claim;
            }
        }
        self.set("gpu_tenants", "Claims prepared on the GPU", labels, tenants);

        let reading = state.watchdog_report.readings.devices.get(&gpu.name);
        let used = reading.map(|reading| reading.used).unwrap_or_default();
        self.add_amounts("gpu", labels, booked, used);
        let unclaimed = reading.and_then(|reading| reading.unclaimed_memory());
        let help = "GPU memory in use outside any claim";
        self.set(
            "gpu_memory_unclaimed_used_bytes",
            help,
            labels,
            unclaimed.map(|bytes| bytes.0),
        );
    }

    fn add_containers(&mut self, state: &NodeState, claim: &PreparedClaim, gpu_labels: &Labels) {
        for pod in state.users_of(claim) {
            let containers = pod.claims_by_container_name.iter();
            for (container, _) in containers.filter(|(_, claims)| claims.contains(&claim.name)) {
                let labels = with_labels(
                    gpu_labels,
                    [
                        ("namespace", &claim.namespace),
                        ("pod", &pod.name),
                        ("container", container),
                    ],
                );
                self.set("container_info", "A container that has the GPU", &labels, 1);
            }
        }
    }

    fn add_claim(
        &mut self,
        state: &NodeState,
        claim: &PreparedClaim,
        gpu: &str,
        booked: Capacity,
        gpu_labels: &Labels,
    ) {
        // A claim that several pods use is shown under the first, so that sums stay right.
        let pod = state.users_of(claim).map(|pod| pod.name.as_str()).min();
        let labels = with_labels(
            gpu_labels,
            [
                ("namespace", &claim.namespace),
                ("claim", &claim.name),
                ("pod", pod.unwrap_or_default()),
            ],
        );
        self.add_containers(state, claim, gpu_labels);
        let limit: Bytes = claim
            .booking()
            .filter(|each| each.device == gpu)
            .map(|each| each.memory_limit())
            .sum();
        self.set(
            "claim_memory_limit_bytes",
            "The most GPU memory that the claim can hold",
            &labels,
            limit.0,
        );
        let report = &state.watchdog_report;
        self.add_amounts(
            "claim",
            &labels,
            booked,
            report.readings.of(gpu, &claim.uid),
        );
        let violations = report.violations.get(&claim.uid).copied().unwrap_or(0);
        self.violations.get_or_create(&labels).inc_by(violations);
        self.add_figures(&labels, state.figures_of(&claim.uid, gpu));
    }

    fn add_figures(&mut self, labels: &Labels, figures: ClaimFigures) {
        if let Some(active) = figures.active {
            self.active_seconds
                .get_or_create(labels)
                .inc_by(active.as_secs_f64());
        }
        if let Some(refusals) = figures.refusals {
            self.refusals.get_or_create(labels).inc_by(refusals);
        }
        let charge = figures.charge;
        for (name, help, value) in [
            (
                "claim_idle_seconds",
                "Time since the claim was last active",
                figures.idle_for.map(|time| time.as_secs()),
            ),
            (
                "claim_memory_needed_bytes",
                "Its fading peak, or what a refused allocation needed",
                figures.needed.map(|bytes| bytes.0),
            ),
            (
                "claim_takes_fixed_part",
                "Its program sizes itself by the memory that it sees",
                figures.takes_fixed_part.then_some(1),
            ),
            (
                "claim_charged_bytes",
                "The part of the GPU that the claim pays for",
                charge.map(|charge| charge.charged.0),
            ),
            (
                "claim_wasted_bytes",
                "What it does not use of that",
                charge.and_then(|charge| Some(charge.wasted?.0)),
            ),
        ] {
            self.set(name, help, labels, value);
        }
    }
}

/// A MIG profile such as `3g.20gb` starts with its number of the GPU's compute slices.
fn size_milli(device: &PublishedDevice) -> u64 {
    let has_four = ["A30", "RTX PRO"]
        .iter()
        .any(|model| device.product_name.contains(model));
    let slices = device
        .profile
        .get(..1)
        .and_then(|digit| digit.parse::<u64>().ok());
    slices.map_or(1000, |slices| slices * 1000 / if has_four { 4 } else { 7 })
}

pub fn render(state: &NodeState, prepares: &PrepareMetrics) -> String {
    let mut page = Page::default();
    page.add_node(state);

    let mut registry = Registry::with_prefix("tranche");
    for (name, family) in page.gauges {
        registry.register(name, family.help, family.series);
    }
    registry.register(
        "claim_violations",
        "Times that a claim stayed over its memory",
        page.violations,
    );
    registry.register(
        "claim_allocations_refused",
        "Allocations that failed for lack of memory",
        page.refusals,
    );
    registry.register(
        "claim_active_seconds",
        "Time in which the claim had work on the GPU",
        page.active_seconds,
    );
    registry.register(
        "prepares",
        "Prepare calls for one claim",
        prepares.calls.clone(),
    );
    registry.register(
        "prepare_duration_seconds",
        "Time to prepare one claim",
        prepares.duration.clone(),
    );
    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = encode(&mut text, &registry);
    text
}
