//! Divides one GPU's memory among its shares. This module does no I/O.

use std::time::Duration;

use tranche_api::units::Bytes;
use tranche_shim::format;

/// How far an allowance is above what a share holds, so that not every allocation has to ask.
const STEP: Bytes = Bytes::mib(128);
/// What stays free on the GPU for the kernels and stacks of the shares that burst.
const HEADROOM: Bytes = Bytes::mib(256);
/// NVML can show a process with so much more than it was charged.
const MEASURING_ERROR: Bytes = Bytes::mib(64);
/// What the driver of 0.2.0 has kept free for a share beyond an allowance below its request.
const KEPT_BY_0_2_0: Bytes = Bytes::mib(384);

#[derive(Clone, Debug, Default)]
pub struct Share {
    pub request: Bytes,
    pub limit: Bytes,
    /// What its shim keeps to at present.
    pub allowance: Bytes,
    /// False if it has no shim or is drawing, so that it just fails on a full card.
    pub can_wait: bool,
    pub has_question: bool,
    /// What its processes have got from allocating calls, with their contexts.
    pub allocated: Bytes,
    /// That and their code, by the shim's count, which is up to date.
    pub counted: Bytes,
    /// By NVML's latest sample, which also has what ended processes still hold.
    pub sampled: Bytes,
    /// What it would hold if each of its waiting processes got its way.
    pub wanted: Vec<Bytes>,
}

impl Share {
    /// A tenant can write the shim's count, so that counts only up to its limit.
    pub fn held(&self) -> Bytes {
        self.counted.min(self.limit).max(self.sampled)
    }

    pub fn excess(&self) -> Bytes {
        self.held() - self.request
    }

    /// Whether it holds what it could not have held without its limit.
    pub fn is_bursting(&self) -> bool {
        self.limit > self.request
            && (self.allocated > self.request
                || self.excess() > Bytes(format::margin(self.request.0)))
    }

    /// What it waits for within its request, having found the card full.
    pub fn awaited(&self) -> Option<Bytes> {
        let wanted = self.wanted.iter().copied();
        wanted
            .filter(|wanted| self.has_question && *wanted <= self.request)
            .max()
    }

    /// The driver of 0.2.0 lent booked memory too. Such a burst goes on until the owner asks.
    fn is_lent(&self) -> bool {
        self.allowance < self.request && !self.has_question
    }

    /// What has to be there for it without anybody being stopped.
    fn owed(&self) -> Bytes {
        if self.is_lent() {
            return self
                .request
                .min(self.allowance.max(self.held()) + KEPT_BY_0_2_0);
        }
        self.request
    }

    fn unlendable(&self) -> Bytes {
        self.request.max(self.held())
    }

    /// The most that its shim may count, if it gets `spare` too.
    fn most_with(&self, spare: Bytes) -> Bytes {
        let uncounted = self.sampled - self.counted;
        (self.unlendable() + spare - uncounted)
            .min(self.limit)
            .max(self.request)
    }
}

/// A process of the share at this position has to end, so that `missing` more is free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shortage {
    pub share: usize,
    pub missing: Bytes,
}

/// Finds the share that is in another's way. Of several, it is the one furthest above its request.
pub fn find_shortage(shares: &[Share], capacity: Bytes) -> Option<Shortage> {
    let find = |need: fn(&Share) -> Bytes, may_lose: fn(&Share) -> bool| {
        let missing = shares.iter().map(need).sum::<Bytes>() - capacity;
        let candidates = shares
            .iter()
            .enumerate()
            .filter(|(_, share)| may_lose(share));
        let (share, _) = candidates.max_by_key(|(_, share)| share.excess())?;
        (missing > Bytes(0)).then_some(Shortage { share, missing })
    };
    // A burst ends as soon as its memory is booked.
    let for_bookings = find(
        |share| {
            if share.is_bursting() {
                share.held()
            } else {
                share.owed()
            }
        },
        Share::is_bursting,
    );
    // A margin stays until a neighbour has found the card full, unless that one could not tell us.
    let for_waiting = find(
        |share| share.held().max(share.awaited().unwrap_or_default()),
        |share| share.excess() > Bytes(0),
    );
    let for_those_that_cannot_wait = find(
        |share| {
            if share.can_wait {
                share.held()
            } else {
                share.unlendable()
            }
        },
        |share| share.excess() > MEASURING_ERROR,
    );
    let is_exposed = |share: &Share| !share.can_wait && share.held() < share.request;
    for_bookings
        .or(for_waiting.filter(|_| shares.iter().any(|share| share.awaited().is_some())))
        .or(for_those_that_cannot_wait.filter(|_| shares.iter().any(is_exposed)))
}

#[derive(Debug, PartialEq)]
pub enum Remedy {
    Wait,
    KillChildren,
    KillRunning,
}

/// What is on its way out anyway costs no other process its life. If it stays, forked children
/// keep it, and if their end does not help either, a running process has to go after all.
pub fn remedy(ended_have_held_memory_for: Option<Duration>) -> Remedy {
    match ended_have_held_memory_for.map(|time| time.as_secs()) {
        Some(..2) => Remedy::Wait,
        Some(2..7) => Remedy::KillChildren,
        _ => Remedy::KillRunning,
    }
}

/// What the shares hold of each other's requests.
pub fn overdrawn(shares: &[Share], capacity: Bytes) -> Bytes {
    shares.iter().map(Share::unlendable).sum::<Bytes>() - capacity
}

fn spare(shares: &[Share], capacity: Bytes) -> Bytes {
    capacity - shares.iter().map(Share::unlendable).sum() - HEADROOM
}

/// The most that the share at this position could hold now.
pub fn available(shares: &[Share], index: usize, capacity: Bytes) -> Bytes {
    shares[index].most_with(spare(shares, capacity))
}

/// Gives each share its allowance. One that has not got what it wants is refused. With `may_lend`
/// false, no burst starts or grows.
pub fn allowances(shares: &[Share], capacity: Bytes, may_lend: bool) -> Vec<Bytes> {
    let is_overdrawn = overdrawn(shares, capacity) > Bytes(0);
    let mut spare = spare(shares, capacity);
    let allowance = |share: &Share| {
        if is_overdrawn && share.is_lent() {
            return share.allowance;
        }
        let most = share.most_with(spare);
        let totals = share.wanted.iter().copied().chain([share.counted]);
        let burst = totals
            .filter(|total| share.request < *total && *total <= most)
            .max();
        let Some(burst) = burst.filter(|_| may_lend && !is_overdrawn) else {
            return share.request;
        };
        let allowance = (burst + STEP).min(most);
        spare = spare - (allowance + (share.sampled - share.counted) - share.unlendable());
        allowance
    };
    shares.iter().map(allowance).collect()
}

#[cfg(test)]
mod model;

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: Bytes = Bytes::gib(14);

    /// All figures are in Gi.
    fn share(request: u64, limit: u64, allocated: u64, wanted: &[u64]) -> Share {
        Share {
            request: Bytes::gib(request),
            limit: Bytes::gib(limit),
            allowance: Bytes::gib(request),
            can_wait: true,
            has_question: !wanted.is_empty(),
            allocated: Bytes::gib(allocated),
            counted: Bytes::gib(allocated),
            sampled: Bytes::gib(allocated),
            wanted: wanted.iter().copied().map(Bytes::gib).collect(),
        }
    }

    fn with_code(mib: u64, share: Share) -> Share {
        Share {
            sampled: share.sampled + Bytes::mib(mib),
            ..share
        }
    }

    fn without_shim(share: Share) -> Share {
        Share {
            can_wait: false,
            ..share
        }
    }

    /// Gives the allowances in whole Gi, and the share that has to lose a process.
    fn outcome(shares: &[Share]) -> (Vec<u64>, Option<usize>) {
        let allowances = allowances(shares, CAPACITY, true);
        let shortage = find_shortage(shares, CAPACITY);
        (
            allowances.iter().map(|each| each.0 >> 30).collect(),
            shortage.map(|each| each.share),
        )
    }

    #[test]
    fn only_memory_that_nobody_has_booked_is_lent_and_a_booking_ends_the_burst() {
        for (shares, allowances, loser) in [
            (vec![share(2, 12, 0, &[10])], vec![10], None),
            (
                vec![share(2, 12, 0, &[10]), share(10, 10, 0, &[])],
                vec![2, 10],
                None,
            ),
            (
                vec![share(2, 12, 0, &[3]), share(10, 10, 0, &[])],
                vec![3, 10],
                None,
            ),
            (
                vec![share(2, 12, 9, &[]), share(2, 12, 0, &[6])],
                vec![9, 2],
                None,
            ),
            (
                vec![share(2, 12, 10, &[]), share(10, 10, 0, &[])],
                vec![2, 10],
                Some(0),
            ),
            (
                vec![
                    share(4, 12, 6, &[]),
                    share(1, 12, 5, &[]),
                    share(9, 9, 0, &[]),
                ],
                vec![4, 1, 9],
                Some(1),
            ),
            // Its earlier process has yet to free its memory.
            (
                vec![with_code(10_240, share(2, 12, 0, &[10]))],
                vec![2],
                None,
            ),
        ] {
            assert_eq!(outcome(&shares), (allowances, loser), "{shares:?}");
        }
    }

    #[test]
    fn a_margin_is_taken_back_only_for_a_neighbour_that_needs_it_whatever_the_limit() {
        for limit in [4, 12] {
            let over_by = |mib| with_code(mib, share(4, limit, 4, &[]));
            for (shares, loser) in [
                ([over_by(500), share(10, 10, 0, &[])], None),
                ([over_by(500), share(10, 10, 0, &[9])], None),
                ([over_by(500), share(10, 10, 0, &[10])], Some(0)),
                ([over_by(500), without_shim(share(10, 10, 0, &[]))], Some(0)),
                ([over_by(500), without_shim(share(9, 9, 0, &[]))], None),
                ([over_by(20), without_shim(share(10, 10, 0, &[]))], None),
                ([over_by(20), share(10, 10, 10, &[])], None),
            ] {
                assert_eq!(outcome(&shares).1, loser, "{shares:?}");
            }
        }
    }

    #[test]
    fn memory_of_an_ended_process_spares_the_running_ones_only_for_a_while() {
        let after = |seconds| remedy(Some(Duration::from_secs(seconds)));
        assert_eq!(
            [1, 2, 7].map(after),
            [Remedy::Wait, Remedy::KillChildren, Remedy::KillRunning]
        );
        assert_eq!(remedy(None), Remedy::KillRunning);
    }

    #[test]
    fn a_burst_from_before_an_upgrade_goes_on_until_the_owner_of_its_memory_asks() {
        let lent = |wanted| Share {
            allowance: Bytes::gib(1),
            ..share(10, 10, 0, wanted)
        };
        assert_eq!(
            outcome(&[share(2, 12, 10, &[]), lent(&[])]),
            (vec![2, 1], None)
        );
        assert_eq!(outcome(&[share(2, 12, 10, &[]), lent(&[2])]).1, Some(0));
        assert_eq!(
            outcome(&[share(2, 12, 2, &[]), lent(&[])]),
            (vec![2, 10], None)
        );
    }
}
