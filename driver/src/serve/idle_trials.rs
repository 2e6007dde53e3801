//! Has the trial of MPS run on each idle GPU whose outcome is not known, and tries again after an
//! error.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::{
    claims::setup::NodeSetup,
    enforce::mps::{Mps, MpsServers, idle_trial},
    inventory::{Device, InventoryWatch},
};

const KEEPER_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(900);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_max_delay(MAX_PAUSE)
    .without_max_times();

pub struct IdleTrials {
    pub inventory: InventoryWatch,
    pub setup: Arc<NodeSetup>,
    pub mps: Arc<Mps>,
    pub servers: MpsServers,
}

fn is_due(gpu: &Device) -> bool {
    gpu.awaits_mps_trial && gpu.is_in_service()
}

impl IdleTrials {
    pub async fn run(mut self) {
        let mps = self.mps.clone();
        if let Err(error) = self
            .setup
            .blocking(move |_| idle_trial::clean_up(&mps))
            .await
        {
            tracing::warn!("stopping the MPS server of an earlier trial: {error:#}");
        }
        let mut pauses = BACKOFF.build();
        loop {
            // On a new node the keeper may still be starting.
            while self.has_work() && !self.servers.refresh().await {
                tokio::time::sleep(KEEPER_POLL_INTERVAL).await;
            }
            self.inventory.receiver.mark_unchanged();
            let ledger_change = self.setup.ledger.snapshot().next_change();
            if let Err(error) = self.try_each_gpu().await {
                tracing::warn!("the trial of MPS had no outcome, and will run again: {error:#}");
                tokio::time::sleep(pauses.next().unwrap_or(MAX_PAUSE)).await;
                continue;
            }
            pauses = BACKOFF.build();
            tokio::select! {
                Ok(()) = self.inventory.receiver.changed() => {}
                () = ledger_change => {}
            }
        }
    }

    fn has_work(&self) -> bool {
        self.inventory.current().devices.iter().any(is_due)
    }

    /// Goes on after an error, so that one bad GPU holds up no other, and returns the first.
    async fn try_each_gpu(&self) -> anyhow::Result<()> {
        let inventory = self.inventory.current();
        let mut outcome = Ok(());
        for gpu in inventory.devices.iter().filter(|gpu| is_due(gpu)) {
            let Some(root) = inventory.root.clone() else {
                break;
            };
            let (mps, gpu) = (self.mps.clone(), gpu.clone());
            let trial = move |setup: &NodeSetup| idle_trial::run(&mps, setup, &root, &gpu);
            outcome = outcome.and(self.setup.blocking(trial).await);
        }
        outcome
    }
}
