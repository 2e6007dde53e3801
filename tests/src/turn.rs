//! This module takes a cluster from the pool, installs the chart values that are asked for, and
//! gives the cluster back. A test fails if anything is left on the node by then.

use std::{
    fs,
    ops::Deref,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::{Value, json};
use tranche_api::products;

use crate::{
    Cluster, items, manifest,
    pool::{self, Permit, PooledCluster},
    text, wait_eq, wait_for,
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
    pub fn reusing(gpus: Value, values: Value) -> Self {
        let values = manifest::with(simulator_values(gpus), values);
        let (permit, idle) = pool::acquire(&values);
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

    pub fn dedicated(options: &[&str]) -> Self {
        let permit = pool::acquire_dedicated();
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

    fn values(&self) -> &Value {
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
        // The ResourceSlice may still show the GPUs of the test before.
        if let Some(products) = expected_products(self.values()) {
            wait_eq("the published GPUs", products, || self.healthy_products());
        }
        wait_for("the trials", || self.check_trials_are_over());
        self.wait_webhook();
    }

    fn healthy_products(&self) -> Vec<Value> {
        self.devices("node-a")
            .iter()
            .filter(|device| device["taints"].is_null())
            .map(|device| device["attributes"]["productName"]["string"].clone())
            .collect()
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

/// Returns the chart values that give the node these GPUs.
fn simulator_values(gpus: Value) -> Value {
    let gpus = match gpus {
        Value::String(list) => {
            let cards = products::parse_list(&list).unwrap();
            cards
                .iter()
                .map(|card| json!({"model": card.model}))
                .collect()
        }
        list => list,
    };
    json!({"simulator": {"pools": {"default": {"gpus": gpus}}}})
}

/// Returns the product names that the node will publish with these chart values. It returns `None`
/// if a GPU has settings of its own, and then the test has to wait for what it expects.
fn expected_products(values: &Value) -> Option<Vec<Value>> {
    if !values["driver"]["config"]["gpus"].is_null() {
        return None;
    }
    let product = |gpu: &Value| {
        let has_only_a_model = gpu.as_object()?.len() == 1;
        // A GB10 reports no memory size, so it is published only if the values give it one.
        if !has_only_a_model || gpu["model"] == "gb10" {
            return None;
        }
        let card = products::find(text(&gpu["model"])).unwrap();
        Some(card.product_name.into())
    };
    let gpus = items(&values["simulator"]["pools"]["default"]["gpus"]);
    gpus.iter().map(product).collect()
}
