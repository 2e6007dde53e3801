//! The limits that MPS puts on a client, and the parsers for their values.

use serde::{Deserialize, Serialize};
use tranche_api::units::Bytes;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub memory: Option<Bytes>,
    pub thread_percent: f64,
    pub priority: u8,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
            thread_percent: 100.0,
            priority: 0,
        }
    }
}

/// Accepts a percentage above 0 and up to 100.
pub fn parse_percent(text: &str) -> Option<f64> {
    let percent: f64 = text.parse().ok()?;
    (percent > 0.0 && percent <= 100.0).then_some(percent)
}

/// This is as loose as the real parser. A `G` straight after the digits means GiB, and anything
/// else means MiB.
pub fn parse_memory(text: &str) -> Option<Bytes> {
    let digit_count = text.bytes().take_while(u8::is_ascii_digit).count();
    let (digits, unit) = text.split_at(digit_count);
    let count = digits.parse().ok().filter(|count| *count > 0)?;
    Some(if unit.starts_with(['G', 'g']) {
        Bytes::gib(count)
    } else {
        Bytes::mib(count)
    })
}
