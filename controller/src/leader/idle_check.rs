//! This file has the nodes confirm that pods are still idle, just before they are evicted.
//!
//! A claim's status says nothing of whether its driver still runs. So each pod gets a new value in an
//! annotation, which the driver repeats in the status together with what it sees now.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_api::names::IDLE_CHECK_ANNOTATION;
use tranche_scheduling::{model::Claim, preemption::Victim};

const TIMEOUT: Duration = Duration::from_secs(7);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Fails unless all victims that go for being idle have been idle throughout.
pub async fn confirm(client: &Client, victims: &[Victim]) -> Result<()> {
    let check = format!("{:.3}", Timestamp::now());
    let idle = || victims.iter().filter(|victim| victim.idle_since.is_some());
    for victim in idle() {
        let pods = Api::<Pod>::namespaced(client.clone(), victim.key.namespace());
        let patch =
            json!({"metadata": {"uid": victim.uid, "annotations": {IDLE_CHECK_ANNOTATION: check}}});
        pods.patch_metadata(
            victim.key.name(),
            &PatchParams::default(),
            &Patch::Merge(patch),
        )
        .await?;
    }
    let answers = idle().map(|victim| wait_for_answer(client, victim, &check));
    let answers = tokio::time::timeout(TIMEOUT, futures::future::try_join_all(answers));
    answers
        .await
        .context("a driver has not confirmed that its pod is idle")?
        .map(drop)
}

async fn wait_for_answer(client: &Client, victim: &Victim, check: &str) -> Result<()> {
    let claims = Api::<ResourceClaim>::namespaced(client.clone(), victim.key.namespace());
    for name in &victim.claims {
        loop {
            let claim = Claim::read(&claims.get(name).await?);
            if claim.allocated_devices().is_empty() {
                break;
            }
            if let Some(usage) = claim
                .usage
                .filter(|usage| usage.idle_check.as_deref() == Some(check))
            {
                ensure!(
                    usage.idle_since.is_some() && usage.idle_since <= victim.idle_since,
                    "{} is no longer idle",
                    victim.key
                );
                break;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    Ok(())
}
