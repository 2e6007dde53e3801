//! This file makes one pass over the workloads that learn their size, and holds what the leader
//! remembers of them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    units::{Bytes, MIN_SHARE},
};

use super::{
    bounds,
    learning::{self, Observation},
    replacing::{self, Room},
};
use crate::{
    model::{ContainerSize, Deletion, Learned, LearnedSize, Now, ObjectKey, SizedContainer},
    queue::{Outcome, Verdicts},
    state::{ClusterState, SizedPod},
};

/// So much of the time of observation can be lost with a leader.
const STORE_INTERVAL: Duration = Duration::from_secs(600);
const REPEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A replacement has this long to appear, and to fail if it is going to.
const EVICTION_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum Action {
    Store {
        key: ObjectKey,
        /// Such as `deployment/web`.
        workload: String,
        /// The owner of one of its pods.
        pods_owner: Box<OwnerReference>,
        learned: Learned,
    },
    /// The Event is sent if the pod's disruption budget lets it go.
    Evict {
        pod: ObjectKey,
        uid: Box<str>,
        deletion: Deletion,
        event: Box<EventSpec>,
    },
}

#[derive(Default)]
pub struct Decisions {
    pub actions: Vec<Action>,
    /// Those that are true at present.
    pub events: Vec<EventSpec>,
}

struct Workload {
    learned: Learned,
    /// Whether the state has had its object. If that goes, the user wants it learned anew.
    was_stored: bool,
    /// The ended pods that have been learned from.
    counted: HashSet<Box<str>>,
    last_pass: Instant,
    last_store: Option<Instant>,
    last_eviction: Option<Instant>,
}

pub struct Autosizer {
    /// How long a workload has to run before its size shrinks.
    observe: Duration,
    workloads: HashMap<ObjectKey, Workload>,
}

fn subject(pod: &SizedPod) -> InvolvedObject {
    InvolvedObject::pod(pod.key.namespace(), pod.key.name(), pod.uid)
}

/// Whether new pods would get the same, and a new leader would go on in the same way.
fn is_current(stored: &Learned, learned: &Learned) -> bool {
    let is_same = |(stored, new): (&ContainerSize, &ContainerSize)| {
        let decisive = |each: &ContainerSize| {
            (
                each.written_bytes,
                each.size_bytes,
                each.fixed_bytes,
                each.need.refused_bytes,
                each.first_peak_bytes.0 / MIN_SHARE.0,
                each.stopped_by.is_some(),
            )
        };
        decisive(stored) == decisive(new)
            && new.observed_seconds - stored.observed_seconds < STORE_INTERVAL.as_secs_f64()
    };
    stored.containers.keys().eq(learned.containers.keys())
        && stored
            .containers
            .values()
            .zip(learned.containers.values())
            .all(is_same)
}

impl Autosizer {
    pub fn new(observe: Duration) -> Self {
        Self {
            observe,
            workloads: HashMap::new(),
        }
    }

    pub fn step(&mut self, state: &ClusterState, verdicts: &Verdicts, now: Now) -> Decisions {
        let mut by_workload: BTreeMap<ObjectKey, Vec<SizedPod>> = BTreeMap::new();
        for pod in state.sized_pods() {
            by_workload
                .entry(LearnedSize::key(
                    pod.key.namespace(),
                    &pod.autosized.workload,
                ))
                .or_default()
                .push(pod);
        }
        self.workloads
            .retain(|key, _| by_workload.contains_key(key));
        let mut decisions = Decisions::default();
        if by_workload.is_empty() {
            return decisions;
        }
        let waiting = verdicts
            .values()
            .filter(|verdict| matches!(verdict.outcome, Outcome::NeedsNode));
        let waited_for = waiting
            .filter_map(|verdict| Some(verdict.explanation.as_ref()?.memory))
            .sum();
        let mut free_budgets = HashMap::new();
        for (key, pods) in &by_workload {
            let stored = state.learned_sizes().get(key);
            let workload = self
                .workloads
                .entry(key.clone())
                .or_insert_with(|| Workload {
                    learned: Learned::default(),
                    was_stored: false,
                    counted: HashSet::new(),
                    last_pass: now.instant,
                    last_store: None,
                    last_eviction: None,
                });
            match stored {
                Some(stored) if !workload.was_stored && workload.last_store.is_none() => {
                    workload.learned = stored.clone()
                }
                None if workload.was_stored => workload.learned = Learned::default(),
                _ => {}
            }
            workload.was_stored = stored.is_some();
            let free_budget = *free_budgets
                .entry(key.namespace())
                .or_insert_with(|| bounds::free_budget(state, key.namespace()));
            workload.learn(state, pods, free_budget, self.observe, now);
            decisions.events.extend(workload.stopped_events(pods));
            match stored.filter(|stored| is_current(stored, &workload.learned)) {
                Some(stored) => workload.replace(
                    state,
                    pods,
                    stored,
                    Room {
                        free_budget,
                        waited_for,
                    },
                    now,
                    &mut decisions,
                ),
                None => decisions.actions.extend(workload.store(key, pods, now)),
            }
        }
        decisions
    }
}

impl Workload {
    fn learn(
        &mut self,
        state: &ClusterState,
        pods: &[SizedPod],
        free_budget: Option<Bytes>,
        observe: Duration,
        now: Now,
    ) {
        let elapsed = now.instant - std::mem::replace(&mut self.last_pass, now.instant);
        let new: Vec<_> = pods
            .iter()
            .filter(|pod| pod.live.is_some() || !self.counted.contains(pod.uid))
            .collect();
        self.counted = pods
            .iter()
            .filter(|pod| pod.live.is_none())
            .map(|pod| pod.uid.into())
            .collect();
        // During a rollout, the newest pod has the sizes that are written now.
        let Some(newest) = new.iter().max_by_key(|pod| pod.created) else {
            return;
        };
        let mut earlier = std::mem::take(&mut self.learned.containers);
        for SizedContainer { name, size, .. } in &newest.autosized.containers {
            let written = size.written_bytes;
            let known = earlier
                .remove(name)
                .filter(|known| known.written_bytes == written);
            let mut learned = known.unwrap_or(ContainerSize {
                written_bytes: written,
                ..ContainerSize::default()
            });
            let mut observations = Vec::new();
            let mut held = Bytes(0);
            for pod in &new {
                let Some((container, usage)) = pod
                    .containers()
                    .find(|(container, _)| container.name == *name)
                else {
                    continue;
                };
                if pod.live.is_some_and(|live| live.node.is_some()) {
                    held = held + container.size.given_bytes;
                }
                observations.extend(
                    usage
                        .filter(|_| container.size.written_bytes == written)
                        .map(|usage| Observation {
                            size: &container.size,
                            usage,
                            is_settled: pod
                                .live
                                .is_none_or(|live| live.age(now.timestamp) >= observe),
                        }),
                );
            }
            learning::learn(&mut learned, &observations, elapsed);

            let wanted = learning::wanted(&learned, observe);
            let mut all_bounds =
                bounds::of_pod(&state.gpu_limits(newest.key.namespace()), size.limit_bytes);
            if wanted.size > written {
                let constraints = new.iter().filter_map(|pod| pod.live).find_map(|live| {
                    let of_waiting = live
                        .waiting
                        .as_ref()
                        .map(|waiting| &waiting.node_constraints);
                    of_waiting.or(live
                        .mobility
                        .as_ref()
                        .map(|mobility| &mobility.node_constraints))
                });
                all_bounds.extend(bounds::of_gpus(state, constraints));
                all_bounds.extend(free_budget.map(|free| bounds::of_budget(free, held)));
            }
            let wanted = bounds::within(wanted, written, all_bounds);
            (learned.size_bytes, learned.reason, learned.stopped_by) =
                (wanted.size, wanted.reason, wanted.stopped_by);
            self.learned.containers.insert(name.clone(), learned);
        }
        let sizes = self
            .learned
            .containers
            .iter()
            .map(|(name, each)| format!("{name}: {}", each.size_bytes));
        self.learned.summary = sizes.collect::<Vec<_>>().join(", ");
    }

    fn stopped_events(&self, pods: &[SizedPod]) -> Option<EventSpec> {
        let mut containers = self.learned.containers.iter();
        let message = containers.find_map(|(name, each)| {
            Some(format!("container {name}: {}", each.stopped_by.as_ref()?))
        })?;
        let newest = pods
            .iter()
            .filter(|pod| pod.live.is_some())
            .max_by_key(|pod| pod.created)?;
        Some(EventSpec::warning(
            subject(newest),
            "GpuSizeLimited",
            message,
        ))
    }

    fn store(&mut self, key: &ObjectKey, pods: &[SizedPod], now: Now) -> Option<Action> {
        let has_news = self
            .learned
            .containers
            .values()
            .any(|each| each.need.peak_bytes > Bytes(0));
        let is_due = has_news
            && self
                .last_store
                .is_none_or(|last| now.instant - last >= REPEAT_INTERVAL);
        let newest = pods
            .iter()
            .max_by_key(|pod| pod.created)
            .filter(|_| is_due)?;
        self.last_store = Some(now.instant);
        Some(Action::Store {
            key: key.clone(),
            workload: newest.autosized.workload.clone(),
            pods_owner: Box::new(newest.autosized.owner.clone()),
            learned: self.learned.clone(),
        })
    }

    /// Only what is stored reaches a new pod.
    fn replace(
        &mut self,
        state: &ClusterState,
        pods: &[SizedPod],
        stored: &Learned,
        room: Room,
        now: Now,
        decisions: &mut Decisions,
    ) {
        let Some(replacement) = replacing::choose(state, pods, stored, room) else {
            return;
        };
        let (pod, message) = (replacement.pod, replacement.message);
        if let Some(obstacle) = replacement.obstacle {
            decisions.events.push(EventSpec::warning(
                subject(pod),
                "GpuResizeBlocked",
                format!("{message}; it is not replaced, because {obstacle}"),
            ));
        } else if let Some(live) = pod.live
            && self
                .last_eviction
                .is_none_or(|last| now.instant - last >= EVICTION_INTERVAL)
        {
            self.last_eviction = Some(now.instant);
            decisions.actions.push(Action::Evict {
                pod: pod.key.clone(),
                uid: pod.uid.into(),
                deletion: live.deletion,
                event: Box::new(EventSpec::normal(subject(pod), "GpuResized", message)),
            });
        }
    }
}
