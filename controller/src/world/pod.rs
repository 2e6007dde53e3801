//! Pods, cut down to what they take of a node and what they wait for.

use std::{collections::BTreeMap, ops};

use jiff::Timestamp;
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::api::resource::Quantity as Text};
use tranche_api::units::Bytes;

use super::{Toleration, quantity};
use crate::{
    place::{GATE, PLACEMENT_ANNOTATION, Strategy},
    translate::{self, Ask},
};

/// For a claim to be made from its template.
const CLAIM_PATIENCE: jiff::SignedDuration = jiff::SignedDuration::from_secs(3);

/// The host's resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub milli_cpu: u64,
    pub memory: Bytes,
    pub pods: u64,
}

impl Resources {
    pub fn read(list: Option<&BTreeMap<String, Text>>) -> Self {
        let get = |name| {
            list.and_then(|list| list.get(name))
                .map(quantity)
                .unwrap_or_default()
        };
        Self {
            milli_cpu: get("cpu").milli().max(0) as u64,
            memory: get("memory").into(),
            pods: get("pods").ceil(),
        }
    }

    fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        let memory = Bytes(join(self.memory.0, other.memory.0));
        Self {
            milli_cpu: join(self.milli_cpu, other.milli_cpu),
            memory,
            pods: join(self.pods, other.pods),
        }
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.milli_cpu <= room.milli_cpu && self.memory <= room.memory && self.pods <= room.pods
    }

    /// As the scheduler adds them up: an init container runs beside only the sidecars before it.
    fn of(spec: &core::PodSpec) -> Self {
        let own = |resources: &Option<core::ResourceRequirements>| {
            let read = |r: &core::ResourceRequirements| {
                // The API copies a limit to a missing request, which a manifest on disk has not
                // been through.
                let merged = r
                    .limits
                    .iter()
                    .chain(&r.requests)
                    .flatten()
                    .map(|(k, v)| (k.clone(), v.clone()))
                    .collect();
                Self::read(Some(&merged))
            };
            resources.as_ref().map(read).unwrap_or_default()
        };
        let (mut sidecars, mut peak) = (Self::default(), Self::default());
        for container in spec.init_containers.iter().flatten() {
            let running = sidecars + own(&container.resources);
            peak = peak.zip(running, u64::max);
            if container.restart_policy.as_deref() == Some("Always") {
                sidecars = running;
            }
        }
        let steady = spec
            .containers
            .iter()
            .fold(sidecars, |sum, container| sum + own(&container.resources));
        Self {
            pods: 1,
            ..steady
                .zip(peak, u64::max)
                .zip(own(&spec.resources), u64::max)
                + Self::read(spec.overhead.as_ref())
        }
    }
}

impl ops::Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl ops::Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRef {
    /// `None` until the claim has been made from the template.
    pub claim: Option<Box<str>>,
    pub template: Option<Box<str>>,
}

/// Which nodes a pod may run on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reach {
    pub labels: BTreeMap<String, String>,
    pub terms: Vec<core::NodeSelectorTerm>,
    pub tolerations: Vec<Toleration>,
}

/// What matters only until a pod with claims has started.
#[derive(Clone, Debug, Default)]
pub struct Waiting {
    pub version: String,
    pub created: Timestamp,
    pub reach: Reach,
    /// Our scheduling gate, and anyone else's.
    pub gated: bool,
    pub held_by_others: bool,
    pub unschedulable: bool,
    /// Whether something will replace it if it is deleted.
    pub owned: bool,
    pub strategy: Option<Strategy>,
    /// By template name.
    pub asks: BTreeMap<String, Ask>,
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub uid: Box<str>,
    pub node: Option<Box<str>>,
    pub resources: Resources,
    pub claims: Box<[ClaimRef]>,
    pub waiting: Option<Box<Waiting>>,
}

impl Pod {
    /// Whether the scheduler has turned it down, or cannot look at it yet: it says nothing of a pod
    /// that lacks a claim.
    pub fn is_stuck(&self, now: Timestamp) -> bool {
        let unmade = self
            .claims
            .iter()
            .any(|reference| reference.claim.is_none());
        let overdue =
            |waiting: &Waiting| unmade && now.duration_since(waiting.created) > CLAIM_PATIENCE;
        self.node.is_none()
            && self
                .waiting
                .as_deref()
                .is_some_and(|waiting| waiting.unschedulable || overdue(waiting))
    }

    /// `None` for a pod that has ended.
    pub fn read(pod: &core::Pod) -> Option<Self> {
        let (spec, empty) = (pod.spec.as_ref()?, core::PodStatus::default());
        let status = pod.status.as_ref().unwrap_or(&empty);
        if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let claim = |claim: &core::PodResourceClaim| {
            let made = status
                .resource_claim_statuses
                .iter()
                .flatten()
                .find(|made| made.name == claim.name);
            let name = claim
                .resource_claim_name
                .as_deref()
                .or(made.and_then(|made| made.resource_claim_name.as_deref()));
            ClaimRef {
                claim: name.map(Into::into),
                template: claim
                    .resource_claim_template_name
                    .as_deref()
                    .map(Into::into),
            }
        };
        let claims: Box<[ClaimRef]> = spec.resource_claims.iter().flatten().map(claim).collect();
        let mut containers = status
            .container_statuses
            .iter()
            .chain(&status.init_container_statuses)
            .flatten();
        let started = status.phase.as_deref() == Some("Running")
            || containers.any(|container| container.container_id.is_some());
        let gates = spec.scheduling_gates.as_deref().unwrap_or_default();
        let gated = gates.iter().any(|gate| gate.name == GATE);
        let waits =
            (gated || !claims.is_empty()) && !started && pod.metadata.deletion_timestamp.is_none();
        let waiting = || {
            let annotation = |name| pod.metadata.annotations.as_ref()?.get(name);
            let required = spec.affinity.as_ref().and_then(|a| {
                a.node_affinity
                    .as_ref()?
                    .required_during_scheduling_ignored_during_execution
                    .as_ref()
            });
            let mut conditions = status.conditions.iter().flatten();
            Box::new(Waiting {
                version: pod.metadata.resource_version.clone().unwrap_or_default(),
                created: pod
                    .metadata
                    .creation_timestamp
                    .as_ref()
                    .map(|time| time.0)
                    .unwrap_or_default(),
                reach: Reach {
                    labels: spec.node_selector.clone().unwrap_or_default(),
                    terms: required
                        .map(|selector| selector.node_selector_terms.clone())
                        .unwrap_or_default(),
                    tolerations: spec
                        .tolerations
                        .iter()
                        .flatten()
                        .map(|t| Toleration::new(&t.key, &t.operator, &t.value, &t.effect))
                        .collect(),
                },
                gated,
                held_by_others: gates.iter().any(|gate| gate.name != GATE),
                unschedulable: conditions.any(|c| {
                    c.type_ == "PodScheduled"
                        && c.status == "False"
                        && c.reason.as_deref() != Some("SchedulingGated")
                }),
                owned: pod
                    .metadata
                    .owner_references
                    .iter()
                    .flatten()
                    .any(|owner| owner.controller == Some(true) && owner.kind != "Node"),
                strategy: annotation(PLACEMENT_ANNOTATION).and_then(|text| text.parse().ok()),
                asks: annotation(translate::ASKS_ANNOTATION)
                    .map(|text| translate::read_asks(text))
                    .unwrap_or_default(),
            })
        };
        Some(Self {
            uid: pod.metadata.uid.as_deref().unwrap_or_default().into(),
            node: spec
                .node_name
                .as_deref()
                .filter(|name| !name.is_empty())
                .map(Into::into),
            resources: Resources::of(spec),
            waiting: waits.then(waiting),
            claims,
        })
    }
}
