//! This module limits how many clusters run at once, keeps idle ones for the next test, and
//! decides which waiting test goes next.

use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex};
use serde_json::Value;

use crate::Cluster;

/// This counts idle clusters too. More would starve each other on two cores.
const MAX_CLUSTERS: usize = 2;

pub struct PooledCluster {
    pub cluster: Cluster,
    /// The values that a test last installed the chart with, or null if they are not known.
    pub values: Value,
}

struct WaitingTest {
    thread: ThreadId,
    /// The chart values that the test needs, or `None` if it starts a cluster of its own.
    values: Option<Value>,
}

struct Pool {
    idle: Vec<PooledCluster>,
    in_use: usize,
    waiting: Vec<WaitingTest>,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    in_use: 0,
    waiting: Vec::new(),
});
static POOL_CHANGED: Condvar = Condvar::new();

impl Pool {
    /// A Helm upgrade takes as long as most tests do, so a test that needs none goes first. Tests
    /// with a cluster of their own go last, because an idle cluster has to stop for them.
    fn next_test(&self) -> Option<ThreadId> {
        if self.in_use >= MAX_CLUSTERS {
            return None;
        }
        let next = self.waiting.iter().min_by_key(|test| match &test.values {
            Some(values) if self.idle_with(values).is_some() => 0,
            Some(_) => 1,
            None => 2,
        });
        next.map(|test| test.thread)
    }

    fn idle_with(&self, values: &Value) -> Option<usize> {
        self.idle.iter().position(|idle| idle.values == *values)
    }
}

/// The right to use one cluster. Dropping it lets the next test start, even after a panic.
pub struct Permit(());

impl Drop for Permit {
    fn drop(&mut self) {
        POOL.lock().in_use -= 1;
        POOL_CHANGED.notify_all();
    }
}

/// Waits for this test's turn, and takes an idle cluster if there is one. It prefers one that
/// already has `values`.
pub fn acquire(values: &Value) -> (Permit, Option<PooledCluster>) {
    wait_for_turn(Some(values), |pool| match pool.idle_with(values) {
        Some(index) => Some(pool.idle.remove(index)),
        None => pool.idle.pop(),
    })
}

/// Waits for the turn of a test that starts its own cluster, and makes room for that cluster.
pub fn acquire_dedicated() -> Permit {
    let (permit, surplus) = wait_for_turn(None, |pool| {
        let is_full = pool.in_use + pool.idle.len() > MAX_CLUSTERS;
        if is_full { pool.idle.pop() } else { None }
    });
    drop(surplus);
    permit
}

pub fn put_idle(cluster: PooledCluster) {
    POOL.lock().idle.push(cluster);
    POOL_CHANGED.notify_all();
}

/// Once it is this test's turn, `take` picks from the idle clusters under the same lock.
fn wait_for_turn(
    values: Option<&Value>,
    take: impl FnOnce(&mut Pool) -> Option<PooledCluster>,
) -> (Permit, Option<PooledCluster>) {
    let thread = thread::current().id();
    let values = values.cloned();
    let mut pool = POOL.lock();
    pool.waiting.push(WaitingTest { thread, values });
    POOL_CHANGED.wait_while(&mut pool, |pool| pool.next_test() != Some(thread));
    pool.waiting.retain(|test| test.thread != thread);
    pool.in_use += 1;
    POOL_CHANGED.notify_all();
    (Permit(()), take(&mut pool))
}
