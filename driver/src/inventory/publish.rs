//! Keeps the node's ResourceSlices equal to its inventory. It watches the slices too, because the
//! kubelet deletes them whenever it starts.

use std::time::Duration;

use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{Stream, StreamExt};
use k8s_openapi::{
    api::{core::v1::Node, resource::v1::ResourceSlice},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use tranche_api::{
    cluster::{Cluster, parse_minor},
    device::PublishedDevice,
    names::DRIVER,
    slices::{self, Change},
};

use super::watch::InventoryReceiver;

const SYNC_TIMEOUT: Duration = Duration::from_secs(30);
/// The jitter keeps a thousand nodes from returning to a restarted API server all at once.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .without_max_times();

fn field_selector(node: &str) -> String {
    format!("spec.nodeName={node},spec.driver={DRIVER}")
}

/// Finds the cluster's version and feature gates. The gates show in a dry run, because the API
/// server strips the fields of those that are off.
pub async fn probe(client: &Client, node: &str) -> Result<Cluster> {
    let api = Api::all(client.clone());
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let slice = slices::probe(node).context("no slice to probe with")?;
    let (version, stored) =
        tokio::try_join!(client.apiserver_version(), api.create(&dry_run, &slice))?;
    Ok(Cluster::from_dry_run(parse_minor(&version.minor), &stored))
}

/// Makes the node's slices list these devices. `cluster` remembers the last probe. The probe is
/// repeated before any write, so that the API server strips nothing from it.
pub async fn sync(
    client: &Client,
    node: &str,
    devices: &[PublishedDevice],
    cluster: &mut Option<Cluster>,
) -> Result<()> {
    let api = Api::<ResourceSlice>::all(client.clone());
    let own = ListParams::default().fields(&field_selector(node));
    let probe_with_owner =
        || async { tokio::try_join!(probe(client, node), owner_reference(client, node)) };
    // The first sync of a node with GPUs needs the probe in any case, so it does not wait for the
    // list.
    let (published, early_probe) = if cluster.is_none() && !devices.is_empty() {
        let (list, probed) = tokio::join!(api.list(&own), probe_with_owner());
        (list?.items, Some(probed?))
    } else {
        (api.list(&own).await?.items, None)
    };
    if devices.is_empty() && published.is_empty() {
        return Ok(());
    }
    let changes_for = |cluster| slices::plan(&published, slices::slices(node, devices, cluster));
    if cluster.is_some_and(|known| changes_for(known).is_empty()) {
        return Ok(());
    }

    let (probed, owner) = match early_probe {
        Some(probed) => probed,
        None => probe_with_owner().await?,
    };
    *cluster = Some(probed);
    for change in changes_for(probed) {
        match change {
            Change::Create(mut slice) => {
                slice.owner_references_mut().push(owner.clone());
                api.create(&PostParams::default(), &slice).await?;
            }
            Change::Replace(mut slice) => {
                slice.owner_references_mut().push(owner.clone());
                api.replace(&slice.name_any(), &PostParams::default(), &slice)
                    .await?;
            }
            Change::Delete(name) => {
                api.delete(&name, &DeleteParams::default()).await?;
            }
        }
    }
    Ok(())
}

/// The Node owns its slices, so they are deleted with it.
async fn owner_reference(client: &Client, node: &str) -> Result<OwnerReference> {
    let node = Api::<Node>::all(client.clone()).get(node).await?;
    let reference = node.owner_ref(&()).context("the Node has no UID")?;
    Ok(OwnerReference {
        controller: Some(true),
        ..reference
    })
}

/// Runs for as long as the driver does.
pub async fn keep_published(client: Client, node: String, mut inventory: InventoryReceiver) {
    let own = watcher::Config::default().fields(&field_selector(&node));
    let mut slice_events = watcher(Api::all(client.clone()), own)
        .default_backoff()
        .boxed();
    let mut cluster = None;
    let mut pauses = BACKOFF.build();
    loop {
        let latest = inventory.borrow_and_update().clone();
        if let Some(latest) = latest.filter(|latest| !latest.is_provisional) {
            let devices = latest.for_slices();
            let attempt = sync(&client, &node, &devices, &mut cluster);
            let result = tokio::time::timeout(SYNC_TIMEOUT, attempt).await;
            if let Err(error) = result.context("the API server does not answer").flatten() {
                tracing::warn!("publishing slices: {error:#}");
                tokio::time::sleep(pauses.next().unwrap_or(SYNC_TIMEOUT)).await;
                continue;
            }
            pauses = BACKOFF.build();
        }
        tokio::select! {
            Ok(()) = inventory.changed() => {}
            result = next_change(&mut slice_events) => {
                // The API server may come back as another version, or with other gates.
                if result.is_err() {
                    cluster = None;
                }
            }
        }
    }
}

/// Waits until a slice has changed, or until a new listing of the slices is complete.
async fn next_change(
    events: &mut (impl Stream<Item = watcher::Result<watcher::Event<ResourceSlice>>> + Unpin),
) -> watcher::Result<()> {
    while let Some(event) = events.next().await {
        if !matches!(event?, watcher::Event::Init | watcher::Event::InitApply(_)) {
            return Ok(());
        }
    }
    std::future::pending().await
}
