//! This module takes a cluster from the pool, installs the chart values that are asked for, and
//! gives the cluster back. A test fails if anything is left on the node by then.

use std::{
    fs,
    ops::Deref,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};

use crate::{
    Cluster,
    gpus::{expected_products, simulator_values},
    manifest,
    pool::{self, Permit, PooledCluster, Tests},
};

/// A pod costs a third less with crun. The clusters that one test has to itself use runc.
const SHARED_CLUSTER: [&str; 2] = ["--no-install", "--runtime=crun"];

/// The use of one cluster, until this is dropped.
pub struct Turn {
    reusable: AtomicBool,
    /// This is `None` only once `drop` has returned the cluster to the pool.
    pooled: Option<PooledCluster>,
    /// Fields are dropped in order, so the next test starts only after the cluster has stopped.
    pub permit: Permit,
}

impl Turn {
    pub fn reusing(tests: Tests, gpus: Value, values: Value) -> Self {
        let values = manifest::with(simulator_values("default", gpus), values);
        let (permit, idle) = pool::acquire(tests, &values);
        let mut turn = Self {
            reusable: true.into(),
            pooled: Some(idle.unwrap_or_else(|| start(&SHARED_CLUSTER))),
            permit,
        };
        if *turn.values() != values {
            turn.without_rolling_update(|| turn.upgrade_chart(&values));
            turn.set_values(values);
        }
        turn.wait_installed();
        turn
    }

    /// Starts a cluster with these chart values, for nodes to join.
    pub fn for_nodes(values: Value) -> Self {
        let mut turn = Self::dedicated(Tests::Several, &SHARED_CLUSTER);
        turn.upgrade_chart(&values);
        turn.set_values(values);
        turn.wait_installed();
        turn
    }

    pub fn dedicated(tests: Tests, options: &[&str]) -> Self {
        let permit = pool::acquire_dedicated(tests);
        let turn = Self {
            reusable: false.into(),
            pooled: Some(start(options)),
            permit,
        };
        if !options.contains(&"--no-install") {
            turn.wait_ready();
        }
        turn
    }

    /// A test that has failed may have left its cluster in any state, so that cluster stops.
    pub fn is_reusable(&self) -> bool {
        self.reusable.load(Ordering::Relaxed) && !thread::panicking()
    }

    pub fn prevent_reuse(&self) {
        self.reusable.store(false, Ordering::Relaxed);
    }

    pub fn reconfigure(&mut self, changes: Value) {
        let values = manifest::with(self.values().clone(), changes);
        if *self.values() != values {
            self.upgrade_chart(&values);
            self.set_values(values);
        }
        self.wait_installed();
    }

    pub fn forget_values(&mut self) {
        self.set_values(Value::Null);
    }

    pub fn values(&self) -> &Value {
        &self.pooled.as_ref().unwrap().values
    }

    fn set_values(&mut self, values: Value) {
        self.pooled.as_mut().unwrap().values = values;
    }

    fn upgrade_chart(&self, values: &Value) {
        let file = self.dir.join("test-values.json");
        fs::write(&file, values.to_string()).unwrap();
        // Validation is half of Helm's time, and `hack/cluster up` does it in other tests.
        let no_validation = "--disable-openapi-validation";
        self.helm(&[no_validation, "--values", file.to_str().unwrap()])
            .ok();
    }

    fn wait_installed(&self) {
        self.wait_ready();
        self.wait_products(expected_products("default", self.values()));
        self.wait_webhook();
    }
}

impl Deref for Turn {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.pooled.as_ref().unwrap().cluster
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.is_reusable() {
            self.wait_clean();
            self.delete("Event", "default", "", json!({}));
            pool::put_idle(self.pooled.take().unwrap());
        }
    }
}

fn start(options: &[&str]) -> PooledCluster {
    PooledCluster {
        cluster: Cluster::up(options),
        values: Value::Null,
    }
}
