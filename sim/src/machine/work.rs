//! The work that one process has given a GPU, from which NVML's utilization follows.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use crate::wire::Engine;

/// Utilization is the part of this period in which a process kept the GPU busy.
const LOAD_WINDOW: Duration = Duration::from_secs(2);
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// Each piece starts when the one before has ended.
#[derive(Default)]
pub struct WorkQueue(VecDeque<(Engine, Range<Instant>)>);

impl WorkQueue {
    pub fn push(&mut self, engine: Engine, duration: Duration, now: Instant) {
        self.0.retain(|(_, time)| now - time.end < LOAD_WINDOW);
        let start = self.0.back().map_or(now, |(_, time)| time.end.max(now));
        self.0
            .push_back((engine, start..start + duration.min(LONGEST)));
    }

    /// From 0 to 1.
    pub fn load(&self, engine: Engine, now: Instant) -> f64 {
        let age = |time: Instant| (now - time).min(LOAD_WINDOW);
        let pieces = self.0.iter().filter(|(own, _)| *own == engine);
        let busy: Duration = pieces
            .map(|(_, time)| age(time.start) - age(time.end))
            .sum();
        busy.div_duration_f64(LOAD_WINDOW)
    }
}
