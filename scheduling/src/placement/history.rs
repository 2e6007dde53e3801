//! This file counts the kinds of pod that have arrived, as a forecast of those that will.

use std::{collections::HashMap, sync::Arc};

use crate::model::{ClaimSpec, Resources, fingerprint};

/// A forecast has only the most frequent kinds.
const KINDS_IN_FORECAST: usize = 64;
const KINDS_REMEMBERED: usize = 2048;
/// A kind's weight halves with every so many arrivals.
const HALF_LIFE_ARRIVALS: f64 = 10_000.0;
const MAX_ARRIVALS_BETWEEN_CHECKS: u64 = 512;
/// A forecast stays until at least this part of the weight has gone to other kinds.
const MIN_CHANGE: f64 = 0.02;
/// Or for so many checks, so that a rare kind gets in, and no node keeps an outdated score.
const MAX_CHECKS_PER_FORECAST: u32 = 8;

/// All pods that have the same claims and the same resource requests.
#[derive(Clone, Debug)]
pub struct PodKind {
    pub specs: Vec<Arc<ClaimSpec>>,
    pub resources: Resources,
    /// How often such pods arrive.
    pub weight: f64,
}

#[derive(Default)]
pub struct WorkloadHistory {
    /// By a hash of the specs and the resources.
    kinds: HashMap<u64, PodKind>,
    /// The weights in the last forecast, by the same hash.
    in_forecast: HashMap<u64, f64>,
    arrivals: u64,
    arrivals_at_last_check: u64,
    checks_since_forecast: u32,
}

impl WorkloadHistory {
    pub fn record(&mut self, specs: &[&Arc<ClaimSpec>], resources: Resources) {
        let kind = self
            .kinds
            .entry(fingerprint((specs, resources)))
            .or_insert_with(|| PodKind {
                specs: specs.iter().map(|&spec| spec.clone()).collect(),
                resources,
                weight: 0.0,
            });
        kind.weight += 1.0;
        self.arrivals += 1;
    }

    /// Returns kinds whose weights add up to 1. A new forecast invalidates all cached scores, so
    /// there is one only when enough pods have arrived since the last, and sooner if their mix has
    /// changed.
    pub fn new_forecast(&mut self) -> Option<Vec<PodKind>> {
        let new_arrivals = self.arrivals - self.arrivals_at_last_check;
        let interval = (self.arrivals / 8).clamp(1, MAX_ARRIVALS_BETWEEN_CHECKS);
        if new_arrivals < interval {
            return None;
        }
        self.arrivals_at_last_check = self.arrivals;

        let mut ranked: Vec<(u64, PodKind)> = self.kinds.drain().collect();
        ranked.sort_by(|(left_hash, left), (right_hash, right)| {
            right
                .weight
                .total_cmp(&left.weight)
                .then(left_hash.cmp(right_hash))
        });
        ranked.truncate(KINDS_REMEMBERED);

        let mut forecast: Vec<_> = ranked.iter().take(KINDS_IN_FORECAST).cloned().collect();
        let total_weight: f64 = forecast.iter().map(|(_, kind)| kind.weight).sum();
        let mut change = 0.0;
        for (hash, kind) in &mut forecast {
            kind.weight /= total_weight;
            change += (kind.weight - self.in_forecast.get(hash).unwrap_or(&0.0)).max(0.0);
        }

        let decay = 0.5_f64.powf(new_arrivals as f64 / HALF_LIFE_ARRIVALS);
        for (hash, mut kind) in ranked {
            kind.weight *= decay;
            self.kinds.insert(hash, kind);
        }
        self.checks_since_forecast += 1;
        if change < MIN_CHANGE && self.checks_since_forecast < MAX_CHECKS_PER_FORECAST {
            return None;
        }
        self.checks_since_forecast = 0;
        self.in_forecast = forecast
            .iter()
            .map(|(hash, kind)| (*hash, kind.weight))
            .collect();
        Some(forecast.into_iter().map(|(_, kind)| kind).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the weights of each forecast that was made meanwhile.
    fn arrive(history: &mut WorkloadHistory, milli_cpus: &[u64], count: usize) -> Vec<Vec<f64>> {
        let forecasts = milli_cpus
            .iter()
            .cycle()
            .take(count)
            .filter_map(|&milli_cpu| {
                history.record(
                    &[],
                    Resources {
                        milli_cpu,
                        ..Resources::default()
                    },
                );
                Some(
                    history
                        .new_forecast()?
                        .iter()
                        .map(|kind| kind.weight)
                        .collect(),
                )
            });
        forecasts.collect()
    }

    #[test]
    fn a_steady_mix_seldom_gets_a_new_forecast_and_a_drift_or_a_rare_kind_gets_in() {
        let mut history = WorkloadHistory::default();
        assert!(!arrive(&mut history, &[1, 2], 20_000).is_empty());
        assert_eq!(arrive(&mut history, &[1, 2], 8192).len(), 2);

        let drifted = arrive(&mut history, &[1, 2, 1, 2, 3], 5000);
        let of_new_kind = drifted.last().unwrap()[2];
        // With the older arrivals faded, its 1,000 are 6% of the weight.
        assert!((of_new_kind - 0.06).abs() < MIN_CHANGE, "{drifted:?}");

        let mut history = WorkloadHistory::default();
        arrive(&mut history, &[1], 20_000);
        arrive(&mut history, &[2], 1);
        assert_eq!(arrive(&mut history, &[1], 4096).last().unwrap().len(), 2);
    }
}
