//! This module holds the few things that the controller's tasks have in common.

use std::{fmt::Display, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use kube::api::PostParams;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::sync::watch;
use tranche_api::cluster::Cluster;
use tranche_scheduling::{model::FIELD_MANAGER, state::ClusterState};

/// The name of the controller's Service and Lease, and the source of its Events.
pub const CONTROLLER_NAME: &str = "tranche-controller";

/// How many writes of one kind are under way at once.
pub const CONCURRENT_WRITES: usize = 8;

/// The cluster's state, with a signal for its changes. The lock must not be held across an `await`.
pub struct Cache {
    state: RwLock<ClusterState>,
    changed: watch::Sender<()>,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            state: RwLock::new(ClusterState::new(Cluster::CURRENT)),
            changed: watch::Sender::new(()),
        }
    }
}

impl Cache {
    pub fn read(&self) -> RwLockReadGuard<'_, ClusterState> {
        self.state.read()
    }

    /// Writing wakes nobody by itself. See [`Self::notify`].
    pub fn write(&self) -> RwLockWriteGuard<'_, ClusterState> {
        self.state.write()
    }

    pub fn notify(&self) {
        self.changed.send_replace(());
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}

/// The API server records this name, which tells a generated template from a user's copy.
pub fn as_controller() -> PostParams {
    PostParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..PostParams::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Done,
    /// Another write has won a race, and the watch will deliver that one.
    Conflict,
    NotFound,
    Failed,
}

/// Logs the error of a write, unless it is a conflict or the object has gone.
pub fn log_failure<T>(action: &str, result: kube::Result<T>) -> Write {
    match result {
        Ok(_) => Write::Done,
        Err(kube::Error::Api(status)) if status.code == 404 => Write::NotFound,
        Err(kube::Error::Api(status)) if status.code == 409 => Write::Conflict,
        Err(error) => {
            tracing::warn!("{action}: {error}");
            Write::Failed
        }
    }
}

/// Logs each failure and tries again, until an attempt succeeds.
pub async fn retry_until_ok<T, E, F>(action: &str, mut attempt: impl FnMut() -> F) -> T
where
    E: Display,
    F: Future<Output = Result<T, E>>,
{
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(500))
        .with_max_delay(Duration::from_secs(2))
        .without_max_times();
    // The back-off never ends, but the types cannot know that.
    loop {
        let attempts = (&mut attempt).retry(backoff);
        let logged = attempts.notify(|error, _| tracing::warn!("{action}: {error:#}"));
        if let Ok(value) = logged.await {
            return value;
        }
    }
}
