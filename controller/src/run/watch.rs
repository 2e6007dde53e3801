//! Feeds the world from the API.

use std::{collections::HashSet, fmt::Debug, sync::Arc, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
use kube::{
    Api, Client,
    api::PostParams,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{sync::oneshot, task::JoinSet};
use tranche_api::{cluster::parse_minor, names::DRIVER};

use super::Controller;
use crate::world::{Demand, Key, Tracked};

const PROBE_EVERY: Duration = Duration::from_secs(60);

/// Returns once each kind has been listed.
pub async fn start(controller: &Arc<Controller>, tasks: &mut JoinSet<()>) {
    let all = watcher::Config::default();
    let (probed, first_probe) = oneshot::channel();
    tasks.spawn(keep_probing(controller.clone(), probed));
    let listed = [
        first_probe,
        follow::<api::ResourceSlice>(
            controller,
            tasks,
            all.clone().fields(&format!("spec.driver={DRIVER}")),
        ),
        follow::<api::DeviceClass>(controller, tasks, all.clone()),
        follow::<api::ResourceClaim>(controller, tasks, all.clone()),
        follow::<api::ResourceClaimTemplate>(controller, tasks, all.clone()),
        follow::<core::Node>(controller, tasks, all.clone()),
        follow::<core::ResourceQuota>(controller, tasks, all.clone()),
        follow::<core::Pod>(
            controller,
            tasks,
            all.fields("status.phase!=Succeeded,status.phase!=Failed"),
        ),
    ];
    futures::future::join_all(listed).await;
}

fn follow<K>(
    controller: &Arc<Controller>,
    tasks: &mut JoinSet<()>,
    config: watcher::Config,
) -> oneshot::Receiver<()>
where
    K: Tracked + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (controller, (listed, receiver)) = (controller.clone(), oneshot::channel());
    tasks.spawn(async move {
        let mut events = watcher(Api::<K>::all(controller.client.clone()), config)
            .default_backoff()
            .boxed();
        let (mut listed, mut unseen) = (Some(listed), HashSet::new());
        while let Some(event) = events.next().await {
            let mut world = controller.world.write();
            match event {
                Ok(watcher::Event::Init) => unseen = K::keys(&world).into_iter().collect(),
                Ok(watcher::Event::InitApply(object) | watcher::Event::Apply(object)) => {
                    unseen.remove(&Key::of(&object));
                    world.apply(&object);
                }
                Ok(watcher::Event::InitDone) => {
                    std::mem::take(&mut unseen)
                        .into_iter()
                        .for_each(|key| world.delete::<K>(key));
                    listed.take().map(|listed| listed.send(()));
                }
                Ok(watcher::Event::Delete(object)) => world.delete::<K>(Key::of(&object)),
                Err(error) => tracing::warn!("watching {}: {error}", K::plural(&())),
            }
            controller.changed.send_replace(());
        }
    });
    receiver
}

async fn keep_probing(controller: Arc<Controller>, probed: oneshot::Sender<()>) {
    let mut probed = Some(probed);
    loop {
        match probe(&controller).await {
            Ok(()) => {
                probed.take().map(|probed| probed.send(()));
                tokio::time::sleep(PROBE_EVERY).await;
            }
            Err(error) => {
                tracing::warn!("probing the feature gates: {error:#}");
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}

/// With the gate off, the API silently strips `capacity`, which a dry run shows.
pub async fn has_consumable_capacity(client: &Client) -> Result<bool> {
    let request = json!({"name": "probe", "exactly": {"deviceClassName": "probe.invalid", "capacity": {"requests": {"probe": "1"}}}});
    let claim = serde_json::from_value(
        json!({"metadata": {"generateName": "probe-"}, "spec": {"devices": {"requests": [request]}}}),
    )?;
    let api = Api::<api::ResourceClaim>::default_namespaced(client.clone());
    let stored = api
        .create(
            &PostParams {
                dry_run: true,
                ..PostParams::default()
            },
            &claim,
        )
        .await?;
    Ok(Demand::read(&stored.spec)
        .alternatives()
        .any(|alternative| !alternative.unknown_capacities.is_empty()))
}

async fn probe(controller: &Controller) -> Result<()> {
    let consumable_capacity = has_consumable_capacity(&controller.client).await?;
    let minor = parse_minor(&controller.client.apiserver_version().await?.minor);
    let cluster = &mut controller.world.write().cluster;
    (cluster.minor, cluster.consumable_capacity) = (minor, consumable_capacity);
    Ok(())
}
