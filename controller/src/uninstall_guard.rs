//! This module refuses `helm uninstall` while claims hold GPUs, before Helm has changed anything.
//!
//! When a hook's Job fails, Helm leaves the release in the state `uninstalling`, and no upgrade
//! works after that. But Helm first deletes any old copy of each hook, and records nothing if that
//! fails. So the leader keeps a Lease with the name of the chart's first hook, and a webhook
//! refuses to let it be deleted.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, api::PostParams};
use tranche_api::text::{clip, plural};
use tranche_scheduling::model::{Claim, ObjectKey};

use crate::context::{Cache, log_failure};

pub const GUARD_NAME: &str = "tranche-uninstall-guard";
/// The Lease is not watched, and someone may have deleted it while the webhook was down.
const RENEW_INTERVAL: Duration = Duration::from_secs(60);

fn holds_gpu(claim: &Claim) -> bool {
    !claim.allocated_devices().is_empty()
}

/// Returns why Tranche cannot be uninstalled now, if any of these claims holds a GPU.
pub fn refusal<'a>(claims: impl IntoIterator<Item = (&'a ObjectKey, &'a Claim)>) -> Option<String> {
    let holders = claims.into_iter().filter(|(_, claim)| holds_gpu(claim));
    let names: Vec<String> = holders.map(|(key, _)| key.to_string()).collect();
    (!names.is_empty()).then(|| {
        format!(
            "GPUs are still held by {} ({}), whose pods could not end without the driver; delete \
             those pods first, or pass --no-hooks",
            plural(names.len(), "claim"),
            clip(&names.join(", "), 300)
        )
    })
}

#[derive(Default)]
pub struct UninstallGuard {
    last_created: Option<Instant>,
}

impl UninstallGuard {
    /// The Lease is created only while a claim holds a GPU, so it never disturbs an uninstall that
    /// may go ahead.
    pub async fn keep(&mut self, client: &Client, cache: &Cache) {
        if !cache.read().claims().values().any(|claim| holds_gpu(claim)) {
            self.last_created = None;
            return;
        }
        if self
            .last_created
            .is_some_and(|time| time.elapsed() < RENEW_INTERVAL)
        {
            return;
        }
        let mut lease = Lease::default();
        lease.metadata.name = Some(GUARD_NAME.into());
        let leases = Api::<Lease>::default_namespaced(client.clone());
        let result = leases.create(&PostParams::default(), &lease).await;
        log_failure("creating the uninstall guard", result);
        self.last_created = Some(Instant::now());
    }
}
