//! Nominates a node for each gated pod, and releases it. The scheduler tries that node first, and then all others.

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
use tokio::sync::Semaphore;

use super::{Controller, settled};
use crate::{
    place::{Arrival, GATE, Planner, Strategy},
    world::{Key, Waiting, World},
};

/// For a generated template to be made.
const TEMPLATE_PATIENCE: Duration = Duration::from_secs(2);
/// After this, a replica that does not lead releases the pod without advice.
const LEADER_PATIENCE: Duration = Duration::from_secs(20);
/// Advice that the scheduler has not got round to by then is forgotten.
const ADVICE_LIFETIME: Duration = Duration::from_secs(120);
/// A pod whose gate is still seen after this is released again.
const RETRY: Duration = Duration::from_secs(30);
const CONCURRENT_WRITES: usize = 8;

fn age(waiting: &Waiting) -> Duration {
    Timestamp::now().duration_since(waiting.created).try_into().unwrap_or_default()
}

pub async fn release(client: &Client, key: &Key, node: Option<&str>) -> bool {
    let (pods, params) = (Api::<Pod>::namespaced(client.clone(), key.namespace()), PatchParams::default());
    if let Some(node) = node {
        settled(
            "nominating a node",
            pods.patch_status(key.name(), &params, &Patch::Merge(json!({"status": {"nominatedNodeName": node}}))).await,
        );
    }
    let ungate = Patch::Strategic(json!({"spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]}}));
    settled("releasing a pod", pods.patch_metadata(key.name(), &params, &ungate).await)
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
        .for_each_concurrent(CONCURRENT_WRITES, async |key| _ = release(&controller.client, &key, None).await)
        .await;
}

/// Advice is over once the scheduler has allocated the pod's claims, or has turned the pod down.
fn retire_advice(world: &mut World) {
    let is_over = |key: &Key, given: Instant| {
        let Some(pod) = world.pods.get(key).filter(|pod| pod.waiting.is_some()) else { return true };
        let wants = world.wants(key, pod);
        // Its claim may only be late.
        let refused = pod.is_stuck(Timestamp::now()) && given.elapsed() > Duration::from_secs(10);
        (wants.open.is_empty() && wants.missing.is_empty()) || refused || given.elapsed() > ADVICE_LIFETIME
    };
    let over: Vec<Key> =
        world.advice().iter().filter(|(key, advice)| is_over(key, advice.given)).map(|(key, _)| key.clone()).collect();
    over.iter().for_each(|key| world.set_advice(key, None));
}

/// A new leader starts from the pods that are running.
fn learn_from_the_present(world: &World) -> Planner {
    let mut planner = Planner::default();
    for (key, pod) in world.pods.iter().filter(|(_, pod)| pod.node.is_some()) {
        let claims =
            pod.claims.iter().filter_map(|reference| world.claims.get(&key.sibling(reference.claim.as_ref()?)));
        let demands: Vec<_> = claims.map(|claim| &claim.demand).filter(|demand| world.concerns_us(demand)).collect();
        if !demands.is_empty() {
            planner.learn(&demands, pod.resources);
        }
    }
    planner
}

/// `None` to look again later. Otherwise the node to nominate, if any.
fn decide(controller: &Controller, planner: &mut Planner, key: &Key) -> Option<Option<Arc<str>>> {
    let advice = {
        let world = controller.world.read();
        let (pod, waiting) = world.pods.get(key).and_then(|pod| Some((pod, pod.waiting.as_ref()?)))?;
        let (wants, strategy) = (world.wants(key, pod), waiting.strategy.unwrap_or(controller.options.placement));
        if !wants.missing.is_empty() {
            return (age(waiting) > TEMPLATE_PATIENCE).then_some(None);
        }
        // Another's gate may hold the pod for hours, and room cannot be kept that long.
        if strategy == Strategy::Off || waiting.held_by_others || wants.tied_to.is_some() {
            return Some(None);
        }
        let demands: Vec<_> =
            wants.open.iter().map(|(demand, _)| *demand).filter(|demand| world.concerns_us(demand)).collect();
        planner.learn(&demands, pod.resources);
        planner.advise(&world, &Arrival { demands, resources: pod.resources, reach: &waiting.reach, strategy })
    };
    let node = advice.as_ref().map(|advice| advice.node.clone());
    controller.counters.advised(node.is_some());
    controller.world.write().set_advice(key, advice);
    Some(node)
}

pub async fn run(controller: Arc<Controller>) {
    let (mut changes, mut planner) = (controller.changed.subscribe(), None);
    // By pod UID: when it was released.
    let mut released: HashMap<Box<str>, Instant> = HashMap::new();
    let (writes, failed) = (Arc::new(Semaphore::new(CONCURRENT_WRITES)), Arc::new(parking_lot::Mutex::new(Vec::new())));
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
        let planner = planner.get_or_insert_with(|| learn_from_the_present(&controller.world.read()));
        let failures: Vec<Box<str>> = std::mem::take(&mut failed.lock());
        released.retain(|uid, at| at.elapsed() < RETRY && !failures.contains(uid));
        let mut gated: Vec<_> = {
            let world = controller.world.read();
            let new =
                world.waiting_pods().filter(|(_, pod, waiting)| waiting.gated && !released.contains_key(&pod.uid));
            new.map(|(key, pod, waiting)| (waiting.created, key.clone(), pod.uid.clone())).collect()
        };
        gated.sort();
        for (_, key, uid) in gated {
            let Ok(permit) = writes.clone().acquire_owned().await else { return };
            let Some(node) = decide(&controller, planner, &key) else { continue };
            released.insert(uid.clone(), Instant::now());
            let (client, failed) = (controller.client.clone(), failed.clone());
            tokio::spawn(async move {
                if !release(&client, &key, node.as_deref()).await {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    failed.lock().push(uid);
                }
                drop(permit);
            });
        }
    }
}
