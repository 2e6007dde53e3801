//! Decides which faults take a GPU out of service, and when it comes back. An XID is an error code
//! of NVIDIA's driver. This module does no I/O, and is told the time.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use tranche_api::service::LOST;

use crate::{
    config::{Health, Scalar},
    host::gpu::{PhysicalGpu, RecoveryAction},
};

/// These XIDs leave the GPU in service. 94 is a contained memory error, which ends only the program
/// that hit it. 63 and 92 report errors that were handled. The others are faults of a program.
const APPLICATION_XIDS: [u64; 8] = [13, 31, 43, 45, 63, 68, 92, 94];

/// The GPU has fallen off the bus.
const FALLEN_OFF_XID: u64 = 79;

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
    /// It had no spare memory row left for a bad one.
    RemapFailed,
    NeedsReboot,
}

impl Cause {
    /// Finds the fault that a GPU's own state shows, with no XID needed.
    pub fn of(gpu: &PhysicalGpu) -> Option<Self> {
        match gpu.recovery_action {
            _ if gpu.remap_failed => Some(Self::RemapFailed),
            RecoveryAction::Reset => Some(Self::NeedsReset),
            RecoveryAction::Reboot => Some(Self::NeedsReboot),
            RecoveryAction::None | RecoveryAction::RecoverLinks => None,
        }
    }
}

/// This text is the value of the device's taint.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xid(xid) => write!(f, "xid-{xid}"),
            Self::Lost => f.write_str(LOST),
            Self::NeedsReset => f.write_str("needs-reset"),
            Self::RemapFailed => f.write_str("remap-failed"),
            Self::NeedsReboot => f.write_str("needs-reboot"),
        }
    }
}

/// Says what to do about a device whose taint has the value `fault`. `target` is `NODE/DEVICE`.
pub fn remedy(fault: &str, target: &str) -> String {
    let is = |cause: Cause| fault == cause.to_string();
    if is(Cause::NeedsReset) {
        format!("run kubectl tranche drain {target}, reset it with nvidia-smi -r, and uncordon it")
    } else if is(Cause::RemapFailed) {
        format!("its memory is failing, so run kubectl tranche drain {target} and have it replaced")
    } else if is(Cause::NeedsReboot) {
        "drain the node and reboot it".into()
    } else if is(Cause::Lost) || is(Cause::Xid(FALLEN_OFF_XID)) {
        "it does not come back by itself, so drain the node and reboot it, and have the card and its power supply checked if it is lost again".into()
    } else {
        "it returns by itself when it has recovered".into()
    }
}

/// The first XID of each GPU that is out of service, by UUID.
pub type XidsByUuid = BTreeMap<String, u64>;

struct Fault {
    first_xid: Option<u64>,
    latest: Cause,
    last_seen: Instant,
}

impl Fault {
    /// The first XID tells an operator the most. Only the news that the GPU is lost or has to be
    /// replaced goes before it, and a GPU that answers again is no longer called lost.
    fn cause(&self) -> Cause {
        match (self.first_xid, self.latest) {
            (Some(FALLEN_OFF_XID), Cause::Lost | Cause::Xid(_)) => Cause::Xid(FALLEN_OFF_XID),
            (None | Some(FALLEN_OFF_XID), latest) => latest,
            (_, latest @ (Cause::Lost | Cause::RemapFailed | Cause::Xid(FALLEN_OFF_XID))) => latest,
            (Some(xid), _) => Cause::Xid(xid),
        }
    }
}

/// The GPUs that are out of service.
#[derive(Default)]
pub struct Faults {
    by_uuid: BTreeMap<String, Fault>,
}

impl Faults {
    pub fn record(&mut self, uuid: &str, cause: Cause, now: Instant) {
        let earlier_xid = self.by_uuid.get(uuid).and_then(|fault| fault.first_xid);
        let first_xid = match cause {
            Cause::Xid(xid) => earlier_xid.or(Some(xid)),
            _ => earlier_xid,
        };
        self.by_uuid.insert(
            uuid.into(),
            Fault {
                first_xid,
                latest: cause,
                last_seen: now,
            },
        );
    }

    /// Puts a GPU that answers back in service, if it has had no fault for `quiet_period`.
    pub fn recover_if_quiet(&mut self, uuid: &str, quiet_period: Duration, now: Instant) {
        let fault = self.by_uuid.get(uuid);
        if fault.is_some_and(|fault| now - fault.last_seen >= quiet_period) {
            self.by_uuid.remove(uuid);
        }
    }

    pub fn cause(&self, uuid: &str) -> Option<Cause> {
        self.by_uuid.get(uuid).map(Fault::cause)
    }

    pub fn xids(&self) -> XidsByUuid {
        let faults = self.by_uuid.iter();
        faults
            .filter_map(|(uuid, fault)| Some((uuid.clone(), fault.first_xid?)))
            .collect()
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

    #[test]
    fn the_first_xid_is_shown_unless_something_graver_follows() {
        use Cause::{Lost, NeedsReset, RemapFailed, Xid};
        for (causes, expected) in [
            (&[Xid(48), Xid(154), NeedsReset][..], "xid-48"),
            (&[Xid(48), Lost], "lost"),
            (&[Xid(48), RemapFailed], "remap-failed"),
            (&[Xid(79), Xid(154), Lost], "xid-79"),
            (&[Xid(79), Lost, NeedsReset], "needs-reset"),
            (&[Lost, RemapFailed], "remap-failed"),
        ] {
            let mut faults = Faults::default();
            for cause in causes {
                faults.record("a", *cause, Instant::now());
            }
            assert_eq!(
                faults.cause("a").unwrap().to_string(),
                expected,
                "{causes:?}"
            );
        }
    }
}
