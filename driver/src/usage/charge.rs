//! Says what a claim pays for at one moment, and how much of that is wasted. It does no I/O.

use std::time::Duration;

use tranche_api::units::{Bytes, Capacity};

/// A claim that has been idle for so long wastes all that it holds.
const INACTIVE_AFTER: Duration = Duration::from_secs(10);

/// SMs count as the same part of the GPU's memory, so that the larger of the two can be taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Charge {
    pub charged: Bytes,
    /// `None` if its use of memory is not known.
    pub wasted: Option<Bytes>,
}

pub struct Tenancy {
    pub gpu_memory: Bytes,
    pub is_gpu_lost: bool,
    pub booked: Capacity,
    pub memory_limit: Bytes,
    pub sm_limit: u64,
    pub used_memory: Option<Bytes>,
    pub active_percent: Option<u32>,
    pub idle_for: Option<Duration>,
}

impl Tenancy {
    pub fn charge(&self) -> Charge {
        if self.is_gpu_lost {
            return Charge {
                charged: Bytes(0),
                wasted: Some(Bytes(0)),
            };
        }
        let percent_of =
            |percent: u64, whole: Bytes| Bytes(whole.0.saturating_mul(percent.min(100)) / 100);
        let booked_sms = percent_of(self.booked.sm_percent, self.gpu_memory);
        // Nothing tells how many SMs a client of MPS fills, so its activity counts with all that it may.
        let used_sms = self.active_percent.map_or(booked_sms, |active| {
            percent_of(active.into(), percent_of(self.sm_limit, self.gpu_memory))
        });
        let used = self
            .used_memory
            .map(|memory| memory.min(self.memory_limit).max(used_sms));
        let charged = self
            .booked
            .memory
            .max(booked_sms)
            .max(used.unwrap_or(used_sms));
        let wasted = match self.idle_for >= Some(INACTIVE_AFTER) {
            true => Some(charged),
            false => used.map(|used| charged - used),
        };
        Charge { charged, wasted }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It books 10Gi of 100Gi, and uses 9Gi.
    fn tenancy(sm_percent: u64) -> Tenancy {
        Tenancy {
            gpu_memory: Bytes::gib(100),
            is_gpu_lost: false,
            booked: Capacity {
                memory: Bytes::gib(10),
                sm_percent,
                shares: 1,
            },
            memory_limit: Bytes::gib(10),
            sm_limit: sm_percent,
            used_memory: Some(Bytes::gib(9)),
            active_percent: Some(100),
            idle_for: Some(Duration::ZERO),
        }
    }

    #[test]
    fn a_claim_pays_for_the_larger_of_its_memory_and_its_sms_and_for_its_bursts() {
        let unknown = |sm_percent| Tenancy {
            active_percent: None,
            idle_for: None,
            ..tenancy(sm_percent)
        };
        for (what, tenancy, charged, wasted) in [
            ("memory", tenancy(0), 10, Some(1)),
            ("all SMs", tenancy(100), 100, Some(0)),
            (
                "SMs for half the time",
                Tenancy {
                    active_percent: Some(50),
                    ..tenancy(80)
                },
                80,
                Some(40),
            ),
            (
                "an idle notebook",
                Tenancy {
                    idle_for: Some(INACTIVE_AFTER),
                    ..tenancy(0)
                },
                10,
                Some(10),
            ),
            ("unknown is not idle", unknown(50), 50, Some(0)),
            (
                "nor is it zero",
                Tenancy {
                    used_memory: None,
                    ..unknown(0)
                },
                10,
                None,
            ),
            (
                "a burst of memory",
                Tenancy {
                    memory_limit: Bytes::gib(40),
                    used_memory: Some(Bytes::gib(30)),
                    ..tenancy(0)
                },
                30,
                Some(0),
            ),
            (
                "a burst of SMs",
                Tenancy {
                    sm_limit: 60,
                    ..tenancy(20)
                },
                60,
                Some(0),
            ),
            (
                "a lost GPU",
                Tenancy {
                    is_gpu_lost: true,
                    ..tenancy(50)
                },
                0,
                Some(0),
            ),
        ] {
            assert_eq!(
                tenancy.charge(),
                Charge {
                    charged: Bytes::gib(charged),
                    wasted: wasted.map(Bytes::gib)
                },
                "{what}"
            );
        }
    }
}
