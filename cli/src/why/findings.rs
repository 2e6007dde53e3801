//! This file says what has happened to a pod on its GPU, and how its size came about. It does no I/O.

use jiff::Timestamp;
use k8s_openapi::api::{core::v1 as core, resource::v1::ResourceClaim};
use tranche_api::{
    names::{GPU_MEMORY, GPU_SM_PERCENT},
    refusals,
    service::OutOfService,
    text::{plural, short_duration},
    usage::{ACTIVE_FROM_PERCENT, DeviceReport},
};
use tranche_scheduling::{
    model::{AllocatedDevice, IDLE_AFTER_ANNOTATION, LearnedSize, ObjectKey, Pod},
    state::ClusterState,
};

use super::report::Cause;
use crate::{claim_status::Limits, snapshot::Snapshot, warnings::Warnings};

pub const LOST: &str = "GpuLost";
pub const UNHEALTHY: &str = "GpuUnhealthy";
/// From this utilization on, tenants that are active wait for each other.
const CROWDED_FROM_PERCENT: u32 = 80;

/// The reasons of the Events that are repeated, each with the next step.
const EVENTS: [(&str, &str); 5] = [
    (
        "GpuBurstEnded",
        "raise its request to what it must be sure of; memory above that is only lent",
    ),
    (
        "GpuMemoryExceeded",
        "ask for more GPU memory and recreate the pod, or use less",
    ),
    (
        "MpsRestarted",
        "restart the pod, unless its program has opened the GPU anew since then",
    ),
    (
        "GpuResizeBlocked",
        "make room for it, or delete the pod to have it replaced anyway",
    ),
    (
        "GpuSizeLimited",
        "raise what limits it, or have the program use less",
    ),
];

/// One claim of the pod on one device.
struct Holding<'a> {
    claim: &'a ObjectKey,
    object: &'a ResourceClaim,
    device: &'a AllocatedDevice,
    report: DeviceReport,
}

/// Once a pod has ended, its claims no longer tell of these.
const EVENTS_OF_ENDED_PODS: [(&str, &str); 2] = [
    (LOST, "run it again, to get another GPU"),
    (
        refusals::REASON,
        "run it again with more GPU memory, or use less",
    ),
];

/// What needs the user's attention, the gravest first.
pub fn troubles(snapshot: &Snapshot, object: &core::Pod, warnings: &Warnings) -> Vec<Cause> {
    let key = &ObjectKey::of(object);
    let repeat = |(reason, next_step): &(&str, &str)| {
        let message = warnings.latest(object.metadata.uid.as_deref()?, reason)?;
        Some(Cause::new(*reason, message).with_remedy(*next_step))
    };
    let Some(pod) = snapshot.state.pods().get(key) else {
        return EVENTS_OF_ENDED_PODS
            .iter()
            .chain(&EVENTS)
            .filter_map(repeat)
            .collect();
    };
    let holdings = holdings(snapshot, key, pod);
    let faults = holdings
        .iter()
        .filter_map(|holding| holding.fault(&snapshot.state, warnings.latest(&pod.uid, LOST)));
    faults
        .chain(holdings.iter().filter_map(Holding::refusals))
        .chain(EVENTS.iter().filter_map(repeat))
        .chain(holdings.iter().filter_map(Holding::crowding))
        .collect()
}

/// What the user has asked for with an annotation.
pub fn remarks(state: &ClusterState, key: &ObjectKey, now: Timestamp) -> Vec<Cause> {
    let Some(pod) = state.pods().get(key) else {
        return Vec::new();
    };
    idleness(state, key, pod, now)
        .into_iter()
        .chain(sizes(state, key, pod))
        .collect()
}

fn holdings<'a>(snapshot: &'a Snapshot, key: &ObjectKey, pod: &Pod) -> Vec<Holding<'a>> {
    let mut holdings = Vec::new();
    for name in pod.claims.iter().filter_map(|each| each.claim.as_deref()) {
        let is_it = |object: &&ResourceClaim| {
            object.metadata.name.as_deref() == Some(name)
                && object.metadata.namespace.as_deref() == Some(key.namespace())
        };
        let stored = snapshot.state.claims().get_key_value(&key.sibling(name));
        if let Some(((claim, stored), object)) = stored.zip(snapshot.claims.iter().find(is_it)) {
            holdings.extend(stored.allocated_devices().iter().map(|device| Holding {
                claim,
                object,
                device,
                report: DeviceReport::read(object, &device.device).unwrap_or_default(),
            }));
        }
    }
    holdings
}

impl Holding<'_> {
    fn gpu(&self) -> String {
        format!("{}/{}", self.device.node, self.device.device)
    }

    /// `told` is the controller's Event, which knows whether the pod will be evicted.
    fn fault(&self, state: &ClusterState, told: Option<&str>) -> Option<Cause> {
        let mut of_node = state
            .node(&self.device.node)
            .into_iter()
            .flat_map(|node| node.out_of_service());
        let published = of_node
            .find(|(name, _)| **name == *self.device.device)
            .and_then(|(_, why)| why.fault);
        let fault = published.or(self.report.gpu.fault.as_deref())?;
        let cause = match OutOfService::new(Some(fault), false)?.is_lost() {
            true => Cause::new(
                LOST,
                told.map_or_else(
                    || format!("its GPU {} no longer answers", self.gpu()),
                    Into::into,
                ),
            ),
            false => Cause::new(
                UNHEALTHY,
                format!("its GPU {} has the fault {fault}", self.gpu()),
            ),
        };
        Some(cause.with_remedy(
            "recreate the pod to get another GPU; an administrator can run kubectl tranche doctor",
        ))
    }

    fn refusals(&self) -> Option<Cause> {
        let refused = self.report.usage.refused?;
        let request = self.device.used.amounts.memory();
        let limits = Limits::of(self.object, &self.device.device);
        let share = refusals::Share {
            claim: self.claim.name(),
            device: &self.device.device,
            request,
            limit: limits.and_then(|limits| limits.memory).unwrap_or(request),
            gpu_memory: self.report.gpu.capacity.memory,
        };
        let count = plural(refused.count.try_into().unwrap_or(usize::MAX), "allocation");
        let message = format!("{}; {count} failed in all", share.facts(refused));
        let way_out = share.way_out(refused);
        let next_step = match refused.needed() > request {
            true => format!("ask for more GPU memory and recreate the pod, or use less; {way_out}"),
            false => format!("ask an administrator to run kubectl tranche doctor; {way_out}"),
        };
        Some(Cause::new(refusals::REASON, message).with_remedy(next_step))
    }

    fn crowding(&self) -> Option<Cause> {
        let DeviceReport { usage, gpu } = &self.report;
        let busy = gpu
            .busy_percent
            .filter(|busy| *busy >= CROWDED_FROM_PERCENT)?;
        let is_active = usage.idle_since.is_none()
            && usage
                .active_percent
                .is_none_or(|own| own >= ACTIVE_FROM_PERCENT);
        let others =
            Some(gpu.active_tenants.saturating_sub(1)).filter(|others| is_active && *others > 0)?;
        let message = format!(
            "its GPU {} is busy for {busy}% of the time, with {} at work beside it",
            self.gpu(),
            plural(others, "other tenant")
        );
        let next_step = format!(
            "book SMs with {GPU_SM_PERCENT}, or recreate the pod with the annotation tranche.dev/gpu-placement: spread"
        );
        Some(Cause::new("GpuCrowded", message).with_remedy(next_step))
    }
}

fn idleness(state: &ClusterState, key: &ObjectKey, pod: &Pod, now: Timestamp) -> Option<Cause> {
    let idleness = state.idleness(key, pod)?;
    let when = if idleness.is_over(now) {
        "now"
    } else {
        "after that"
    };
    let message = format!(
        "it has been idle for {}, and its {IDLE_AFTER_ANNOTATION} is {}; it can be evicted {when} for a pod that waits",
        short_duration(idleness.idle_for(now)),
        short_duration(idleness.after)
    );
    Some(Cause::new("GpuIdle", message).with_remedy("give the GPU any work to keep it"))
}

fn sizes(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> Vec<Cause> {
    let Some(autosized) = &pod.autosized else {
        return Vec::new();
    };
    let learned = state
        .learned_sizes()
        .get(&LearnedSize::key(key.namespace(), &autosized.workload));
    let causes = autosized.containers.iter().map(|container| {
        let size = &container.size;
        let message = format!(
            "container {} has {GPU_MEMORY}: {} where {} is written, because {}",
            container.name, size.given_bytes, size.written_bytes, size.reason
        );
        let cause = Cause::new("GpuAutosized", message);
        let next = learned.and_then(|learned| learned.of(&container.name, size.written_bytes));
        match next.filter(|next| next.reason != size.reason) {
            Some(next) => cause.and(&format!(
                "a new pod would get {}, because {}",
                next.size_bytes, next.reason
            )),
            None => cause,
        }
    });
    causes.collect()
}
