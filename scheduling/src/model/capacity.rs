//! This file owns the arithmetic of a device's capacities: how much a request consumes, and how
//! allocations add up.

use std::{collections::BTreeMap, ops};

use k8s_openapi::{
    api::resource::v1 as api, apimachinery::pkg::api::resource::Quantity as ApiQuantity,
};
use tranche_api::{
    names::{self, CAPACITIES},
    quantity::Quantity,
    units::{Bytes, Capacity},
};

/// The API server has validated every quantity, so the fallback of zero is never used.
pub fn parse_quantity(text: &ApiQuantity) -> Quantity {
    text.0.parse().unwrap_or_default()
}

/// The capacities that our devices have, in the order of every array of three in this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CapacityName {
    Memory,
    SmPercent,
    Shares,
}

impl CapacityName {
    pub const ALL: [Self; 3] = [Self::Memory, Self::SmPercent, Self::Shares];

    /// The name in a ResourceSlice or a claim.
    pub fn as_str(self) -> &'static str {
        CAPACITIES[self as usize]
    }
}

/// An amount of each capacity, with the precision that the scheduler uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Amounts(pub [Quantity; 3]);

impl Amounts {
    #[inline]
    pub fn from_fn(amount_of: impl FnMut(CapacityName) -> Quantity) -> Self {
        Self(CapacityName::ALL.map(amount_of))
    }

    /// Reads the `consumedCapacity` of an allocation result.
    pub fn read(map: &BTreeMap<String, ApiQuantity>) -> Self {
        Self::from_fn(|name| {
            let entry = map
                .iter()
                .find(|(key, _)| names::bare(key) == name.as_str());
            entry.map_or(Quantity::ZERO, |(_, value)| parse_quantity(value))
        })
    }

    pub fn memory(self) -> Bytes {
        self[CapacityName::Memory].into()
    }

    pub fn sm_percent(self) -> u64 {
        self[CapacityName::SmPercent].ceil()
    }

    pub fn shares(self) -> u64 {
        self[CapacityName::Shares].ceil()
    }

    /// Each amount rounded up to a whole number, for display.
    pub fn rounded(self) -> Capacity {
        Capacity {
            memory: self.memory(),
            sm_percent: self.sm_percent(),
            shares: self.shares(),
        }
    }

    #[inline]
    pub fn times(self, count: usize) -> Self {
        Self::from_fn(|name| self[name].times(count))
    }

    #[inline]
    pub fn fits_in(self, available: Self) -> bool {
        CapacityName::ALL
            .into_iter()
            .all(|name| self[name] <= available[name])
    }
}

impl ops::Index<CapacityName> for Amounts {
    type Output = Quantity;

    #[inline]
    fn index(&self, name: CapacityName) -> &Quantity {
        &self.0[name as usize]
    }
}

impl ops::IndexMut<CapacityName> for Amounts {
    fn index_mut(&mut self, name: CapacityName) -> &mut Quantity {
        &mut self.0[name as usize]
    }
}

impl ops::Add for Amounts {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self::from_fn(|name| self[name].plus(other[name]))
    }
}

impl ops::Sub for Amounts {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self::from_fn(|name| self[name].minus(other[name]))
    }
}

/// What one or more allocations take of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ConsumedCapacity {
    pub amounts: Amounts,
    /// How many of the allocations are for the whole device. These count no shares.
    pub whole: u32,
    /// How many of the shares book no SMs.
    pub without_sms: u32,
    /// What the shares' limits let them use beyond their requests.
    pub burst_mib: u32,
    pub burst_sm_percent: u32,
}

/// More than any GPU has, and little enough for sums not to overflow.
const MAX_BURST_MIB: u64 = 1 << 20;

impl ConsumedCapacity {
    pub fn share(amounts: Amounts) -> Self {
        Self {
            amounts,
            without_sms: (amounts[CapacityName::SmPercent] == Quantity::ZERO).into(),
            ..Self::default()
        }
    }

    pub fn whole_device() -> Self {
        Self {
            whole: 1,
            ..Self::default()
        }
    }

    /// For one share.
    #[inline]
    pub fn with_limits(mut self, memory: Option<Bytes>, sm_percent: Option<u64>) -> Self {
        if let Some(limit) = memory {
            self.burst_mib = (limit - self.amounts.memory())
                .floor_mib()
                .min(MAX_BURST_MIB) as u32;
        }
        if let Some(limit) = sm_percent {
            self.burst_sm_percent = limit.min(100).saturating_sub(self.amounts.sm_percent()) as u32;
        }
        self
    }

    /// Whether a device with the capacity `total` cannot serve all of these allocations.
    #[inline]
    pub fn exceeds(self, total: Amounts) -> bool {
        let whole_device_is_shared =
            self.whole > 1 || (self.whole == 1 && self.amounts.shares() > 0);
        whole_device_is_shared || !self.amounts.fits_in(total)
    }
}

impl ops::Add for ConsumedCapacity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            amounts: self.amounts + other.amounts,
            whole: self.whole + other.whole,
            without_sms: self.without_sms + other.without_sms,
            burst_mib: self.burst_mib.saturating_add(other.burst_mib),
            burst_sm_percent: self.burst_sm_percent + other.burst_sm_percent,
        }
    }
}

impl ops::Sub for ConsumedCapacity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            amounts: self.amounts - other.amounts,
            whole: self.whole.saturating_sub(other.whole),
            without_sms: self.without_sms.saturating_sub(other.without_sms),
            burst_mib: self.burst_mib.saturating_sub(other.burst_mib),
            burst_sm_percent: self.burst_sm_percent.saturating_sub(other.burst_sm_percent),
        }
    }
}

/// The `requestPolicy` of one capacity, which says how a requested amount is rounded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RequestPolicy {
    default: Option<Quantity>,
    valid_range: Option<ValidRange>,
    valid_values: Vec<Quantity>,
}

impl RequestPolicy {
    pub(super) fn read(capacity: &api::DeviceCapacity) -> Self {
        let Some(policy) = &capacity.request_policy else {
            return Self::default();
        };
        Self {
            default: policy.default.as_ref().map(parse_quantity),
            valid_range: policy.valid_range.as_ref().map(ValidRange::read),
            valid_values: policy
                .valid_values
                .iter()
                .flatten()
                .map(parse_quantity)
                .collect(),
        }
    }

    /// What a request consumes, or `None` if the policy rules it out.
    pub(super) fn consume(&self, requested: Option<Quantity>, total: Quantity) -> Option<Quantity> {
        let Some(requested) = requested else {
            return Some(self.default.unwrap_or(total));
        };
        if let Some(range) = &self.valid_range {
            return range.round_up(requested);
        }
        if self.valid_values.is_empty() {
            return Some(requested);
        }
        self.valid_values
            .iter()
            .copied()
            .find(|value| *value >= requested)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct ValidRange {
    min: Quantity,
    max: Option<Quantity>,
    step: Option<Quantity>,
}

impl ValidRange {
    fn read(range: &api::CapacityRequestPolicyRange) -> Self {
        Self {
            min: parse_quantity(&range.min),
            max: range.max.as_ref().map(parse_quantity),
            step: range.step.as_ref().map(parse_quantity),
        }
    }

    fn round_up(&self, requested: Quantity) -> Option<Quantity> {
        let mut amount = requested.max(self.min);
        if let Some(step) = self.step {
            amount = amount.round_up(self.min, step);
        }
        self.max.is_none_or(|max| amount <= max).then_some(amount)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policies_round_as_the_scheduler_does() {
        let whole = Quantity::whole;
        let range = RequestPolicy {
            default: Some(whole(3)),
            valid_range: Some(ValidRange {
                min: whole(3),
                max: Some(whole(13)),
                step: Some(whole(5)),
            }),
            valid_values: Vec::new(),
        };
        let values = RequestPolicy {
            default: Some(whole(1)),
            valid_range: None,
            valid_values: vec![whole(1), whole(4)],
        };
        let no_policy = RequestPolicy::default();

        for (policy, requested, expected) in [
            (&range, None, Some(3)),
            (&range, Some(-50), Some(3)),
            (&range, Some(9), Some(13)),
            (&range, Some(14), None),
            (&values, None, Some(1)),
            (&values, Some(1), Some(1)),
            (&values, Some(2), Some(4)),
            (&values, Some(5), None),
            (&no_policy, None, Some(20)),
            (&no_policy, Some(0), Some(0)),
            (&no_policy, Some(-5), Some(-5)),
            (&no_policy, Some(7), Some(7)),
        ] {
            let consumed = policy.consume(requested.map(whole), whole(20));
            assert_eq!(
                consumed,
                expected.map(whole),
                "{requested:?} under {policy:?}"
            );
        }
    }
}
