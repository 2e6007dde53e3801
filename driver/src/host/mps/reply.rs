//! Parses the replies of `nvidia-cuda-mps-control`. The tool exits with 0 even when it refuses a
//! command, so only the text tells. Each parser returns `None` for a reply that it does not expect.

use tranche_api::units::Bytes;

/// Most commands print nothing when they succeed.
pub fn nothing(reply: &str) -> Option<()> {
    reply.trim().is_empty().then_some(())
}

pub fn pids(reply: &str) -> Option<Vec<u32>> {
    reply.lines().map(|line| line.trim().parse().ok()).collect()
}

pub fn percent(reply: &str) -> Option<f64> {
    reply
        .trim()
        .parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent))
}

/// Parses a size such as `512M` or `4G`.
pub fn memory(reply: &str) -> Option<Bytes> {
    let reply = reply.trim();
    let (digits, unit) = reply.split_at(reply.find(|c: char| !c.is_ascii_digit())?);
    let count: u64 = digits.parse().ok()?;
    match unit.trim_start().trim_end_matches(['i', 'B']) {
        "K" => Some(Bytes(count.saturating_mul(1024))),
        "M" => Some(Bytes::mib(count)),
        "G" => Some(Bytes::gib(count)),
        _ => None,
    }
}

/// Tells whether a size that was read back is the one that was sent. From 1 GiB on, the tool may
/// round it down to whole GiB.
pub fn confirms(read: Bytes, sent: Bytes) -> bool {
    read == sent || (sent >= Bytes::gib(1) && read == Bytes::gib(sent.floor_mib() / 1024))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerState {
    Starting,
    Active,
    Fault,
}

pub fn server_state(reply: &str) -> Option<ServerState> {
    match reply.trim().to_ascii_uppercase().as_str() {
        "INITIALIZING" | "STARTING" => Some(ServerState::Starting),
        "ACTIVE" | "READY" => Some(ServerState::Active),
        "FAULT" => Some(ServerState::Fault),
        _ => None,
    }
}

/// Returns the fields of the CSV row that starts with `name`.
pub fn row<'a>(reply: &'a str, name: &str) -> Option<Vec<&'a str>> {
    reply
        .lines()
        .map(|line| line.split(',').map(str::trim).collect::<Vec<_>>())
        .find(|fields| fields.first() == Some(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_are_not_values() {
        for reply in [
            "Server 7 not found\n",
            "Unknown command \"x\"\n",
            "No default pinned memory limit set for the device!\n",
            "NaN",
        ] {
            assert_eq!(
                (
                    nothing(reply),
                    pids(reply),
                    percent(reply),
                    memory(reply),
                    server_state(reply)
                ),
                (None, None, None, None, None)
            );
        }
    }

    #[test]
    fn a_read_back_may_lose_only_the_remainder() {
        assert!(confirms(memory("1G\n").unwrap(), Bytes::mib(1500)));
        assert!(!confirms(memory("1M\n").unwrap(), Bytes::mib(1500)));
        assert!(!confirms(Bytes(0), Bytes::mib(512)));
    }
}
