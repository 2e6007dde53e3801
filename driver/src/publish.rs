//! Keeps the node's ResourceSlices equal to its inventory. The kubelet deletes them whenever it
//! starts.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::{core::v1::Node, resource::v1::ResourceSlice};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, ListParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use tranche_api::{
    cluster::{Cluster, parse_minor},
    device::PublishedDevice,
    names::DRIVER,
    slices::{self, Change},
};

use crate::monitor::InventoryReceiver;

const RETRY: Duration = Duration::from_secs(1);

fn selector(node: &str) -> String {
    format!("spec.nodeName={node},spec.driver={DRIVER}")
}

pub async fn probe(client: &Client, node: &str) -> Result<Cluster> {
    let (api, dry_run) = (
        Api::all(client.clone()),
        PostParams {
            dry_run: true,
            ..PostParams::default()
        },
    );
    let slice = slices::probe(node).context("no slice to probe with")?;
    let (version, stored) =
        tokio::try_join!(client.apiserver_version(), api.create(&dry_run, &slice))?;
    Ok(Cluster::from_dry_run(parse_minor(&version.minor), &stored))
}

/// `cluster` remembers the last probe. It is repeated before any write, so that no write is
/// stripped.
pub async fn sync(
    client: &Client,
    node: &str,
    offers: &[PublishedDevice],
    cluster: &mut Option<Cluster>,
) -> Result<()> {
    let api = Api::<ResourceSlice>::all(client.clone());
    let published = api
        .list(&ListParams::default().fields(&selector(node)))
        .await?
        .items;
    let plan = |cluster| slices::plan(&published, slices::slices(node, offers, cluster));
    if (offers.is_empty() && published.is_empty())
        || cluster.is_some_and(|known| plan(known).is_empty())
    {
        return Ok(());
    }
    let nodes = Api::<Node>::all(client.clone());
    let (probed, owner) =
        tokio::try_join!(probe(client, node), async { Ok(nodes.get(node).await?) })?;
    for mut change in plan(*cluster.insert(probed)) {
        if let Change::Create(slice) | Change::Replace(slice) = &mut change {
            let reference = owner.owner_ref(&()).map(|mut reference| {
                reference.controller = Some(true);
                reference
            });
            slice.metadata.owner_references = reference.map(|reference| vec![reference]);
        }
        match change {
            Change::Create(slice) => drop(api.create(&PostParams::default(), &slice).await?),
            Change::Replace(slice) => drop(
                api.replace(
                    slice.metadata.name.as_deref().unwrap_or_default(),
                    &PostParams::default(),
                    &slice,
                )
                .await?,
            ),
            Change::Delete(name) => drop(api.delete(&name, &DeleteParams::default()).await?),
        }
    }
    Ok(())
}

pub async fn keep_published(client: Client, node: String, mut inventory: InventoryReceiver) {
    let own = watcher::Config::default().fields(&selector(&node));
    let mut events = watcher(Api::<ResourceSlice>::all(client.clone()), own)
        .default_backoff()
        .boxed();
    let mut cluster = None;
    loop {
        let offers = inventory
            .borrow_and_update()
            .as_ref()
            .map(|inventory| inventory.offers());
        if let Some(offers) = offers
            && let Err(error) =
                tokio::time::timeout(30 * RETRY, sync(&client, &node, &offers, &mut cluster))
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
        {
            tracing::warn!("publishing slices: {error:#}");
            tokio::time::sleep(RETRY).await;
            continue;
        }
        loop {
            tokio::select! {
                Ok(()) = inventory.changed() => break,
                Some(event) = events.next() => match event {
                    Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
                    Ok(_) => break,
                    // The API server may come back as another version, or with other gates.
                    Err(_) => {
                        cluster = None;
                        break;
                    }
                },
            }
        }
    }
}
