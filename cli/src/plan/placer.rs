//! This file places pods one by one in a copy of the cluster's state. It does no I/O.
//!
//! It plays two parts: the controller, whose own code nominates a node, and the scheduler, which
//! allocates the pod's claims and binds the pod. It adds nodes when the user allows that.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde_json::{from_value, json};
use tranche_api::{cards::Card, device::PublishedDevice, slices::slices};
use tranche_scheduling::{
    allocator::{Against, Allocator, Fit},
    budget,
    explain::explain,
    model::{
        AllocatedDevice, Claim, GpuSizes, Node, ObjectKey, OwnerPod, Pod, Preemptor, Strategy,
        Waiting, in_namespace, quota_usage::QuotaUsage,
    },
    placement::{PendingPod, Planner},
    preemption::{self, Tenants},
    quota,
    state::{ClusterState, PodClaims},
};

use super::{
    existing::{Existing, OldPod},
    report::Placement,
    rollouts,
    workloads::{Replicas, Workload},
};

/// No real pod can have a colon in its name.
const PLANNED_PREFIX: &str = "planned:";

pub struct Placer {
    state: ClusterState,
    planner: Planner,
    default_strategy: Strategy,
    /// The GPUs of each node that is added. Empty if no node may be added.
    new_node_gpus: Vec<Card>,
    added_nodes: usize,
    /// The sizes that a generated template has to cover, including those of the new nodes.
    gpu_sizes: GpuSizes,
    created_pods: usize,
    may_preempt: bool,
    victims: Vec<ObjectKey>,
}

#[derive(Clone)]
enum Outcome {
    Runs {
        key: ObjectKey,
        node: String,
        gpus: Vec<String>,
    },
    Waits {
        reason: String,
    },
    /// The pod needs no GPU of ours, or its DaemonSet would not run on this node.
    LeftOut,
}

struct AddedNode {
    name: String,
    slices: Vec<api::ResourceSlice>,
}

impl Placer {
    pub fn new(
        state: ClusterState,
        default_strategy: Strategy,
        new_node_gpus: Vec<Card>,
        may_preempt: bool,
        has_free_gpu_taint: bool,
    ) -> Result<Self> {
        let mut placer = Self {
            state,
            planner: Planner::new(has_free_gpu_taint),
            default_strategy,
            new_node_gpus,
            added_nodes: 0,
            gpu_sizes: GpuSizes::default(),
            created_pods: 0,
            may_preempt,
            victims: Vec::new(),
        };
        // The sizes of a new node's GPUs are known only while such a node is there.
        let sample = placer.add_node(&BTreeMap::new())?;
        placer.gpu_sizes = placer.state.gpu_sizes();
        placer.remove_node(sample);
        Ok(placer)
    }

    pub fn added_nodes(&self) -> usize {
        self.added_nodes
    }

    /// Returns nothing for a workload that needs no GPU of ours.
    pub fn place_workload(
        &mut self,
        workload: &Workload,
        existing: Existing,
    ) -> Result<Vec<Placement>> {
        let outcomes = match workload.replicas {
            _ if existing.missing_resource.is_some() => {
                let reason = format!(
                    "no node has {}",
                    existing.missing_resource.unwrap_or_default()
                );
                let count = match workload.replicas {
                    Replicas::Count(count) => count as usize,
                    Replicas::OnePerNode => 1,
                };
                vec![Outcome::Waits { reason }; count]
            }
            Replicas::Count(count) => self.place_replicas(&workload.pod, count, existing)?,
            Replicas::OnePerNode => self.place_on_each_node(&workload.pod, existing.old_pods)?,
        };
        let mut placements = Vec::new();
        for (replica, outcome) in outcomes.into_iter().enumerate() {
            let mut placement = Placement {
                namespace: workload.key.namespace().into(),
                kind: workload.kind.clone(),
                name: workload.key.name().into(),
                replica,
                ..Placement::default()
            };
            match outcome {
                Outcome::Runs { key, node, gpus } => {
                    placement.key = Some(key);
                    placement.node = Some(node);
                    placement.gpus = gpus;
                }
                Outcome::Waits { reason } => placement.message = Some(reason),
                Outcome::LeftOut => continue,
            }
            placements.push(placement);
        }
        Ok(placements)
    }

    fn place_replicas(
        &mut self,
        template: &core::Pod,
        count: u64,
        existing: Existing,
    ) -> Result<Vec<Outcome>> {
        let mut old_pods = existing.old_pods;
        let mut outcomes: Vec<Outcome> = Vec::new();
        for ready in 0..count {
            self.keep_only(&mut old_pods, existing.min_available.saturating_sub(ready));
            let outcome = match outcomes.last() {
                // Once one replica does not fit, no later one does.
                Some(waits @ Outcome::Waits { .. }) => waits.clone(),
                _ => self.place_beside(&mut old_pods, template, None)?,
            };
            outcomes.push(outcome);
        }
        self.keep_only(&mut old_pods, 0);
        Ok(outcomes)
    }

    fn place_on_each_node(
        &mut self,
        template: &core::Pod,
        mut old_pods: Vec<OldPod>,
    ) -> Result<Vec<Outcome>> {
        let nodes = self.state.nodes().iter();
        let mut names: Vec<_> = nodes.map(|node| node.name.clone()).collect();
        names.sort();
        let mut outcomes = Vec::new();
        for name in names {
            let mut here = old_pods
                .extract_if(.., |pod| pod.node.as_deref() == Some(&name))
                .collect();
            outcomes.push(self.place_beside(&mut here, template, Some(&name))?);
            self.keep_only(&mut here, 0);
        }
        Ok(outcomes)
    }

    fn keep_only(&mut self, old_pods: &mut Vec<OldPod>, count: u64) {
        for pod in old_pods.drain(old_pods.len().min(count as usize)..) {
            pod.remove_from(&mut self.state);
        }
    }

    /// A rollout is stuck if a new pod fits only once the old pods have gone.
    fn place_beside(
        &mut self,
        old_pods: &mut Vec<OldPod>,
        template: &core::Pod,
        node: Option<&str>,
    ) -> Result<Outcome> {
        let outcome = self.place_pod(template, node)?;
        if old_pods.is_empty() || !matches!(outcome, Outcome::Waits { .. }) {
            return Ok(outcome);
        }
        self.keep_only(old_pods, 0);
        Ok(match self.place_pod(template, node)? {
            Outcome::Runs { .. } => Outcome::Waits {
                reason: rollouts::STUCK.into(),
            },
            other => other,
        })
    }

    /// A DaemonSet's pod has a `required_node`.
    fn place_pod(&mut self, template: &core::Pod, required_node: Option<&str>) -> Result<Outcome> {
        let within_quotas = check_quotas(&self.state, template);
        let object = self.create_pod(template);
        let key = ObjectKey::of(&object);
        let outcome = self.schedule(object, required_node, within_quotas)?;
        if !matches!(outcome, Outcome::Runs { .. }) {
            self.state.delete::<core::Pod>(key);
        }
        Ok(outcome)
    }

    fn schedule(
        &mut self,
        mut object: core::Pod,
        required_node: Option<&str>,
        within_quotas: Result<(), String>,
    ) -> Result<Outcome> {
        let key = ObjectKey::of(&object);
        let Some(pod) = self.state.pods.get(&key).cloned() else {
            return Ok(Outcome::LeftOut);
        };
        let Some(waiting) = pod.waiting.as_deref() else {
            return Ok(Outcome::LeftOut);
        };
        self.create_templates(key.namespace(), waiting)?;
        let claims = self.state.pod_claims(&key, &pod);
        let may_run_on = |name| {
            let node = self.state.node(name);
            node.is_some_and(|node| node.satisfies(&waiting.reach))
        };
        if !may_need_our_gpus(&self.state, &claims) || !required_node.is_none_or(may_run_on) {
            return Ok(Outcome::LeftOut);
        }

        if let Err(reason) = within_quotas {
            return Ok(Outcome::Waits { reason });
        }

        if required_node.is_none() {
            self.learn(&key, &pod);
        }
        let mut choice = self.choose_node(&key, &pod, required_node);
        if choice.is_err() && required_node.is_none() && !self.new_node_gpus.is_empty() {
            let added = self.add_node(&waiting.reach.labels)?;
            choice = self.choose_node(&key, &pod, None);
            if choice.is_err() {
                self.remove_node(added);
            }
        }
        if choice.is_err() && self.may_preempt && self.preempt(&key, &pod, required_node) {
            choice = self.choose_node(&key, &pod, required_node);
        }
        let node = match choice {
            Ok(node) => node,
            Err(reason) => return Ok(Outcome::Waits { reason }),
        };

        let gpus = self
            .allocate(&key, &pod, &node)
            .context("the chosen node has no room")?;
        object.spec.get_or_insert_default().node_name = Some(node.clone());
        let claims = self.state.pods.get(&key).map(|pod| pod.claims.clone());
        self.state.apply(&object);
        if let Some((pod, claims)) = self.state.pods.get_mut(&key).zip(claims) {
            pod.claims = claims;
        }
        Ok(Outcome::Runs { key, node, gpus })
    }

    /// Removes the pods that the controller would evict. Returns whether there are any.
    fn preempt(&mut self, key: &ObjectKey, pod: &Pod, required_node: Option<&str>) -> bool {
        let state = &self.state;
        let has_lower = state
            .pods
            .values()
            .any(|other| other.priority < pod.priority);
        if !has_lower || !can_create_claims(state, key, pod) {
            return false;
        }
        // The plan leaves volumes and pod affinity aside.
        let mut pod = pod.clone();
        if let Some(waiting) = pod
            .waiting
            .as_mut()
            .filter(|waiting| waiting.preemptor != Preemptor::Never)
        {
            waiting.preemptor = Preemptor::Plain;
        }
        let tenants = Tenants::new(state, jiff::Timestamp::now(), |_| false);
        let only_node = required_node.and_then(|name| state.node(name));
        let victims = preemption::choose(state, &tenants, (key, &pod), only_node)
            .map(|choice| choice.victims)
            .unwrap_or_default();
        for (key, victim) in &victims {
            for name in victim
                .claims
                .iter()
                .filter_map(|reference| reference.claim.as_deref())
            {
                self.free_claim(key.sibling(name));
            }
            self.state.delete::<core::Pod>(key.clone());
            self.victims.push(key.clone());
        }
        !victims.is_empty()
    }

    fn free_claim(&mut self, key: ObjectKey) {
        let stays = self.state.claim_owners.remove(&key).is_none();
        let claim = self.state.claims.get(&key).filter(|_| stays).cloned();
        self.state.set_claim(
            key,
            claim.map(|claim| Claim {
                bookings: None,
                ..claim
            }),
        );
    }

    /// Corrects the pods of the plan that have lost their place to a later one.
    pub fn mark_preempted(&self, pods: &mut [Placement]) {
        for pod in pods.iter_mut().filter(|pod| {
            pod.key
                .as_ref()
                .is_some_and(|key| self.victims.contains(key))
        }) {
            pod.node = None;
            pod.gpus.clear();
            pod.message = Some("a pod of higher priority would preempt it".into());
        }
    }

    /// The victims that run in the cluster today.
    pub fn preempted_pods(&self) -> Vec<String> {
        let running = self
            .victims
            .iter()
            .filter(|key| !key.name().starts_with(PLANNED_PREFIX));
        running.map(ToString::to_string).collect()
    }

    fn create_pod(&mut self, template: &core::Pod) -> core::Pod {
        self.created_pods += 1;
        let mut pod = template.clone();
        pod.metadata.name = Some(format!("{PLANNED_PREFIX}{}", self.created_pods));
        self.state.apply(&pod);
        pod
    }

    /// Creates the templates that the controller would generate for a translated pod.
    fn create_templates(&mut self, namespace: &str, waiting: &Waiting) -> Result<()> {
        for request in waiting.asks.values() {
            if let Some(template) = request.template(namespace, &self.gpu_sizes) {
                let template: api::ResourceClaimTemplate = from_value(template)?;
                self.state.apply(&template);
            }
        }
        Ok(())
    }

    /// Adds a pod to the planner's history, if the planner is going to choose its node.
    fn learn(&mut self, key: &ObjectKey, pod: &Pod) {
        let claims = self.state.pod_claims(key, pod);
        let is_tied = claims
            .tied_to
            .is_some_and(|name| self.state.node(name).is_some());
        if !is_tied && can_create_claims(&self.state, key, pod) {
            let specs: Vec<_> = claims.specs().collect();
            self.planner.learn(&specs, pod.resources);
        }
    }

    /// Returns the name of the node, or the reason why the pod would wait.
    fn choose_node(
        &mut self,
        key: &ObjectKey,
        pod: &Pod,
        required_node: Option<&str>,
    ) -> Result<String, String> {
        let node = self.find_node(key, pod, required_node);
        node.ok_or_else(|| reason_to_wait(&self.state, key, pod))
    }

    fn find_node(&mut self, key: &ObjectKey, pod: &Pod, required: Option<&str>) -> Option<String> {
        let state = &self.state;
        let waiting = pod.waiting.as_ref()?;
        let claims = state.pod_claims(key, pod);
        if !can_create_claims(state, key, pod) {
            return None;
        }
        let only_node = claims.tied_to.or(required);
        if let Some(node) = only_node.and_then(|name| state.node(name)) {
            let fits = pod.resources.fits_in(node.free_resources())
                && allocated_claims(state, key, &claims, node).is_some();
            return fits.then(|| node.name.to_string());
        }
        let strategy = match waiting.strategy.unwrap_or(self.default_strategy) {
            // Without a nomination, the scheduler spreads pods.
            Strategy::Off => Strategy::Spread,
            strategy => strategy,
        };
        let pending = PendingPod {
            demands: claims.specs().collect(),
            resources: pod.resources,
            reach: &waiting.reach,
            strategy,
        };
        let nomination = self.planner.nominate(state, &pending)?;
        Some(nomination.node.to_string())
    }

    /// Allocates a pod's claims on a node, and returns the names of all the pod's devices.
    fn allocate(&mut self, key: &ObjectKey, pod: &Pod, node: &str) -> Option<Vec<String>> {
        let claims = self.state.pod_claims(key, pod);
        let allocated = allocated_claims(&self.state, key, &claims, self.state.node(node)?)?;

        let mut gpus = Vec::new();
        for claim in self.state.existing_claims(key, pod) {
            gpus.extend(device_names(claim));
        }
        for (claim_key, claim) in allocated {
            gpus.extend(device_names(&claim));
            if !self.state.claims.contains_key(&claim_key) {
                self.give_to_pod(&claim_key, key);
            }
            self.state.set_claim(claim_key, Some(claim));
        }
        Some(gpus)
    }

    /// Records a new claim as made from the first of a pod's templates that has none yet.
    fn give_to_pod(&mut self, claim: &ObjectKey, key: &ObjectKey) {
        let Some(pod) = self.state.pods.get_mut(key) else {
            return;
        };
        if let Some(reference) = pod
            .claims
            .iter_mut()
            .find(|reference| reference.claim.is_none())
        {
            reference.claim = Some(claim.name().into());
        }
        let owner = OwnerPod {
            name: key.name().into(),
            uid: pod.uid.clone(),
        };
        self.state.claim_owners.insert(claim.clone(), owner);
    }

    /// The node gets these labels, and more CPU and memory than any pod needs.
    fn add_node(&mut self, labels: &BTreeMap<String, String>) -> Result<AddedNode> {
        self.added_nodes += 1;
        let name = format!("new-node-{}", self.added_nodes);
        let node: core::Node = from_value(json!({
            "metadata": {"name": name, "labels": labels},
            "status": {"allocatable": {"cpu": "1M", "memory": "1Pi", "pods": "110"}},
        }))?;
        self.state.apply(&node);

        let mut devices = Vec::new();
        for (index, card) in (0..).zip(&self.new_node_gpus) {
            let device = card.offer(&name, index);
            devices.push(PublishedDevice {
                name: format!("gpu-{index}"),
                ..device
            });
        }
        let slices = slices(&name, &devices, self.state.cluster);
        for slice in &slices {
            self.state.apply(slice);
        }
        Ok(AddedNode { name, slices })
    }

    /// Only the node that was added last may be removed, because its name will be used again.
    fn remove_node(&mut self, node: AddedNode) {
        for slice in &node.slices {
            self.state
                .delete::<api::ResourceSlice>(ObjectKey::of(slice));
        }
        self.state
            .delete::<core::Node>(ObjectKey::new("", &node.name));
        self.added_nodes -= 1;
    }
}

fn check_quotas(state: &ClusterState, pod: &core::Pod) -> Result<(), String> {
    let Some(usage) = QuotaUsage::read(pod) else {
        return Ok(());
    };
    let mut quotas = in_namespace(
        &state.quotas,
        pod.metadata.namespace.as_deref().unwrap_or_default(),
    );
    quotas.try_for_each(|each| quota::check(state, each, &usage, &BTreeMap::new()))
}

fn may_need_our_gpus(state: &ClusterState, claims: &PodClaims) -> bool {
    let may_be_ours = |class_name: &str| match state.classes.get(class_name) {
        Some(class) => class.ours,
        // A misspelling of one of our classes should be reported, not passed over.
        None => class_name.contains("tranche"),
    };
    let mut sub_requests = claims.specs().flat_map(|spec| spec.sub_requests());
    claims.tied_to.is_some()
        || !claims.missing.is_empty()
        || sub_requests.any(|sub_request| may_be_ours(&sub_request.class))
}

/// Whether all templates exist, and the claims made from them fit in the budget together.
fn can_create_claims(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> bool {
    state.pod_claims(key, pod).missing.is_empty() && budget::check_pod(state, key, pod).is_ok()
}

/// A pod's unallocated claims as the scheduler would allocate them on a node, if they fit there.
fn allocated_claims(
    state: &ClusterState,
    pod: &ObjectKey,
    claims: &PodClaims,
    node: &Node,
) -> Option<Vec<(ObjectKey, Claim)>> {
    let allocator = Allocator::for_specs(state, claims.specs()).ok()?;
    let Fit::Yes(results) = allocator.fit(node, Against::Booked) else {
        return None;
    };
    let mut allocated = Vec::new();
    for (index, (spec, existing)) in claims.open.iter().enumerate() {
        let key = match existing {
            Some((key, _)) => key.clone(),
            None => pod.sibling(&format!("{}:{index}", pod.name())),
        };
        let devices = results
            .iter()
            .filter(|result| allocator.needs[result.need].claim == index)
            .map(|result| AllocatedDevice {
                node: (*node.name).into(),
                device: node.gpus[result.gpu].name().into(),
                used: result.used,
            });
        let claim = Claim {
            uid: "".into(),
            demand: (*spec).clone(),
            bookings: Some(devices.collect()),
            refusal: None,
            sizes: None,
            does_without_mps: false,
        };
        allocated.push((key, claim));
    }
    Some(allocated)
}

fn device_names(claim: &Claim) -> impl Iterator<Item = String> {
    let devices = claim.allocated_devices().iter();
    devices.map(|allocated| allocated.device.to_string())
}

fn reason_to_wait(state: &ClusterState, key: &ObjectKey, pod: &Pod) -> String {
    if let Some(explanation) = explain(state, key, pod) {
        return explanation.message;
    }
    match state.pod_claims(key, pod).missing.first() {
        Some(name) => format!("there is no claim or template {name}"),
        None => "no node that it may run on has its GPUs, CPU and memory free together".into(),
    }
}
