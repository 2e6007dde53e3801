//! This file shares the cluster's state between the watches, the webhooks and the leader's passes.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::cluster::ClusterState;

/// How often a reader that waits looks whether a pass has started meanwhile.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// The lock is fair, so once a writer waits for a long pass, every reader would wait too. While a
/// pass runs, readers therefore go ahead of the writers.
pub struct SharedState {
    state: RwLock<ClusterState>,
    passes: AtomicUsize,
}

impl SharedState {
    pub fn new(state: ClusterState) -> Self {
        Self {
            state: RwLock::new(state),
            passes: AtomicUsize::new(0),
        }
    }

    /// For a short look, such as a webhook's.
    pub fn read(&self) -> RwLockReadGuard<'_, ClusterState> {
        loop {
            if self.passes.load(Ordering::SeqCst) > 0 {
                return self.state.read_recursive();
            }
            if let Some(state) = self.state.try_read_for(LOOK_INTERVAL) {
                return state;
            }
        }
    }

    /// For work that grows with the cluster. It holds up the writers, and no reader.
    pub fn pass<T>(&self, work: impl FnOnce(&ClusterState) -> T) -> T {
        let state = self.state.read();
        self.passes.fetch_add(1, Ordering::SeqCst);
        let result = work(&state);
        self.passes.fetch_sub(1, Ordering::SeqCst);
        result
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, ClusterState> {
        self.state.write()
    }

    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, ClusterState>> {
        self.state.try_write()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::state::fixtures::cluster;

    #[test]
    fn a_reader_gets_in_while_a_writer_waits_for_a_pass() {
        let shared = SharedState::new(cluster(&["t4"]));
        thread::scope(|scope| {
            shared.pass(|_| {
                scope.spawn(|| shared.write().add_gpu_node("n1", "t4"));
                while shared.state.try_read().is_some() {
                    thread::yield_now();
                }
                let reader = scope.spawn(|| shared.read().nodes().len());
                assert_eq!(reader.join().unwrap(), 1);
            });
        });
        assert_eq!(shared.read().nodes().len(), 2);
    }
}
