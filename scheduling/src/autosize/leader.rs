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
    bounds::Budget,
    container::{Context, Replica},
    replacing::{self, Room},
};
use crate::{
    model::{ContainerSize, Deletion, Learned, LearnedSize, Now, ObjectKey, SizedContainer},
    queue::{Outcome, Verdicts},
    state::{ClusterState, SizedPod},
};

/// So much of the time of observation can be lost with a leader.
const STORE_INTERVAL: Duration = Duration::from_secs(600);
/// This bounds the size of what is stored.
const MAX_CONTAINERS: usize = 32;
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
    observe: Duration,
    learned: Learned,
    /// Whether the state has had its object. If that goes, the user wants it learned anew.
    was_stored: bool,
    /// The ended pods that have been learned from.
    counted: HashSet<Box<str>>,
    last_pass: Instant,
    last_store: Option<Instant>,
    last_eviction: Option<Eviction>,
}

struct Eviction {
    at: Instant,
    victim: Box<str>,
    /// The UIDs of the pods that were there, and so are not its replacement.
    earlier_pods: HashSet<Box<str>>,
}

impl Eviction {
    /// Its owner may be unable to create a pod. All others would then go the same way.
    fn awaits_replacement(&self, pods: &[SizedPod]) -> bool {
        let mut live = pods.iter().filter_map(|pod| pod.live);
        !live.any(|pod| {
            pod.uid == self.victim
                || (pod.disruption.is_ready() && !self.earlier_pods.contains(&pod.uid))
        })
    }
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
    learned.containers.iter().all(|new| {
        stored
            .of(&new.name, new.written_bytes)
            .is_some_and(|stored| is_same((stored, new)))
    })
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
        let mut waited_for = Bytes(0);
        let mut held_by_budget: HashMap<&str, Bytes> = HashMap::new();
        for (key, verdict) in verdicts {
            let sum = match verdict.outcome {
                Outcome::NeedsNode => &mut waited_for,
                Outcome::HeldByBudget => held_by_budget.entry(key.namespace()).or_default(),
                _ => continue,
            };
            *sum = *sum
                + verdict
                    .explanation
                    .as_ref()
                    .map_or(Bytes(0), |each| each.memory);
        }
        let mut budgets = HashMap::new();
        for (key, pods) in &by_workload {
            let stored = state.learned_sizes().get(key);
            let workload = self
                .workloads
                .entry(key.clone())
                .or_insert_with(|| Workload {
                    observe: self.observe,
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
            let budget = *budgets
                .entry(key.namespace())
                .or_insert_with(|| Budget::of(state, key.namespace()));
            workload.learn(state, pods, budget, now);
            decisions.events.extend(workload.stopped_events(pods));
            match stored.filter(|stored| is_current(stored, &workload.learned)) {
                Some(stored) => workload.replace(
                    state,
                    pods,
                    stored,
                    Room {
                        free_budget: budget.map(|budget| budget.free),
                        held_by_budget: held_by_budget
                            .get(key.namespace())
                            .copied()
                            .unwrap_or_default(),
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
    fn learn(&mut self, state: &ClusterState, pods: &[SizedPod], budget: Option<Budget>, now: Now) {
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
        let mut by_container: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for pod in new {
            for (container, usage) in pod.containers() {
                let key = (&*container.name, container.size.written_bytes);
                by_container.entry(key).or_default().push(Replica {
                    pod,
                    size: &container.size,
                    usage,
                });
            }
        }
        if by_container.is_empty() {
            return;
        }
        let mut containers = Vec::new();
        for ((name, written), replicas) in by_container.into_iter().take(MAX_CONTAINERS) {
            let new = || ContainerSize {
                name: name.into(),
                written_bytes: written,
                ..ContainerSize::default()
            };
            let mut learned = self.learned.of(name, written).cloned().unwrap_or_else(new);
            let context = Context {
                state,
                budget,
                observe: self.observe,
                elapsed,
                now: now.timestamp,
            };
            context.update(&mut learned, &replicas);
            containers.push(learned);
        }
        let sizes = containers
            .iter()
            .map(|each| format!("{}: {}", each.name, each.size_bytes));
        let mut learned = Learned {
            summary: sizes.collect::<Vec<_>>().join(", "),
            containers,
        };
        let mut unused = std::mem::take(&mut self.learned.containers);
        unused.retain(|each| learned.of(&each.name, each.written_bytes).is_none());
        learned.containers.extend(unused);
        learned.containers.truncate(MAX_CONTAINERS);
        self.learned = learned;
    }

    fn stopped_events(&self, pods: &[SizedPod]) -> Option<EventSpec> {
        let stopped = pods
            .iter()
            .filter(|pod| pod.live.is_some())
            .filter_map(|pod| {
                let message =
                    pod.containers()
                        .find_map(|(SizedContainer { name, size, .. }, _)| {
                            Some(format!(
                                "container {name}: {}",
                                self.learned
                                    .of(name, size.written_bytes)?
                                    .stopped_by
                                    .as_ref()?
                            ))
                        });
                Some((pod, message?))
            });
        let (newest, message) = stopped.max_by_key(|(pod, _)| pod.created)?;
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
            .iter()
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
        let Some(replacement) =
            replacing::choose(state, pods, stored, room, self.observe, now.timestamp)
        else {
            return;
        };
        let (pod, message) = (replacement.pod, replacement.message);
        let works = pod.live.is_some_and(|live| live.disruption.is_ready());
        let lacks_pod = works
            && self
                .last_eviction
                .as_ref()
                .is_some_and(|last| last.awaits_replacement(pods));
        if let Some(obstacle) = replacement
            .obstacle
            .or(lacks_pod.then_some("the pod that was replaced before it has no working successor"))
        {
            decisions.events.push(EventSpec::warning(
                subject(pod),
                "GpuResizeBlocked",
                format!("{message}; it is not replaced, because {obstacle}"),
            ));
        } else if let Some(live) = pod.live
            && self
                .last_eviction
                .as_ref()
                .is_none_or(|last| now.instant - last.at >= EVICTION_INTERVAL)
        {
            self.last_eviction = Some(Eviction {
                at: now.instant,
                victim: pod.uid.into(),
                earlier_pods: pods.iter().map(|pod| pod.uid.into()).collect(),
            });
            decisions.actions.push(Action::Evict {
                pod: pod.key.clone(),
                uid: pod.uid.into(),
                deletion: live.deletion,
                event: Box::new(EventSpec::normal(subject(pod), "GpuResized", message)),
            });
        }
    }
}
