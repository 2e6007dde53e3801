//! This file says when the leader's work runs: only while the Lease is held, and in passes that leave
//! most of the time to the webhooks.

use std::time::{Duration, Instant};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::context::Cache;

/// Lets a burst of changes be handled in one pass.
const MIN_PAUSE: Duration = Duration::from_millis(50);
/// A pause is so many times as long as the decisions before it.
const PAUSE_FACTOR: u32 = 4;
/// Timers run out without any change to the cluster, so a pass is made at least this often.
const CHANGE_TIMEOUT: Duration = Duration::from_millis(500);

/// Whether this replica holds the Lease.
#[derive(Clone)]
pub struct Leading(pub watch::Receiver<bool>);

impl Leading {
    /// Waits for the Lease, and runs `work` until it is lost. A write that is under way is dropped.
    pub async fn while_leading(&mut self, work: impl Future<Output = ()>) {
        self.wait_for(true).await;
        self.run_until(false, work).await;
    }

    /// Runs `work` until this replica leads.
    pub async fn while_standing_by(&mut self, work: impl Future<Output = ()>) {
        self.run_until(true, work).await;
    }

    async fn run_until(&mut self, is_leading: bool, work: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = self.wait_for(is_leading) => {}
            () = work => {}
        }
    }

    async fn wait_for(&mut self, is_leading: bool) {
        if self.0.wait_for(|now| *now == is_leading).await.is_err() {
            std::future::pending().await
        }
    }
}

pub struct Passes {
    changes: watch::Receiver<()>,
    deciding: Duration,
    max_pause: Duration,
}

impl Passes {
    /// `max_pause` is for work that pods wait for, and that locks the cache only in short steps.
    pub fn new(cache: &Cache, max_pause: Duration) -> Self {
        let mut changes = cache.subscribe();
        changes.mark_changed();
        Self {
            changes,
            deciding: Duration::ZERO,
            max_pause,
        }
    }

    /// Runs a decision, which may hold the cache's lock for long.
    pub fn decide<T>(&mut self, decision: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let decided = tokio::task::block_in_place(decision);
        self.deciding += started.elapsed();
        decided
    }

    /// Returns when the next pass is due.
    pub async fn next(&mut self) {
        let pause = PAUSE_FACTOR * std::mem::take(&mut self.deciding);
        sleep(pause.max(MIN_PAUSE).min(self.max_pause)).await;
        let _ = timeout(CHANGE_TIMEOUT, self.changes.changed()).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn work_starts_with_the_lease_and_is_dropped_with_it() {
        let lease = watch::Sender::new(false);
        let steps = watch::Sender::new(0);
        let mut leading = Leading(lease.subscribe());
        let work = async {
            steps.send_replace(1);
            std::future::pending().await
        };
        let mut running = Box::pin(leading.while_leading(work));
        for (is_leading, step, has_ended) in [(false, 0, false), (true, 1, false), (false, 1, true)]
        {
            lease.send_replace(is_leading);
            assert_eq!((&mut running).now_or_never().is_some(), has_ended);
            assert_eq!(*steps.borrow(), step);
        }
    }
}
