//! The types for amounts of a GPU: [`Bytes`] of memory, and a [`Capacity`] of memory, SMs and
//! shares.

use std::{fmt, iter::Sum, ops, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::quantity::{NotAQuantity, Quantity};

/// An amount of GPU memory. Sums and differences saturate, because both sides can come from users.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Bytes(pub u64);

const MIB: u64 = 1 << 20;

/// The least memory that a share can have.
pub const MIN_SHARE: Bytes = Bytes::mib(128);
/// What a CUDA context can take of a share before the program allocates anything.
pub const CONTEXT_ALLOWANCE: Bytes = Bytes::mib(512);

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(MIB))
    }

    pub const fn gib(count: u64) -> Self {
        Self::mib(count.saturating_mul(1024))
    }

    pub const fn floor_mib(self) -> u64 {
        self.0 / MIB
    }

    pub const fn ceil_mib(self) -> u64 {
        self.0.div_ceil(MIB)
    }

    /// The exact amount as a Kubernetes quantity.
    pub fn to_quantity(self) -> String {
        match self.0 {
            0 => "0".into(),
            bytes if bytes.is_multiple_of(1024 * MIB) => format!("{}Gi", bytes >> 30),
            bytes if bytes.is_multiple_of(MIB) => format!("{}Mi", bytes >> 20),
            bytes => bytes.to_string(),
        }
    }
}

/// The short form rounds down, so that a user can always ask for an amount that is shown as free.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mib = self.floor_mib();
        let text = match mib {
            0 => self.0.to_string(),
            1024.. if mib.is_multiple_of(256) => format!("{}Gi", mib as f64 / 1024.0),
            _ => format!("{mib}Mi"),
        };
        f.pad(&text)
    }
}

impl From<Quantity> for Bytes {
    fn from(quantity: Quantity) -> Self {
        Self(quantity.ceil())
    }
}

impl From<Bytes> for Quantity {
    fn from(bytes: Bytes) -> Self {
        Self::whole(i64::try_from(bytes.0).unwrap_or(i64::MAX))
    }
}

impl FromStr for Bytes {
    type Err = NotAQuantity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<Quantity>().map(Self::from)
    }
}

impl ops::Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Bytes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(iter: I) -> Self {
        iter.fold(Self(0), ops::Add::add)
    }
}

/// An amount of each of a GPU's three capacities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    #[serde(rename = "memoryBytes")]
    pub memory: Bytes,
    pub sm_percent: u64,
    pub shares: u64,
}

impl Capacity {
    pub fn fits_in(self, room: Self) -> bool {
        self.memory <= room.memory
            && self.sm_percent <= room.sm_percent
            && self.shares <= room.shares
    }
}

impl ops::Add for Capacity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            memory: self.memory + other.memory,
            sm_percent: self.sm_percent.saturating_add(other.sm_percent),
            shares: self.shares.saturating_add(other.shares),
        }
    }
}

impl ops::Sub for Capacity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            memory: self.memory - other.memory,
            sm_percent: self.sm_percent.saturating_sub(other.sm_percent),
            shares: self.shares.saturating_sub(other.shares),
        }
    }
}

impl Sum for Capacity {
    fn sum<I: Iterator<Item = Self>>(iter: I) -> Self {
        iter.fold(Self::default(), ops::Add::add)
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sm_percent {
            0 => write!(f, "{}", self.memory),
            percent => write!(f, "{} and {percent}% of the SMs", self.memory),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_as_people_write_them() {
        assert_eq!(Bytes::gib(6).to_string(), "6Gi");
        assert_eq!(Bytes::mib(2560).to_string(), "2.5Gi");
        assert_eq!(Bytes::mib(2100).to_string(), "2100Mi");
        assert_eq!(Bytes::mib(512).to_string(), "512Mi");
        assert_eq!(Bytes(2100).to_string(), "2100");
    }

    #[test]
    fn what_is_shown_never_exceeds_the_amount_and_the_quantity_is_exact() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let bytes = Bytes(rng.u64(..1 << 20) << rng.u32(..31));
            assert!(bytes.to_string().parse::<Bytes>().unwrap() <= bytes);
            assert_eq!(bytes.to_quantity().parse(), Ok(bytes));
        }
    }
}
