//! This module holds the few things that the controller's tasks have in common.

use std::{fmt::Display, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use kube::api::PostParams;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::{sync::watch, task::block_in_place};
use tranche_api::cluster::Cluster;
use tranche_scheduling::{
    autoscaling::NodeTypes,
    model::FIELD_MANAGER,
    state::{ClusterState, SharedState},
};

/// The name of the controller's Service and Lease, and the source of its Events.
pub const CONTROLLER_NAME: &str = "tranche-controller";

/// How many writes of one kind are under way at once.
pub const CONCURRENT_WRITES: usize = 8;

/// The cluster's state, with a signal for its changes. The lock must not be held across an `await`.
pub struct Cache {
    state: SharedState,
    /// `None` if nothing is known of an autoscaler. Its lock is taken after the state's.
    pub node_types: Option<RwLock<NodeTypes>>,
    changed: watch::Sender<()>,
}

impl Default for Cache {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Cache {
    pub fn new(node_types: Option<NodeTypes>) -> Self {
        Self {
            state: SharedState::new(ClusterState::new(Cluster::CURRENT)),
            node_types: node_types.map(RwLock::new),
            changed: watch::Sender::new(()),
        }
    }

    /// For a short look. No pass holds it up.
    pub fn read(&self) -> RwLockReadGuard<'_, ClusterState> {
        self.state.read()
    }

    /// For work that grows with the cluster. Other tasks move to another thread meanwhile.
    pub fn pass<T>(&self, work: impl FnOnce(&ClusterState) -> T) -> T {
        block_in_place(|| self.state.pass(work))
    }

    /// Writing wakes nobody by itself. See [`Self::notify`].
    pub fn write(&self) -> RwLockWriteGuard<'_, ClusterState> {
        // The watches that wait for a pass must not take all threads from the webhooks.
        let at_once = self.state.try_write();
        at_once.unwrap_or_else(|| block_in_place(|| self.state.write()))
    }

    /// Notes the types of the present nodes, which may have gone by the time that they are needed.
    pub fn observe_node_types(&self, state: &ClusterState) {
        if let Some(types) = &self.node_types {
            // A writer that waited for a pass would hold up the webhooks that read.
            if let Some(mut types) = types.try_write() {
                types.observe(state);
            }
        }
    }

    pub async fn wait_for(&self, condition: impl Fn(&ClusterState) -> bool) {
        let mut changes = self.subscribe();
        while !condition(&self.read()) {
            let _ = changes.changed().await;
        }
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
