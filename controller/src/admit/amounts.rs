//! Amounts that cannot be what the user meant, each with the line that probably was.

use tranche_api::{quantity::Quantity, units::Bytes};

/// Many times any GPU.
const ABSURD: Bytes = Bytes::gib(16 * 1024);

pub fn memory_fault(name: &str, amount: Quantity) -> Option<String> {
    let (bytes, milli) = (Bytes::from(amount), amount.milli());
    Some(match amount.as_integer() {
        _ if amount <= Quantity::ZERO => {
            format!("{name} has to be above zero; write, say, {name}: 2Gi")
        }
        _ if bytes > ABSURD => format!(
            "{name} is more than {}, which no GPU has; write, say, {name}: 2Gi",
            ABSURD
        ),
        _ if bytes >= Bytes::mib(1) => return None,
        None => format!("{name}: {milli}m is in thousandths of a byte; write {name}: {milli}Mi"),
        Some(count @ ..128) => format!("{name}: {count} is in bytes; write {name}: {count}Gi"),
        Some(count) => format!("{name}: {count} is in bytes; write {name}: {count}Mi"),
    })
}

pub fn percent_fault(name: &str, amount: Quantity) -> Option<String> {
    let milli = amount.milli();
    Some(match amount.as_integer() {
        Some(1..=100) => return None,
        _ if amount <= Quantity::ZERO => {
            format!("{name} has to be from 1 to 100; for no cap, leave it out")
        }
        None if milli < 1000 => {
            format!(
                "{name} is a percentage, not a fraction; write {name}: {}",
                (milli / 10).max(1)
            )
        }
        None if milli < 100_000 => format!(
            "{name} has to be a whole number; write {name}: {}",
            milli / 1000
        ),
        _ => format!("{name} is a percentage of one GPU; write {name}: 100 at most"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_get_the_line_that_was_meant() {
        for (text, line) in [
            ("2100", "2100Mi"),
            ("3k", "3000Mi"),
            ("2100m", "2100Mi"),
            ("3", "3Gi"),
            ("8Ei", "2Gi"),
            ("-1Gi", "2Gi"),
        ] {
            assert!(
                memory_fault("memory", text.parse().unwrap())
                    .unwrap()
                    .ends_with(&format!("memory: {line}")),
                "{text}"
            );
        }
        for (text, line) in [
            ("0.5", ": 50"),
            ("12.5", ": 12"),
            ("150", ": 100 at most"),
            ("0", "leave it out"),
        ] {
            assert!(
                percent_fault("smPercent", text.parse().unwrap())
                    .unwrap()
                    .ends_with(line),
                "{text}"
            );
        }
        assert_eq!(
            ["1.1Gi", "2100M", "1Mi"].map(|text| memory_fault("memory", text.parse().unwrap())),
            [None, None, None]
        );
    }
}
