//! This module keeps the cache up to date with the API server's objects, version and gates.

use std::{collections::HashSet, fmt::Debug, sync::Arc, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingWebhookConfiguration},
    core::v1 as core,
    policy::v1::PodDisruptionBudget,
    resource::v1 as api,
    storage::v1::StorageClass,
};
use kube::{
    Api, Client,
    api::PostParams,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::oneshot, task::JoinSet};
use tranche_api::{
    cluster::{capacity_probe_claim, kept_capacity, parse_minor},
    names::DRIVER,
};
use tranche_scheduling::{
    budget::RESERVATION_SECONDS,
    model::{LearnedSize, ObjectKey},
    state::{ClusterState, OPTIONAL_KINDS, WatchedResource},
    translate::nvidia_claims::translate_template,
};

use crate::{
    context::{Cache, retry_until_ok},
    optional_kinds,
};

pub const LIVE_PODS: &str = "status.phase!=Succeeded,status.phase!=Failed";
/// No watch reports that the API server has restarted with other feature gates.
const PROBE_INTERVAL: Duration = Duration::from_secs(60);

/// A deleted object has to be remembered for longer than its reservation lasts.
const DELETIONS_KEPT_FOR: Duration = Duration::from_secs(4 * RESERVATION_SECONDS as u64);

/// Starts the watches, and returns once the cache is complete. Only the learned sizes may be missing,
/// because pods have to start even if that kind is not installed. The receiver completes with them.
pub async fn start(
    client: &Client,
    cache: &Arc<Cache>,
    nvidia_claims: bool,
    has_stand_ins: bool,
    tasks: &mut JoinSet<()>,
) -> oneshot::Receiver<()> {
    // Stand-ins have to keep off the nodes of NVIDIA's DRA driver, which only its slices show.
    let our_slices = (!has_stand_ins).then(|| format!("spec.driver={DRIVER}"));
    let translate_nvidia_template: Edit<_> = if nvidia_claims {
        |template, state| translate_template(template, state.cluster().consumable_capacity)
    } else {
        |_, _| {}
    };
    probe_until_ok(client, cache).await;
    let mut watches = Watches {
        client,
        cache,
        tasks,
    };
    let first_lists = [
        watches.spawn::<api::ResourceSlice>(our_slices.as_deref()),
        watches.spawn::<api::DeviceClass>(None),
        watches.spawn::<api::ResourceClaim>(None),
        watches.spawn_editing::<api::ResourceClaimTemplate>(None, translate_nvidia_template),
        watches.spawn::<core::LimitRange>(None),
        watches.spawn::<PodDisruptionBudget>(None),
        watches.spawn::<core::Node>(None),
        watches.spawn::<core::Namespace>(None),
        watches.spawn::<core::ResourceQuota>(None),
        watches.spawn::<core::Pod>(Some(LIVE_PODS)),
        watches.spawn::<core::PersistentVolumeClaim>(None),
        watches.spawn::<core::PersistentVolume>(None),
        watches.spawn::<StorageClass>(None),
        watches.spawn::<ValidatingAdmissionPolicy>(None),
        watches.spawn::<ValidatingWebhookConfiguration>(None),
    ];
    let learned_sizes = watches.spawn::<LearnedSize>(None);
    for kind in OPTIONAL_KINDS {
        tasks.spawn(optional_kinds::watch(client.clone(), cache.clone(), kind));
    }
    tasks.spawn(keep_forgetting(cache.clone()));
    tasks.spawn(keep_probing(client.clone(), cache.clone()));
    futures::future::join_all(first_lists).await;
    learned_sizes
}

/// Changes an object before it is stored in the cache.
type Edit<K> = fn(&mut K, &ClusterState);

struct Watches<'a> {
    client: &'a Client,
    cache: &'a Arc<Cache>,
    tasks: &'a mut JoinSet<()>,
}

impl Watches<'_> {
    /// The receiver completes when the kind has been listed for the first time.
    fn spawn<K>(&mut self, field_selector: Option<&str>) -> oneshot::Receiver<()>
    where
        K: WatchedResource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        self.spawn_editing::<K>(field_selector, |_, _| {})
    }

    fn spawn_editing<K>(
        &mut self,
        field_selector: Option<&str>,
        edit: Edit<K>,
    ) -> oneshot::Receiver<()>
    where
        K: WatchedResource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api = Api::<K>::all(self.client.clone());
        let config = watcher::Config {
            field_selector: field_selector.map(Into::into),
            ..watcher::Config::default()
        };
        let (sender, receiver) = oneshot::channel();
        self.tasks
            .spawn(watch(api, config, edit, self.cache.clone(), sender));
        receiver
    }
}

async fn watch<K>(
    api: Api<K>,
    config: watcher::Config,
    edit: Edit<K>,
    cache: Arc<Cache>,
    listed: oneshot::Sender<()>,
) where
    K: WatchedResource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = watcher::watcher(api, config).default_backoff().boxed();
    let mut listed = Some(listed);
    // An object that a new list does not have was deleted while the watch was down.
    let mut not_in_list = HashSet::new();
    while let Some(event) = events.next().await {
        let mut state = cache.write();
        match event {
            Ok(Event::Init) => not_in_list = K::keys(&state).into_iter().collect(),
            Ok(Event::InitApply(mut object) | Event::Apply(mut object)) => {
                edit(&mut object, &state);
                not_in_list.remove(&ObjectKey::of(&object));
                state.apply(&object);
            }
            Ok(Event::InitDone) => {
                for key in std::mem::take(&mut not_in_list) {
                    state.delete::<K>(key);
                }
                if let Some(listed) = listed.take() {
                    let _ = listed.send(());
                }
            }
            Ok(Event::Delete(object)) => state.delete::<K>(ObjectKey::of(&object)),
            Err(error) => tracing::warn!("watching {}: {error}", K::plural(&())),
        }
        cache.notify();
    }
}

async fn keep_forgetting(cache: Arc<Cache>) {
    loop {
        tokio::time::sleep(DELETIONS_KEPT_FOR).await;
        cache.write().forget_older_deletions();
    }
}

async fn keep_probing(client: Client, cache: Arc<Cache>) {
    loop {
        tokio::time::sleep(PROBE_INTERVAL).await;
        probe_until_ok(&client, &cache).await;
    }
}

async fn probe_until_ok(client: &Client, cache: &Cache) {
    retry_until_ok("probing the feature gates", || probe(client, cache)).await;
}

async fn probe(client: &Client, cache: &Cache) -> Result<()> {
    let consumable_capacity = has_consumable_capacity(client).await?;
    let version = client.apiserver_version().await?;
    cache.write().update_cluster(|cluster| {
        cluster.minor = parse_minor(&version.minor);
        cluster.consumable_capacity = consumable_capacity;
    });
    Ok(())
}

/// Asks the API server, in a dry run, whether the gate `DRAConsumableCapacity` is on.
async fn has_consumable_capacity(client: &Client) -> Result<bool> {
    let claims = Api::<api::ResourceClaim>::default_namespaced(client.clone());
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let stored = claims.create(&dry_run, &capacity_probe_claim()).await?;
    Ok(kept_capacity(&stored))
}
