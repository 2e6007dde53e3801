//! This file runs `tranche_scheduling::queue`, and starts the writes that pods are waiting for. It
//! hands the rest of each pass on to the slower work.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kube::Client;
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::sleep,
};
use tranche_scheduling::{
    autoscaling::StandIn,
    model::{Now, ObjectKey},
    placement::release::{self, Action, Release, ReleaseError},
    preemption::Preemption,
    queue::{Queue, Settings, Verdicts},
};

use super::{gpu_order, passes::Passes, placing, preemption::Preempter};
use crate::{
    context::{CONCURRENT_WRITES, Cache, Write},
    election::{Leading, lease_holder},
    metrics::Metrics,
};

const MIN_PAUSE: Duration = Duration::from_millis(25);
const STANDBY_PAUSE: Duration = Duration::from_millis(500);
const GATE_RETRY_DELAY: Duration = Duration::from_secs(1);

/// What the latest pass has left for others to do.
pub struct LatestPass {
    /// Of the state that it has seen.
    pub version: u64,
    pub verdicts: Verdicts,
    pub may_create_claims: BTreeSet<ObjectKey>,
    pub claims_to_take_back: Vec<(ObjectKey, Box<str>)>,
    pub stand_ins: BTreeMap<String, StandIn>,
}

pub struct QueueRunner {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub metrics: Arc<Metrics>,
    pub preempter: Preempter,
    pub settings: Settings,
    /// `None` while this replica does not lead.
    pub latest: watch::Sender<Option<Arc<LatestPass>>>,
}

/// A write whose result has to be passed on.
enum Finished {
    Release(Release, Result<(), ReleaseError>),
    Eviction(Box<Preemption>, usize),
    FailedReorder(Arc<str>),
}

/// Dropping this stops the writes.
struct Writes {
    tasks: JoinSet<Option<Finished>>,
    permits: Arc<Semaphore>,
}

impl Writes {
    fn new() -> Self {
        Self {
            tasks: JoinSet::new(),
            permits: Arc::new(Semaphore::new(CONCURRENT_WRITES)),
        }
    }

    fn start(&mut self, write: impl Future<Output = Option<Finished>> + Send + 'static) {
        let permits = self.permits.clone();
        self.tasks.spawn(async move {
            let permit = permits.acquire().await;
            let finished = write.await;
            drop(permit);
            if let Some(Finished::Release(_, Err(ReleaseError::Gate))) = finished {
                sleep(GATE_RETRY_DELAY).await;
            }
            finished
        });
    }

    fn finished(&mut self) -> Vec<Finished> {
        let results = std::iter::from_fn(|| self.tasks.try_join_next());
        results.flatten().flatten().collect()
    }
}

impl QueueRunner {
    pub async fn run(self, mut leading: Leading) {
        loop {
            leading.while_standing_by(self.stand_by()).await;
            leading.while_leading(self.lead()).await;
            self.latest.send_replace(None);
            let mut state = self.cache.write();
            for pod in state.nominations().keys().cloned().collect::<Vec<_>>() {
                state.set_nomination(&pod, None);
            }
        }
    }

    /// The Lease is read only if there is a pod that depends on it.
    async fn stand_by(&self) {
        let overdue = |has_leader| {
            self.cache
                .pass(|state| release::overdue_pods(state, has_leader, Now::read_clocks()))
        };
        loop {
            self.cache
                .pass(|state| self.cache.observe_node_types(state));
            if !overdue(false).is_empty() {
                let has_leader = lease_holder(&self.client).await.is_some();
                placing::remove_gates(&self.client, overdue(has_leader)).await;
            }
            sleep(STANDBY_PAUSE).await;
        }
    }

    async fn lead(&self) {
        let mut queue = Queue::new(self.settings);
        let mut passes = Passes::new(&self.cache, MIN_PAUSE);
        // A burst of releases must not hold up a preemption.
        let (mut for_placement, mut for_preemption) = (Writes::new(), Writes::new());
        loop {
            passes.next().await;
            for finished in [for_placement.finished(), for_preemption.finished()]
                .into_iter()
                .flatten()
            {
                match finished {
                    Finished::Release(release, result) => {
                        let actions = release::after_release(&self.cache.read(), release, result);
                        self.carry_out(actions, &mut for_placement);
                    }
                    Finished::FailedReorder(node) => {
                        queue.gated_pods.record_failed_reorder(node, Instant::now())
                    }
                    Finished::Eviction(preemption, evicted) => {
                        queue.preemptions.record(
                            &self.cache.read(),
                            &preemption,
                            evicted,
                            Instant::now(),
                        );
                    }
                }
            }
            let retired = passes.decide(|state| {
                queue
                    .gated_pods
                    .retire_nominations(state, Now::read_clocks())
            });
            self.carry_out(retired, &mut for_placement);

            let (version, decisions) = passes.decide(|state| {
                self.cache.observe_node_types(state);
                let node_types = self.cache.node_types.as_ref().map(|types| types.read());
                (
                    state.version(),
                    queue.step(state, node_types.as_deref(), Now::read_clocks()),
                )
            });
            self.carry_out(decisions.placement, &mut for_placement);
            let releases = passes.decide(|state| queue.release_due(state, Now::read_clocks()));
            self.carry_out(releases, &mut for_placement);
            for action in decisions.preemption {
                let preempter = self.preempter.clone();
                for_preemption.start(async move {
                    let (preemption, evicted) = preempter.carry_out(action).await?;
                    Some(Finished::Eviction(Box::new(preemption), evicted))
                });
            }
            self.latest.send_replace(Some(Arc::new(LatestPass {
                version,
                verdicts: decisions.verdicts,
                may_create_claims: decisions.may_create_claims,
                claims_to_take_back: decisions.claims_to_take_back,
                stand_ins: decisions.stand_ins,
            })));
        }
    }

    fn carry_out(&self, actions: Vec<Action>, writes: &mut Writes) {
        for action in actions {
            let client = self.client.clone();
            match action {
                Action::Reserve { pod, nomination } => {
                    self.cache.write().set_nomination(&pod, Some(nomination))
                }
                Action::Unreserve(pod) => self.cache.write().set_nomination(&pod, None),
                Action::Clear { pod, node } => writes.start(async move {
                    placing::clear_nomination(&client, &pod, &node).await;
                    None
                }),
                Action::Release(release) => writes.start(async move {
                    let result = placing::write_release(&client, &release).await;
                    Some(Finished::Release(release, result))
                }),
                Action::Reorder(reorder) => writes.start(async move {
                    let has_failed = gpu_order::write(&client, &reorder).await != Write::Done;
                    has_failed.then_some(Finished::FailedReorder(reorder.node))
                }),
                Action::Count(outcome) => self.metrics.count_placement(outcome),
            }
        }
    }
}
