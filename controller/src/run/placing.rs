//! Nominates a node for each gated pod, and releases it. The scheduler tries that node first, and
//! then all others.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::Semaphore, task::JoinSet};

use super::{Controller, settled};
use crate::{
    place::{Arrival, GATE, Planner, Strategy, pace::Queue},
    world::{self, Key, Waiting, World},
};

/// For a generated template to be made.
const TEMPLATE_PATIENCE: Duration = Duration::from_secs(2);
/// After this, a replica that does not lead releases the pod without advice.
const LEADER_PATIENCE: Duration = Duration::from_secs(20);
/// Advice that the scheduler has not got round to by then is forgotten.
const ADVICE_LIFETIME: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(1);
const CONCURRENT_WRITES: usize = 8;

fn age(waiting: &Waiting) -> Duration {
    Timestamp::now()
        .duration_since(waiting.created)
        .try_into()
        .unwrap_or_default()
}

pub async fn release(client: &Client, key: &Key, node: Option<&str>) -> bool {
    let (pods, params) = (
        Api::<Pod>::namespaced(client.clone(), key.namespace()),
        PatchParams::default(),
    );
    if let Some(node) = node {
        settled(
            "nominating a node",
            pods.patch_status(
                key.name(),
                &params,
                &Patch::Merge(json!({"status": {"nominatedNodeName": node}})),
            )
            .await,
        );
    }
    let ungate = Patch::Strategic(
        json!({"spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]}}),
    );
    match pods.patch_metadata(key.name(), &params, &ungate).await {
        // Unlike other lost races, this one leaves the gate in place.
        Err(kube::Error::Api(status)) if status.is_conflict() => false,
        result => settled("releasing a pod", result),
    }
}

pub async fn release_all(controller: &Controller, older_than: Duration) {
    let keys: Vec<Key> = controller
        .world
        .read()
        .waiting_pods()
        .filter(|(.., w)| w.gated && age(w) >= older_than)
        .map(|(key, ..)| key.clone())
        .collect();
    stream::iter(keys)
        .for_each_concurrent(CONCURRENT_WRITES, async |key| {
            _ = release(&controller.client, &key, None).await
        })
        .await;
}

/// Advice is over once the scheduler has bound the pod, or has turned it down.
fn retire_advice(world: &mut World) {
    let is_over = |key: &Key, given: Instant| {
        let Some(pod) = world.pods.get(key).filter(|pod| pod.waiting.is_some()) else {
            return true;
        };
        // Its claim may only be late.
        let refused = pod.is_stuck(Timestamp::now()) && given.elapsed() > Duration::from_secs(10);
        pod.node.is_some() || refused || given.elapsed() > ADVICE_LIFETIME
    };
    let over: Vec<Key> = world
        .advice()
        .iter()
        .filter(|(key, advice)| is_over(key, advice.given))
        .map(|(key, _)| key.clone())
        .collect();
    over.iter().for_each(|key| world.set_advice(key, None));
}

/// A new leader starts from the pods that are running.
fn learn_from_the_present(world: &World) -> Planner {
    let mut planner = Planner::default();
    for (key, pod) in world.pods.iter().filter(|(_, pod)| pod.node.is_some()) {
        let claims = pod
            .claims
            .iter()
            .filter_map(|reference| world.claims.get(&key.sibling(reference.claim.as_ref()?)));
        let demands: Vec<_> = claims
            .map(|claim| &claim.demand)
            .filter(|demand| world.concerns_us(demand))
            .collect();
        if !demands.is_empty() {
            planner.learn(&demands, pod.resources);
        }
    }
    planner
}

/// Records the pod's advice, if it gets any. `None` to look again later.
fn decide(controller: &Controller, planner: &mut Planner, key: &Key) -> Option<()> {
    let advice = {
        let world = controller.world.read();
        let (pod, waiting) = world
            .pods
            .get(key)
            .and_then(|pod| Some((pod, pod.waiting.as_ref()?)))?;
        let (wants, strategy) = (
            world.wants(key, pod),
            waiting.strategy.unwrap_or(controller.options.placement),
        );
        if !wants.missing.is_empty() {
            return (age(waiting) > TEMPLATE_PATIENCE).then_some(());
        }
        // Another's gate may hold the pod for hours, and room cannot be kept that long.
        if strategy == Strategy::Off || waiting.held_by_others || wants.tied_to.is_some() {
            return Some(());
        }
        let demands: Vec<_> = wants
            .open
            .iter()
            .map(|(demand, _)| *demand)
            .filter(|demand| world.concerns_us(demand))
            .collect();
        if demands.is_empty() {
            return Some(());
        }
        planner.learn(&demands, pod.resources);
        planner.advise(
            &world,
            &Arrival {
                demands,
                resources: pod.resources,
                reach: &waiting.reach,
                strategy,
            },
        )
    };
    controller.counters.advised(advice.is_some());
    controller.world.write().set_advice(key, advice);
    Some(())
}

pub async fn run(controller: Arc<Controller>) {
    let (mut changes, mut planner, mut queue) =
        (controller.changed.subscribe(), None, Queue::default());
    // The UID of each gated pod that has been decided on.
    let mut decided: HashMap<Key, Box<str>> = HashMap::new();
    let mut writes = JoinSet::new();
    let turns = Arc::new(Semaphore::new(CONCURRENT_WRITES));
    loop {
        tokio::time::sleep(Duration::from_millis(25)).await;
        let _ = tokio::time::timeout(Duration::from_millis(500), changes.changed()).await;
        retire_advice(&mut controller.world.write());
        if !controller.is_leading() {
            planner = None;
            release_all(&controller, LEADER_PATIENCE).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        }
        let planner =
            planner.get_or_insert_with(|| learn_from_the_present(&controller.world.read()));
        while let Some(write) = writes.try_join_next() {
            write
                .ok()
                .flatten()
                .into_iter()
                .for_each(|failed| queue.push(failed));
        }
        let mut new: Vec<_> = {
            let world = controller.world.read();
            let is_gated =
                |pod: &world::Pod| pod.waiting.as_ref().is_some_and(|waiting| waiting.gated);
            decided.retain(|key, uid| {
                world
                    .pods
                    .get(key)
                    .is_some_and(|pod| pod.uid == *uid && is_gated(pod))
            });
            let new = world
                .waiting_pods()
                .filter(|(key, pod, _)| is_gated(pod) && !decided.contains_key(key));
            new.map(|(key, pod, waiting)| (waiting.created, key.clone(), pod.uid.clone()))
                .collect()
        };
        new.sort();
        for (_, key, uid) in new {
            if decide(&controller, planner, &key).is_some() {
                decided.insert(key.clone(), uid);
                queue.push(key);
            }
        }
        let world = controller.world.read();
        for key in queue.take_due(&world, Instant::now()) {
            let (client, turns) = (controller.client.clone(), turns.clone());
            let node = world.advice().get(&key).map(|advice| advice.node.clone());
            writes.spawn(async move {
                let _turn = turns.acquire().await;
                if release(&client, &key, node.as_deref()).await {
                    return None;
                }
                tokio::time::sleep(RETRY).await;
                Some(key)
            });
        }
    }
}
