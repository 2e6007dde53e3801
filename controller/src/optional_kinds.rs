//! This module watches the kinds that a cluster may lack, in whichever version is served.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        reflector::store::Writer,
        watcher::{self, Event},
    },
};
use tranche_scheduling::state::OptionalKind;

use crate::context::Cache;

/// How soon to look again, if no version is served or the watch has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub async fn watch(client: Client, cache: Arc<Cache>, kind: OptionalKind) {
    loop {
        for version in kind.versions {
            watch_until_error(&client, &cache, kind, version).await;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

async fn watch_until_error(client: &Client, cache: &Cache, kind: OptionalKind, version: &str) {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(kind.group, version, kind.name));
    let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
    let mut store = Writer::new(resource);
    let mut events = watcher::watcher(api, watcher::Config::default()).boxed();
    while let Some(Ok(event)) = events.next().await {
        store.apply_watcher_event(&event);
        if matches!(event, Event::InitDone | Event::Apply(_) | Event::Delete(_)) {
            let objects = store.as_reader().state();
            (kind.replace_all)(
                &mut cache.write(),
                objects.iter().map(Arc::as_ref).collect(),
            );
            cache.notify();
        }
    }
}
