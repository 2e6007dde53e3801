//! This module holds the loops that write to the cluster. They run in the replica that holds the
//! Lease.

pub mod autosize;
pub mod eviction;
mod gpu_order;
mod idle_check;
pub mod keepers;
pub mod lost_gpus;
mod passes;
pub mod placing;
pub mod preemption;
pub mod queue;
pub mod recent_sizes;
mod repair;
pub mod runtime_classes;
pub mod stand_ins;
pub mod statuses;
pub mod taints;
mod templates;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::Client;
use tokio::sync::watch;
use tranche_scheduling::{
    advertise::{Advertiser, Role},
    budget,
    lost_gpus::LostGpus,
    model::Now,
    placement::free_gpu_taint,
    preemption::idle_events,
    queue::Report,
    quota::QuotaStatuses,
    repair::Repairs,
    translate::templates::TemplateTimers,
};

use self::{lost_gpus::Evictor, passes::Passes, queue::LatestPass, stand_ins::StandIns};
use crate::{
    context::Cache, election::Leading, events::EventRecorder, metrics::Metrics,
    uninstall_guard::UninstallGuard,
};

const MIN_PAUSE: Duration = Duration::from_millis(50);

/// What the leader remembers from one pass to the next.
#[derive(Default)]
struct LeaderState {
    templates: TemplateTimers,
    advertiser: Advertiser,
    stand_ins: StandIns,
    quotas: QuotaStatuses,
    repairs: Repairs,
    lost_gpus: LostGpus,
    uninstall_guard: UninstallGuard,
    events: EventRecorder,
}

/// Keeps the generated templates, the stand-ins, the nodes' labels and the quotas' figures, repairs
/// pods, moves them off lost GPUs, and reports why pods wait.
pub struct Reconciler {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub metrics: Arc<Metrics>,
    pub evictor: Evictor,
    pub queue: watch::Receiver<Option<Arc<LatestPass>>>,
    pub role: Role,
    pub has_free_gpu_taint: bool,
    pub has_stand_ins: bool,
    pub may_preempt: bool,
}

impl Reconciler {
    pub async fn run(self, mut leading: Leading) {
        loop {
            self.metrics.set_unmet(BTreeMap::new());
            leading.while_leading(self.lead()).await;
        }
    }

    async fn lead(&self) {
        let Self {
            client,
            cache,
            metrics,
            evictor,
            ..
        } = self;
        let mut leader = LeaderState::default();
        let mut passes = Passes::new(cache, MIN_PAUSE);
        loop {
            passes.next().await;
            let queue = self.queue_since(0).await;
            let actions = passes.decide(|state| {
                leader
                    .templates
                    .step(state, &queue.may_create_claims, Instant::now())
            });
            templates::carry_out(client, actions).await;
            templates::take_back(client, &queue.claims_to_take_back).await;

            self.keep_nodes(&mut passes, &mut leader).await;

            let updates = passes.decide(|state| leader.quotas.step(state, Instant::now()));
            statuses::patch_quotas(client, updates).await;

            let repairs = passes.decide(|state| {
                leader
                    .repairs
                    .step(state, &queue.may_create_claims, Now::read_clocks())
            });
            let mut events = repair::carry_out(client, &evictor.evictions, metrics, repairs).await;

            let tenants = passes.decide(|state| {
                leader
                    .lost_gpus
                    .step(state, evictor.evict_after, Instant::now())
            });
            events.extend(evictor.carry_out(tenants).await);

            leader.uninstall_guard.keep(client, cache).await;

            let queue = self.queue_since(0).await;
            passes.decide(|state| {
                let report = Report::of(state, &queue.verdicts, Timestamp::now());
                metrics.set_unmet(report.unmet);
                events.extend(Advertiser::events(state, self.role));
                events.extend(budget::quota_events(state));
                events.extend(report.events);
                events.extend(idle_events(state, self.may_preempt, Timestamp::now()));
            });
            leader.events.record(client, events).await;
        }
    }

    /// Waits until the queue has made a pass over this version of the state, or a later one.
    async fn queue_since(&self, version: u64) -> Arc<LatestPass> {
        let mut passes = self.queue.clone();
        loop {
            let latest = passes.borrow_and_update().clone();
            match latest.filter(|pass| pass.version >= version) {
                Some(pass) => return pass,
                None if passes.changed().await.is_ok() => {}
                None => std::future::pending().await,
            }
        }
    }

    async fn keep_nodes(&self, passes: &mut Passes<'_>, leader: &mut LeaderState) {
        let (version, patches) = passes.decide(|state| {
            (
                state.version(),
                leader.advertiser.step(state, self.role, Instant::now()),
            )
        });
        // Once a new node has our label, its stand-in would ask for another node. So that goes first.
        let is_urgent = !patches.is_empty();
        let may_label = !self.has_stand_ins || {
            let queue = self.queue_since(if is_urgent { version } else { 0 }).await;
            leader
                .stand_ins
                .step(&self.client, &queue.stand_ins, is_urgent)
                .await
        };
        if may_label {
            statuses::patch_nodes(&self.client, patches).await;
        }
        let changes =
            passes.decide(|state| free_gpu_taint::changes(state, self.has_free_gpu_taint));
        taints::carry_out(&self.client, changes).await;
    }
}
