//! Decides which XIDs take a GPU out of service, and when it comes back. An XID is an error code of
//! NVIDIA's driver. This module does no I/O, and is told the time.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use crate::config::{Health, Scalar};

/// These XIDs leave the GPU in service. 94 is a contained memory error, which ends only the program
/// that hit it. 63 and 92 report errors that were handled. The others are faults of a program.
const APPLICATION_XIDS: [u64; 8] = [13, 31, 43, 45, 63, 68, 92, 94];

pub fn is_fault(xid: u64, config: &Health) -> bool {
    if config.fault_xids.contains(&Scalar(xid)) {
        return true;
    }
    !APPLICATION_XIDS.contains(&xid) && !config.application_xids.contains(&Scalar(xid))
}

/// Why a GPU is out of service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Xid(u64),
    /// It no longer answers NVML.
    Lost,
    NeedsReset,
}

/// This text is the value of the device's taint.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xid(xid) => write!(f, "xid-{xid}"),
            Self::Lost => f.write_str("lost"),
            Self::NeedsReset => f.write_str("needs-reset"),
        }
    }
}

struct Fault {
    cause: Cause,
    last_seen: Instant,
}

/// The GPUs that are out of service.
#[derive(Default)]
pub struct Faults {
    by_uuid: BTreeMap<String, Fault>,
}

impl Faults {
    pub fn record(&mut self, uuid: &str, cause: Cause, now: Instant) {
        let new = Fault {
            cause,
            last_seen: now,
        };
        let fault = self.by_uuid.entry(uuid.into()).or_insert(new);
        fault.last_seen = now;
        // The first XID tells an operator the most, so nothing replaces it.
        if !matches!(fault.cause, Cause::Xid(_)) {
            fault.cause = cause;
        }
    }

    /// Puts a GPU that answers back in service, if it has had no fault for `quiet_period`.
    pub fn recover_if_quiet(&mut self, uuid: &str, quiet_period: Duration, now: Instant) {
        let fault = self.by_uuid.get(uuid);
        if fault.is_some_and(|fault| now - fault.last_seen >= quiet_period) {
            self.by_uuid.remove(uuid);
        }
    }

    pub fn cause(&self, uuid: &str) -> Option<Cause> {
        self.by_uuid.get(uuid).map(|fault| fault.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_can_be_overridden_both_ways() {
        let by_default = [31, 94, 79, 48, 109].map(|xid| is_fault(xid, &Health::default()));
        assert_eq!(by_default, [false, false, true, true, true]);

        let config = Health {
            application_xids: vec![Scalar(109)],
            fault_xids: vec![Scalar(31)],
            ..Health::default()
        };
        assert!(is_fault(31, &config));
        assert!(!is_fault(109, &config));
    }

    #[test]
    fn a_gpu_recovers_only_after_a_quiet_period() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let minute = Duration::from_secs(60);
        let mut faults = Faults::default();
        faults.record("a", Cause::Xid(79), at(0));
        faults.record("a", Cause::Lost, at(50));

        faults.recover_if_quiet("a", minute, at(100));
        assert_eq!(faults.cause("a"), Some(Cause::Xid(79)));
        faults.recover_if_quiet("a", minute, at(110));
        assert_eq!(faults.cause("a"), None);
    }
}
