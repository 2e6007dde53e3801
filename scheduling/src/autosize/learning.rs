//! This file works out the size that one container of a workload wants, from what its pods have used.

use std::time::Duration;

use tranche_api::{
    sizing::{round_up, size_for_peak, takes_fixed_part},
    text::short_duration,
    units::Bytes,
};

use crate::model::{ClaimUsage, ContainerSize, GivenSize};

/// A program that takes more than it sees would grow for ever.
const MAX_FIXED_GROWTHS: u32 = 3;

/// One pod's container.
pub struct Observation<'a> {
    pub size: &'a GivenSize,
    pub usage: &'a ClaimUsage,
    /// Whether it has run for long enough to have reached its usual use.
    pub is_settled: bool,
    pub is_ready: bool,
}

impl Observation<'_> {
    /// What a program in it sees.
    fn total(&self) -> Bytes {
        self.size.limit_bytes.unwrap_or(self.size.given_bytes)
    }

    /// What it needed when it ran out of memory, or 0. Without the shim, only its use tells.
    pub fn needed(&self) -> Bytes {
        let over =
            Some(self.usage.peak).filter(|peak| *peak > self.total() + Bytes(self.total().0 / 4));
        self.usage.refused.max(over.unwrap_or_default())
    }

    /// A pod that has shrunk uses much of its size anyway.
    fn takes_fixed_part(&self) -> bool {
        let used = self.usage.peak.max(self.needed());
        self.size.given_bytes >= self.size.written_bytes
            && takes_fixed_part(self.usage.reads_total, used, self.total())
    }

    /// Whether it has been given more, has filled that too, and still works, as a cache does.
    fn fills_what_it_gets(&self) -> bool {
        self.is_settled
            && self.is_ready
            && self.size.given_bytes > self.size.written_bytes
            && self.needed() > Bytes(0)
    }

    /// Whether it uses the same part of another size as an earlier pod did of the written one.
    fn follows_its_size(&self, learned: &ContainerSize) -> bool {
        let ratio = |left: Bytes, right: Bytes| left.0 as f64 / right.0 as f64;
        let of_sizes = ratio(self.size.given_bytes, learned.written_bytes).ln();
        let of_peaks = ratio(self.usage.peak, learned.first_peak_bytes).ln();
        // Another program could do so by chance, so it has to be much closer.
        let tolerance = if self.usage.reads_total {
            0.4 * of_sizes.abs()
        } else {
            0.03
        };
        self.is_settled
            && self.needed() == Bytes(0)
            && of_sizes.abs() > 0.07
            && (of_sizes - of_peaks).abs() < tolerance
    }
}

/// `elapsed` is the time for which a pod has run since the last call. No size would help a pod that
/// needs more than the `largest_gpu`, so that need is not learned.
pub fn learn(
    learned: &mut ContainerSize,
    pods: &[Observation],
    largest_gpu: Option<Bytes>,
    elapsed: Duration,
) {
    let peak = pods
        .iter()
        .map(|pod| pod.usage.peak)
        .max()
        .unwrap_or_default();
    if peak > Bytes(0) {
        learned.need.observe(peak, elapsed);
        learned.observed_seconds += elapsed.as_secs_f64();
    }
    for pod in pods
        .iter()
        .filter(|pod| largest_gpu.is_none_or(|largest| pod.needed() <= largest))
    {
        let needed = pod.needed();
        if learned.fixed_bytes.is_none()
            && (pod.takes_fixed_part() || pod.fills_what_it_gets() || pod.follows_its_size(learned))
        {
            learned.fixed_bytes = Some(
                learned
                    .written_bytes
                    .max(with_margin(learned.need.refused_bytes)),
            );
        }
        if needed > Bytes(0) {
            learned.need.observe_refusal(needed);
        } else if pod.size.given_bytes == learned.written_bytes {
            learned.first_peak_bytes = learned.first_peak_bytes.max(pod.usage.peak);
        }
        if learned.fixed_bytes.is_some_and(|fixed| needed > fixed)
            && learned.fixed_growths < MAX_FIXED_GROWTHS
        {
            learned.fixed_bytes = Some(size_for_peak(needed));
            learned.fixed_growths += 1;
        }
    }
}

fn with_margin(needed: Bytes) -> Bytes {
    if needed > Bytes(0) {
        size_for_peak(needed)
    } else {
        needed
    }
}

pub struct Wanted {
    pub size: Bytes,
    pub reason: String,
    pub stopped_by: Option<String>,
}

/// A size shrinks only once the workload has run for `observe`.
pub fn wanted(learned: &ContainerSize, observe: Duration) -> Wanted {
    let ContainerSize {
        need,
        written_bytes: written,
        ..
    } = learned;
    let by_rule = need.size();
    let (size, reason) = match learned.fixed_bytes {
        Some(fixed) => (
            fixed,
            "its program takes a fixed part of the memory that it sees, so its use says nothing"
                .into(),
        ),
        None if learned.observed_seconds < observe.as_secs_f64() && by_rule <= *written => (
            *written,
            format!(
                "the workload has yet to run for {}",
                short_duration(observe)
            ),
        ),
        None if need.refused_bytes > Bytes(0) && by_rule <= size_for_peak(need.refused_bytes) => (
            by_rule,
            format!(
                "an allocation was refused that needed {} in all",
                round_up(need.refused_bytes)
            ),
        ),
        None => (
            by_rule,
            format!(
                "the workload has lately used up to {}",
                round_up(need.peak_bytes)
            ),
        ),
    };
    let keeps_running_out = learned
        .fixed_bytes
        .is_some_and(|fixed| need.refused_bytes > fixed);
    Wanted {
        size,
        reason,
        stopped_by: keeps_running_out.then(|| "it has run out of memory at each size that it was given; lower the part that it takes, or write a larger size".into()),
    }
}
