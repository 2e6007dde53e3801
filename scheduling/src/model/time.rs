//! This file defines the time that callers pass in, so that tests can choose it.

use std::time::Instant;

use jiff::Timestamp;

/// One moment, on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For our own timers.
    pub instant: Instant,
    /// For comparison with the timestamps of API objects.
    pub timestamp: Timestamp,
}

impl Now {
    pub fn read_clocks() -> Self {
        Self {
            instant: Instant::now(),
            timestamp: Timestamp::now(),
        }
    }
}
