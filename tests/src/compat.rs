//! This module keeps the names of the last release alive, for programs that were written against
//! it. Our own code uses the new names.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Cluster;
pub use crate::{CommandOutput as Ran, TestCluster as Lease};

#[doc(hidden)]
impl Cluster {
    pub fn census(&self, namespace: &str) -> (usize, usize) {
        let counts = self.count_pods(namespace);
        (counts.running, counts.unschedulable)
    }

    pub fn tenancy(&self, namespace: &str) -> BTreeMap<String, usize> {
        self.allocations_by_device(namespace)
    }

    pub fn traces(&self) -> Vec<String> {
        self.claim_artifacts()
    }

    pub fn names(&self, dir: &str) -> Vec<String> {
        self.list_dir(dir)
    }

    pub fn own_pods(&self, component: &str) -> Vec<Value> {
        self.component_pods(component)
    }

    #[track_caller]
    pub fn wait_settled(&self) {
        self.wait_ready();
    }
}

#[doc(hidden)]
impl Lease {
    pub fn of(gpus: &str) -> Self {
        Self::new(gpus)
    }

    pub fn with(gpus: impl Into<Value>, values: Value) -> Self {
        Self::with_values(gpus, values)
    }

    pub fn own(options: &[&str]) -> Self {
        Self::dedicated(options)
    }

    #[track_caller]
    pub fn wait_census(&self, running: usize, waiting: usize) {
        self.wait_pods(running, waiting);
    }
}
