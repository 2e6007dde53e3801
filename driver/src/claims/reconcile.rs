//! Brings the node back in line with the ledger and the API after a crash, a reboot, a force delete
//! or a change of NVIDIA's driver. It runs at the start, whenever the inventory changes, and once a
//! minute.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};

use super::{
    ledger::PreparedClaim,
    rebuild::{Rebuilder, Unresolved},
    setup::NodeSetup,
    stale::StaleClaims,
};
use crate::{host::paths::ClaimUid, inventory::InventoryWatch};

const INTERVAL: Duration = Duration::from_secs(60);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(4))
    .with_factor(1.5)
    .with_max_delay(INTERVAL)
    .without_max_times();

#[derive(Debug, PartialEq)]
enum Action {
    Prepare(Arc<PreparedClaim>),
    Remove,
    Leave,
}

/// Decides about a claim that has something on the node. `unresolved` is `None` if the ledger could
/// not be checked, and any record may then be missing by accident.
fn decide(
    uid: &ClaimUid,
    record: Option<Arc<PreparedClaim>>,
    unresolved: Option<&Unresolved>,
) -> Action {
    match (record, unresolved) {
        (Some(record), _) => Action::Prepare(record),
        (None, Some(unresolved)) if !unresolved.contains_key(uid) => Action::Remove,
        (None, _) => Action::Leave,
    }
}

pub struct Reconciler {
    pub setup: Arc<NodeSetup>,
    pub inventory: InventoryWatch,
    pub rebuilder: Arc<Rebuilder>,
    pub stale_claims: StaleClaims,
}

impl Reconciler {
    pub async fn run(mut self) {
        let mut pauses = BACKOFF.build();
        loop {
            self.inventory.wait().await;
            self.inventory.receiver.mark_unchanged();
            let pause = match self.reconcile().await {
                Ok(()) => {
                    pauses = BACKOFF.build();
                    INTERVAL
                }
                Err(error) => {
                    tracing::warn!("{error:#}");
                    pauses.next().unwrap_or(INTERVAL)
                }
            };
            tokio::select! {
                Ok(()) = self.inventory.receiver.changed() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Goes on after an error, so that one bad claim holds up no other, and returns the first.
    async fn reconcile(&self) -> Result<()> {
        let rebuilt = self.rebuilder.rebuild_all().await;
        self.stale_claims.remove(|_| true).await;
        let mut outcome = Ok(());
        for uid in self
            .setup
            .blocking(|setup| Ok(setup.known_claims()?))
            .await?
        {
            let result = self
                .reconcile_claim(&uid, rebuilt.as_ref().ok().cloned())
                .await;
            outcome = outcome.and(result.with_context(|| format!("claim {uid}")));
        }
        self.setup.blocking(NodeSetup::remove_unused).await?;
        ensure!(
            rebuilt?.is_empty(),
            "some ledger records cannot be rebuilt yet"
        );
        outcome
    }

    async fn reconcile_claim(&self, uid: &ClaimUid, unresolved: Option<Unresolved>) -> Result<()> {
        let inventory = self.inventory.current();
        let work = move |setup: &NodeSetup, uid: &ClaimUid| match decide(
            uid,
            setup.recorded(uid)?,
            unresolved.as_ref(),
        ) {
            Action::Prepare(claim) => setup.prepare_devices(&claim, &inventory),
            Action::Remove => setup.remove(uid),
            Action::Leave => Ok(()),
        };
        self.setup.with_claim_lock(uid, work).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_without_a_record_are_removed_only_if_the_record_is_surely_not_lost() {
        let claim = Arc::new(PreparedClaim::example("a"));
        let unresolved = |uid| Some([(ClaimUid::parse(uid).unwrap(), Default::default())].into());
        let prepare = || Action::Prepare(claim.clone());
        for (record, unresolved, expected) in [
            (Some(claim.clone()), Some(Unresolved::new()), prepare()),
            (Some(claim.clone()), None, prepare()),
            (None, Some(Unresolved::new()), Action::Remove),
            (None, unresolved("another"), Action::Remove),
            (None, unresolved("a"), Action::Leave),
            (None, None, Action::Leave),
        ] {
            assert_eq!(
                decide(&claim.uid, record, unresolved.as_ref()),
                expected,
                "{unresolved:?}"
            );
        }
    }
}
