//! The loop that takes each of the watchdog's samples, and keeps every claim's figures.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Client;
use tokio::sync::watch;
use tranche_api::{
    device::PublishedDevice,
    event::EventSpec,
    refusals,
    service::OutOfService,
    sizing::{Need, takes_fixed_part},
    units::{Bytes, Capacity},
    usage::{ACTIVE_FROM_PERCENT, DeviceReport, GpuSummary, Refused, TenantUsage},
};

use tranche_shim::format::LARGEST_NEED;

use super::{
    activity::{Activity, Mean, judge},
    charge::{Charge, Tenancy},
    pacing::{Published, Urgency},
    signs,
};
use crate::{
    claims::ledger::{LedgerSnapshot, PreparedClaim, PreparedDevice},
    enforce::{
        shim::{self, ActivityReading, Shim},
        watchdog::{DeviceReading, Pod, Pods, WatchdogReport},
    },
    events,
    host::paths::ClaimUid,
    inventory::InventoryWatch,
};

/// A shorter rest is not worth a write to the API server.
const MIN_REPORTED_IDLE: Duration = Duration::from_secs(5);
const MIN_EVENT_INTERVAL: Duration = Duration::from_secs(60);
/// One new tenant changes what is booked for all the others.
const MAX_ORDINARY_WRITES: usize = 5;
/// Without samples, as while NVML hangs, every claim becomes unknown after this long.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(10);

/// A claim's UID, and a device's name.
pub type ClaimOnDevice = (ClaimUid, String);
pub type Figures = BTreeMap<ClaimOnDevice, ClaimFigures>;
/// What the claims' status is to say.
pub type Reports = BTreeMap<ClaimOnDevice, DeviceReport>;

/// Each is `None` if it is not known.
#[derive(Clone, Copy, Default)]
pub struct ClaimFigures {
    pub active: Option<Duration>,
    pub active_percent: Option<u32>,
    pub idle_for: Option<Duration>,
    pub refusals: Option<u64>,
    /// Its fading peak, or what a refused allocation needed.
    pub needed: Option<Bytes>,
    pub takes_fixed_part: bool,
    pub charge: Option<Charge>,
}

pub struct UsageTracker {
    pub client: Client,
    pub shim: Arc<Shim>,
    pub ledger: LedgerSnapshot,
    pub pods: Pods,
    pub inventory: InventoryWatch,
    pub figures: watch::Sender<Arc<Figures>>,
    pub reports: watch::Sender<Arc<Reports>>,
}

/// What is remembered of one claim on one device.
#[derive(Default)]
struct ClaimHistory {
    shim_reports: Option<shim::Reports>,
    activity: Activity,
    need: Need,
    last_event: Option<Instant>,
    published: Option<Published>,
}

#[derive(Default)]
struct GpuHistory {
    claims: BTreeMap<ClaimUid, ClaimHistory>,
    busy: Mean,
}

/// One claim on one device, in one sample.
struct Tenant<'a> {
    claim: &'a PreparedClaim,
    shares: Vec<&'a PreparedDevice>,
    pods: Vec<&'a Arc<Pod>>,
    /// For each share whose shim reports.
    files: Vec<(shim::ShareFiles, ActivityReading)>,
    sees_work: bool,
}

#[derive(Clone, Copy)]
struct Moment {
    instant: Instant,
    timestamp: Timestamp,
    /// Since the sample before.
    elapsed: Duration,
}

impl Tenant<'_> {
    fn booked(&self) -> Capacity {
        self.shares
            .iter()
            .fold(Capacity::default(), |sum, share| sum + share.booked)
    }

    fn memory_limit(&self) -> Bytes {
        self.shares.iter().map(|share| share.memory_limit()).sum()
    }

    fn readings(&self) -> impl Iterator<Item = &ActivityReading> {
        self.files.iter().map(|(_, reading)| reading)
    }

    /// Returns `None` if its shim would not tell of any.
    fn refused(&self) -> Option<Refused> {
        let all = || self.readings().map(|reading| reading.refused);
        Some(Refused {
            count: all().fold(0, |sum, each| each.count.saturating_add(sum)),
            ..all().max_by_key(|each| each.needed())?
        })
    }
}

impl UsageTracker {
    pub async fn run(self, mut samples: watch::Receiver<Arc<WatchdogReport>>) {
        let mut history: BTreeMap<String, GpuHistory> = BTreeMap::new();
        let mut last = Instant::now();
        loop {
            let sample = match tokio::time::timeout(SAMPLE_TIMEOUT, samples.changed()).await {
                Ok(Ok(())) => samples.borrow_and_update().clone(),
                Ok(Err(_)) => return,
                Err(_) => Arc::default(),
            };
            let instant = Instant::now();
            let now = Moment {
                instant,
                timestamp: Timestamp::now(),
                elapsed: instant - last,
            };
            last = instant;
            self.step(&sample, &mut history, now);
        }
    }

    fn step(
        &self,
        sample: &WatchdogReport,
        history: &mut BTreeMap<String, GpuHistory>,
        now: Moment,
    ) {
        let claims = self.ledger.claims().unwrap_or_default();
        let pods = self.pods.listed().unwrap_or_default();
        let inventory = self.inventory.current();
        let mut earlier = std::mem::take(history);
        let mut figures = Figures::new();
        let mut current = Reports::new();
        for gpu in inventory.devices.iter().map(|device| &device.published) {
            let mut own = earlier.remove(&gpu.name).unwrap_or_default();
            let tenants = self.read_tenants(&gpu.name, &claims, &pods, &mut own);
            let reading = sample.readings.devices.get(&gpu.name);
            judge_activity(&gpu.name, &tenants, reading, &mut own, now);
            let summary = summarise(gpu, &tenants, reading, &mut own, now);
            for tenant in &tenants {
                let uid = &tenant.claim.uid;
                let claim = own.claims.entry(uid.clone()).or_default();
                let used = sample.readings.of(&gpu.name, uid).memory_bytes;
                let (of_claim, usage) = claim.observe(tenant, gpu, used, now);
                self.tell_of_refusals(tenant, gpu, claim, now.instant);
                let key = (uid.clone(), gpu.name.clone());
                figures.insert(key.clone(), of_claim);
                current.insert(
                    key,
                    DeviceReport {
                        usage,
                        gpu: summary.clone(),
                    },
                );
            }
            history.insert(gpu.name.clone(), own);
        }
        self.figures.send_replace(Arc::new(figures));
        let reports = publish(current, history, now.instant);
        if **self.reports.borrow() != reports {
            self.reports.send_replace(Arc::new(reports));
        }
    }

    fn read_tenants<'a>(
        &self,
        device: &str,
        claims: &'a [Arc<PreparedClaim>],
        pods: &'a [Arc<Pod>],
        history: &mut GpuHistory,
    ) -> Vec<Tenant<'a>> {
        let mut earlier = std::mem::take(&mut history.claims);
        let mut tenants = Vec::new();
        for claim in claims {
            let shares: Vec<_> = claim
                .booking()
                .filter(|each| each.device == device)
                .collect();
            if shares.is_empty() {
                continue;
            }
            let mut own = earlier.remove(&claim.uid).unwrap_or_default();
            if own.shim_reports.is_none() && shares[0].is_share() {
                own.shim_reports = self.shim.reports(&claim.uid);
            }
            let mut files = Vec::new();
            if own.shim_reports.unwrap_or_default() != shim::Reports::Nothing {
                for share in self.shim.share_files(claim, device) {
                    // This fails if the claim has just gone, or its tenant has damaged the file.
                    let reading = share.read_activity().ok();
                    files.extend(reading.map(|reading| (share, reading)));
                }
            }
            tenants.push(Tenant {
                claim,
                shares,
                pods: pods.iter().filter(|pod| pod.uses(claim)).collect(),
                files,
                sees_work: own.shim_reports == Some(shim::Reports::MemoryAndWork),
            });
            history.claims.insert(claim.uid.clone(), own);
        }
        tenants
    }

    fn tell_of_refusals(
        &self,
        tenant: &Tenant,
        gpu: &PublishedDevice,
        history: &mut ClaimHistory,
        now: Instant,
    ) {
        let is_due = history
            .last_event
            .is_none_or(|last| now - last >= MIN_EVENT_INTERVAL)
            && !tenant.pods.is_empty()
            && tenant.readings().any(|reading| reading.has_untold_refusals);
        let Some(refused) = tenant.refused().filter(|_| is_due) else {
            return;
        };
        let share = refusals::Share {
            claim: &tenant.claim.name,
            device: &gpu.name,
            request: tenant.booked().memory,
            limit: tenant.memory_limit(),
            gpu_memory: gpu.capacity.memory,
        };
        for pod in &tenant.pods {
            let event = EventSpec::warning(
                pod.involved_object(),
                refusals::REASON,
                share.message(refused),
            );
            events::update(&self.client, event, refused.count);
        }
        for (files, reading) in &tenant.files {
            // This fails if the claim has just gone.
            let _ = files.set_refusals_told(reading.refused.count);
        }
        history.last_event = Some(now);
    }
}

fn judge_activity(
    device: &str,
    tenants: &[Tenant],
    reading: Option<&DeviceReading>,
    history: &mut GpuHistory,
    now: Moment,
) {
    let signs_of = |uid: &ClaimUid| {
        let tenant = tenants.iter().find(|tenant| tenant.claim.uid == *uid)?;
        // A container counts in the first of its shares, which may be another claim's.
        let group = signs::group_of(reading?, tenant.claim);
        let is_together = |other: &&Tenant| {
            other.claim.uid == *uid
                || group.is_some_and(|group| {
                    group.claims.iter().any(|each| each.uid == other.claim.uid)
                })
        };
        let together = tenants
            .iter()
            .filter(is_together)
            .filter(|other| other.sees_work);
        let shim: Vec<_> = together.flat_map(Tenant::readings).collect();
        signs::of_claim((tenant.claim, device), &tenant.pods, reading?, &shim)
    };
    let claims = history
        .claims
        .iter_mut()
        .map(|(uid, claim)| (&mut claim.activity, signs_of(uid)));
    judge(
        claims.collect(),
        reading.map(signs::shared_load).unwrap_or_default(),
        now.elapsed,
        now.timestamp,
    );
}

fn summarise(
    gpu: &PublishedDevice,
    tenants: &[Tenant],
    reading: Option<&DeviceReading>,
    history: &mut GpuHistory,
    now: Moment,
) -> GpuSummary {
    let load = reading.and_then(|reading| reading.used.sm_percent);
    history
        .busy
        .add(f64::from(load.unwrap_or(0)) / 100.0, now.elapsed);
    GpuSummary {
        product_name: gpu.product_name.clone(),
        profile: gpu.profile.clone(),
        sharing: gpu.sharing,
        simulated: gpu.simulated,
        fault: gpu.fault.clone(),
        capacity: gpu.capacity,
        booked: tenants
            .iter()
            .fold(Capacity::default(), |sum, tenant| sum + tenant.booked()),
        active_tenants: history
            .claims
            .values()
            .filter(|claim| {
                claim
                    .activity
                    .percent()
                    .is_none_or(|percent| percent >= ACTIVE_FROM_PERCENT)
            })
            .count(),
        busy_percent: load.map(|_| history.busy.percent()),
    }
}

impl ClaimHistory {
    fn observe(
        &mut self,
        tenant: &Tenant,
        gpu: &PublishedDevice,
        used: Option<Bytes>,
        now: Moment,
    ) -> (ClaimFigures, TenantUsage) {
        let limit = tenant.memory_limit();
        let by_shim = tenant
            .readings()
            .map(|reading| reading.peak.min(limit))
            .max();
        self.need
            .observe(used.max(by_shim).unwrap_or_default(), now.elapsed);
        let peak = Some(self.need.peak_bytes).filter(|peak| *peak > Bytes(0));
        let refused = tenant.refused();
        let reads_total = tenant.readings().any(|reading| reading.reads_total);
        let idle_since = self.activity.idle_since();
        let idle_for = idle_since.map(|since| {
            now.timestamp
                .duration_since(since)
                .try_into()
                .unwrap_or_default()
        });
        let tenancy = Tenancy {
            gpu_memory: gpu.capacity.memory,
            is_gpu_lost: OutOfService::of(gpu).is_some_and(OutOfService::is_lost),
            booked: tenant.booked(),
            memory_limit: limit,
            sm_limit: tenant.shares.iter().map(|share| share.sm_limit()).sum(),
            used_memory: used,
            active_percent: self.activity.percent(),
            idle_for,
        };
        let figures = ClaimFigures {
            active: self.activity.total(),
            active_percent: self.activity.percent(),
            idle_for,
            refusals: refused.map(|refused| refused.count),
            needed: peak.map(|peak| {
                peak.max(
                    refused
                        .map(Refused::needed)
                        .filter(|needed| needed.0 <= LARGEST_NEED)
                        .unwrap_or_default(),
                )
            }),
            takes_fixed_part: takes_fixed_part(reads_total, self.need.peak_bytes, limit),
            charge: Some(tenancy.charge()),
        };
        let usage = TenantUsage {
            memory_bytes: used,
            peak_bytes: peak,
            active_percent: self.activity.percent(),
            idle_since: idle_since
                .filter(|_| idle_for >= Some(MIN_REPORTED_IDLE))
                .map(Time),
            // The controller gives all pods of a claim the same value, and its values grow.
            idle_check: tenant
                .pods
                .iter()
                .filter_map(|pod| pod.idle_check.clone())
                .max(),
            refused: refused.filter(|refused| refused.count > 0),
            reads_total,
        };
        (figures, usage)
    }
}

/// Replaces the reports that are due, those that have waited longest first.
fn publish(current: Reports, history: &mut BTreeMap<String, GpuHistory>, now: Instant) -> Reports {
    let mut all = Vec::new();
    for (device, gpu) in history {
        for (uid, claim) in &mut gpu.claims {
            let key = (uid.clone(), device.clone());
            let report = &current[&key];
            let published = claim
                .published
                .get_or_insert_with(|| Published::new(report.clone(), now));
            all.push((key, report, published));
        }
    }
    all.sort_by_key(|(.., published)| published.at);
    let mut ordinary = 0;
    for (_, report, published) in &mut all {
        match published.urgency(report, now) {
            Some(Urgency::Ordinary) if ordinary == MAX_ORDINARY_WRITES => {}
            Some(urgency) => {
                ordinary += usize::from(urgency == Urgency::Ordinary);
                published.replace((*report).clone(), urgency, now);
            }
            None => {}
        }
    }
    all.into_iter()
        .map(|(key, _, published)| (key, published.report.clone()))
        .collect()
}
