//! The pods on this node that have claims, cut down to what attribution needs.

use std::{collections::BTreeMap, sync::Arc};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::RwLock;
use tranche_api::event::InvolvedObject;

use crate::ledger::Entry;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// When its grace period ends.
    pub deadline: Option<Timestamp>,
    pub claims: Vec<String>,
    /// By container ID: the names of the claims that it was given.
    pub containers: BTreeMap<String, Vec<String>>,
}

impl Pod {
    pub fn subject(&self) -> InvolvedObject {
        InvolvedObject::pod(&self.namespace, &self.name, &self.uid)
    }

    fn from(pod: core::Pod) -> Option<Self> {
        let (spec, status) = (pod.spec?, pod.status.unwrap_or_default());
        let generated = |name: &str| {
            status
                .resource_claim_statuses
                .iter()
                .flatten()
                .find(|s| s.name == name)?
                .resource_claim_name
                .clone()
        };
        let resolve = |claim: &core::PodResourceClaim| {
            Some((
                claim.name.clone(),
                claim
                    .resource_claim_name
                    .clone()
                    .or_else(|| generated(&claim.name))?,
            ))
        };
        let names: BTreeMap<String, String> =
            spec.resource_claims?.iter().filter_map(resolve).collect();
        let container = |state: &core::ContainerStatus| {
            let container = spec
                .containers
                .iter()
                .chain(spec.init_containers.iter().flatten())
                .find(|c| c.name == state.name)?;
            let claims = container
                .resources
                .as_ref()?
                .claims
                .as_ref()?
                .iter()
                .filter_map(|claim| names.get(&claim.name).cloned());
            Some((
                state.container_id.as_ref()?.rsplit('/').next()?.to_owned(),
                claims.collect(),
            ))
        };
        let states = status
            .container_statuses
            .iter()
            .chain(&status.init_container_statuses)
            .flatten();
        Some(Self {
            namespace: pod.metadata.namespace?,
            name: pod.metadata.name?,
            uid: pod.metadata.uid?,
            deadline: pod.metadata.deletion_timestamp.map(|time| time.0),
            containers: states.filter_map(container).collect(),
            claims: names.into_values().collect(),
        })
    }
}

/// By UID.
#[derive(Clone, Default)]
pub struct Pods(Arc<RwLock<BTreeMap<String, Arc<Pod>>>>);

impl Pods {
    pub fn all(&self) -> Vec<Arc<Pod>> {
        self.0.read().values().cloned().collect()
    }

    pub fn users_of(&self, entry: &Entry) -> Vec<Arc<Pod>> {
        self.0
            .read()
            .values()
            .filter(|pod| pod.namespace == entry.namespace && pod.claims.contains(&entry.name))
            .cloned()
            .collect()
    }

    pub async fn follow(self, client: Client, node: String) {
        let own = watcher::Config::default()
            .fields(&format!("spec.nodeName={node}"))
            .page_size(25);
        let mut events = watcher(Api::<core::Pod>::all(client), own)
            .default_backoff()
            .boxed();
        let keyed = |pod| Pod::from(pod).map(|pod| (pod.uid.clone(), Arc::new(pod)));
        let mut listed = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(pod)) => listed.extend(keyed(pod)),
                Ok(watcher::Event::InitDone) => *self.0.write() = std::mem::take(&mut listed),
                Ok(watcher::Event::Apply(pod)) => self.0.write().extend(keyed(pod)),
                Ok(watcher::Event::Delete(pod)) => {
                    drop(self.0.write().remove(&pod.metadata.uid.unwrap_or_default()))
                }
                Err(error) => tracing::warn!("watching pods: {error}"),
            }
        }
    }
}
