//! A published device, and what it takes to allocate from it.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    ops,
    sync::Arc,
};

use k8s_openapi::{api::resource::v1 as api, apimachinery::pkg::api::resource::Quantity as Text};
use tranche_api::{
    names::{self, CAPACITIES},
    quantity::Quantity,
    units::{Bytes, Capacity},
};

/// The attributes that tell one card from another of its model.
pub const IDENTITY: [&str; 5] = ["uuid", "index", "parentUUID", "pcieRoot", "pciBusID"];

pub fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// The API server has validated every quantity, so the default is never used.
pub fn quantity(text: &Text) -> Quantity {
    text.0.parse().unwrap_or_default()
}

/// Memory, SMs and shares, as exactly as the scheduler counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Amounts(pub [Quantity; 3]);

impl Amounts {
    pub fn read(map: &BTreeMap<String, Text>) -> Self {
        Self(CAPACITIES.map(|name| {
            map.iter()
                .find(|(key, _)| names::bare(key) == name)
                .map_or(Quantity::ZERO, |(_, v)| quantity(v))
        }))
    }

    pub fn memory(self) -> Bytes {
        self.0[0].into()
    }

    pub fn rounded(self) -> Capacity {
        Capacity {
            memory: self.memory(),
            sm_percent: self.0[1].ceil(),
            shares: self.0[2].ceil(),
        }
    }

    pub fn fits_in(self, room: Self) -> bool {
        (0..3).all(|at| self.0[at] <= room.0[at])
    }
}

impl ops::Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self([0, 1, 2].map(|at| self.0[at].plus(other.0[at])))
    }
}

impl ops::Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self([0, 1, 2].map(|at| self.0[at].minus(other.0[at])))
    }
}

/// What allocations take of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Use {
    pub amounts: Amounts,
    /// Allocations of the device as a whole.
    pub whole: u32,
}

impl ops::Add for Use {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            amounts: self.amounts + other.amounts,
            whole: self.whole + other.whole,
        }
    }
}

impl ops::Sub for Use {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            amounts: self.amounts - other.amounts,
            whole: self.whole.saturating_sub(other.whole),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attribute {
    Int(i64),
    Bool(bool),
    Text(Box<str>),
    Version(Box<str>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    default: Option<Quantity>,
    range: Option<(Quantity, Option<Quantity>, Option<Quantity>)>,
    values: Vec<Quantity>,
}

impl Policy {
    fn read(capacity: &api::DeviceCapacity) -> Self {
        let Some(policy) = &capacity.request_policy else {
            return Self::default();
        };
        let range = |r: &api::CapacityRequestPolicyRange| {
            (
                quantity(&r.min),
                r.max.as_ref().map(quantity),
                r.step.as_ref().map(quantity),
            )
        };
        Self {
            default: policy.default.as_ref().map(quantity),
            range: policy.valid_range.as_ref().map(range),
            values: policy.valid_values.iter().flatten().map(quantity).collect(),
        }
    }

    /// What a request consumes, or `None` if the policy rules it out.
    fn consume(&self, asked: Option<Quantity>, total: Quantity) -> Option<Quantity> {
        let Some(asked) = asked else {
            return Some(self.default.unwrap_or(total));
        };
        match self.range {
            Some((min, max, step)) => {
                let amount = step.map_or(asked.max(min), |step| asked.max(min).round_up(min, step));
                max.is_none_or(|max| amount <= max).then_some(amount)
            }
            None if self.values.is_empty() => Some(asked),
            None => self.values.iter().copied().find(|value| *value >= asked),
        }
    }
}

/// What cards of one model have in common. Most selectors need evaluating only once for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model {
    pub id: u64,
    pub attributes: BTreeMap<String, Attribute>,
    pub shareable: bool,
    pub total: Amounts,
    /// `None` for a capacity that the device lacks.
    pub policies: [Option<Policy>; 3],
}

impl Model {
    pub fn text(&self, name: &str) -> &str {
        if let Some(Attribute::Text(text)) = self.attributes.get(name) {
            text
        } else {
            ""
        }
    }

    /// What a request consumes, if it fits the device when that is empty.
    pub fn consume(&self, asked: &[Option<Quantity>; 3]) -> Option<Amounts> {
        let one = |at: usize| match &self.policies[at] {
            Some(policy) => policy.consume(asked[at], self.total.0[at]),
            None => asked[at].is_none().then_some(Quantity::ZERO),
        };
        Some(Amounts([one(0)?, one(1)?, one(2)?])).filter(|amounts| amounts.fits_in(self.total))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Toleration {
    pub key: String,
    /// `None` for the operator `Exists`.
    pub value: Option<String>,
    pub effect: String,
}

impl Toleration {
    pub fn new(
        key: &Option<String>,
        operator: &Option<String>,
        value: &Option<String>,
        effect: &Option<String>,
    ) -> Self {
        let value =
            (operator.as_deref() != Some("Exists")).then(|| value.clone().unwrap_or_default());
        Self {
            key: key.clone().unwrap_or_default(),
            value,
            effect: effect.clone().unwrap_or_default(),
        }
    }
}

/// The first taint that keeps out whoever has only these tolerations.
pub fn barring<'a>(taints: &'a [Taint], tolerations: &[Toleration]) -> Option<&'a Taint> {
    let tolerated = |taint: &Taint| {
        tolerations.iter().any(|t| {
            (t.key.is_empty() || t.key == taint.key)
                && (t.effect.is_empty() || t.effect == taint.effect)
                && t.value.as_ref().is_none_or(|value| *value == taint.value)
        })
    };
    taints
        .iter()
        .find(|taint| matches!(&*taint.effect, "NoSchedule" | "NoExecute") && !tolerated(taint))
}

/// The part of a device that only its driver changes.
#[derive(Clone, Debug)]
pub struct Card {
    /// Changes with any attribute or capacity.
    pub id: u64,
    pub name: String,
    pub identity: Vec<(String, Attribute)>,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub model: Arc<Model>,
    pub card: Arc<Card>,
    pub tainted: bool,
    pub placeholder: bool,
    pub booked: Use,
    /// `booked`, and what pods were advised to take that the scheduler has not allocated yet.
    pub expected: Use,
}

impl Gpu {
    pub fn read(device: &api::Device) -> Self {
        let attribute = |value: &api::DeviceAttribute| {
            let text = value
                .string
                .as_deref()
                .map(|text| Attribute::Text(text.into()));
            let version = value
                .version
                .as_deref()
                .map(|version| Attribute::Version(version.into()));
            value
                .int
                .map(Attribute::Int)
                .or(value.bool.map(Attribute::Bool))
                .or(text)
                .or(version)
        };
        let all = device
            .attributes
            .iter()
            .flatten()
            .filter_map(|(name, value)| Some((names::bare(name).to_owned(), attribute(value)?)));
        let (identity, shared): (Vec<_>, Vec<_>) =
            all.partition(|(name, _)| IDENTITY.contains(&name.rsplit('/').next().unwrap_or(name)));
        let capacities =
            CAPACITIES.map(|name| device.capacity.as_ref().and_then(|all| all.get(name)));
        let mut model = Model {
            id: 0,
            attributes: shared.into_iter().collect(),
            shareable: device.allow_multiple_allocations == Some(true),
            total: Amounts(capacities.map(|capacity| {
                capacity.map_or(Quantity::ZERO, |capacity| quantity(&capacity.value))
            })),
            policies: capacities.map(|capacity| capacity.map(Policy::read)),
        };
        model.id = fingerprint(&model);
        let taint = |t: &api::DeviceTaint| Taint {
            key: t.key.clone(),
            value: t.value.clone().unwrap_or_default(),
            effect: t.effect.clone(),
        };
        let taints: Vec<Taint> = device.taints.iter().flatten().map(taint).collect();
        Self {
            tainted: !taints.is_empty(),
            placeholder: model.text("type") == "placeholder",
            card: Arc::new(Card {
                id: fingerprint((model.id, &identity)),
                name: device.name.clone(),
                identity,
                taints,
            }),
            model: Arc::new(model),
            booked: Use::default(),
            expected: Use::default(),
        }
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&str, &Attribute)> {
        let own = self
            .card
            .identity
            .iter()
            .map(|(name, value)| (name.as_str(), value));
        own.chain(
            self.model
                .attributes
                .iter()
                .map(|(name, value)| (name.as_str(), value)),
        )
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes()
            .find(|(own, _)| *own == names::bare(name))
            .map(|(_, value)| value)
    }

    pub fn free(&self, used: Use) -> Amounts {
        if used.whole > 0 {
            Amounts::default()
        } else {
            self.model.total - used.amounts
        }
    }

    pub fn is_overbooked(&self) -> bool {
        let shared = self.booked.amounts != Amounts::default();
        self.booked.whole + u32::from(shared) > 1 || !self.booked.amounts.fits_in(self.model.total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policies_round_as_the_scheduler_does() {
        let q = Quantity::whole;
        let range = Policy {
            default: Some(q(3)),
            range: Some((q(3), Some(q(13)), Some(q(5)))),
            values: Vec::new(),
        };
        let values = Policy {
            default: Some(q(1)),
            range: None,
            values: vec![q(1), q(4)],
        };
        let consume = |policy: &Policy, asked: [Option<i64>; 4]| {
            asked.map(|n| policy.consume(n.map(q), q(20))?.as_integer())
        };
        assert_eq!(
            consume(&range, [None, Some(-50), Some(9), Some(14)]),
            [Some(3), Some(3), Some(13), None]
        );
        assert_eq!(
            consume(&values, [None, Some(1), Some(2), Some(5)]),
            [Some(1), Some(1), Some(4), None]
        );
        assert_eq!(
            consume(&Policy::default(), [None, Some(0), Some(-5), Some(7)]),
            [Some(20), Some(0), Some(-5), Some(7)]
        );
    }
}
