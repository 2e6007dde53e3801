//! This module holds the loops that write to the cluster. They run in the replica that holds the
//! Lease.

pub mod eviction;
mod explain;
pub mod keepers;
pub mod lost_gpus;
pub mod passes;
pub mod placing;
pub mod preemption;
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

use kube::Client;
use tranche_scheduling::{
    advertise::{Advertiser, Role},
    budget,
    lost_gpus::LostGpus,
    placement::free_gpu_taint,
    quota::QuotaStatuses,
    repair::Repairs,
    translate::templates::TemplateTimers,
};

use self::{
    lost_gpus::Evictor,
    passes::{Leading, Passes},
    stand_ins::StandIns,
};
use crate::{
    context::Cache, events::EventRecorder, metrics::Metrics, uninstall_guard::UninstallGuard,
};

const MAX_PAUSE: Duration = Duration::from_secs(1);
/// A node has to be there for this long for a replica that stands by to learn its type.
const STANDBY_PAUSE: Duration = Duration::from_secs(1);

/// What the leader remembers from one pass to the next.
#[derive(Default)]
struct LeaderState {
    templates: TemplateTimers,
    advertiser: Advertiser,
    quotas: QuotaStatuses,
    repairs: Repairs,
    lost_gpus: LostGpus,
    uninstall_guard: UninstallGuard,
    events: EventRecorder,
}

/// What the chart's values ask the leader to do about nodes.
pub struct NodeDuties {
    pub role: Role,
    pub has_free_gpu_taint: bool,
    pub stand_ins: Option<StandIns>,
}

impl NodeDuties {
    async fn step(
        &mut self,
        client: &Client,
        cache: &Cache,
        passes: &mut Passes,
        advertiser: &mut Advertiser,
    ) {
        // Once a new node has our label, its stand-in would ask for another node. So that goes first.
        let patches = passes.decide(|| advertiser.step(&cache.read(), self.role, Instant::now()));
        let may_label = match &mut self.stand_ins {
            Some(stand_ins) => stand_ins.step(client, cache, !patches.is_empty()).await,
            None => true,
        };
        if may_label {
            statuses::patch_nodes(client, patches).await;
        }
        let changes =
            passes.decide(|| free_gpu_taint::changes(&cache.read(), self.has_free_gpu_taint));
        taints::carry_out(client, changes).await;
    }
}

/// Keeps the generated templates, the nodes' labels and the quotas' figures, repairs pods, moves
/// them off lost GPUs, and explains why pods wait.
pub struct Reconciler {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub metrics: Arc<Metrics>,
    pub evictor: Evictor,
    pub nodes: NodeDuties,
}

impl Reconciler {
    pub async fn run(mut self, mut leading: Leading) {
        loop {
            self.metrics.set_unmet(BTreeMap::new());
            leading.while_standing_by(self.stand_by()).await;
            leading.while_leading(self.lead()).await;
        }
    }

    async fn stand_by(&mut self) {
        loop {
            if let Some(stand_ins) = &mut self.nodes.stand_ins {
                stand_ins.stand_by(&self.cache);
            }
            tokio::time::sleep(STANDBY_PAUSE).await;
        }
    }

    async fn lead(&mut self) {
        let Self {
            client,
            cache,
            metrics,
            evictor,
            nodes,
        } = self;
        let mut leader = LeaderState::default();
        let mut passes = Passes::new(cache, MAX_PAUSE);
        loop {
            passes.next().await;
            let actions = passes.decide(|| leader.templates.step(&cache.read(), Instant::now()));
            templates::carry_out(client, actions).await;
            nodes
                .step(client, cache, &mut passes, &mut leader.advertiser)
                .await;
            let updates = passes.decide(|| leader.quotas.step(&cache.read(), Instant::now()));
            statuses::patch_quotas(client, updates).await;

            let repairs = passes.decide(|| leader.repairs.step(&cache.read(), Instant::now()));
            let mut events = repair::carry_out(client, &evictor.evictions, metrics, repairs).await;
            let tenants = passes.decide(|| {
                leader
                    .lost_gpus
                    .step(&cache.read(), evictor.evict_after, Instant::now())
            });
            events.extend(evictor.carry_out(tenants).await);
            leader.uninstall_guard.keep(client, cache).await;

            passes.decide(|| {
                let stuck = explain::examine_waiting_pods(cache);
                metrics.set_unmet(stuck.unmet);
                events.extend(Advertiser::events(&cache.read(), nodes.role));
                events.extend(budget::excess_events(&cache.read()));
                events.extend(stuck.events);
            });
            leader.events.record(client, events).await;
        }
    }
}
