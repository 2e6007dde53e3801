//! Parses Kubernetes quantities, such as `3Gi` and `500m`, and calculates with them.
//!
//! The published quantity crates go through decimals of 96 bits, so they fail or round on values
//! that the API server accepts. Our allocator has to agree with the scheduler on all of those.

use std::str::FromStr;

const NANO: i128 = 1_000_000_000;
/// Digits after this many decimal places are ignored.
const MAX_FRACTION_DIGITS: usize = 18;

/// A number of billionths. It saturates far beyond any capacity instead of overflowing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity {
    nanos: i128,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 512Mi or 3Gi")]
pub struct NotAQuantity(String);

/// The compiler would otherwise make this call beforehand, in case it is needed.
#[inline(never)]
fn huge_as_f64(nanos: i128) -> f64 {
    nanos as f64
}

impl Quantity {
    pub const ZERO: Self = Self::from_nanos(0);

    const fn from_nanos(nanos: i128) -> Self {
        Self { nanos }
    }

    pub const fn whole(value: i64) -> Self {
        Self::from_nanos(value as i128 * NANO)
    }

    /// Rounds up, and clamps to the range of `u64`.
    pub fn ceil(self) -> u64 {
        let whole = self.nanos.max(0).saturating_add(NANO - 1) / NANO;
        u64::try_from(whole).unwrap_or(u64::MAX)
    }

    pub fn as_integer(self) -> Option<i64> {
        if self.nanos % NANO != 0 {
            return None;
        }
        i64::try_from(self.nanos / NANO).ok()
    }

    /// The number of thousandths, rounded towards zero.
    pub fn milli(self) -> i64 {
        (self.nanos / 1_000_000).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    #[inline]
    pub fn as_f64(self) -> f64 {
        self.nanos_as_f64() / NANO as f64
    }

    #[inline]
    pub fn part_of(self, whole: Self) -> f64 {
        self.nanos_as_f64() / whole.nanos_as_f64()
    }

    /// Placement does this in its inner loop, and converting 128 bits is slow. Whole MiB lose nothing.
    #[inline]
    fn nanos_as_f64(self) -> f64 {
        match (i64::try_from(self.nanos), i64::try_from(self.nanos >> 24)) {
            (Ok(nanos), _) => nanos as f64,
            (_, Ok(high_bits)) => high_bits as f64 * f64::from(1 << 24),
            _ => huge_as_f64(self.nanos),
        }
    }

    #[inline]
    pub fn plus(self, other: Self) -> Self {
        Self::from_nanos(self.nanos.saturating_add(other.nanos))
    }

    pub fn times(self, count: usize) -> Self {
        Self::from_nanos(self.nanos.saturating_mul(count as i128))
    }

    #[inline]
    pub fn minus(self, other: Self) -> Self {
        Self::from_nanos(self.nanos.saturating_sub(other.nanos))
    }

    /// The least `from + n * step` that is not below `self`.
    pub fn round_up(self, from: Self, step: Self) -> Self {
        match self.minus(from).nanos.checked_rem_euclid(step.nanos) {
            None | Some(0) => self,
            Some(remainder) => self.plus(Self::from_nanos(step.nanos - remainder)),
        }
    }
}

impl FromStr for Quantity {
    type Err = NotAQuantity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text).ok_or_else(|| NotAQuantity(crate::text::clip(text, 40)))
    }
}

/// What a suffix multiplies its number by.
#[derive(Clone, Copy)]
enum Scale {
    PowerOfTwo(u32),
    PowerOfTen(i32),
}

fn parse_suffix(suffix: &str) -> Option<Scale> {
    Some(match suffix {
        "Ki" => Scale::PowerOfTwo(10),
        "Mi" => Scale::PowerOfTwo(20),
        "Gi" => Scale::PowerOfTwo(30),
        "Ti" => Scale::PowerOfTwo(40),
        "Pi" => Scale::PowerOfTwo(50),
        "Ei" => Scale::PowerOfTwo(60),
        "n" => Scale::PowerOfTen(-9),
        "u" => Scale::PowerOfTen(-6),
        "m" => Scale::PowerOfTen(-3),
        "" => Scale::PowerOfTen(0),
        "k" => Scale::PowerOfTen(3),
        "M" => Scale::PowerOfTen(6),
        "G" => Scale::PowerOfTen(9),
        "T" => Scale::PowerOfTen(12),
        "P" => Scale::PowerOfTen(15),
        "E" => Scale::PowerOfTen(18),
        _ => {
            let exponent = suffix.strip_prefix(['e', 'E'])?;
            Scale::PowerOfTen(exponent.parse().ok()?)
        }
    })
}

fn parse(text: &str) -> Option<Quantity> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let suffix = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = unsigned.strip_suffix(suffix)?;
    let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (integer.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    let fraction = &fraction[..fraction.len().min(MAX_FRACTION_DIGITS)];
    let mantissa = parse_digits(integer.bytes().chain(fraction.bytes()));
    // The mantissa times ten to this power is the number in billionths.
    let exponent = 9 - fraction.len() as i64;
    let nanos = match parse_suffix(suffix)? {
        Scale::PowerOfTen(power) => times_power_of_ten(mantissa, exponent + i64::from(power)),
        Scale::PowerOfTwo(power) => {
            let nanos = times_power_of_ten(mantissa.saturating_mul(1 << power), exponent);
            // Kubernetes caps binary forms, so that 8Ei is the largest int64.
            nanos.min(Quantity::whole(i64::MAX).nanos)
        }
    };
    let signed = if text.starts_with('-') { -nanos } else { nanos };
    Some(Quantity::from_nanos(signed))
}

fn parse_digits(digits: impl Iterator<Item = u8>) -> i128 {
    let mut value: i128 = 0;
    for digit in digits {
        value = value
            .saturating_mul(10)
            .saturating_add((digit - b'0').into());
    }
    value
}

/// Rounds up, as Kubernetes does with a quantity that is too precise.
fn times_power_of_ten(value: i128, exponent: i64) -> i128 {
    let power = 10_i128.saturating_pow(exponent.unsigned_abs().min(40) as u32);
    if exponent >= 0 {
        value.saturating_mul(power)
    } else {
        value / power + i128::from(value % power != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantity(text: &str) -> Quantity {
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
            assert_eq!(quantity(text), Quantity::whole(value), "{text}");
        }
        assert_eq!(quantity(".5"), quantity("500m"));
        assert_eq!(quantity("8Ei"), Quantity::whole(i64::MAX));
        assert_eq!(quantity("1e-30"), quantity("1n"));
        assert_eq!(quantity("1e999999").ceil(), u64::MAX);
        assert_eq!(quantity("2100m").ceil(), 3);
    }

    #[test]
    fn near_misses_are_refused() {
        for text in ["", "Gi", "3GB", "3 Gi", "1.2.3", "3gi", "1e", "--1", "٣"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }

    #[test]
    fn steps_count_from_the_minimum() {
        assert_eq!(
            quantity("11").round_up(quantity("3"), quantity("5")),
            quantity("13")
        );
        assert_eq!(
            quantity("13").round_up(quantity("3"), quantity("5")),
            quantity("13")
        );
        assert_eq!(
            quantity("13").round_up(quantity("3"), quantity("0")),
            quantity("13")
        );
    }
}
