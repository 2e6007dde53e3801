//! This module places pods one by one in a copy of the cluster's state.
//!
//! It plays two parts: the controller, whose own code nominates a node and chooses victims, and the
//! scheduler, which allocates the pod's claims and binds the pod.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use serde_json::from_value;

use crate::{
    allocator::{Against, Allocator, Fit},
    autoscaling::NodeGroup,
    budget,
    explain::explain,
    model::{
        AllocatedDevice, Claim, GpuSizes, Node, ObjectKey, OwnerPod, Pod, Preemptor, Strategy,
        Waiting, in_namespace, quota_usage::QuotaUsage,
    },
    placement::{PendingPod, Planner},
    preemption::{self, BoundPods},
    quota::{self, QuotaExceeded},
    state::{ClusterState, PodClaims},
};

/// No real pod can have a colon in its name.
const PLANNED_PREFIX: &str = "planned:";

pub struct Settings {
    pub default_strategy: Strategy,
    pub has_free_gpu_taint: bool,
    pub may_preempt: bool,
    /// The nodes that are added for a pod that fits nowhere.
    pub new_nodes: Option<NodeGroup>,
    pub now: Timestamp,
}

pub struct Simulation {
    state: ClusterState,
    settings: Settings,
    planner: Planner,
    added_nodes: usize,
    /// The sizes that a generated template has to cover, including those of the new nodes.
    gpu_sizes: GpuSizes,
    created_pods: usize,
    victims: Vec<ObjectKey>,
}

#[derive(Clone)]
pub enum Outcome {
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

impl Simulation {
    pub fn new(state: ClusterState, settings: Settings) -> Self {
        let mut gpu_sizes = state.gpu_sizes();
        for mib in settings.new_nodes.iter().flat_map(NodeGroup::gpu_sizes_mib) {
            gpu_sizes.insert(mib);
        }
        Self {
            state,
            planner: Planner::new(settings.has_free_gpu_taint),
            settings,
            added_nodes: 0,
            gpu_sizes,
            created_pods: 0,
            victims: Vec::new(),
        }
    }

    pub fn state_mut(&mut self) -> &mut ClusterState {
        &mut self.state
    }

    pub fn added_nodes(&self) -> usize {
        self.added_nodes
    }

    /// Whether a pod has lost its place to a later one.
    pub fn was_preempted(&self, pod: &ObjectKey) -> bool {
        self.victims.contains(pod)
    }

    /// The victims that run in the cluster today.
    pub fn preempted_pods(&self) -> Vec<String> {
        let running = self
            .victims
            .iter()
            .filter(|key| !key.name().starts_with(PLANNED_PREFIX));
        running.map(ToString::to_string).collect()
    }

    /// A DaemonSet's pod has a `required_node`.
    pub fn place_pod(&mut self, template: &core::Pod, required_node: Option<&str>) -> Outcome {
        let within_quotas = check_quotas(&self.state, template);
        let object = self.create_pod(template);
        let key = ObjectKey::of(&object);
        let outcome = self.schedule(object, required_node, within_quotas);
        if !matches!(outcome, Outcome::Runs { .. }) {
            self.state.delete::<core::Pod>(key);
        }
        outcome
    }

    fn schedule(
        &mut self,
        mut object: core::Pod,
        required_node: Option<&str>,
        within_quotas: Result<(), QuotaExceeded>,
    ) -> Outcome {
        let key = ObjectKey::of(&object);
        let Some(pod) = self.state.pods().get(&key).cloned() else {
            return Outcome::LeftOut;
        };
        let Some(waiting) = pod.waiting.as_deref() else {
            return Outcome::LeftOut;
        };
        self.create_templates(key.namespace(), waiting);
        let claims = self.state.pod_claims(&key, &pod);
        let may_run_on = |name| {
            let node = self.state.node(name);
            node.is_some_and(|node| node.satisfies(&waiting.node_constraints))
        };
        if !may_need_our_gpus(&self.state, &claims) || !required_node.is_none_or(may_run_on) {
            return Outcome::LeftOut;
        }

        if let Err(error) = within_quotas {
            return Outcome::Waits {
                reason: error.to_string(),
            };
        }

        if required_node.is_none() {
            self.learn(&key, &pod);
        }
        let mut choice = self.choose_node(&key, &pod, required_node);
        if choice.is_err()
            && required_node.is_none()
            && let Some(added) = self.add_node(&waiting.node_constraints.labels)
        {
            choice = self.choose_node(&key, &pod, None);
            if choice.is_err() {
                self.remove_last_node(&added);
            }
        }
        if choice.is_err() && self.settings.may_preempt && self.preempt(&key, &pod, required_node) {
            choice = self.choose_node(&key, &pod, required_node);
        }
        let node = match choice {
            Ok(node) => node,
            Err(reason) => return Outcome::Waits { reason },
        };

        let gpus = self.allocate(&mut object, &pod, &node);
        object.spec.get_or_insert_default().node_name = Some(node.clone());
        self.state.apply(&object);
        Outcome::Runs { key, node, gpus }
    }

    /// Removes the pods that the controller would evict. Returns whether there are any.
    fn preempt(&mut self, key: &ObjectKey, pod: &Pod, required_node: Option<&str>) -> bool {
        let state = &self.state;
        let has_lower = state
            .pods()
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
        let tenants = BoundPods::new(state, self.settings.now, |_| false);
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
            self.state.count_eviction(key, &victim.labels);
            self.victims.push(key.clone());
        }
        !victims.is_empty()
    }

    /// A claim that was made for its pod goes with that pod.
    fn free_claim(&mut self, key: ObjectKey) {
        let staying = self
            .state
            .claims()
            .get(&key)
            .filter(|claim| claim.owner.is_none());
        let freed = staying.cloned().map(|claim| Claim {
            allocation: None,
            ..claim
        });
        self.state.set_claim(key, freed);
    }

    fn create_pod(&mut self, template: &core::Pod) -> core::Pod {
        self.created_pods += 1;
        let mut pod = template.clone();
        pod.metadata.name = Some(format!("{PLANNED_PREFIX}{}", self.created_pods));
        self.state.apply(&pod);
        pod
    }

    /// Creates the templates that the controller would generate for a translated pod.
    fn create_templates(&mut self, namespace: &str, waiting: &Waiting) {
        for request in waiting.gpu_requests.values() {
            let template = request.template(namespace, &self.gpu_sizes);
            if let Some(Ok(template)) = template.map(from_value::<api::ResourceClaimTemplate>) {
                self.state.apply(&template);
            }
        }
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
        let strategy = match waiting.strategy.unwrap_or(self.settings.default_strategy) {
            // Without a nomination, the scheduler spreads pods.
            Strategy::Off => Strategy::Spread,
            strategy => strategy,
        };
        let pending = PendingPod {
            specs: claims.specs().collect(),
            resources: pod.resources,
            node_constraints: &waiting.node_constraints,
            strategy,
        };
        let nomination = self.planner.nominate(state, &pending)?;
        Some(nomination.node.to_string())
    }

    /// Allocates a pod's claims on the node that was chosen, and names the new claims in the pod's
    /// status. Returns the names of all the pod's devices.
    fn allocate(&mut self, object: &mut core::Pod, pod: &Pod, node: &str) -> Vec<String> {
        let key = ObjectKey::of(object);
        let claims = self.state.pod_claims(&key, pod);
        let node = self.state.node(node);
        let allocated = node.and_then(|node| allocated_claims(&self.state, &key, &claims, node));
        let mut gpus: Vec<_> = self
            .state
            .existing_claims(&key, pod)
            .flat_map(device_names)
            .collect();

        let entries = object
            .spec
            .iter()
            .flat_map(|spec| spec.resource_claims.iter().flatten());
        let mut from_templates = entries.filter(|entry| entry.resource_claim_name.is_none());
        let mut statuses = Vec::new();
        for (claim_key, claim) in allocated.unwrap_or_default() {
            gpus.extend(device_names(&claim));
            if !self.state.claims().contains_key(&claim_key) {
                statuses.extend(
                    from_templates
                        .next()
                        .map(|entry| core::PodResourceClaimStatus {
                            name: entry.name.clone(),
                            resource_claim_name: Some(claim_key.name().into()),
                        }),
                );
            }
            self.state.set_claim(claim_key, Some(claim));
        }
        object
            .status
            .get_or_insert_default()
            .resource_claim_statuses = Some(statuses);
        gpus
    }

    /// Returns the node's name, or `None` if no node may be added.
    fn add_node(&mut self, labels: &BTreeMap<String, String>) -> Option<String> {
        let group = self.settings.new_nodes.as_ref()?;
        self.added_nodes += 1;
        let name = format!("new-node-{}", self.added_nodes);
        group.add_node(&mut self.state, &name, labels);
        Some(name)
    }

    /// Its name will be used again.
    fn remove_last_node(&mut self, name: &str) {
        self.state.delete_node_and_slices(name);
        self.added_nodes -= 1;
    }
}

fn check_quotas(state: &ClusterState, pod: &core::Pod) -> Result<(), QuotaExceeded> {
    let Some(usage) = QuotaUsage::read(pod) else {
        return Ok(());
    };
    let mut quotas = in_namespace(
        state.quotas(),
        pod.metadata.namespace.as_deref().unwrap_or_default(),
    );
    quotas.try_for_each(|each| quota::check(state, each, &usage, &BTreeMap::new()))
}

fn may_need_our_gpus(state: &ClusterState, claims: &PodClaims) -> bool {
    let may_be_ours = |class_name: &str| match state.classes().get(class_name) {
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
    let Fit::Yes(results) = allocator.fit(node, Against::Allocated) else {
        return None;
    };
    let owner = OwnerPod {
        name: pod.name().into(),
        uid: "".into(),
    };
    let mut allocated = Vec::new();
    for (index, (spec, existing)) in claims.open.iter().enumerate() {
        let key = match existing {
            Some((key, _)) => key.clone(),
            None => pod.sibling(&format!("{}:{index}", pod.name())),
        };
        let devices = results
            .iter()
            .filter(|result| allocator.requests[result.request].claim == index)
            .map(|result| AllocatedDevice {
                node: (*node.name).into(),
                device: node.gpus[result.gpu].name().into(),
                used: result.used,
            });
        let claim = Claim {
            owner: existing
                .as_ref()
                .map_or(Some(owner.clone()), |(_, claim)| claim.owner.clone()),
            quota_usage: existing
                .as_ref()
                .and_then(|(_, claim)| claim.quota_usage.clone()),
            uid: "".into(),
            spec: (*spec).clone(),
            allocation: Some(devices.collect()),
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
