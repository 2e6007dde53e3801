//! This file keeps the ConfigMap of the sizes that pods have lately held.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::Instant;
use tranche_scheduling::model::{RECENT_SIZES_CONFIG_MAP, RecentSizes};

use super::passes::Passes;
use crate::{
    context::{Cache, Write, log_failure, retry_until_ok},
    election::Leading,
    own_objects::get_or_restore,
};

const MIN_PAUSE: Duration = Duration::from_millis(100);
/// Counting takes long in a large cluster, whose mix of sizes hardly changes from pod to pod.
const PAUSE_FOR_EACH_CLAIM: Duration = Duration::from_micros(200);
const WRITE_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(client: Client, cache: Arc<Cache>, mut leading: Leading) {
    loop {
        leading.while_leading(keep(&client, &cache)).await;
    }
}

async fn keep(client: &Client, cache: &Cache) {
    let read = || get_or_restore::<ConfigMap>(client, RECENT_SIZES_CONFIG_MAP);
    let mut stored = RecentSizes::read(&retry_until_ok("reading the recent sizes", read).await);
    let mut sizes = stored.clone();
    let mut next_write = Instant::now();
    let mut passes = Passes::new(cache, MIN_PAUSE);
    loop {
        passes.next().await;
        let (held, claims) = passes.decide(|state| (state.held_sizes(), state.claims().len()));
        sizes.observe(&held, Timestamp::now());
        if *cache.read().recent_sizes() != sizes {
            cache.write().recent_sizes_mut().clone_from(&sizes);
        }
        if sizes != stored && Instant::now() >= next_write {
            if write(client, &sizes).await == Write::Done {
                stored = sizes.clone();
            }
            next_write = Instant::now() + WRITE_INTERVAL;
        }
        tokio::time::sleep(PAUSE_FOR_EACH_CLAIM.mul_f64(claims as f64)).await;
    }
}

async fn write(client: &Client, sizes: &RecentSizes) -> Write {
    let api = Api::<ConfigMap>::default_namespaced(client.clone());
    let patch = Patch::Merge(json!({"data": sizes.to_data()}));
    let result = api
        .patch_metadata(RECENT_SIZES_CONFIG_MAP, &PatchParams::default(), &patch)
        .await;
    log_failure("storing the recent sizes", result)
}
