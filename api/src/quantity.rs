//! Kubernetes quantities, exact to the nano-unit.
//!
//! The published quantity crates go through decimals of 96 bits and fail or round on values that
//! the API server accepts. The evaluator has to agree with the scheduler on all of them.

use std::str::FromStr;

const NANO: i128 = 1_000_000_000;

/// Saturates far beyond any capacity instead of overflowing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(i128);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 512Mi or 3Gi")]
pub struct NotAQuantity(String);

impl Quantity {
    pub const ZERO: Self = Self(0);

    pub const fn whole(value: i64) -> Self {
        Self(value as i128 * NANO)
    }

    /// Rounded up, and held to the range of `u64`.
    pub fn ceil(self) -> u64 {
        u64::try_from(self.0.max(0).saturating_add(NANO - 1) / NANO).unwrap_or(u64::MAX)
    }

    pub fn as_integer(self) -> Option<i64> {
        (self.0 % NANO == 0)
            .then(|| i64::try_from(self.0 / NANO).ok())
            .flatten()
    }

    /// Thousandths, rounded towards zero.
    pub fn milli(self) -> i64 {
        (self.0 / 1_000_000).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / NANO as f64
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// The least `from + n * step` that is not below `self`.
    pub fn round_up(self, from: Self, step: Self) -> Self {
        match self.minus(from).0.checked_rem_euclid(step.0) {
            None | Some(0) => self,
            Some(over) => self.plus(Self(step.0 - over)),
        }
    }
}

impl FromStr for Quantity {
    type Err = NotAQuantity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text).ok_or_else(|| NotAQuantity(crate::text::clip(text, 40)))
    }
}

fn parse(text: &str) -> Option<Quantity> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) = unsigned.split_at(
        unsigned
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(unsigned.len()),
    );
    let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (integer.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    let position = |suffixes: &[&str]| {
        suffixes
            .iter()
            .position(|known| *known == suffix)
            .map(|at| at as i32)
    };
    let (twos, tens) = if let Some(at) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (10 * (at + 1), 0)
    } else if let Some(at) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * at - 9)
    } else {
        (0, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?)
    };
    let fraction = &fraction[..fraction.len().min(18)];
    let digits = integer.bytes().chain(fraction.bytes());
    let mantissa = digits.fold(0_i128, |sum, digit| {
        sum.saturating_mul(10).saturating_add((digit - b'0').into())
    });
    let scaled = mantissa.saturating_mul(1 << twos);
    let exponent = i64::from(tens) + 9 - fraction.len() as i64;
    let power = 10_i128.saturating_pow(exponent.unsigned_abs().min(40) as u32);
    let mut nanos = if exponent >= 0 {
        scaled.saturating_mul(power)
    } else {
        scaled / power + i128::from(scaled % power != 0)
    };
    if twos > 0 {
        // Kubernetes caps binary forms, so that 8Ei is the largest int64.
        nanos = nanos.min(Quantity::whole(i64::MAX).0);
    }
    Some(Quantity(if text.starts_with('-') { -nanos } else { nanos }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn q(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn every_notation_has_its_value() {
        for (text, value) in [
            ("3Gi", 3 << 30),
            ("1.5Ki", 1536),
            ("3k", 3000),
            ("12e2", 1200),
            ("+2.", 2),
            ("-1M", -1_000_000),
        ] {
            assert_eq!(q(text), Quantity::whole(value), "{text}");
        }
        assert_eq!(q(".5"), q("500m"));
        assert_eq!(q("8Ei"), Quantity::whole(i64::MAX));
        assert_eq!(q("1e-30"), q("1n"));
        assert_eq!(q("1e999999").ceil(), u64::MAX);
        assert_eq!(q("2100m").ceil(), 3);
    }

    #[test]
    fn near_misses_are_refused() {
        for text in ["", "Gi", "3GB", "3 Gi", "1.2.3", "3gi", "1e", "--1", "٣"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }

    #[test]
    fn steps_count_from_the_minimum() {
        assert_eq!(q("11").round_up(q("3"), q("5")), q("13"));
        assert_eq!(q("13").round_up(q("3"), q("5")), q("13"));
        assert_eq!(q("13").round_up(q("3"), q("0")), q("13"));
    }
}
