//! Finds XIDs in the kernel's log. NVML reports an XID only to those who are listening as it happens.

use std::{
    fs::OpenOptions,
    io::{self, BufRead, BufReader},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use nix::{
    libc,
    time::{ClockId, clock_gettime},
};

/// The device refuses a read that is too small for its next record.
const BUFFER_BYTES: usize = 16 << 10;

#[derive(Debug, PartialEq)]
pub struct LoggedXid {
    /// As [`now`] gives it.
    pub time: Duration,
    /// The GPU's PCI address without its function, such as `0000:3b:00`.
    pub pci_device: String,
    pub code: u64,
}

/// The time since the boot, by which the log's records are stamped.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Into::into)
}

/// `kmsg` is the path of `/dev/kmsg`.
pub fn read_xids(kmsg: &Path) -> io::Result<Vec<LoggedXid>> {
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(kmsg)?;
    let mut xids = Vec::new();
    for line in BufReader::with_capacity(BUFFER_BYTES, file).split(b'\n') {
        match line {
            Ok(line) => xids.extend(parse(&String::from_utf8_lossy(&line))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            // The kernel has overwritten records since the last read.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
    }
    Ok(xids)
}

/// A record starts with its priority, its number and its time in microseconds.
fn parse(record: &str) -> Option<LoggedXid> {
    let (header, message) = record.split_once(';')?;
    let mut fields = header.split(',');
    // What a program has written to the log has a higher priority value than the kernel's own.
    fields
        .next()?
        .parse::<u8>()
        .ok()
        .filter(|priority| *priority < 8)?;
    let time = Duration::from_micros(fields.nth(1)?.parse().ok()?);
    let (pci_device, rest) = message.strip_prefix("NVRM: Xid (PCI:")?.split_once("): ")?;
    Some(LoggedXid {
        time,
        // Under MIG, the instance follows the address.
        pci_device: pci_device.split([' ', '.']).next()?.to_ascii_lowercase(),
        code: rest.split(',').next()?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_own_reports_are_xids() {
        for (record, code) in [
            (
                "4,912,5000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
                Some(79),
            ),
            (
                "4,912,5000000,-,caller=T1;NVRM: Xid (PCI:0000:3B:00 GPU-I:05): 94, pid=7",
                Some(94),
            ),
            (
                "12,912,5000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1",
                None,
            ),
            (
                "6,912,5000000,-;a[7]: segfault NVRM: Xid (PCI:0000:3b:00): 79,",
                None,
            ),
            (" DEVICE=+pci:0000:3b:00.0", None),
        ] {
            let expected = code.map(|code| LoggedXid {
                time: Duration::from_secs(5),
                pci_device: "0000:3b:00".into(),
                code,
            });
            assert_eq!(parse(record), expected, "{record}");
        }
    }
}
