//! Puts right what crashes, reboots and force deletes leave between the ledger, the node and the
//! API.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, api::ListParams};
use tokio::time::timeout;
use tranche_api::event::{EventSpec, InvolvedObject};

use crate::{
    grant, hook,
    keeper::protocol::{Holder, Timesliced},
    ledger::Entry,
    paths::ClaimUid,
    prepare::{API_TIMEOUT, Driver},
    report,
};

const EVERY: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(3);

impl Driver {
    /// Runs at start, whenever the inventory changes, and once a minute.
    pub async fn keep_reconciled(self: Arc<Self>) {
        let mut changes = self.inventory.clone();
        let mut retry = RETRY;
        loop {
            self.inventory().await;
            changes.mark_unchanged();
            *self.ledger_checked.lock().await = false;
            let pause = match self.reconcile().await {
                Ok(()) => {
                    retry = RETRY;
                    EVERY
                }
                Err(error) => {
                    tracing::warn!("{error:#}");
                    retry = (retry * 3 / 2).min(EVERY);
                    retry
                }
            };
            let _ = timeout(pause, changes.changed()).await;
        }
    }

    async fn reconcile(&self) -> Result<()> {
        let mut outcome = self.rebuild().await;
        self.drop_stale(self.setup.ledger.entries()).await;
        let paths = &self.setup.paths;
        let holders = Holder::list(paths)?
            .into_iter()
            .chain(Timesliced::list(paths)?)
            .map(|(_, claim)| claim);
        let traces = holders
            .chain(hook::list(paths).into_iter().map(|(claim, _)| claim))
            .chain(self.setup.shim.claims()?);
        let mut claims: Vec<ClaimUid> = self
            .setup
            .ledger
            .entries()
            .iter()
            .map(|entry| entry.uid.clone())
            .chain(traces)
            .collect();
        claims.sort();
        claims.dedup();
        let whole = outcome.is_ok();
        for uid in claims {
            let (inventory, key) = (self.inventory().await, uid.clone());
            let result = self.locked(&uid, move |setup| {
                let entry = setup.ledger.lock()?.book().get(&key).cloned();
                match entry {
                    Some(entry) => setup.establish(&entry, &inventory),
                    None if whole => setup.remove(&key),
                    None => Ok(()),
                }
            });
            outcome = outcome.and(result.await.with_context(|| format!("claim {uid}")));
        }
        let setup = self.setup.clone();
        outcome
            .and(tokio::task::spawn_blocking(move || setup.shim.remove_unused_libraries()).await?)
    }

    /// Removes those of `entries` whose allocation has gone, unless a process of theirs is still on
    /// the GPU.
    pub async fn drop_stale(&self, entries: Vec<Arc<Entry>>) -> usize {
        let mut dropped = 0;
        for entry in entries {
            let Ok(claim) = self.fetch(&entry.namespace, &entry.name).await else {
                break;
            };
            if claim.is_some_and(|claim| grant::is_current(&entry, &claim, &self.node))
                || self.readings.lock().may_be_active(&entry)
            {
                continue;
            }
            tracing::info!(claim = %entry.uid, "removing a claim that is no longer allocated here");
            let judged = entry.clone();
            let removal = self.locked(&entry.uid, move |setup| {
                let unchanged = setup.ledger.lock()?.book().get(&judged.uid) == Some(&judged);
                if unchanged {
                    setup.remove(&judged.uid)
                } else {
                    Ok(())
                }
            });
            dropped += usize::from(removal.await.is_ok());
        }
        dropped
    }

    /// Makes entries again for damaged files, and for CDI files that have none: the kubelet will
    /// not ask twice for a pod that is running.
    pub async fn rebuild(&self) -> Result<()> {
        let mut checked = self.ledger_checked.lock().await;
        let (setup, compare) = (self.setup.clone(), !*checked);
        let suspects =
            tokio::task::spawn_blocking(move || -> Result<BTreeMap<ClaimUid, String>> {
                let ledger = setup.ledger.lock()?;
                let specs = if compare {
                    setup.paths.cdi_claims()?
                } else {
                    Vec::new()
                };
                let lost = specs
                    .into_iter()
                    .filter(|uid| ledger.book().get(uid).is_none())
                    .map(|uid| (uid, "it is missing".into()));
                Ok(lost.chain(ledger.damaged().clone()).collect())
            })
            .await??;
        if !suspects.is_empty() {
            let inventory = self.inventory().await;
            ensure!(
                !inventory.devices.is_empty(),
                "ledger entries cannot be rebuilt until NVML shows the GPUs"
            );
            let mut claims = self.find_claims(&suspects).await?;
            for (uid, why) in suspects {
                let offer = |name: &str| inventory.device(name).map(|device| &device.offer);
                let now = jiff::Timestamp::now().as_second();
                let entry = claims
                    .remove(&uid)
                    .and_then(|claim| grant::entry(&uid, &claim, &self.node, offer, now).ok());
                let done = entry.as_ref().map_or(
                    "its claim has gone, so it was cleaned up".into(),
                    |entry| {
                        format!(
                            "it was rebuilt from claim {}/{}",
                            entry.namespace, entry.name
                        )
                    },
                );
                let key = uid.clone();
                self.locked(&uid, move |setup| {
                    let mut ledger = setup.ledger.lock()?;
                    let open = ledger.damaged().contains_key(&key)
                        || (ledger.book().get(&key).is_none()
                            && setup.paths.cdi_file(&key).exists());
                    match entry {
                        _ if !open => Ok(()),
                        Some(entry) => Ok(ledger.put(Arc::new(entry))?),
                        None => {
                            drop(ledger);
                            setup.remove(&key)
                        }
                    }
                })
                .await?;
                let kept = self.setup.paths.plugin_dir().join("ledger");
                let message = format!(
                    "ledger entry {uid} could not be read ({why}); {done}; damaged files are kept \
                     in {}",
                    kept.display()
                );
                report::event(
                    &self.client,
                    EventSpec::warning(InvolvedObject::node(&self.node), "LedgerRebuilt", message),
                );
            }
        }
        *checked = true;
        Ok(())
    }

    /// In pages, since claims cannot be looked up by UID.
    async fn find_claims(
        &self,
        wanted: &BTreeMap<ClaimUid, String>,
    ) -> Result<BTreeMap<ClaimUid, ResourceClaim>> {
        let (api, mut params, mut found) = (
            Api::<ResourceClaim>::all(self.client.clone()),
            ListParams::default().limit(250),
            BTreeMap::new(),
        );
        loop {
            let page = timeout(API_TIMEOUT, api.list(&params))
                .await
                .context("the API server does not answer")??;
            let keyed = page
                .items
                .into_iter()
                .filter_map(|claim| Some((ClaimUid::parse(claim.metadata.uid.as_ref()?)?, claim)));
            found.extend(keyed.filter(|(uid, _)| wanted.contains_key(uid)));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(found);
            }
        }
    }
}
