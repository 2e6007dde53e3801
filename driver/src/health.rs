//! Which XIDs take a GPU out of service, and when it comes back. No I/O, and no clock of its own.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::config::{Health, Text};

/// Faults of a program, and notices. 94 is a contained memory error, which ends only the program
/// that hit it, and 63 and 92 report errors that were handled.
const APPLICATION_XIDS: [u64; 8] = [13, 31, 43, 45, 63, 68, 92, 94];

pub fn is_fault(xid: u64, config: &Health) -> bool {
    config.fault_xids.contains(&Text(xid))
        || !(APPLICATION_XIDS.contains(&xid) || config.application_xids.contains(&Text(xid)))
}

/// By GPU UUID: the first fault, and when the GPU last looked bad.
#[derive(Default)]
pub struct Faults(BTreeMap<String, (String, Instant)>);

impl Faults {
    /// An XID says more than `lost`, so it replaces it.
    pub fn raise(&mut self, gpu: &str, fault: String, now: Instant) {
        let entry = self
            .0
            .entry(gpu.into())
            .or_insert_with(|| (fault.clone(), now));
        *entry = (
            if entry.0.starts_with("xid") {
                entry.0.clone()
            } else {
                fault
            },
            now,
        );
    }

    /// A faulty GPU answered. It recovers once it has done so, with no new fault, for `quiet`.
    pub fn answered(&mut self, gpu: &str, now: Instant, quiet: Duration) {
        self.0
            .retain(|uuid, (_, last)| uuid != gpu || now - *last < quiet);
    }

    pub fn of(&self, gpu: &str) -> Option<String> {
        self.0.get(gpu).map(|(fault, _)| fault.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_can_be_overridden_both_ways() {
        assert_eq!(
            [31, 94, 79, 48, 109].map(|xid| is_fault(xid, &Health::default())),
            [false, false, true, true, true]
        );
        let config = Health {
            application_xids: vec![Text(109)],
            fault_xids: vec![Text(31)],
            ..Health::default()
        };
        assert_eq!([31, 109].map(|xid| is_fault(xid, &config)), [true, false]);
    }

    #[test]
    fn a_gpu_recovers_only_after_a_quiet_time() {
        let (mut faults, start, second) =
            (Faults::default(), Instant::now(), Duration::from_secs(1));
        faults.raise("a", "xid-79".into(), start);
        faults.raise("a", "lost".into(), start + 50 * second);
        faults.answered("a", start + 100 * second, 60 * second);
        assert_eq!(faults.of("a").as_deref(), Some("xid-79"));
        faults.answered("a", start + 110 * second, 60 * second);
        assert_eq!(faults.of("a"), None);
    }
}
