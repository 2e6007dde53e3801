//! This module limits how many clusters run at once, keeps idle ones for the next test, and
//! decides which waiting test goes next.

use std::{
    env,
    fs::File,
    io::Write,
    sync::Once,
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use serde_json::Value;

use crate::Cluster;

/// This counts idle clusters too. More would starve each other on two cores.
const MAX_CLUSTERS: usize = 2;
const TIME_TO_QUEUE: Duration = Duration::from_millis(300);

pub struct PooledCluster {
    pub cluster: Cluster,
    /// The values that a test last installed the chart with, or null if they are not known.
    pub values: Value,
}

/// How many tests run at once during a turn.
#[derive(Clone, Copy, PartialEq)]
pub enum Tests {
    One,
    /// Only one such turn is under way at a time, because two would starve each other.
    Several,
}

struct WaitingTest {
    thread: ThreadId,
    tests: Tests,
    /// The chart values that the test needs, or `None` if it starts a cluster of its own.
    values: Option<Value>,
}

struct Pool {
    idle: Vec<PooledCluster>,
    in_use: usize,
    /// How many of those in use are a test's own.
    dedicated: usize,
    runs_several: bool,
    waiting: Vec<WaitingTest>,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    in_use: 0,
    dedicated: 0,
    runs_several: false,
    waiting: Vec::new(),
});
static POOL_CHANGED: Condvar = Condvar::new();

impl Pool {
    /// A Helm upgrade takes as long as most tests do, so a test that needs none goes first, and then
    /// one that restarts the least. Tests with a cluster of their own are long and wait
    /// much, so they run one at a time beside the others, and none is left for the end.
    fn next_test(&self) -> Option<ThreadId> {
        if self.in_use >= MAX_CLUSTERS {
            return None;
        }
        let may_start = |test: &&WaitingTest| test.tests == Tests::One || !self.runs_several;
        let next = self
            .waiting
            .iter()
            .filter(may_start)
            .min_by_key(|test| match &test.values {
                None if self.dedicated == 0 => (0, None),
                Some(values) => (1, self.nearest_idle(values).map(|(change, _)| change)),
                None => (2, None),
            });
        next.map(|test| test.thread)
    }

    /// Returns what the idle cluster nearest to `values` needs, and its position.
    fn nearest_idle(&self, values: &Value) -> Option<(Change, usize)> {
        let changes = self
            .idle
            .iter()
            .map(|idle| Change::between(&idle.values, values));
        changes.zip(0..).min()
    }
}

/// Which pods other chart values replace, from the slowest to replace to the quickest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Change {
    controller: bool,
    driver: bool,
    simulator: bool,
}

impl Change {
    fn between(from: &Value, to: &Value) -> Self {
        let of_controller = |values: &Value| {
            let mut values = values.as_object()?.clone();
            values.retain(|key, _| key != "driver" && key != "simulator");
            Some(values)
        };
        Self {
            controller: of_controller(from) != of_controller(to),
            driver: from["driver"] != to["driver"],
            simulator: from["simulator"] != to["simulator"],
        }
    }
}

/// The right to use one cluster. Dropping it lets the next test start, even after a panic.
pub struct Permit {
    /// What the list of times calls it, which is the test's name unless this is changed.
    pub holder: String,
    since: Instant,
    is_dedicated: bool,
    tests: Tests,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        pool.in_use -= 1;
        pool.dedicated -= usize::from(self.is_dedicated);
        pool.runs_several &= self.tests == Tests::One;
        POOL_CHANGED.notify_all();
        // The test runner's own times would be mostly the wait for a turn.
        if let Some(path) = env::var_os("TRANCHE_TEST_TIMES") {
            let seconds = self.since.elapsed().as_secs_f32();
            let line = format!("{seconds:5.1} s  {}\n", self.holder);
            let mut file = File::options()
                .create(true)
                .append(true)
                .open(path)
                .unwrap();
            file.write_all(line.as_bytes()).unwrap();
        }
    }
}

/// Waits for this test's turn, and takes an idle cluster if there is one. It prefers one that
/// already has `values`.
pub fn acquire(tests: Tests, values: &Value) -> (Permit, Option<PooledCluster>) {
    wait_for_turn(tests, Some(values), |pool| {
        let (_, index) = pool.nearest_idle(values)?;
        Some(pool.idle.remove(index))
    })
}

/// Waits for the turn of a test that starts its own cluster, and makes room for that cluster.
pub fn acquire_dedicated(tests: Tests) -> Permit {
    let (permit, surplus) = wait_for_turn(tests, None, |pool| {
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
    tests: Tests,
    values: Option<&Value>,
    take: impl FnOnce(&mut Pool) -> Option<PooledCluster>,
) -> (Permit, Option<PooledCluster>) {
    let thread = thread::current().id();
    let is_dedicated = values.is_none();
    let values = values.cloned();
    POOL.lock().waiting.push(WaitingTest {
        thread,
        tests,
        values,
    });
    // The first two tests would otherwise start shared clusters, of which one has to go at once.
    static OTHERS_HAVE_QUEUED: Once = Once::new();
    OTHERS_HAVE_QUEUED.call_once(|| thread::sleep(TIME_TO_QUEUE));
    let mut pool = POOL.lock();
    POOL_CHANGED.wait_while(&mut pool, |pool| pool.next_test() != Some(thread));
    pool.waiting.retain(|test| test.thread != thread);
    pool.in_use += 1;
    pool.dedicated += usize::from(is_dedicated);
    pool.runs_several |= tests == Tests::Several;
    POOL_CHANGED.notify_all();
    (
        Permit {
            holder: thread::current().name().unwrap_or_default().into(),
            since: Instant::now(),
            is_dedicated,
            tests,
        },
        take(&mut pool),
    )
}
