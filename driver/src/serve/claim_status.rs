//! Keeps the status of each prepared claim up to date. This is a task of its own, so that no
//! prepare waits for a write to the API.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use kube::Client;
use serde_json::Value;
use tokio::sync::watch;
use tranche_api::text::stable_hash;

use super::node_state::NodeSources;
use crate::{
    claims::{api, ledger::PreparedClaim, setup::NodeSetup, status},
    config::WatchdogMode,
    enforce::watchdog,
    host::paths::ClaimUid,
};

/// Changes come in bursts, and one pass after each burst is enough.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// Status is written when no prepare has begun for this long, so that the two do not compete for
/// the API server.
const QUIET_PERIOD: Duration = Duration::from_millis(200);
/// On a node that is never quiet, a pass waits no longer than this in all.
const QUIET_TIMEOUT: Duration = Duration::from_secs(3);

pub struct StatusWriter {
    pub client: Client,
    pub setup: Arc<NodeSetup>,
    pub sources: NodeSources,
    pub watchdog_mode: WatchdogMode,
    /// When the latest prepare began.
    pub last_prepare: watch::Receiver<Option<Instant>>,
}

impl StatusWriter {
    pub async fn run(self) {
        // A hash of the status that was last written for each claim.
        let mut written = BTreeMap::new();
        let mut reports = self.sources.reports.subscribe();
        loop {
            // New reports are paced already, and a pod that has run out of memory may be about to end.
            let _ = tokio::time::timeout(MIN_INTERVAL, reports.changed()).await;
            reports.mark_unchanged();
            let next_change = self.sources.next_change();
            let mut setup_changes = self.setup.changes();
            if let Err(error) = self.write_changed(&mut written).await {
                tracing::warn!("{error:#}");
                continue;
            }
            tokio::select! {
                () = next_change => {}
                _ = setup_changes.changed() => {}
                _ = reports.changed() => reports.mark_changed(),
            }
        }
    }

    async fn write_changed(&self, written: &mut BTreeMap<ClaimUid, u64>) -> Result<()> {
        let deadline = Instant::now() + QUIET_TIMEOUT;
        self.wait_for_quiet(deadline).await;
        self.sources.mps_servers.refresh().await;
        let claims = self.sources.ledger.claims().unwrap_or_default();
        written.retain(|uid, _| claims.iter().any(|claim| claim.uid == *uid));
        // One claim whose status cannot be written must not hold up the others.
        let mut outcome = Ok(());
        for claim in claims {
            self.wait_for_quiet(deadline).await;
            let patch = self.build_patch(claim.clone()).await?;
            let hash = stable_hash(&patch.to_string());
            if written.get(&claim.uid) == Some(&hash) {
                continue;
            }
            match api::write_status(&self.client, &patch).await {
                Ok(()) => {
                    written.insert(claim.uid.clone(), hash);
                }
                Err(error) if is_about_one_claim(&error) => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
        outcome
    }

    /// The enforcers read their files, so this runs on a thread that may block.
    async fn build_patch(&self, claim: Arc<PreparedClaim>) -> Result<Value> {
        let node = self.sources.node.clone();
        let inventory = self.sources.inventory.current();
        let watchdog_mode = self.watchdog_mode;
        let unwatched_devices = self.sources.unwatched_devices.borrow().clone();
        let reports = self.sources.reports.borrow().clone();
        let build = move |setup: &NodeSetup| {
            let report_on =
                |device: &str| reports.get(&(claim.uid.clone(), device.into())).cloned();
            Ok(status::prepared(&claim, &node, report_on, |share| {
                let mut enforcement = setup.enforcement(&claim.uid, share, &inventory);
                enforcement.push(if unwatched_devices.contains(&share.device) {
                    watchdog::blind_status()
                } else {
                    watchdog::enforcement_status(watchdog_mode)
                });
                enforcement
            }))
        };
        self.setup.blocking(build).await
    }

    async fn wait_for_quiet(&self, deadline: Instant) {
        let is_busy = || {
            self.last_prepare
                .borrow()
                .is_some_and(|began| began.elapsed() < QUIET_PERIOD)
        };
        while is_busy() && Instant::now() < deadline {
            tokio::time::sleep(QUIET_PERIOD).await;
        }
    }
}

/// Tells a refusal of one write from an API server that is down or overloaded.
fn is_about_one_claim(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if matches!(status.code, 403 | 422))
}
