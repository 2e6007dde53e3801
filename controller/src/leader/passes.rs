//! This file spaces the leader's passes, so that most of the time is left to the watches.

use std::time::{Duration, Instant};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tranche_scheduling::state::ClusterState;

use crate::context::Cache;

/// A pause is so many times as long as the decisions before it.
const PAUSE_FACTOR: u32 = 4;
/// Timers run out without any change to the cluster, so a pass is made at least this often.
const CHANGE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Passes<'a> {
    cache: &'a Cache,
    changes: watch::Receiver<()>,
    deciding: Duration,
    min_pause: Duration,
}

impl<'a> Passes<'a> {
    /// `min_pause` lets a burst of changes be handled in one pass.
    pub fn new(cache: &'a Cache, min_pause: Duration) -> Self {
        let mut changes = cache.subscribe();
        changes.mark_changed();
        Self {
            cache,
            changes,
            deciding: Duration::ZERO,
            min_pause,
        }
    }

    pub fn decide<T>(&mut self, decision: impl FnOnce(&ClusterState) -> T) -> T {
        self.cache.pass(|state| {
            let started = Instant::now();
            let decided = decision(state);
            self.deciding += started.elapsed();
            decided
        })
    }

    /// Returns when the next pass is due.
    pub async fn next(&mut self) {
        let pause = PAUSE_FACTOR * std::mem::take(&mut self.deciding);
        sleep(pause.max(self.min_pause)).await;
        let _ = timeout(CHANGE_TIMEOUT, self.changes.changed()).await;
    }
}
