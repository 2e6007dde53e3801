//! This file creates and deletes stand-in pods, as `tranche_scheduling::autoscaling` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, PodTemplate};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams},
};
use serde_json::{from_value, json};
use tranche_api::names::COMPONENT_LABEL;
use tranche_scheduling::autoscaling::StandIn;

use crate::context::as_controller;

/// The chart's PodTemplate. It owns the pods, so they go when the option is turned off.
const TEMPLATE: &str = "tranche-stand-in";
/// Lets a burst of pods be packed together.
const PAUSE: Duration = Duration::from_secs(1);
/// Someone may have deleted a stand-in.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct StandIns {
    decided_at: Option<Instant>,
    /// The names of the pods that this replica has last seen to, and when.
    synced: Option<(BTreeSet<String>, Instant)>,
}

impl StandIns {
    /// Returns false if a stand-in that is no longer wanted may still exist.
    pub async fn step(
        &mut self,
        client: &Client,
        wanted: &BTreeMap<String, StandIn>,
        is_urgent: bool,
    ) -> bool {
        if !is_urgent && self.decided_at.is_some_and(|time| time.elapsed() < PAUSE) {
            return true;
        }
        self.decided_at = Some(Instant::now());
        if let Some((names, time)) = &self.synced
            && names.iter().eq(wanted.keys())
            && time.elapsed() < RESYNC_INTERVAL
        {
            return true;
        }
        self.synced = None;
        // It deletes first, so that an autoscaler never sees a need twice.
        let existing = match delete_unwanted(client, wanted).await {
            Ok(existing) => existing,
            Err(error) => {
                tracing::warn!("deleting the stand-in pods: {error}");
                return false;
            }
        };
        match create_missing(client, wanted, &existing).await {
            Ok(()) => self.synced = Some((wanted.keys().cloned().collect(), Instant::now())),
            Err(error) => tracing::warn!("creating the stand-in pods: {error:#}"),
        }
        true
    }
}

/// Returns the names of all stand-ins that it has found.
async fn delete_unwanted(
    client: &Client,
    wanted: &BTreeMap<String, StandIn>,
) -> kube::Result<BTreeSet<String>> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let ours = ListParams::default().labels(&format!(
        "{COMPONENT_LABEL}=stand-in,app.kubernetes.io/part-of=tranche"
    ));
    let existing: BTreeSet<String> = pods
        .list_metadata(&ours)
        .await?
        .iter()
        .map(ResourceExt::name_any)
        .collect();
    for name in existing.iter().filter(|name| !wanted.contains_key(*name)) {
        pods.delete(name, &DeleteParams::default()).await?;
    }
    Ok(existing)
}

async fn create_missing(
    client: &Client,
    wanted: &BTreeMap<String, StandIn>,
    existing: &BTreeSet<String>,
) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    if wanted.keys().all(|name| existing.contains(name)) {
        return Ok(());
    }
    let template = Api::<PodTemplate>::default_namespaced(client.clone())
        .get(TEMPLATE)
        .await?;
    let owner = template
        .controller_owner_ref(&())
        .context("the PodTemplate has no UID")?;
    for (name, stand_in) in wanted.iter().filter(|(name, _)| !existing.contains(*name)) {
        let mut pod: Pod = from_value(stand_in.pod(&json!(template.template)))?;
        pod.metadata.name = Some(name.clone());
        pod.owner_references_mut().push(owner.clone());
        // One that the API server refuses must not keep the others from being created.
        if let Err(error) = pods.create(&as_controller(), &pod).await {
            tracing::warn!("creating the stand-in pod {name}: {error}");
        }
    }
    Ok(())
}
