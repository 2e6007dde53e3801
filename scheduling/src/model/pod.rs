//! This file reads a pod: what it takes of its node, which claims it uses, and what it waits for.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use smallvec::SmallVec;
use tranche_api::{
    kept_room::PodReference,
    names::{GPU_NODE_LABEL, IDLE_CHECK_ANNOTATION},
    text::clip,
};

use super::{
    annotations::{
        CLAIM_PREFIX, GpuStrategy, MOVED_FROM_ANNOTATION, PLACEMENT_ANNOTATION,
        POD_GROUP_ANNOTATION, REQUESTS_ANNOTATION, SCHEDULING_GATE, Strategy,
    },
    autosized::Autosized,
    disruption_budget::{Disruption, PodLabels},
    gpu_request::{GpuRequest, read_gpu_requests},
    idle_after::IdleAfter,
    key::ObjectKey,
    mobility::Mobility,
    node_constraints::NodeConstraints,
    owner::OwnerId,
    preemptor::Preemptor,
    preferences::Preferences,
    quota_usage::{QuotaUsage, limits_of},
    resource_names::is_gpu_resource,
    resources::Resources,
    volume::claim_names,
};

/// How long Kubernetes may take to create a pod's claim from its template.
const CLAIM_CREATION_TIMEOUT: Duration = Duration::from_secs(3);
const DEFAULT_GRACE_SECONDS: u32 = 30;

#[derive(Clone, Debug)]
pub struct Pod {
    pub uid: Box<str>,
    /// The node that it is bound to.
    pub node: Option<Arc<str>>,
    pub resources: Resources,
    pub claims: SmallVec<[ClaimRef; 1]>,
    /// The controller that will replace it if it is deleted.
    pub owner: Option<OwnerId>,
    pub is_terminating: bool,
    pub created: Timestamp,
    /// Its `terminationGracePeriodSeconds`.
    pub grace_seconds: u32,
    pub deletion: Deletion,
    pub priority: i32,
    /// It has no labels for a pod without claims.
    pub disruption: Disruption,
    pub role: PodRole,
    /// Present until the pod starts or is deleted, if it has claims or our scheduling gate.
    pub waiting: Option<Box<Waiting>>,
    /// Present if it runs with claims, and may be moved.
    pub mobility: Option<Arc<Mobility>>,
    /// What it counts for in quotas on GPU resources.
    pub quota_usage: Option<Arc<QuotaUsage>>,
    /// Whether it waits for a device plugin's resource, and could be bound to a node of ours.
    pub waits_for_device_plugin: bool,
    pub autosized: Option<Arc<Autosized>>,
    rare: Option<Box<RareFields>>,
}

/// Most pods have none of these, and so need no memory for them.
#[derive(Clone, Debug, Default, PartialEq)]
struct RareFields {
    deadline: Option<Timestamp>,
    group: Option<Box<str>>,
    moved_from: Option<Box<str>>,
    avoids: Box<[LabelSelector]>,
    idle_after: Option<Result<IdleAfter, String>>,
    idle_check: Option<Box<str>>,
}

impl RareFields {
    fn read(metadata: &ObjectMeta, spec: &core::PodSpec) -> Option<Box<Self>> {
        let annotation = |name| Some(metadata.annotations.as_ref()?.get(name)?.as_str());
        let fields = Self {
            deadline: metadata.deletion_timestamp.as_ref().map(|time| time.0),
            group: annotation(POD_GROUP_ANNOTATION).map(Into::into),
            moved_from: annotation(MOVED_FROM_ANNOTATION).map(Into::into),
            avoids: avoided_pods(spec).cloned().collect(),
            idle_after: IdleAfter::read(metadata),
            idle_check: annotation(IDLE_CHECK_ANNOTATION).map(|text| clip(text, 64).into()),
        };
        (fields != Self::default()).then(|| Box::new(fields))
    }
}

/// What a pod means for the use of its node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodRole {
    /// It comes and goes with its node, as the pods of DaemonSets and static pods do.
    Daemon,
    WithDevices,
    WithoutDevices,
}

impl PodRole {
    fn read(metadata: &ObjectMeta, spec: &core::PodSpec, claims: &[ClaimRef]) -> Self {
        let mut owners = metadata.owner_references.iter().flatten();
        if owners.any(|owner| owner.kind == "DaemonSet" || owner.kind == "Node") {
            Self::Daemon
        } else if claims.is_empty() && untranslated_resource(spec).is_none() {
            Self::WithoutDevices
        } else {
            Self::WithDevices
        }
    }
}

impl Pod {
    /// Returns `None` for a pod that has ended.
    pub fn read(pod: &core::Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let no_status = core::PodStatus::default();
        let status = pod.status.as_ref().unwrap_or(&no_status);
        if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let references = spec.resource_claims.iter().flatten();
        let claims: SmallVec<[ClaimRef; 1]> = references
            .map(|reference| ClaimRef::read(reference, status))
            .chain(ClaimRef::for_extended_resources(status))
            .collect();
        let is_relevant = has_our_gate(spec) || !claims.is_empty();
        let is_waiting =
            is_relevant && !has_started(status) && pod.metadata.deletion_timestamp.is_none();
        let node = spec.node_name.as_deref().filter(|name| !name.is_empty());
        Some(Self {
            uid: pod.metadata.uid.as_deref().unwrap_or_default().into(),
            node: node.map(Into::into),
            resources: Resources::of_pod(spec),
            owner: OwnerId::read(&pod.metadata),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            waiting: is_waiting.then(|| Box::new(Waiting::read(&pod.metadata, spec, status))),
            created: pod
                .metadata
                .creation_timestamp
                .as_ref()
                .map(|time| time.0)
                .unwrap_or_default(),
            grace_seconds: spec
                .termination_grace_period_seconds
                .map_or(DEFAULT_GRACE_SECONDS, |seconds| {
                    seconds.clamp(0, u32::MAX.into()) as u32
                }),
            deletion: Deletion::read(&pod.metadata, spec),
            priority: spec.priority.unwrap_or(0),
            disruption: Disruption::read(
                PodLabels::new(pod.metadata.labels.as_ref().filter(|_| !claims.is_empty())),
                status,
            ),
            role: PodRole::read(&pod.metadata, spec, &claims),
            mobility: (has_started(status) && !claims.is_empty())
                .then(|| Mobility::read(&pod.metadata, spec).map(Arc::new))
                .flatten(),
            autosized: Autosized::read(&pod.metadata, spec).map(Arc::new),
            rare: RareFields::read(&pod.metadata, spec),
            claims,
            quota_usage: QuotaUsage::read(pod).map(Arc::new),
            waits_for_device_plugin: node.is_none()
                && pod.metadata.deletion_timestamp.is_none()
                && untranslated_resource(spec).is_some()
                && !NodeConstraints::read(spec).forbids_label(GPU_NODE_LABEL),
        })
    }

    /// When its grace period ends, if it is being deleted.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.rare.as_ref()?.deadline
    }

    /// The name of its PodGroup.
    pub fn group(&self) -> Option<&str> {
        self.rare.as_ref()?.group.as_deref()
    }

    /// Where the pod ran that it has replaced in a move.
    pub fn moved_from(&self) -> Option<&str> {
        self.rare.as_ref()?.moved_from.as_deref()
    }

    /// The pods that its required anti-affinity keeps away.
    pub fn avoids(&self) -> &[LabelSelector] {
        self.rare.as_ref().map_or(&[], |rare| &rare.avoids)
    }

    /// Its own value. An error is the message for the user.
    pub fn idle_after(&self) -> Option<&Result<IdleAfter, String>> {
        self.rare.as_ref()?.idle_after.as_ref()
    }

    /// The value of its [`IDLE_CHECK_ANNOTATION`].
    pub fn idle_check(&self) -> Option<&str> {
        self.rare.as_ref()?.idle_check.as_deref()
    }

    /// The texts that its replicas, or the other pods of its node, have too.
    pub(crate) fn repeated_texts(&mut self) -> impl Iterator<Item = &mut Arc<str>> {
        let templates = self.claims.iter_mut().flat_map(|each| &mut each.template);
        templates
            .chain(&mut self.node)
            .chain([&mut self.disruption.labels.0])
    }

    /// Whether the scheduler has found no node for it, or one of its claims is overdue. The
    /// scheduler reports nothing about a pod that lacks a claim.
    pub fn is_stuck(&self, lacks_claim: bool, now: Timestamp) -> bool {
        let is_overdue = lacks_claim && self.age(now) > CLAIM_CREATION_TIMEOUT;
        let is_stuck = |waiting: &Waiting| waiting.unschedulable || is_overdue;
        self.node.is_none() && self.waiting.as_deref().is_some_and(is_stuck)
    }

    pub fn reference(&self, key: &ObjectKey) -> PodReference {
        PodReference {
            namespace: key.namespace().into(),
            name: key.name().into(),
            uid: self.uid.to_string(),
        }
    }

    /// Zero if the API server's clock is ahead of ours.
    pub fn age(&self, now: Timestamp) -> Duration {
        now.duration_since(self.created)
            .try_into()
            .unwrap_or_default()
    }

    /// Whether it still waits behind our scheduling gate.
    pub fn is_gated(&self) -> bool {
        self.waiting.as_ref().is_some_and(|waiting| waiting.gated)
    }
}

/// One entry of a pod's `resourceClaims`.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRef {
    /// `None` until the claim has been created from the template.
    pub claim: Option<Box<str>>,
    pub template: Option<Arc<str>>,
}

impl ClaimRef {
    /// The scheduler makes this claim itself, for the resource that a DeviceClass stands for.
    fn for_extended_resources(status: &core::PodStatus) -> Option<Self> {
        let claim = status.extended_resource_claim_status.as_ref()?;
        Some(Self {
            claim: Some(claim.resource_claim_name.as_str().into()),
            template: None,
        })
    }

    fn read(reference: &core::PodResourceClaim, status: &core::PodStatus) -> Self {
        let mut statuses = status.resource_claim_statuses.iter().flatten();
        let created = statuses.find(|status| status.name == reference.name);
        let created_name = created.and_then(|status| status.resource_claim_name.as_deref());
        let name = reference.resource_claim_name.as_deref().or(created_name);
        Self {
            claim: name.map(Into::into),
            template: reference
                .resource_claim_template_name
                .as_deref()
                .map(Into::into),
        }
    }
}

/// What a pod's owner makes of its deletion.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Deletion {
    #[default]
    Harmless,
    /// A Job counts it as a failed try, unless the pod has lost the Job's finalizer.
    CountedByJob,
    /// The pod is meant to run once, as a step of a workflow is.
    MayFailOwner,
}

impl Deletion {
    fn read(metadata: &ObjectMeta, spec: &core::PodSpec) -> Self {
        let mut owners = metadata.owner_references.iter().flatten();
        if owners.any(|owner| owner.kind == "Job" && owner.api_version == "batch/v1") {
            Self::CountedByJob
        } else if spec
            .restart_policy
            .as_deref()
            .is_none_or(|policy| policy == "Always")
        {
            Self::Harmless
        } else {
            Self::MayFailOwner
        }
    }
}

/// The fields of a pod that matter only until it has started.
#[derive(Clone, Debug, Default)]
pub struct Waiting {
    /// The pod's `resourceVersion`.
    pub version: String,
    /// Which nodes it may run on.
    pub node_constraints: NodeConstraints,
    /// Whether it has our scheduling gate.
    pub gated: bool,
    /// Whether it has any other scheduling gate.
    pub held_by_others: bool,
    /// Whether the scheduler has tried it and found no node.
    pub unschedulable: bool,
    /// Whether a host port or its anti-affinity keeps its replicas on different nodes.
    pub is_one_per_node: bool,
    /// The names of its PersistentVolumeClaims.
    pub volume_claims: Vec<Box<str>>,
    /// Its `nominatedNodeName`.
    pub nominated_node: Option<Box<str>>,
    /// When its kubelet accepted it.
    pub start_time: Option<Timestamp>,
    /// Its `schedulerName`, unless that is the default.
    pub other_scheduler: Option<Box<str>>,
    pub preemptor: Preemptor,
    pub strategy: Option<Strategy>,
    pub gpu_strategy: Option<GpuStrategy>,
    pub preferences: Preferences,
    /// What its generated templates have to request, by template name.
    pub gpu_requests: BTreeMap<String, GpuRequest>,
}

impl Waiting {
    fn read(metadata: &ObjectMeta, spec: &core::PodSpec, status: &core::PodStatus) -> Self {
        let annotation = |name| Some(metadata.annotations.as_ref()?.get(name)?.as_str());
        let mut gates = spec.scheduling_gates.iter().flatten();
        Self {
            version: metadata.resource_version.clone().unwrap_or_default(),
            node_constraints: NodeConstraints::read(spec),
            gated: has_our_gate(spec),
            held_by_others: gates.any(|gate| gate.name != SCHEDULING_GATE),
            unschedulable: is_unschedulable(status),
            is_one_per_node: is_one_per_node(metadata, spec),
            volume_claims: claim_names(metadata, spec),
            nominated_node: status
                .nominated_node_name
                .as_deref()
                .filter(|name| !name.is_empty())
                .map(Into::into),
            start_time: status.start_time.as_ref().map(|time| time.0),
            other_scheduler: spec
                .scheduler_name
                .as_deref()
                .filter(|name| *name != "default-scheduler")
                .map(Into::into),
            preemptor: Preemptor::read(spec, status),
            strategy: annotation(PLACEMENT_ANNOTATION).and_then(|text| text.parse().ok()),
            gpu_strategy: GpuStrategy::of_pod(annotation).ok().flatten(),
            preferences: Preferences::read(spec),
            gpu_requests: annotation(REQUESTS_ANNOTATION)
                .map(read_gpu_requests)
                .unwrap_or_default(),
        }
    }
}

/// A GPU resource that one of the pod's containers asks for without a generated claim.
pub fn untranslated_resource(spec: &core::PodSpec) -> Option<String> {
    let is_translated = |container: &core::Container| {
        let resources = container.resources.iter();
        let mut claims = resources.flat_map(|resources| resources.claims.iter().flatten());
        claims.any(|claim| claim.name.starts_with(CLAIM_PREFIX))
    };
    let containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    containers
        .filter(|container| !is_translated(container))
        .find_map(|container| limits_of(container, is_gpu_resource).into_keys().next())
}

fn is_one_per_node(metadata: &ObjectMeta, spec: &core::PodSpec) -> bool {
    let mut ports = spec
        .containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten());
    let selects_itself =
        |selector| PodLabels::new(metadata.labels.as_ref()).match_selector(selector);
    ports.any(|port| port.host_port > Some(0)) || avoided_pods(spec).any(selects_itself)
}

fn avoided_pods(spec: &core::PodSpec) -> impl Iterator<Item = &LabelSelector> {
    let apart = spec.affinity.as_ref().and_then(|all| {
        all.pod_anti_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    apart
        .into_iter()
        .flatten()
        .filter_map(|term| term.label_selector.as_ref())
}

fn has_our_gate(spec: &core::PodSpec) -> bool {
    spec.scheduling_gates
        .iter()
        .flatten()
        .any(|gate| gate.name == SCHEDULING_GATE)
}

fn has_started(status: &core::PodStatus) -> bool {
    let mut containers = status
        .container_statuses
        .iter()
        .chain(&status.init_container_statuses)
        .flatten();
    status.phase.as_deref() == Some("Running")
        || containers.any(|container| container.container_id.is_some())
}

fn is_unschedulable(status: &core::PodStatus) -> bool {
    status.conditions.iter().flatten().any(|condition| {
        condition.type_ == "PodScheduled"
            && condition.status == "False"
            && condition.reason.as_deref() != Some("SchedulingGated")
    })
}
