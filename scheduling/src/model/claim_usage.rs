//! This file reads what the driver has reported of a claim's use.

use jiff::Timestamp;
use k8s_openapi::api::resource::v1::ResourceClaim;
use tranche_api::{units::Bytes, usage::DeviceReport};

/// Of a claim with several devices, each size is the largest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClaimUsage {
    /// Present if it is known to be idle on all its devices.
    pub idle_since: Option<Timestamp>,
    pub idle_check: Option<Box<str>>,
    pub peak: Bytes,
    /// What a refused allocation would have needed, or 0.
    pub refused: Bytes,
    pub reads_total: bool,
}

impl ClaimUsage {
    /// Returns `None` until the driver has reported on every device.
    pub(super) fn read<'a>(
        claim: &ResourceClaim,
        devices: impl Iterator<Item = &'a str>,
    ) -> Option<Self> {
        let of_device = |device| {
            let usage = DeviceReport::read(claim, device)?.usage;
            Some(Self {
                idle_since: usage.idle_since.map(|time| time.0),
                idle_check: usage.idle_check.map(Into::into),
                peak: usage.peak_bytes.unwrap_or_default(),
                refused: usage.refused.unwrap_or_default().needed(),
                reads_total: usage.reads_total,
            })
        };
        let all: Option<Vec<Self>> = devices.map(of_device).collect();
        all?.into_iter().reduce(|left, right| Self {
            idle_since: left
                .idle_since
                .zip(right.idle_since)
                .map(|(left, right)| left.max(right)),
            idle_check: left.idle_check.min(right.idle_check),
            peak: left.peak.max(right.peak),
            refused: left.refused.max(right.refused),
            reads_total: left.reads_total || right.reads_total,
        })
    }
}
