//! This module places pods one by one in a copy of the cluster's state.
//!
//! It plays two parts: the controller, whose own code nominates a node and gives verdicts, and the
//! scheduler, which allocates the pod's claims and binds the pod.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::{
    api::{core::v1 as core, resource::v1 as api},
    apimachinery::pkg::apis::meta::v1::Time,
};
use serde_json::from_value;
use tranche_api::kept_room::Move;

use crate::{
    allocator::{Against, Allocator, Fit},
    autoscaling::NodeGroup,
    budget::{Charge, Charges, Limits},
    model::{
        AllocatedDevice, Claim, GpuSizes, HeldSizes, Now, ObjectKey, OwnerPod, Pod, Strategy,
        Waiting, in_namespace,
        quota_usage::{QuotaUsage, ResourceAmounts},
    },
    placement::{PendingPod, Planner, WaitingPods, choose_gpus, order_for},
    queue::{self, Queue, Verdict},
    quota::{self, QuotaExceeded},
    state::{ClusterState, Nomination, PodClaims},
};

/// No real pod can have a colon in its name.
const PLANNED_PREFIX: &str = "planned:";
/// Only so many of the pods that wait in the cluster count for the choice of a GPU.
const MAX_WAITING_PODS: usize = 64;

pub struct Settings {
    pub queue: queue::Settings,
    /// The nodes that are added for a pod that fits nowhere.
    pub new_nodes: Option<NodeGroup>,
    pub now: Now,
}

pub struct Simulation {
    state: ClusterState,
    settings: Settings,
    planner: Planner,
    held_sizes: HeldSizes,
    added_nodes: usize,
    /// The sizes that a generated template has to cover, including those of the new nodes.
    gpu_sizes: GpuSizes,
    created_pods: usize,
    victims: Vec<ObjectKey>,
    idle_victims: Vec<ObjectKey>,
    moves: Vec<Move>,
    totals: Totals,
}

/// These are added to as pods are placed, and worked out anew after any other change.
#[derive(Default)]
struct Totals {
    /// By namespace and priority: the budget that a new pod has to leave to others.
    budgets: HashMap<(String, i32), Charge>,
    /// What is used of each quota.
    quotas: HashMap<ObjectKey, ResourceAmounts>,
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
            held_sizes: state.held_sizes(),
            planner: Planner::for_bound_pods(&state, settings.queue.has_free_gpu_taint),
            state,
            totals: Totals::default(),
            settings,
            added_nodes: 0,
            gpu_sizes,
            created_pods: 0,
            victims: Vec::new(),
            idle_victims: Vec::new(),
            moves: Vec::new(),
        }
    }

    pub fn state_mut(&mut self) -> &mut ClusterState {
        self.totals = Totals::default();
        &mut self.state
    }

    pub fn added_nodes(&self) -> usize {
        self.added_nodes
    }

    /// Whether a pod has lost its place to a later one.
    pub fn was_preempted(&self, pod: &ObjectKey) -> bool {
        self.victims.contains(pod)
    }

    /// Where a pod has gone to make room for a later one.
    pub fn move_of(&self, pod: &ObjectKey) -> Option<&Move> {
        self.moves
            .iter()
            .find(|each| ObjectKey::from(&each.pod) == *pod)
    }

    /// The moves of pods that run in the cluster today.
    pub fn moved_pods(&self) -> impl Iterator<Item = &Move> {
        self.moves
            .iter()
            .filter(|each| !each.pod.name.starts_with(PLANNED_PREFIX))
    }

    /// The victims that run in the cluster today.
    pub fn preempted_pods(&self) -> Vec<String> {
        let running = self
            .victims
            .iter()
            .filter(|key| !key.name().starts_with(PLANNED_PREFIX));
        running.map(ToString::to_string).collect()
    }

    /// Those of the victims that go because they are idle.
    pub fn reclaimed_pods(&self) -> Vec<String> {
        self.idle_victims.iter().map(ToString::to_string).collect()
    }

    /// A DaemonSet's pod has a `required_node`.
    pub fn place_pod(&mut self, template: &core::Pod, required_node: Option<&str>) -> Outcome {
        let within_quotas = self.check_quotas(template);
        let object = self.create_pod(template, required_node);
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

        self.state
            .recent_sizes_mut()
            .observe(&self.held_sizes, self.settings.now.timestamp);
        let within_budget = self.is_within_budget(&key, &pod);
        if required_node.is_none() && within_budget {
            self.learn(&key, &pod);
        }
        let mut node = within_budget
            .then(|| self.find_node(&key, required_node))
            .flatten();
        if node.is_none() && required_node.is_none() {
            node = self.find_new_node(&key, &pod, &waiting.node_constraints.labels);
        }
        let nomination = match node.map_or_else(|| self.follow_verdict(&key, required_node), Ok) {
            Ok(nomination) => nomination,
            Err(reason) => return Outcome::Waits { reason },
        };

        let gpus = self.allocate(&mut object, &pod, &nomination);
        let node = nomination.node.to_string();
        object.spec.get_or_insert_default().node_name = Some(node.clone());
        object.status.get_or_insert_default().phase = Some("Running".into());
        self.state.apply(&object);
        self.add_to_totals(&key);
        Outcome::Runs { key, node, gpus }
    }

    fn find_new_node(
        &mut self,
        key: &ObjectKey,
        pod: &Pod,
        labels: &BTreeMap<String, String>,
    ) -> Option<Nomination> {
        let added = self.add_node(labels)?;
        // The new node may be the first to tell how large a whole GPU is.
        let node = self
            .is_within_budget(key, pod)
            .then(|| self.find_node(key, None))
            .flatten();
        if node.is_none() {
            self.remove_last_node(&added);
        }
        node
    }

    /// For a pod that has found no room. Returns its node, or the reason why it would wait.
    fn follow_verdict(
        &mut self,
        key: &ObjectKey,
        required_node: Option<&str>,
    ) -> Result<Nomination, String> {
        let mut verdicts =
            Queue::preview(&self.state, None, self.settings.queue, self.settings.now);
        let verdict = verdicts.remove(key);
        if let Some(queue::Outcome::Preempts(_, room)) =
            verdict.as_ref().map(|verdict| &verdict.outcome)
        {
            for victim in &room.victims {
                if room.is_idle_victim(&victim.uid) {
                    self.idle_victims.push(victim.into());
                }
                match room.move_of(&victim.uid) {
                    Some(to) => {
                        self.state_mut().move_planned_pod(to);
                        self.moves.push(to.clone());
                    }
                    None => self.evict(&victim.into()),
                }
            }
            if let Some(node) = self.find_node(key, required_node) {
                return Ok(node);
            }
        }
        Err(reason_to_wait(&self.state, key, verdict))
    }

    fn evict(&mut self, key: &ObjectKey) {
        let Some(victim) = self.state.pods().get(key).cloned() else {
            return;
        };
        for name in victim
            .claims
            .iter()
            .filter_map(|reference| reference.claim.as_deref())
        {
            self.free_claim(key.sibling(name));
        }
        self.state_mut().delete::<core::Pod>(key.clone());
        if !victim.is_terminating {
            self.state.count_eviction(key, &victim.disruption);
            self.victims.push(key.clone());
        }
    }

    fn check_quotas(&mut self, pod: &core::Pod) -> Result<(), QuotaExceeded> {
        let Some(usage) = QuotaUsage::read(pod) else {
            return Ok(());
        };
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let quotas = in_namespace(self.state.quotas(), namespace);
        quotas
            .filter(|(_, each)| quota::applies(each, &usage))
            .try_for_each(|(key, each)| {
                let entry = self.totals.quotas.entry(key.clone());
                let used = entry.or_insert_with(|| quota::used(&self.state, namespace, each));
                quota::check_beside(used, (key, each), &usage)
            })
    }

    /// Whether all templates exist, and the claims made from them fit in the budget together.
    fn is_within_budget(&mut self, key: &ObjectKey, pod: &Pod) -> bool {
        let (state, namespace) = (&self.state, key.namespace());
        let claims = state.pod_claims(key, pod);
        if !claims.missing.is_empty() || !state.has_budget(namespace) {
            return claims.missing.is_empty();
        }
        let (charges, limits) = (Charges::new(state), Limits::of(state, namespace));
        let specs = claims.specs_without_claim();
        let asked = specs
            .map(|spec| limits.count(charges.of_spec(spec), pod.claims.len()))
            .sum();
        let entry = self.totals.budgets.entry((namespace.into(), pod.priority));
        let ahead = entry.or_insert_with(|| queue::budget_ahead(state, key, pod.priority));
        limits.check(*ahead, asked).is_ok()
    }

    fn add_to_totals(&mut self, key: &ObjectKey) {
        let Some(pod) = self.state.pods().get(key) else {
            return;
        };
        let charges = Charges::new(&self.state);
        let own = self.state.existing_claims(key, pod).filter(|claim| {
            claim
                .owner
                .as_ref()
                .is_some_and(|owner| owner.uid == pod.uid)
        });
        let held: Charge = own.map(|claim| charges.held_by(claim)).sum();
        let budgets = &mut self.totals.budgets;
        budgets.retain(|(namespace, priority), _| {
            namespace != key.namespace() || *priority == pod.priority
        });
        budgets
            .entry((key.namespace().into(), pod.priority))
            .and_modify(|ahead| *ahead = *ahead + held);
        for (quota_key, each) in in_namespace(self.state.quotas(), key.namespace()) {
            let usage = pod
                .quota_usage
                .as_deref()
                .filter(|usage| each.scopes.cover(&usage.scopes));
            if let (Some(used), Some(usage)) = (self.totals.quotas.get_mut(quota_key), usage) {
                quota::add(used, usage);
            }
        }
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
            ..*claim
        });
        self.state.set_claim(key, freed);
    }

    /// The plan leaves volumes and rules about other pods aside.
    fn create_pod(&mut self, template: &core::Pod, required_node: Option<&str>) -> core::Pod {
        self.created_pods += 1;
        let mut pod = template.clone();
        pod.metadata.name = Some(format!("{PLANNED_PREFIX}{}", self.created_pods));
        pod.metadata.uid = pod.metadata.name.clone();
        pod.metadata.creation_timestamp = Some(Time(self.settings.now.timestamp));
        pod.spec.get_or_insert_default().volumes = None;
        self.state.apply(&pod);
        self.state
            .restrict_planned_pod(&ObjectKey::of(&pod), required_node);
        pod
    }

    /// Creates the templates that the controller would generate for a translated pod.
    fn create_templates(&mut self, namespace: &str, waiting: &Waiting) {
        for request in waiting.gpu_requests.values() {
            let template = request.template(namespace, &self.gpu_sizes, self.state.cluster());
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
        if !is_tied {
            let specs: Vec<_> = claims.specs().collect();
            self.planner.learn(&specs, pod.resources);
        }
    }

    fn find_node(&mut self, key: &ObjectKey, required: Option<&str>) -> Option<Nomination> {
        let state = &self.state;
        let pod = state.pods().get(key)?;
        let waiting = pod.waiting.as_ref()?;
        let claims = state.pod_claims(key, pod);
        let settings = self.settings.queue;
        let (strategy, gpu_strategy) = match waiting.strategy.unwrap_or(settings.default_strategy) {
            strategy
                if strategy != Strategy::Off
                    && !state
                        .preferences_matter(&waiting.preferences, &waiting.node_constraints) =>
            {
                (strategy, waiting.gpu_strategy)
            }
            // Without a nomination, the scheduler spreads pods.
            _ => (Strategy::Spread, None),
        };
        let unbound: Vec<_> = state
            .unbound_pods()
            .filter(|other| other.key != key)
            .take(MAX_WAITING_PODS)
            .collect();
        let others = WaitingPods::new(state, &unbound, self.settings.now.timestamp);
        let pending = PendingPod {
            specs: claims.specs().collect(),
            resources: pod.resources,
            node_constraints: &waiting.node_constraints,
            strategy,
            gpu_strategy: gpu_strategy.or(Some(settings.default_gpu_strategy)),
            owner: pod.owner,
        };
        match claims
            .tied_to
            .or(required)
            .and_then(|name| state.node(name))
        {
            Some(node) if pod.resources.fits_in(node.free_resources()) => {
                choose_gpus(state, node, &pending, &others)
            }
            Some(_) => None,
            None => self
                .planner
                .nominate_among(state, state.nodes(), &pending, &others),
        }
    }

    /// Allocates a pod's claims on the node that was chosen, and names the new claims in the pod's
    /// status. Returns the names of all the pod's devices.
    fn allocate(
        &mut self,
        object: &mut core::Pod,
        pod: &Pod,
        nomination: &Nomination,
    ) -> Vec<String> {
        let key = ObjectKey::of(object);
        let claims = self.state.pod_claims(&key, pod);
        let allocated = allocated_claims(&self.state, &key, &claims, nomination);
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
            for device in claim.allocated_devices() {
                if let Some(gpu) = self.state.gpu(device) {
                    self.held_sizes.add(&gpu.model, device.used);
                }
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

/// A pod's unallocated claims as the scheduler would allocate them on a node, if they fit there.
fn allocated_claims(
    state: &ClusterState,
    pod: &ObjectKey,
    claims: &PodClaims,
    nomination: &Nomination,
) -> Option<Vec<(ObjectKey, Claim)>> {
    let node = state.node(&nomination.node)?;
    let order = order_for(node, nomination);
    let allocator = Allocator::for_specs(state, claims.specs()).ok()?;
    let Fit::Yes(results) = allocator.fit_in_order(node, &order, Against::Allocated) else {
        return None;
    };
    let owner = OwnerPod::new(pod, pod.name());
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
            generated_at: None,
            sizes: None,
            does_without_mps: false,
            usage: None,
        };
        allocated.push((key, claim));
    }
    Some(allocated)
}

fn device_names(claim: &Claim) -> impl Iterator<Item = String> {
    let devices = claim.allocated_devices().iter();
    devices.map(|allocated| allocated.device.to_string())
}

fn reason_to_wait(state: &ClusterState, key: &ObjectKey, verdict: Option<Verdict>) -> String {
    if let Some(verdict) = verdict
        && let Some(explanation) = &verdict.explanation
    {
        return verdict
            .obstacle
            .map_or(explanation.message.clone(), |obstacle| {
                format!("{}; {obstacle}", explanation.message)
            });
    }
    match state
        .unbound_pod(key)
        .and_then(|pod| pod.claims.missing.first().copied())
    {
        Some(name) => format!("there is no claim or template {name}"),
        None => "no node that it may run on has its GPUs, CPU and memory free together".into(),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::policy::v1::PodDisruptionBudget;
    use serde_json::json;

    use super::*;
    use crate::state::fixtures::*;

    /// Places up to three pods of 7Gi for each priority, and returns how many of each would run.
    fn running(mut state: ClusterState, priorities: &[i32]) -> Vec<usize> {
        state.apply::<api::ResourceClaimTemplate>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "half"},
            "spec": {"spec": {"devices": share_of("7Gi")}},
        })));
        let settings = Settings {
            queue: queue::Settings::default(),
            new_nodes: None,
            now: start_time(),
        };
        let mut simulation = Simulation::new(state, settings);
        let place = |priority: &i32| {
            let pod = parse(json!({
                "metadata": {"namespace": "ns"},
                "spec": {"containers": [], "priority": priority, "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "half"}]},
            }));
            (0..3)
                .filter(|_| matches!(simulation.place_pod(&pod, None), Outcome::Runs { .. }))
                .count()
        };
        priorities.iter().map(place).collect()
    }

    #[test]
    fn a_disruption_budget_counts_over_all_replicas() {
        let mut state = cluster(&["t4"]);
        state.apply::<PodDisruptionBudget>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "all"},
            "spec": {"selector": {}},
            "status": {"disruptionsAllowed": 1},
        })));
        assert_eq!(running(state, &[0, 10]), [2, 1]);
    }

    #[test]
    fn a_budget_holds_equal_pods_back_and_higher_ones_preempt_for_it() {
        let mut state = cluster(&["t4:8"]);
        state.apply::<core::ResourceQuota>(&parse(json!({
            "metadata": {"namespace": "ns", "name": "gpu"},
            "spec": {"hard": {"requests.tranche.dev/gpu-memory": "14Gi"}},
        })));
        assert_eq!(running(state, &[0, 0, 10, 0]), [2, 0, 2, 0]);
    }
}
