//! This file reads after how long an idle pod gives way.

use std::{str::FromStr, time::Duration};

use jiff::{Span, SpanRelativeTo};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tranche_api::text::clip;

/// On a pod or on a namespace.
pub const IDLE_AFTER_ANNOTATION: &str = "tranche.dev/idle-after";
/// The driver reports no idle time that is much shorter.
const SHORTEST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdleAfter(pub Duration);

impl IdleAfter {
    /// An error is the message for the user.
    pub(super) fn read(metadata: &ObjectMeta) -> Option<Result<Self, String>> {
        Some(
            metadata
                .annotations
                .as_ref()?
                .get(IDLE_AFTER_ANNOTATION)?
                .parse(),
        )
    }
}

impl FromStr for IdleAfter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = text.trim().parse::<Span>().ok();
        let duration = span.and_then(|span| {
            span.to_duration(SpanRelativeTo::days_are_24_hours())
                .ok()?
                .try_into()
                .ok()
        });
        duration.filter(|duration| *duration >= SHORTEST).map(Self).ok_or_else(|| {
            format!("annotation {IDLE_AFTER_ANNOTATION} is {:?} and has no effect; write a time of 10s or more, such as 30m or 2h", clip(text, 40))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_a_unit_and_is_not_negative_or_tiny() {
        let seconds = |text: &str| {
            text.parse::<IdleAfter>()
                .ok()
                .map(|after| after.0.as_secs())
        };
        for (text, expected) in [
            ("30m", 1800),
            (" 1h30m\n", 5400),
            ("1.5h", 5400),
            ("2d", 172_800),
            ("10s", 10),
        ] {
            assert_eq!(seconds(text), Some(expected), "{text}");
        }
        for text in ["", "30", "0s", "9s", "-5m", "1mo", "never", "99999999999h"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
