//! Decides when a claim's status gets new figures. It does no I/O.
//!
//! Each is a write to the API server, so a steady claim gets none, and a restless one few. Only what
//! keeps a pod from being evicted or from running out of memory again never waits.

use std::time::{Duration, Instant};

use tranche_api::{units::Bytes, usage::DeviceReport};

const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// A claim earns one write in this time, and can save up so many.
const EARNING_TIME: Duration = Duration::from_secs(120);
const MOST_SAVED: u32 = 15;
const PERCENT_STEP: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Urgent,
    Ordinary,
}

pub struct Published {
    pub report: DeviceReport,
    pub at: Instant,
    /// The writes that it has saved up, as the time in which they are earned.
    saved: Duration,
}

fn differs(left: Option<Bytes>, right: Option<Bytes>) -> bool {
    match (left.min(right), left.max(right)) {
        (Some(low), Some(high)) => high - low > Bytes(high.0 / 20).max(Bytes::mib(32)),
        (low, high) => low != high,
    }
}

fn differs_in_percent(left: Option<u32>, right: Option<u32>) -> bool {
    left.zip(right).map_or(left != right, |(left, right)| {
        left.abs_diff(right) >= PERCENT_STEP
    })
}

impl Published {
    pub fn new(report: DeviceReport, now: Instant) -> Self {
        Self {
            report,
            at: now,
            saved: EARNING_TIME * MOST_SAVED,
        }
    }

    fn saved_by(&self, now: Instant) -> Duration {
        (self.saved + (now - self.at)).min(EARNING_TIME * MOST_SAVED)
    }

    /// Returns `None` if `report` is not to be written yet.
    pub fn urgency(&self, report: &DeviceReport, now: Instant) -> Option<Urgency> {
        let (old, new) = (&self.report.usage, &report.usage);
        let (old_gpu, new_gpu) = (&self.report.gpu, &report.gpu);
        let has_peak_moved = differs(old.peak_bytes, new.peak_bytes);
        let is_urgent = old.idle_check != new.idle_check
            || (old.idle_since.is_some() && old.idle_since != new.idle_since)
            || (old.refused.is_none() && new.refused.is_some())
            || (has_peak_moved && new.peak_bytes > old.peak_bytes)
            || old_gpu.fault != new_gpu.fault;
        if is_urgent {
            return Some(Urgency::Urgent);
        }
        let has_changed = has_peak_moved
            || differs(old.memory_bytes, new.memory_bytes)
            || differs_in_percent(old.active_percent, new.active_percent)
            || differs_in_percent(old_gpu.busy_percent, new_gpu.busy_percent)
            || (&old.idle_since, old.refused, old.reads_total)
                != (&new.idle_since, new.refused, new.reads_total)
            || (old_gpu.active_tenants > 1) != (new_gpu.active_tenants > 1)
            || (old_gpu.booked, old_gpu.capacity) != (new_gpu.booked, new_gpu.capacity);
        let may_write = now - self.at >= MIN_INTERVAL && self.saved_by(now) >= EARNING_TIME;
        (has_changed && may_write).then_some(Urgency::Ordinary)
    }

    pub fn replace(&mut self, report: DeviceReport, urgency: Urgency, now: Instant) {
        self.saved = self.saved_by(now);
        if urgency == Urgency::Ordinary {
            self.saved = self.saved.saturating_sub(EARNING_TIME);
        }
        (self.report, self.at) = (report, now);
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use tranche_api::usage::TenantUsage;

    use super::*;

    /// Counts the writes of an hour. No status may say that a claim is idle when it is not.
    fn writes(usage_at: impl Fn(u64) -> TenantUsage) -> usize {
        let start = Instant::now();
        let report = |second| DeviceReport {
            usage: usage_at(second),
            ..DeviceReport::default()
        };
        let mut published = Published::new(report(0), start);
        let writes = |second: &u64| {
            let (report, now) = (report(*second), start + Duration::from_secs(*second));
            let urgency = published.urgency(&report, now);
            if let Some(urgency) = urgency {
                published.replace(report.clone(), urgency, now);
            }
            assert!(
                [&None, &report.usage.idle_since].contains(&&published.report.usage.idle_since)
            );
            urgency.is_some()
        };
        (1..=3600).filter(writes).count()
    }

    #[test]
    fn a_steady_claim_gets_no_write_and_a_restless_one_few() {
        let holding = |mib| TenantUsage {
            memory_bytes: Some(Bytes::mib(mib)),
            ..TenantUsage::default()
        };
        assert_eq!(writes(|second| holding(4000 + second % 50)), 0);
        assert_eq!(writes(|second| holding(1000 << (second % 3))), 44);
        let dozing = |second: u64| TenantUsage {
            idle_since: (second % 20 > 5)
                .then(|| Time(Timestamp::from_second(second as i64 / 20).unwrap())),
            ..TenantUsage::default()
        };
        assert!((80..=90).contains(&writes(dozing)), "{}", writes(dozing));
    }
}
