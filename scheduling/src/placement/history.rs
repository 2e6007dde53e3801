//! This file counts the kinds of pod that have arrived, as a forecast of those that will.

use std::{collections::HashMap, sync::Arc};

use crate::model::{ClaimSpec, Resources, fingerprint};

/// A forecast has only the most frequent kinds.
const KINDS_IN_FORECAST: usize = 64;
const KINDS_REMEMBERED: usize = 2048;
/// A kind's weight halves with every so many arrivals.
const HALF_LIFE_ARRIVALS: f64 = 10_000.0;
const MAX_ARRIVALS_BETWEEN_FORECASTS: u64 = 512;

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
    arrivals: u64,
    arrivals_at_last_forecast: u64,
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
    /// there is one only when enough pods have arrived since the last.
    pub fn new_forecast(&mut self) -> Option<Vec<PodKind>> {
        let new_arrivals = self.arrivals - self.arrivals_at_last_forecast;
        let interval = (self.arrivals / 8).clamp(1, MAX_ARRIVALS_BETWEEN_FORECASTS);
        if new_arrivals < interval {
            return None;
        }
        self.arrivals_at_last_forecast = self.arrivals;

        let mut ranked: Vec<(u64, PodKind)> = self.kinds.drain().collect();
        ranked.sort_by(|(left_hash, left), (right_hash, right)| {
            right
                .weight
                .total_cmp(&left.weight)
                .then(left_hash.cmp(right_hash))
        });
        ranked.truncate(KINDS_REMEMBERED);

        let most_frequent = ranked.iter().take(KINDS_IN_FORECAST);
        let mut forecast: Vec<PodKind> = most_frequent.map(|(_, kind)| kind.clone()).collect();
        let total_weight: f64 = forecast.iter().map(|kind| kind.weight).sum();
        for kind in &mut forecast {
            kind.weight /= total_weight;
        }

        let decay = 0.5_f64.powf(new_arrivals as f64 / HALF_LIFE_ARRIVALS);
        for (hash, mut kind) in ranked {
            kind.weight *= decay;
            self.kinds.insert(hash, kind);
        }
        Some(forecast)
    }
}
