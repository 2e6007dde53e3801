//! This file says how each kind of API object changes the cluster's state.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::{core::v1 as core, policy::v1::PodDisruptionBudget, resource::v1 as api};
use tranche_api::{
    cluster::Cluster,
    kept_room::Move,
    names::{
        DRIVER, EXCLUSIVE_CLASS, MIG_CLASS, NVIDIA_DRIVER, SHARED_CLASS, WITHDRAWN_ANNOTATION,
    },
};

use super::{
    cluster::{ClusterState, EndedPod},
    namespace_claims::claims_named_by,
};
use crate::model::{
    AllocatedDevice, Budget, Claim, ClaimUsage, Class, Device, Disruption, DisruptionBudget, Gpu,
    GpuLimit, GpuQuota, LearnedSize, Namespace, Node, NodeInfo, ObjectKey, Pod, PodRole,
    PodWithClaims, Resources, Slice, Template, ignored_lines,
};

/// A kind of API object that the state keeps track of.
pub trait WatchedResource: kube_core::Resource<DynamicType = ()> {
    /// Stores `object` under `key`. `None` removes what was there.
    fn set(state: &mut ClusterState, key: ObjectKey, object: Option<&Self>);

    /// The keys of all stored objects of this kind.
    fn keys(state: &ClusterState) -> Vec<ObjectKey>;
}

impl ClusterState {
    /// Adds or replaces an object.
    pub fn apply<K: WatchedResource>(&mut self, object: &K) {
        self.version += 1;
        K::set(self, ObjectKey::of(object), Some(object));
    }

    pub fn delete<K: WatchedResource>(&mut self, key: ObjectKey) {
        self.version += 1;
        K::set(self, key, None);
    }

    pub fn update_cluster(&mut self, update: impl FnOnce(&mut Cluster)) {
        self.version += 1;
        update(&mut self.cluster);
    }

    /// Adds those of the chart's classes that are missing.
    pub fn add_builtin_classes(&mut self) {
        for name in [SHARED_CLASS, EXCLUSIVE_CLASS, MIG_CLASS] {
            if let Some(class) = Class::builtin(name) {
                self.classes.entry(name.into()).or_insert(class);
            }
        }
    }

    pub fn expect_gpu_size(&mut self, mib: u64) {
        self.expected_gpu_sizes.insert(mib);
    }

    /// Forgets what was deleted before the previous call. The calls have to be further apart than a
    /// reservation lasts, or that of a deleted object would count again.
    pub fn forget_older_deletions(&mut self) {
        self.deleted = [Default::default(), std::mem::take(&mut self.deleted[0])];
        self.ended_autosized = [Vec::new(), std::mem::take(&mut self.ended_autosized[0])];
        self.released_claims = [
            Default::default(),
            std::mem::take(&mut self.released_claims[0]),
        ];
    }

    /// Adds, replaces or removes a claim, and updates what is allocated on its devices.
    pub fn set_claim(&mut self, key: ObjectKey, mut claim: Option<Claim>) {
        self.unsort_claim(&key);
        let old = self.claims.remove(&key).map(|claim| *claim);
        // A generated claim may lose its status before the watch of pods shows that its pod has ended.
        if let Some((old, new)) = old.as_ref().zip(claim.as_mut())
            && old.uid == new.uid
            && new.owner.is_some()
            && new.usage.is_none()
        {
            new.usage = old.usage.clone().map(|usage| {
                Box::new(ClaimUsage {
                    idle_since: None,
                    ..*usage
                })
            });
        }
        let before = old.as_ref().map_or(&[][..], Claim::allocated_devices);
        let after = claim.as_ref().map_or(&[][..], Claim::allocated_devices);
        if before != after {
            self.replace_allocation(before, after);
        }
        // Kubernetes frees a generated claim first, and its budget only later, by deleting it.
        let stays_released = old.as_ref().zip(claim.as_ref()).is_some_and(|(old, new)| {
            old.uid == new.uid && (before == after || (after.is_empty() && new.owner.is_some()))
        });
        if !stays_released {
            for released in &mut self.released_claims {
                released.remove(&key);
            }
        }
        if let Some(old) = old
            && claim.as_ref().is_none_or(|new| new.uid != old.uid)
        {
            self.deleted[0].insert(old.uid);
        }
        if let Some(mut claim) = claim {
            self.specs.share(&mut claim.spec);
            for device in claim.allocation.iter_mut().flatten() {
                self.texts.share(&mut device.node);
                self.texts.share(&mut device.device);
            }
            self.claims.insert(key.clone(), Box::new(claim));
            self.sort_claim(&key);
        }
    }

    /// For a pod that has gone.
    fn forget_references(&mut self, key: &ObjectKey, pod: &Pod) {
        if let Some(autosized) = pod.autosized.clone() {
            let usage = self.usage_of(key, pod);
            self.ended_autosized[0].push(EndedPod {
                key: key.clone(),
                uid: pod.uid.clone(),
                created: pod.created,
                autosized,
                usage,
            });
        }
        for template in templates_of(key, pod) {
            if let Some(users) = self
                .template_users
                .remove(&template)
                .filter(|users| *users > 1)
            {
                self.template_users.insert(template, users - 1);
            }
        }
        for claim in claims_named_by(key, pod) {
            let is_released = self.claims.get(&claim).is_some_and(|claim| {
                let is_own = claim
                    .owner
                    .as_ref()
                    .is_some_and(|owner| owner.uid == pod.uid);
                is_own || !claim.allocated_devices().is_empty()
            });
            if is_released {
                self.released_claims[1].remove(&claim);
                self.released_claims[0].insert(claim);
            }
        }
    }

    fn replace_allocation(&mut self, before: &[AllocatedDevice], after: &[AllocatedDevice]) {
        for old in before {
            self.update_node(&old.node, |node| {
                node.update_usage(&old.device, |usage| {
                    usage.allocated = usage.allocated - old.used
                });
            });
        }
        for new in after {
            self.update_node(&new.node, |node| {
                node.update_usage(&new.device, |usage| {
                    usage.allocated = usage.allocated + new.used
                });
            });
        }
        if let Some(first) = after.first() {
            self.rebalance_nominations(&first.node);
        }
    }

    /// Removes a node together with its slices.
    pub(crate) fn delete_node_and_slices(&mut self, name: &str) {
        let of_node = self.slice_nodes.iter().filter(|(_, node)| ***node == *name);
        let slices: Vec<_> = of_node.map(|(slice, _)| slice.clone()).collect();
        for slice in &slices {
            self.remove_slice(slice);
        }
        self.delete::<core::Node>(ObjectKey::new("", name));
    }

    /// Takes from a simulated pod what only the scheduler evaluates, and ties it to a node.
    pub(crate) fn restrict_planned_pod(&mut self, key: &ObjectKey, node: Option<&str>) {
        if let Some(waiting) = self.pods.get_mut(key).and_then(|pod| pod.waiting.as_mut()) {
            waiting.preemptor.has_other_constraints = false;
            node.into_iter()
                .for_each(|name| waiting.node_constraints.require_node(name));
        }
    }

    /// Moves a pod and its claims in a simulation. Each GPU takes the place of one that it had.
    pub(crate) fn move_planned_pod(&mut self, to: &Move) {
        let key = ObjectKey::from(&to.pod);
        let Some((key, mut pod)) = self.pods.remove(&key) else {
            return;
        };
        let mut gpus = to.gpus.iter();
        for name in pod
            .claims
            .iter()
            .filter_map(|reference| reference.claim.as_deref())
        {
            let mut claim = self
                .claim(&key.sibling(name))
                .map(|(_, claim)| claim.clone());
            let devices = claim
                .iter_mut()
                .flat_map(|claim| claim.allocation.iter_mut().flatten());
            for (device, gpu) in devices.zip(&mut gpus) {
                (device.node, device.device) = (to.node.as_str().into(), gpu.as_str().into());
            }
            self.set_claim(key.sibling(name), claim);
        }
        if let Some(binding) = Binding::of(&key, &pod) {
            self.update_node(binding.node, |node| binding.remove_from(node));
        }
        (pod.node, pod.mobility) = (Some(to.node.as_str().into()), None);
        if let Some(binding) = Binding::of(&key, &pod) {
            self.update_node(binding.node, |node| binding.add_to(node));
        }
        self.pods.insert(key, pod);
    }

    /// Counts an eviction against the PodDisruptionBudgets, as the API server does.
    pub(crate) fn count_eviction(&mut self, pod: &ObjectKey, disruption: &Disruption) {
        DisruptionBudget::count_eviction(&mut self.disruption_budgets, pod, disruption);
    }

    fn remove_slice(&mut self, key: &ObjectKey) {
        if let Some(node_name) = self.slice_nodes.remove(key) {
            let mut removed = Vec::new();
            self.update_node(&node_name, |node| removed = node.remove_slice(key.name()));
            self.restore_rule_taints(&node_name);
            for device in removed {
                self.models
                    .entry(device.model.id)
                    .and_modify(|(_, count)| *count -= 1);
            }
            self.models.retain(|_, (_, count)| *count > 0);
        }
    }

    fn add_slice(&mut self, key: ObjectKey, object: &api::ResourceSlice) {
        let mut devices = Vec::new();
        for device in object.spec.devices.iter().flatten() {
            let mut gpu = Gpu::read(device);
            for (name, _) in &mut Arc::make_mut(&mut gpu.info).identity {
                self.texts.share(name);
            }
            let (first, count) = self
                .models
                .entry(gpu.model.id)
                .or_insert_with(|| (gpu.clone(), 0));
            gpu.model = first.model.clone();
            *count += 1;
            if gpu.model.is_physical_gpu() {
                self.expected_gpu_sizes
                    .insert(gpu.model.total.memory().floor_mib());
            }
            devices.push(Device {
                model: gpu.model,
                info: gpu.info,
            });
        }
        let annotations = object.metadata.annotations.as_ref();
        let pool = &object.spec.pool;
        let slice = Slice {
            generation: pool.generation,
            slice_count: pool.resource_slice_count,
            name: key.name().into(),
            devices,
            withdrawn: annotations
                .and_then(|all| all.get(WITHDRAWN_ANNOTATION))
                .cloned(),
        };
        self.update_node(&pool.name, |node| node.insert_slice(slice));
        self.restore_rule_taints(&pool.name);
        self.slice_nodes.insert(key, pool.name.as_str().into());
    }
}

impl WatchedResource for api::ResourceSlice {
    fn set(state: &mut ClusterState, key: ObjectKey, slice: Option<&Self>) {
        state.remove_slice(&key);
        let of_nvidia = slice.filter(|slice| slice.spec.driver == NVIDIA_DRIVER);
        store(
            &mut state.nvidia_slice_nodes,
            &key,
            of_nvidia.and_then(|slice| slice.spec.node_name.clone()),
        );
        // Our driver names each pool after its node.
        if let Some(slice) = slice
            && slice.spec.driver == DRIVER
            && slice.spec.node_name.as_ref() == Some(&slice.spec.pool.name)
        {
            state.add_slice(key, slice);
        }
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state
            .slice_nodes
            .keys()
            .chain(state.nvidia_slice_nodes.keys())
            .cloned()
            .collect()
    }
}

impl WatchedResource for core::Node {
    fn set(state: &mut ClusterState, key: ObjectKey, node: Option<&Self>) {
        let new = node.map(NodeInfo::read).map(Arc::new);
        let old = state.node(key.name()).and_then(|node| node.info.as_ref());
        // Most updates are heartbeats, which must not invalidate the node's cached scores.
        if old != new.as_ref() {
            state.update_node(key.name(), |node| node.info = new);
        }
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state
            .nodes()
            .iter()
            .map(|node| ObjectKey::new("", &node.name))
            .collect()
    }
}

impl WatchedResource for api::ResourceClaim {
    fn set(state: &mut ClusterState, key: ObjectKey, claim: Option<&Self>) {
        // The allocation now counts what these pods take, so their nominations must not.
        let consumers = claim.and_then(|claim| claim.status.as_ref()?.reserved_for.as_deref());
        for consumer in consumers.unwrap_or_default() {
            let pod = key.sibling(&consumer.name);
            state.update_nomination(&pod, |nomination| nomination.devices.clear());
        }
        state.set_claim(key, claim.map(Claim::read));
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.claims.keys().cloned().collect()
    }
}

impl WatchedResource for api::ResourceClaimTemplate {
    fn set(state: &mut ClusterState, key: ObjectKey, template: Option<&Self>) {
        state.templates.remove(&key);
        if let Some(mut template) = template.map(Template::read) {
            state.specs.share(&mut template.spec);
            state.templates.insert(key, template);
        }
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.templates.keys().cloned().collect()
    }
}

impl WatchedResource for api::DeviceClass {
    fn set(state: &mut ClusterState, key: ObjectKey, class: Option<&Self>) {
        match class {
            Some(class) => state.classes.insert(key.name().into(), Class::read(class)),
            None => state.classes.remove(key.name()),
        };
        // A rule can select devices by their class.
        state.set_taint_rules(state.taint_rules.clone());
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state
            .classes
            .keys()
            .map(|name| ObjectKey::new("", name))
            .collect()
    }
}

/// What a bound pod takes of its node.
#[derive(PartialEq)]
struct Binding<'a> {
    node: &'a str,
    resources: Resources,
    role: PodRole,
    with_claims: Option<PodWithClaims>,
}

impl<'a> Binding<'a> {
    fn of(key: &ObjectKey, pod: &'a Pod) -> Option<Self> {
        Some(Self {
            node: pod.node.as_deref()?,
            resources: pod.resources,
            role: pod.role,
            with_claims: (!pod.claims.is_empty()).then(|| PodWithClaims {
                key: key.clone(),
                priority: pod.priority,
                is_terminating: pod.is_terminating,
                may_move: pod.mobility.is_some(),
            }),
        })
    }

    fn add_to(&self, node: &mut Node) {
        node.requested = node.requested + self.resources;
        node.pods_with_claims.extend(self.with_claims.clone());
        node.lowest_priority = lowest_priority(node);
        match self.role {
            PodRole::Daemon => {
                node.requested_by_daemons = node.requested_by_daemons + self.resources
            }
            PodRole::WithoutDevices => node.pods_without_devices += 1,
            PodRole::WithDevices => {}
        }
    }

    fn remove_from(&self, node: &mut Node) {
        node.requested = node.requested - self.resources;
        node.pods_with_claims
            .retain(|pod| Some(pod) != self.with_claims.as_ref());
        node.lowest_priority = lowest_priority(node);
        match self.role {
            PodRole::Daemon => {
                node.requested_by_daemons = node.requested_by_daemons - self.resources
            }
            PodRole::WithoutDevices => {
                node.pods_without_devices = node.pods_without_devices.saturating_sub(1)
            }
            PodRole::WithDevices => {}
        }
    }
}

fn lowest_priority(node: &Node) -> Option<i32> {
    node.pods_with_claims.iter().map(|pod| pod.priority).min()
}

fn templates_of(key: &ObjectKey, pod: &Pod) -> impl Iterator<Item = ObjectKey> {
    let names = pod
        .claims
        .iter()
        .filter_map(|reference| reference.template.as_deref());
    names.map(|name| key.sibling(name))
}

impl WatchedResource for core::Pod {
    fn set(state: &mut ClusterState, key: ObjectKey, pod: Option<&Self>) {
        // The node's list shares the stored key.
        let (key, old) = match state.pods.remove(&key) {
            Some((stored, old)) => (stored, Some(old)),
            None => (key, None),
        };
        let new = pod.and_then(Pod::read);
        state.replace_member(&key, old.as_ref(), new.as_ref());

        let before = old.as_ref().and_then(|pod| Binding::of(&key, pod));
        let after = new.as_ref().and_then(|pod| Binding::of(&key, pod));
        if before != after {
            // The binding now counts what the pod takes, so its nomination must not.
            state.update_nomination(&key, |nomination| {
                nomination.resources = Resources::default()
            });
            if let Some(binding) = before {
                state.update_node(binding.node, |node| binding.remove_from(node));
            }
            if let Some(binding) = after {
                state.update_node(binding.node, |node| binding.add_to(node));
            }
        }

        let is_same_pod = matches!((&old, &new), (Some(old), Some(new)) if old.uid == new.uid);
        if !is_same_pod {
            state.set_nomination(&key, None);
            if let Some(old) = old.as_ref().filter(|old| old.quota_usage.is_some()) {
                state.deleted[0].insert(old.uid.clone());
            }
            old.iter()
                .for_each(|old| state.forget_references(&key, old));
            for template in new.iter().flat_map(|new| templates_of(&key, new)) {
                *state.template_users.entry(template).or_default() += 1;
            }
        }
        let has = |property: fn(&Pod) -> bool| new.as_ref().is_some_and(property);
        set_membership(
            &mut state.waiting_for_device_plugin,
            &key,
            has(|pod| pod.waits_for_device_plugin),
        );
        set_membership(
            &mut state.with_idle_after,
            &key,
            has(|pod| pod.idle_after().is_some()),
        );
        set_membership(
            &mut state.autosized,
            &key,
            has(|pod| pod.autosized.is_some()),
        );
        let pods = old.iter().chain(&new);
        let claims: BTreeSet<_> = pods.flat_map(|pod| claims_named_by(&key, pod)).collect();
        if let Some(mut new) = new {
            new.mobility = new.mobility.map(|own| state.intern_mobility(own));
            new.repeated_texts()
                .for_each(|text| state.texts.share(text));
            state.pods.insert(key, new);
        }
        for claim in &claims {
            state.unsort_claim(claim);
            state.sort_claim(claim);
        }
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.pods.iter().map(|(key, _)| key.clone()).collect()
    }
}

impl WatchedResource for core::ResourceQuota {
    fn set(state: &mut ClusterState, key: ObjectKey, quota: Option<&Self>) {
        store(&mut state.quotas, &key, quota.and_then(GpuQuota::read));
        store(&mut state.budgets, &key, quota.and_then(Budget::read));
        let ignored = quota.map(ignored_lines).filter(|lines| !lines.is_empty());
        store(
            &mut state.ignored_quotas,
            &key,
            ignored.map(|lines| lines.join("; also, ")),
        );
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        let keys = state.budgets.keys().chain(state.quotas.keys());
        keys.chain(state.ignored_quotas.keys()).cloned().collect()
    }
}

impl WatchedResource for PodDisruptionBudget {
    fn set(state: &mut ClusterState, key: ObjectKey, budget: Option<&Self>) {
        store(
            &mut state.disruption_budgets,
            &key,
            budget.map(DisruptionBudget::read),
        );
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.disruption_budgets.keys().cloned().collect()
    }
}

impl WatchedResource for core::Namespace {
    fn set(state: &mut ClusterState, key: ObjectKey, namespace: Option<&Self>) {
        store(&mut state.namespaces, &key, namespace.map(Namespace::read));
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.namespaces.keys().cloned().collect()
    }
}

impl WatchedResource for LearnedSize {
    fn set(state: &mut ClusterState, key: ObjectKey, object: Option<&Self>) {
        store(&mut state.learned_sizes, &key, object.map(Self::learned));
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.learned_sizes.keys().cloned().collect()
    }
}

fn set_membership(set: &mut BTreeSet<ObjectKey>, key: &ObjectKey, is_member: bool) {
    match is_member {
        true => set.insert(key.clone()),
        false => set.remove(key),
    };
}

pub(super) fn store<T>(map: &mut BTreeMap<ObjectKey, T>, key: &ObjectKey, value: Option<T>) {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    };
}

impl WatchedResource for core::LimitRange {
    fn set(state: &mut ClusterState, key: ObjectKey, range: Option<&Self>) {
        match range
            .map(GpuLimit::read_all)
            .filter(|limits| !limits.is_empty())
        {
            Some(limits) => state.limit_ranges.insert(key, limits),
            None => state.limit_ranges.remove(&key),
        };
    }

    fn keys(state: &ClusterState) -> Vec<ObjectKey> {
        state.limit_ranges.keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::units::Bytes;

    use super::*;
    use crate::{model::Amounts, state::fixtures::*};

    fn only_gpu(state: &ClusterState) -> &Gpu {
        state.nodes()[0].gpu("g0").unwrap()
    }

    #[test]
    fn an_exclusive_claim_takes_the_whole_gpu_even_if_the_gpu_has_grown() {
        let mut state = cluster(&["t4"]);
        state.allocate_exclusive("n0", "g0", "12Gi");

        let gpu = only_gpu(&state);
        assert_eq!(gpu.free(gpu.allocated), Amounts::default());
        assert_eq!(gpu.allocated.amounts.memory(), Bytes::gib(12));
        assert!(!gpu.is_overbooked());
        assert!(state.nodes_that_may_use_mps().is_empty());
    }

    #[test]
    fn any_other_claim_beside_an_exclusive_one_overbooks_the_gpu() {
        let mut state = cluster(&["t4"]);
        state.allocate_exclusive("n0", "g0", "4Gi");

        let share = state.allocate("n0", "g0", "1Gi", 0);
        assert!(only_gpu(&state).is_overbooked());
        assert!(state.nodes_that_may_use_mps().contains("n0"));

        state.delete::<api::ResourceClaim>(share);
        assert!(!only_gpu(&state).is_overbooked());

        state.allocate_exclusive("n0", "g0", "4Gi");
        assert!(only_gpu(&state).is_overbooked());
    }

    #[test]
    fn admin_access_through_the_exclusive_class_takes_nothing() {
        let mut state = cluster(&["t4"]);
        let mut result = allocation_result("n0", "g0", "12Gi", 0);
        result["adminAccess"] = true.into();
        state.add_allocated_claim(json!({"results": [result], "config": [exclusive_config()]}));
        assert!(state.nodes()[0].is_idle());
    }
}
