//! This module limits how many tests use a cluster at once, and keeps idle clusters for the next
//! test, because starting one takes much longer than most tests do.

use parking_lot::{Condvar, Mutex};
use serde_json::Value;

use crate::Cluster;

const MAX_IN_USE: usize = 3;

pub struct PooledCluster {
    pub cluster: Cluster,
    /// The values that a test last installed the chart with, or null if they are not known.
    pub values: Value,
}

struct Pool {
    idle: Vec<PooledCluster>,
    in_use: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    in_use: 0,
});
static PERMIT_RETURNED: Condvar = Condvar::new();

/// The right to use one cluster. Dropping it lets the next test start, even after a panic.
pub struct Permit(());

impl Permit {
    pub fn acquire() -> Self {
        let mut pool = POOL.lock();
        PERMIT_RETURNED.wait_while(&mut pool, |pool| pool.in_use >= MAX_IN_USE);
        pool.in_use += 1;
        Self(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        POOL.lock().in_use -= 1;
        PERMIT_RETURNED.notify_one();
    }
}

/// Takes an idle cluster. It prefers one that already has `values`, which saves a Helm upgrade.
pub fn take_idle(values: &Value) -> Option<PooledCluster> {
    let idle = &mut POOL.lock().idle;
    let best = (0..idle.len()).max_by_key(|&index| idle[index].values == *values)?;
    Some(idle.remove(best))
}

pub fn put_idle(cluster: PooledCluster) {
    POOL.lock().idle.push(cluster);
}
