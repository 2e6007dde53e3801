//! The rule by which a size follows from what was used. Autosize, `usage` and the benchmark share it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, MIN_SHARE};

/// A size is the peak and one part in so many.
const MARGIN_DIVISOR: u64 = 4;
const PEAK_HALF_LIFE: Duration = Duration::from_secs(13 * 3600);
/// What has run out of memory once a week must not do so again.
const REFUSAL_KEPT_FOR: Duration = Duration::from_secs(8 * 24 * 3600);

/// What a workload has needed. Only the time in which it was observed passes here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Need {
    /// The highest use, which fades.
    pub peak_bytes: Bytes,
    /// What would have been held, had the largest refused allocation succeeded.
    pub refused_bytes: Bytes,
    pub seconds_since_refusal: f64,
}

impl Need {
    pub fn observe(&mut self, used: Bytes, elapsed: Duration) {
        let faded = self.peak_bytes.0 as f64 * (-elapsed.div_duration_f64(PEAK_HALF_LIFE)).exp2();
        self.peak_bytes = used.max(Bytes(faded as u64));
        if self.refused_bytes > Bytes(0) {
            self.seconds_since_refusal += elapsed.as_secs_f64();
        }
        if self.seconds_since_refusal > REFUSAL_KEPT_FOR.as_secs_f64() {
            (self.refused_bytes, self.seconds_since_refusal) = (Bytes(0), 0.0);
        }
    }

    pub fn observe_refusal(&mut self, needed: Bytes) {
        self.peak_bytes = self.peak_bytes.max(needed);
        if needed >= self.refused_bytes {
            (self.refused_bytes, self.seconds_since_refusal) = (needed, 0.0);
        }
    }

    pub fn size(&self) -> Bytes {
        size_for_peak(self.peak_bytes).max(round_up(self.refused_bytes))
    }
}

pub fn size_for_peak(peak: Bytes) -> Bytes {
    round_up(peak + Bytes(peak.0 / MARGIN_DIVISOR))
}

/// To a multiple of the smallest share, so that a workload has few different sizes.
pub fn round_up(size: Bytes) -> Bytes {
    Bytes(
        size.0
            .div_ceil(MIN_SHARE.0)
            .max(1)
            .saturating_mul(MIN_SHARE.0),
    )
}

/// Whether a program seems to size itself by what it sees, as vLLM and JAX do. Its use then says
/// nothing of what it needs.
pub fn takes_fixed_part(reads_total: bool, peak: Bytes, total: Bytes) -> bool {
    reads_total && peak.0 >= total.0 / 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_grows_at_once_and_shrinks_slowly_and_a_refusal_counts_for_eight_days() {
        let days = |count: u64| Duration::from_secs(count * 24 * 3600);
        let mut need = Need::default();
        need.observe(Bytes::gib(8), Duration::ZERO);
        assert_eq!(need.size(), Bytes::gib(10));
        need.observe(Bytes::gib(1), PEAK_HALF_LIFE);
        assert_eq!(need.size(), Bytes::gib(5));
        need.observe_refusal(Bytes::gib(12));
        assert_eq!(need.size(), Bytes::gib(15));
        need.observe(Bytes::gib(1), days(7));
        assert_eq!(need.size(), Bytes::gib(12));
        need.observe(Bytes::gib(1), days(2));
        assert_eq!(need.size(), Bytes::mib(1280));
    }
}
