//! This file reads a PodGroup, by which kube-scheduler starts a gang of pods together or not at all.

use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub struct PodGroup {
    /// How many of its pods have to fit together. It is 1 for a group that is no gang.
    pub min_count: usize,
}

impl PodGroup {
    pub fn read(spec: &Value) -> Self {
        let min_count = spec["schedulingPolicy"]["gang"]["minCount"].as_u64();
        Self {
            min_count: min_count.unwrap_or(1) as usize,
        }
    }
}
