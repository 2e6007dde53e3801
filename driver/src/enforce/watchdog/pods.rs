//! Watches the pods on this node that have claims, and keeps of each only what shows which
//! container was given which claim.

use std::{collections::BTreeMap, sync::Arc};

use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tranche_api::{event::InvolvedObject, names::IDLE_CHECK_ANNOTATION, text::clip, workload};

use crate::{claims::ledger::PreparedClaim, enforce::mps::client::CONNECTIONS};

/// Small pages keep the driver's memory low while it lists a full node.
const PAGE_SIZE: u32 = 25;
/// After a forced deletion, the kubelet gives a pod's processes some more time.
const KEPT_AFTER_DELETION: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// When its grace period ends, if it is being deleted.
    pub deadline: Option<Timestamp>,
    /// The names of its ResourceClaims.
    pub claims: Vec<String>,
    /// For each container ID, the names of the ResourceClaims that the container was given.
    pub containers: BTreeMap<String, Vec<String>>,
    /// For each container's name, the names of the ResourceClaims that it was given.
    pub claims_by_container_name: BTreeMap<String, Vec<String>>,
    /// Those of its claims that were made for it alone, unless a container may set the variable
    /// [`CONNECTIONS`] itself.
    pub claims_that_leave_connections: Vec<String>,
    /// Such as `deployment/web`.
    pub workload: String,
    pub labels: Vec<(String, String)>,
    pub is_running: bool,
    /// The value of its [`IDLE_CHECK_ANNOTATION`].
    pub idle_check: Option<String>,
}

impl Pod {
    pub(crate) fn involved_object(&self) -> InvolvedObject {
        InvolvedObject::pod(&self.namespace, &self.name, &self.uid)
    }

    pub(crate) fn uses(&self, claim: &PreparedClaim) -> bool {
        self.namespace == claim.namespace && self.claims.contains(&claim.name)
    }

    /// Returns `None` for a pod that has no claims.
    fn read(pod: core::Pod) -> Option<Self> {
        let spec = pod.spec?;
        let status = pod.status.unwrap_or_default();
        let extended = status.extended_resource_claim_status.as_ref();
        if spec.resource_claims.is_none() && extended.is_none() {
            return None;
        }
        let claim_names = claim_names(spec.resource_claims.as_deref().unwrap_or_default(), &status);

        let mut containers = BTreeMap::new();
        let mut claims_by_container_name = BTreeMap::new();
        let statuses = status
            .container_statuses
            .iter()
            .chain(&status.init_container_statuses);
        for container in statuses.flatten() {
            // The ID has the form `containerd://<id>`.
            if let Some((_, id)) = container
                .container_id
                .as_ref()
                .and_then(|id| id.rsplit_once('/'))
            {
                let claims: Vec<String> = container_claims(&spec, &container.name)
                    .iter()
                    .filter_map(|reference| claim_names.get(&reference.name).cloned())
                    .chain(extended_resource_claim(&status, &container.name))
                    .collect();
                claims_by_container_name.insert(container.name.clone(), claims.clone());
                containers.insert(id.into(), claims);
            }
        }
        let extended_name = extended.map(|claim| claim.resource_claim_name.clone());
        let generated = status.resource_claim_statuses.iter().flatten();
        Some(Self {
            claims_that_leave_connections: generated
                .filter(|_| !may_set_connections(&spec))
                .filter_map(|claim| claim.resource_claim_name.clone())
                .collect(),
            is_running: status.phase.as_deref() == Some("Running"),
            idle_check: pod
                .metadata
                .annotations
                .as_ref()
                .and_then(|all| Some(clip(all.get(IDLE_CHECK_ANNOTATION)?, 64))),
            workload: workload::name(&pod.metadata),
            labels: workload::labels(&pod.metadata),
            namespace: pod.metadata.namespace?,
            name: pod.metadata.name?,
            uid: pod.metadata.uid?,
            deadline: pod.metadata.deletion_timestamp.map(|time| time.0),
            containers,
            claims_by_container_name,
            claims: claim_names.into_values().chain(extended_name).collect(),
        })
    }
}

/// A variable from CDI would overrule the pod's own, and the driver cannot read what `envFrom` sets.
fn may_set_connections(spec: &core::PodSpec) -> bool {
    let mut containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    containers.any(|container| {
        let mut variables = container.env.iter().flatten();
        container.env_from.is_some() || variables.any(|variable| variable.name == CONNECTIONS.0)
    })
}

/// Maps the pod's own name for each claim to the name of the ResourceClaim. For a claim that was
/// made from a template, that name is in the pod's status.
fn claim_names(
    claims: &[core::PodResourceClaim],
    status: &core::PodStatus,
) -> BTreeMap<String, String> {
    let named = claims
        .iter()
        .map(|claim| (&claim.name, &claim.resource_claim_name));
    let generated = status.resource_claim_statuses.iter().flatten();
    let generated = generated.map(|claim| (&claim.name, &claim.resource_claim_name));
    named
        .chain(generated)
        .filter_map(|(own_name, claim_name)| Some((own_name.clone(), claim_name.clone()?)))
        .collect()
}

/// The claim that the scheduler has made for a container's extended resource, if there is one.
fn extended_resource_claim(status: &core::PodStatus, container: &str) -> Option<String> {
    let claim = status.extended_resource_claim_status.as_ref()?;
    let mut mappings = claim.request_mappings.iter();
    mappings
        .any(|mapping| mapping.container_name == container)
        .then(|| claim.resource_claim_name.clone())
}

fn container_claims<'a>(spec: &'a core::PodSpec, name: &str) -> &'a [core::ResourceClaim] {
    let mut containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    containers
        .find(|container| container.name == name)
        .and_then(|container| container.resources.as_ref()?.claims.as_deref())
        .unwrap_or_default()
}

type PodsByUid = BTreeMap<String, Arc<Pod>>;

#[derive(Clone, Default)]
pub struct Pods {
    /// This is `None` until the pods have been listed once.
    by_uid: watch::Sender<Option<PodsByUid>>,
    /// Each has the time of its deletion as its deadline.
    deleted: Arc<Mutex<Vec<Arc<Pod>>>>,
}

impl Pods {
    /// Returns `None` until the pods have been listed once.
    pub(crate) fn listed(&self) -> Option<Vec<Arc<Pod>>> {
        Some(self.by_uid.borrow().as_ref()?.values().cloned().collect())
    }

    /// The listed pods, and those whose processes may still run although the API has forgotten them.
    pub(super) fn listed_or_just_deleted(&self) -> Option<Vec<Arc<Pod>>> {
        let mut deleted = self.deleted.lock();
        let earliest = Timestamp::now() - KEPT_AFTER_DELETION;
        deleted.retain(|pod| pod.deadline > Some(earliest));
        Some([self.listed()?, deleted.clone()].concat())
    }

    /// Returns false for a pod that the watch has not shown yet.
    pub(crate) fn leaves_connections(&self, claim: &PreparedClaim) -> bool {
        let pods = self.by_uid.borrow();
        pods.iter().flat_map(BTreeMap::values).any(|pod| {
            pod.namespace == claim.namespace
                && pod.claims_that_leave_connections.contains(&claim.name)
        })
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Option<PodsByUid>> {
        self.by_uid.subscribe()
    }

    /// Keeps the pods up to date for as long as the driver runs.
    /// `on_deletion` is called when a pod with a claim has left the API.
    pub async fn follow(self, client: Client, node: String, on_deletion: impl Fn()) {
        let on_node = watcher::Config::default()
            .fields(&format!("spec.nodeName={node}"))
            .page_size(PAGE_SIZE);
        let mut events = watcher(Api::<core::Pod>::all(client), on_node)
            .default_backoff()
            .boxed();
        let mut listing = PodsByUid::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listing.clear(),
                Ok(watcher::Event::InitApply(pod)) => {
                    if let Some(pod) = Pod::read(pod) {
                        listing.insert(pod.uid.clone(), Arc::new(pod));
                    }
                }
                Ok(watcher::Event::InitDone) => {
                    self.by_uid.send_replace(Some(std::mem::take(&mut listing)));
                }
                Ok(watcher::Event::Apply(pod)) => self.set(pod.uid(), Pod::read(pod)),
                Ok(watcher::Event::Delete(pod)) => {
                    self.set(pod.uid(), None);
                    if let Some(pod) = Pod::read(pod) {
                        let deadline = Some(Timestamp::now());
                        self.deleted.lock().push(Arc::new(Pod { deadline, ..pod }));
                        on_deletion();
                    }
                }
                Err(error) => tracing::warn!("watching pods: {error}"),
            }
        }
    }

    /// Most updates of a pod change nothing that is kept here, and those wake no other task.
    fn set(&self, uid: Option<String>, pod: Option<Pod>) {
        let uid = uid.unwrap_or_default();
        let new = pod.map(Arc::new);
        self.by_uid.send_if_modified(|pods| {
            let pods = pods.get_or_insert_default();
            let old = match &new {
                Some(pod) => pods.insert(uid, pod.clone()),
                None => pods.remove(&uid),
            };
            old != new
        });
    }
}
