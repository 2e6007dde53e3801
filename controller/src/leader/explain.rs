//! This file makes the pass over all waiting pods that finds out why they wait.

use jiff::Timestamp;
use tranche_scheduling::explain::StuckPods;

use crate::context::Cache;

/// The cache is locked anew for each pod, so that a long pass does not hold up the watches.
pub fn examine_waiting_pods(cache: &Cache) -> StuckPods {
    let waiting: Vec<_> = cache
        .read()
        .waiting_pods()
        .map(|(key, ..)| key.clone())
        .collect();
    let mut stuck = StuckPods::default();
    for key in &waiting {
        stuck.examine(&cache.read(), key, Timestamp::now());
    }
    stuck
}
