//! The shapes of the pods that have arrived, as a forecast of those that will.

use std::{collections::HashMap, sync::Arc};

use crate::world::{Demand, Resources, fingerprint};

/// The forecast keeps the most frequent shapes.
const SHAPES: usize = 64;
const REMEMBERED: usize = 2048;
/// A shape's weight halves with every so many arrivals.
const HALF_LIFE: f64 = 10_000.0;
const LONGEST_INTERVAL: u64 = 512;

#[derive(Clone, Debug)]
pub struct Shape {
    pub demands: Vec<Arc<Demand>>,
    pub resources: Resources,
    pub weight: f64,
}

#[derive(Default)]
pub struct Mix {
    seen: HashMap<u64, Shape>,
    arrivals: u64,
    forecast_at: u64,
}

impl Mix {
    pub fn learn(&mut self, demands: &[&Arc<Demand>], resources: Resources) {
        let new = || Shape {
            demands: demands.iter().map(|&demand| demand.clone()).collect(),
            resources,
            weight: 0.0,
        };
        self.seen
            .entry(fingerprint((demands, resources)))
            .or_insert_with(new)
            .weight += 1.0;
        self.arrivals += 1;
    }

    /// A new forecast, if enough has arrived since the last. Its weights add up to 1.
    pub fn forecast(&mut self) -> Option<Vec<Shape>> {
        let since = self.arrivals - self.forecast_at;
        if since == 0 || since < (self.arrivals / 8).min(LONGEST_INTERVAL) {
            return None;
        }
        self.forecast_at = self.arrivals;
        let mut ranked: Vec<(u64, Shape)> = self.seen.drain().collect();
        ranked.sort_by(|a, b| b.1.weight.total_cmp(&a.1.weight).then(a.0.cmp(&b.0)));
        ranked.truncate(REMEMBERED);
        let total: f64 = ranked
            .iter()
            .take(SHAPES)
            .map(|(_, shape)| shape.weight)
            .sum();
        let forecast = ranked
            .iter()
            .take(SHAPES)
            .map(|(_, shape)| Shape {
                weight: shape.weight / total,
                ..shape.clone()
            })
            .collect();
        let fading = 0.5_f64.powf(since as f64 / HALF_LIFE);
        self.seen.extend(ranked.into_iter().map(|(key, shape)| {
            (
                key,
                Shape {
                    weight: shape.weight * fading,
                    ..shape
                },
            )
        }));
        Some(forecast)
    }
}
