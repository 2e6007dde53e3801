//! This file defines an explanation, and the reasons that it can have.

use tranche_api::units::Bytes;

/// The remedy where GPUs have room, but not those that the claim's constraints call for.
pub(super) const LOOSEN_CONSTRAINTS: &str =
    "wait for other GPUs, or write a claim with looser constraints";

/// Ordered from the furthest from fitting to the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    NoSuchClass,
    SelectorError,
    NoMatch,
    /// The request is larger than any matching GPU or node.
    TooBig,
    OverBudget,
    Unhealthy,
    Full,
    /// Enough is free in total, but not in one place.
    Split,
    /// A GPU has room, but has reached its largest number of shares.
    TenantLimit,
}

impl Reason {
    pub const ALL: [Self; 9] = [
        Self::NoSuchClass,
        Self::SelectorError,
        Self::NoMatch,
        Self::TooBig,
        Self::OverBudget,
        Self::Unhealthy,
        Self::Full,
        Self::Split,
        Self::TenantLimit,
    ];

    /// The reason of the Event, which is also the label of the metric.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSuchClass => "NoSuchDeviceClass",
            Self::SelectorError => "GpuSelectorError",
            Self::NoMatch => "NoMatchingGpu",
            Self::TooBig => "GpuTooSmall",
            Self::OverBudget => "GpuBudgetExceeded",
            Self::Unhealthy => "GpuUnhealthy",
            Self::Full => "GpuFull",
            Self::Split => "GpuFragmented",
            Self::TenantLimit => "GpuTenantLimit",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub reason: Reason,
    pub message: String,
    /// The smallest change that would let the pod fit.
    pub remedy: String,
    /// The GPU memory that the pod waits for, or zero if that is not known.
    pub memory: Bytes,
}

impl Explanation {
    /// Whether the pod would not fit even if all other pods ended.
    pub fn is_final(&self) -> bool {
        self.reason <= Reason::TooBig && self.remedy != LOOSEN_CONSTRAINTS
    }

    pub(crate) fn new(
        reason: Reason,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            reason,
            message: message.into(),
            remedy: remedy.into(),
            memory: Bytes(0),
        }
    }
}
