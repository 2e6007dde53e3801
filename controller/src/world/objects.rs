//! How each kind of API object changes the world.

use std::time::{Duration, Instant};

use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use tranche_api::names::{self, DRIVER};

use super::{Claim, Class, Gpu, Key, Machine, Pod, Template, World, in_namespace, node::Slice};

/// Longer than a budget's reservations last.
const TOMBSTONE: Duration = Duration::from_secs(120);

pub trait Tracked: kube::Resource<DynamicType = ()> {
    /// Stores `object` under `key`, or forgets what was there.
    fn set(world: &mut World, key: Key, object: Option<&Self>);
    fn keys(world: &World) -> Vec<Key>;
}

impl World {
    pub fn apply<K: Tracked>(&mut self, object: &K) {
        self.version += 1;
        K::set(self, Key::of(object), Some(object));
    }

    pub fn delete<K: Tracked>(&mut self, key: Key) {
        self.version += 1;
        K::set(self, key, None);
    }

    pub fn set_claim(&mut self, key: Key, claim: Option<Claim>) {
        let new = claim.map(|claim| Claim {
            demand: self.intern(claim.demand.clone()),
            ..claim
        });
        let old = self.claims.remove(&key);
        let [before, after] = [&old, &new].map(|claim| {
            claim
                .as_ref()
                .and_then(|claim| claim.bookings.as_deref())
                .unwrap_or_default()
        });
        if before != after {
            before.iter().for_each(|b| {
                self.change_node(&b.node, |node| {
                    node.change_use(&b.device, |uses| uses.0 = uses.0 - b.used)
                })
            });
            after.iter().for_each(|b| {
                self.change_node(&b.node, |node| {
                    node.change_use(&b.device, |uses| uses.0 = uses.0 + b.used)
                })
            });
            after
                .first()
                .inspect(|booking| self.reseat_advice(&booking.node));
        }
        if let Some(old) = old.filter(|old| new.as_ref().is_none_or(|new| new.uid != old.uid))
            && in_namespace(&self.budgets, key.namespace())
                .next()
                .is_some()
        {
            self.deleted_claims.retain(|_, at| at.elapsed() < TOMBSTONE);
            self.deleted_claims.insert(old.uid, Instant::now());
        }
        self.claims.extend(new.map(|claim| (key, claim)));
    }
}

impl Tracked for api::ResourceSlice {
    fn set(world: &mut World, key: Key, slice: Option<&Self>) {
        if let Some(node) = world.slice_nodes.remove(&key) {
            world.change_node(&node, |node| {
                node.slices.remove(key.name());
                node.list_devices();
            });
            world
                .models
                .retain(|_, model| std::sync::Arc::strong_count(model) > 1);
        }
        // Our driver names each pool after its node.
        let Some(slice) = slice.filter(|s| {
            s.spec.driver == DRIVER && s.spec.node_name.as_ref() == Some(&s.spec.pool.name)
        }) else {
            return;
        };
        let mut gpus: Vec<Gpu> = slice.spec.devices.iter().flatten().map(Gpu::read).collect();
        for gpu in &mut gpus {
            gpu.model = world
                .models
                .entry(gpu.model.id)
                .or_insert_with(|| gpu.model.clone())
                .clone();
        }
        let withdrawn = slice
            .metadata
            .annotations
            .as_ref()
            .and_then(|all| all.get(names::WITHDRAWN_ANNOTATION))
            .cloned();
        let pool = &slice.spec.pool;
        world.change_node(&pool.name, |node| {
            node.slices.insert(
                key.name().into(),
                Slice {
                    generation: pool.generation,
                    pool_size: pool.resource_slice_count,
                    gpus,
                    withdrawn,
                },
            );
            node.list_devices();
        });
        world.slice_nodes.insert(key, pool.name.as_str().into());
    }

    fn keys(world: &World) -> Vec<Key> {
        world.slice_nodes.keys().cloned().collect()
    }
}

impl Tracked for core::Node {
    fn set(world: &mut World, key: Key, node: Option<&Self>) {
        let machine = node.map(Machine::read);
        if world
            .node(key.name())
            .and_then(|node| node.machine.as_ref())
            != machine.as_ref()
        {
            world.change_node(key.name(), |node| node.machine = machine);
        }
    }

    fn keys(world: &World) -> Vec<Key> {
        world
            .nodes
            .iter()
            .map(|node| Key::new("", &node.name))
            .collect()
    }
}

impl Tracked for api::ResourceClaim {
    fn set(world: &mut World, key: Key, claim: Option<&Self>) {
        for pod in claim
            .and_then(|claim| claim.status.as_ref()?.reserved_for.as_ref())
            .into_iter()
            .flatten()
        {
            world.amend_advice(&key.sibling(&pod.name), |advice| advice.devices.clear());
        }
        world.set_claim(key, claim.map(Claim::read));
    }

    fn keys(world: &World) -> Vec<Key> {
        world.claims.keys().cloned().collect()
    }
}

impl Tracked for api::ResourceClaimTemplate {
    fn set(world: &mut World, key: Key, template: Option<&Self>) {
        world.templates.remove(&key);
        if let Some(template) = template.map(Template::read) {
            let demand = world.intern(template.demand.clone());
            world.templates.insert(key, Template { demand, ..template });
        }
    }

    fn keys(world: &World) -> Vec<Key> {
        world.templates.keys().cloned().collect()
    }
}

impl Tracked for api::DeviceClass {
    fn set(world: &mut World, key: Key, class: Option<&Self>) {
        world.classes.remove(key.name());
        world
            .classes
            .extend(class.map(|class| (key.name().to_owned(), Class::read(class))));
    }

    fn keys(world: &World) -> Vec<Key> {
        world
            .classes
            .keys()
            .map(|name| Key::new("", name))
            .collect()
    }
}

impl Tracked for core::Pod {
    fn set(world: &mut World, key: Key, pod: Option<&Self>) {
        let (old, new) = (world.pods.remove(&key), pod.and_then(Pod::read));
        let [before, after] = [&old, &new].map(|pod| {
            pod.as_ref()
                .and_then(|pod| Some((pod.node.as_deref()?, pod.resources)))
        });
        if before != after {
            world.amend_advice(&key, |advice| advice.resources = Default::default());
            before.inspect(|(name, taken)| {
                world.change_node(name, |node| node.requested = node.requested - *taken)
            });
            after.inspect(|(name, taken)| {
                world.change_node(name, |node| node.requested = node.requested + *taken)
            });
        }
        if new
            .as_ref()
            .zip(old.as_ref())
            .is_none_or(|(new, old)| new.uid != old.uid)
        {
            world.set_advice(&key, None);
        }
        if new.as_ref().is_some_and(|pod| pod.waiting.is_some()) {
            world.waiting.insert(key.clone());
        } else {
            world.waiting.remove(&key);
        }
        world.pods.extend(new.map(|pod| (key, pod)));
    }

    fn keys(world: &World) -> Vec<Key> {
        world.pods.keys().cloned().collect()
    }
}

impl Tracked for core::ResourceQuota {
    fn set(world: &mut World, key: Key, quota: Option<&Self>) {
        world.budgets.remove(&key);
        world
            .budgets
            .extend(quota.and_then(crate::budget::of).map(|limit| (key, limit)));
    }

    fn keys(world: &World) -> Vec<Key> {
        world.budgets.keys().cloned().collect()
    }
}
