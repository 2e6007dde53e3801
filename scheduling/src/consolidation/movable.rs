//! This file decides which pods of a node may be moved.

use std::{borrow::Cow, cell::OnceCell, collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use tranche_api::text::gpus_of_node;

use crate::{
    budget,
    model::{
        AllocatedDevice, ClaimSpec, Node, NodeConstraints, ObjectKey, OwnerId, Pod, Strategy,
        fingerprint,
    },
    state::{ClusterState, Volumes},
};

/// The replacement of a pod that was moved stays for at least so long.
const REST_AFTER_MOVE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub struct Rules {
    pub default_strategy: Strategy,
    /// A pod that needs longer than this to end stays.
    pub max_grace_seconds: u32,
    pub now: Timestamp,
}

pub struct MovablePod<'a> {
    pub key: &'a ObjectKey,
    pub pod: &'a Pod,
    pub owner: OwnerId,
    pub keeps_name: bool,
    pub specs: Vec<&'a Arc<ClaimSpec>>,
    pub devices: Vec<&'a AllocatedDevice>,
    /// Where its replacement may run.
    pub node_constraints: Cow<'a, NodeConstraints>,
}

impl MovablePod<'_> {
    pub fn memory_mib(&self) -> u64 {
        self.devices
            .iter()
            .map(|device| device.used.amounts.memory().floor_mib())
            .sum()
    }

    /// Pods of one kind fit on the same nodes.
    pub fn kind(&self) -> u64 {
        fingerprint((&self.specs, self.pod.resources, &self.node_constraints))
    }

    pub fn place(&self) -> String {
        let gpus: Vec<&str> = self.devices.iter().map(|each| &*each.device).collect();
        gpus_of_node(self.pod.node.as_deref().unwrap_or_default(), &gpus)
    }
}

/// Remembers, for one pass, what holds for many pods.
pub struct MovablePods<'a> {
    state: &'a ClusterState,
    rules: Rules,
    /// What the required anti-affinities of all pods select.
    avoided: OnceCell<Vec<&'a LabelSelector>>,
    may_be_replaced_in: HashMap<&'a str, bool>,
    /// By the hash of a pod's preferences and constraints.
    preferences_matter: HashMap<u64, bool>,
}

impl<'a> MovablePods<'a> {
    pub fn new(state: &'a ClusterState, rules: Rules) -> Self {
        Self {
            state,
            rules,
            avoided: OnceCell::new(),
            may_be_replaced_in: HashMap::new(),
            preferences_matter: HashMap::new(),
        }
    }

    /// The largest come first.
    pub fn on(&mut self, node: &'a Node) -> Vec<MovablePod<'a>> {
        if node.info.as_ref().is_none_or(|info| info.is_pinned) {
            return Vec::new();
        }
        let state = self.state;
        let pods = node
            .pods_with_claims
            .iter()
            .filter_map(|each| state.pods().get_key_value(&each.key));
        let mut movable: Vec<_> = pods.filter_map(|(key, pod)| self.read(key, pod)).collect();
        movable.sort_by_cached_key(|each| {
            (
                std::cmp::Reverse((each.memory_mib(), each.pod.created)),
                each.key,
            )
        });
        movable
    }

    fn read(&mut self, key: &'a ObjectKey, pod: &'a Pod) -> Option<MovablePod<'a>> {
        let (state, rules) = (self.state, self.rules);
        let mobility = pod.mobility.as_deref()?;
        let (mut node_constraints, volumes) =
            state.with_volumes(key, &mobility.node_constraints, &mobility.volume_claims);
        let claims: Vec<_> = state.existing_claims(key, pod).collect();
        let is_only_ours = |spec: &ClaimSpec| {
            spec.sub_requests()
                .all(|each| state.mode_of(&each.class).is_some())
        };
        // The replacement's claims come from the templates as they are now. Generated ones are made again.
        let is_renewed = pod.claims.iter().zip(&claims).all(|(reference, claim)| {
            let template = reference
                .template
                .as_deref()
                .and_then(|name| state.templates().get(&key.sibling(name)));
            is_only_ours(&claim.spec)
                && template
                    .is_some_and(|template| template.generated || template.spec == claim.spec)
        });
        let takes_advice = mobility.strategy.unwrap_or(rules.default_strategy) != Strategy::Off
            && !*self
                .preferences_matter
                .entry(fingerprint((
                    &mobility.preferences,
                    &mobility.node_constraints,
                )))
                .or_insert_with(|| {
                    state.preferences_matter(&mobility.preferences, &mobility.node_constraints)
                });
        let may_move = claims.len() == pod.claims.len()
            && is_renewed
            && takes_advice
            && volumes == Volumes::Known
            && pod.group().is_none()
            && pod.grace_seconds <= rules.max_grace_seconds
            && (pod.moved_from().is_none() || pod.age(rules.now) > REST_AFTER_MOVE)
            && self.may_be_replaced_in(key.namespace());
        if !may_move {
            return None;
        }
        let avoided = self.avoided.get_or_init(|| {
            let all = state
                .pods()
                .iter()
                .map(|(_, pod)| pod)
                .flat_map(|pod| pod.avoids());
            let distinct: HashMap<_, _> = all
                .map(|each| (serde_json::json!(each).to_string(), each))
                .collect();
            distinct.into_values().collect()
        });
        if avoided
            .iter()
            .any(|selector| pod.disruption.labels.match_selector(selector))
        {
            node_constraints.to_mut().require_node(pod.node.as_deref()?);
        }
        Some(MovablePod {
            key,
            pod,
            owner: pod.owner?,
            keeps_name: mobility.keeps_name,
            specs: claims.iter().map(|claim| &claim.spec).collect(),
            devices: claims
                .iter()
                .flat_map(|claim| claim.allocated_devices())
                .collect(),
            node_constraints,
        })
    }

    /// A pod that waits for the namespace's budget would take what the moved one frees.
    fn may_be_replaced_in(&mut self, namespace: &'a str) -> bool {
        let state = self.state;
        *self.may_be_replaced_in.entry(namespace).or_insert_with(|| {
            let mut waiting = state.unbound_pods_in(namespace);
            !state.has_budget(namespace)
                || !(budget::is_overrun(state, namespace) || waiting.any(|pod| pod.lacks_claim()))
        })
    }
}
