//! This file makes sure that the cache has all of a namespace's claims or pods. While a watch is down,
//! an object's reservation can expire before the cache has the object.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kube::{ResourceExt, api::ListParams};
use parking_lot::Mutex;
use tranche_scheduling::{
    model::{LIMITS_ANNOTATION, ObjectKey},
    state::ClusterState,
};

use super::lookups::Namespace;
use crate::watch::LIVE_PODS;

/// Well within the webhook's own timeout.
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(4);
/// This and a check's timeout together are under half of a reservation's life. So an object that is
/// newer than the list is still reserved.
const TRUSTED_FOR: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Claims,
    /// Only those that count in a quota.
    Pods,
}

/// When the cache last had everything. Its lock makes the requests of a burst share one list.
type LastComplete = Arc<tokio::sync::Mutex<Option<Instant>>>;

#[derive(Default)]
pub struct Completeness(Mutex<HashMap<(String, Kind), LastComplete>>);

fn is_trusted(time: &Option<Instant>) -> bool {
    time.is_some_and(|time| time.elapsed() < TRUSTED_FOR)
}

impl Completeness {
    pub async fn wait(&self, namespace: Namespace<'_>, kind: Kind) -> kube::Result<()> {
        let entry = {
            let mut entries = self.0.lock();
            entries.retain(|_, entry| {
                Arc::strong_count(entry) > 1 || entry.try_lock().is_ok_and(|time| is_trusted(&time))
            });
            entries
                .entry((namespace.name.into(), kind))
                .or_default()
                .clone()
        };
        let asked = Instant::now();
        let mut last_complete = entry.lock().await;
        if is_trusted(&last_complete) || *last_complete >= Some(asked) {
            return Ok(());
        }
        let started = Instant::now();
        for (key, uid) in list(namespace, kind).await? {
            let is_known = |state: &ClusterState| {
                let known = match kind {
                    Kind::Claims => state.claims().get(&key).map(|claim| &claim.uid),
                    Kind::Pods => state.pods().get(&key).map(|pod| &pod.uid),
                };
                known.is_some_and(|known| **known == *uid) || state.was_deleted(&uid)
            };
            namespace.cache.wait_for(is_known).await;
        }
        *last_complete = Some(started);
        Ok(())
    }
}

async fn list(namespace: Namespace<'_>, kind: Kind) -> kube::Result<Vec<(ObjectKey, String)>> {
    fn identity(object: &impl kube::Resource) -> (ObjectKey, String) {
        (ObjectKey::of(object), object.uid().unwrap_or_default())
    }
    let all = ListParams::default();
    Ok(match kind {
        Kind::Claims => namespace
            .api::<ResourceClaim>()
            .list_metadata(&all)
            .await?
            .iter()
            .map(identity)
            .collect(),
        Kind::Pods => {
            let pods = namespace
                .api::<Pod>()
                .list_metadata(&all.fields(LIVE_PODS))
                .await?;
            pods.iter()
                .filter(|pod| pod.annotations().contains_key(LIMITS_ANNOTATION))
                .map(identity)
                .collect()
        }
    })
}
