//! This file replaces outdated MPS keepers after an upgrade.
//!
//! The keeper is the pod that runs a node's MPS daemons, and they end with it. So its DaemonSet
//! does not replace pods by itself. We delete each outdated one once its node has no MPS share.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::{
    api::{apps::v1::DaemonSet, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams},
    runtime::{WatchStreamExt, watcher::watch_object},
};
use tranche_api::names::COMPONENT_LABEL;

use crate::context::{Cache, Write, log_failure, retry_until_ok};
use crate::election::Leading;

const DAEMON_SET: &str = "tranche-mps";
const REVISION_ANNOTATION: &str = "tranche.dev/revision";
/// Lets a burst of changes be handled in one pass.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(client: Client, cache: Arc<Cache>, mut leading: Leading) {
    loop {
        leading
            .while_leading(follow_daemon_set(&client, &cache))
            .await;
    }
}

async fn follow_daemon_set(client: &Client, cache: &Cache) {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let daemon_sets = Api::<DaemonSet>::default_namespaced(client.clone());
    let mut updates = watch_object(daemon_sets, DAEMON_SET)
        .default_backoff()
        .boxed();
    let mut changes = cache.subscribe();
    // New pods always have the current template, so pods are listed once for each generation.
    let mut listed_for = None;
    let mut outdated = Vec::new();
    loop {
        tokio::select! {
            Some(update) = updates.next() => match update {
                Ok(Some(set)) if is_observed(&set) => {
                    let generation = Some((set.uid(), set.metadata.generation));
                    if listed_for != generation {
                        outdated = list_outdated(&pods, &set).await;
                        listed_for = generation;
                        changes.mark_changed();
                    }
                }
                // A pod that is deleted now could come back from an old template, or not at all.
                Ok(_) => {
                    outdated.clear();
                    listed_for = None;
                }
                Err(error) => tracing::warn!("watching the MPS keepers: {error}"),
            },
            _ = changes.changed(), if !outdated.is_empty() => {
                let needs_retry = delete_idle(&pods, cache, &mut outdated).await;
                if needs_retry {
                    changes.mark_changed();
                }
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}

/// Whether the DaemonSet controller has seen the current template.
fn is_observed(set: &DaemonSet) -> bool {
    let observed = set
        .status
        .as_ref()
        .and_then(|status| status.observed_generation);
    observed == set.metadata.generation
}

fn revision(metadata: &ObjectMeta) -> Option<&String> {
    metadata.annotations.as_ref()?.get(REVISION_ANNOTATION)
}

async fn list_outdated(pods: &Api<Pod>, set: &DaemonSet) -> Vec<Pod> {
    let template = set
        .spec
        .as_ref()
        .and_then(|spec| spec.template.metadata.as_ref());
    let current = template.and_then(revision);
    let params = ListParams::default().labels(&format!("{COMPONENT_LABEL}=mps"));
    let mut keepers = retry_until_ok("listing the MPS keepers", || pods.list(&params))
        .await
        .items;
    keepers.retain(|pod| {
        revision(&pod.metadata) != current && pod.metadata.deletion_timestamp.is_none()
    });
    keepers
}

/// Deletes the keepers whose nodes do not use MPS, and removes them from `outdated`. Returns
/// whether a deletion has failed.
async fn delete_idle(pods: &Api<Pod>, cache: &Cache, outdated: &mut Vec<Pod>) -> bool {
    let mut has_failed = false;
    let mut in_use = cache.pass(|state| state.nodes_that_may_use_mps());
    for pod in std::mem::take(outdated) {
        let node = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.node_name.as_deref())
            .unwrap_or_default();
        if !in_use.contains(node) {
            tracing::info!(node, "replacing its MPS keeper");
            let result = pods.delete(&pod.name_any(), &DeleteParams::default()).await;
            // A pod may have been allocated meanwhile.
            in_use = cache.pass(|state| state.nodes_that_may_use_mps());
            if log_failure("replacing MPS keepers", result) != Write::Failed {
                continue;
            }
            has_failed = true;
        }
        outdated.push(pod);
    }
    has_failed
}
