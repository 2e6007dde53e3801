//! Tells the shim what each process holds beyond its allocations: its contexts, modules and stacks.
//!
//! No allocating call shows these, but NVML's figure for the process includes them. The difference
//! is written to the process's slot, where it ends with the process.

use std::{collections::HashMap, time::Instant};

use tranche_api::units::Bytes;
use tranche_shim::format;

use super::share_files::{ShareFiles, Slot};
use crate::host::process::NamespacedPid;

/// A process as NVML shows it.
pub struct Sampled {
    pub host_pid: u32,
    pub used: Bytes,
    /// When NVML was asked, at the earliest.
    pub at: Instant,
}

/// One process's slots in its shares of one GPU, cut down to what shows whether it has allocated or
/// freed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Count {
    allocated: Bytes,
    changes: u64,
}

impl Count {
    fn of<'a>(slots: impl Iterator<Item = &'a Slot>) -> Self {
        slots.fold(Self::default(), |sum, slot| Self {
            allocated: sum.allocated + Bytes(slot.allocated),
            changes: sum
                .changes
                .wrapping_add(slot.changes)
                .wrapping_add(slot.generation),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct History {
    count: Count,
    /// When the slots were first read with this count.
    since: Instant,
}

impl History {
    fn next(last: Option<Self>, count: Count, now: Instant) -> Self {
        last.filter(|last| last.count == count)
            .unwrap_or(Self { count, since: now })
    }

    /// `None` unless the sample was taken between two equal readings. Also where NVML shows less
    /// than was allocated, as it does for managed memory that lies on the host.
    fn overhead(self, used: Bytes, sampled_at: Instant) -> Option<Bytes> {
        (sampled_at > self.since && used > self.count.allocated)
            .then(|| used - self.count.allocated)
    }
}

/// A running process's slot, and where it is stored.
struct StoredSlot<'a> {
    share: &'a ShareFiles,
    index: usize,
    slot: Slot,
}

impl StoredSlot<'_> {
    fn owner(&self) -> NamespacedPid {
        NamespacedPid {
            pid: self.slot.pid,
            namespace: self.slot.pid_namespace,
        }
    }

    fn write_overhead(&self, overhead: Bytes) {
        let measured = format::measurement(overhead.0, self.slot.generation);
        if measured != self.slot.measured
            && let Err(error) = self.share.set_measured(self.index, measured)
        {
            tracing::warn!("writing a process's overhead: {error}");
        }
    }
}

/// What one round of samples leaves for the next, by device and host PID.
#[derive(Default)]
pub struct Measurer {
    last: HashMap<(String, u32), History>,
    next: HashMap<(String, u32), History>,
}

impl Measurer {
    /// `shares` are all those on `device` that any of `processes` can have. Returns whether the
    /// shim counts any process in them.
    pub fn measure(
        &mut self,
        device: &str,
        shares: &[ShareFiles],
        processes: impl Iterator<Item = Sampled>,
    ) -> bool {
        let mut slots = Vec::new();
        for share in shares {
            for (index, slot) in share.live_slots().unwrap_or_default() {
                slots.push(StoredSlot { share, index, slot });
            }
        }
        if slots.is_empty() {
            return false;
        }
        for Sampled { host_pid, used, at } in processes {
            let owner = NamespacedPid::of(host_pid);
            let own_slots: Vec<_> = slots
                .iter()
                .filter(|stored| Some(stored.owner()) == owner)
                .collect();
            let count = Count::of(own_slots.iter().map(|stored| &stored.slot));
            let key = (device.to_owned(), host_pid);
            let history = History::next(self.last.get(&key).copied(), count, Instant::now());
            self.next.insert(key, history);

            let slot_with_context = own_slots.iter().find(|stored| stored.slot.contexts > 0);
            if let (Some(stored), Some(overhead)) = (slot_with_context, history.overhead(used, at))
            {
                stored.write_overhead(overhead);
            }
        }
        true
    }

    /// Forgets the processes that this round did not have.
    pub fn end_round(&mut self) {
        self.last = std::mem::take(&mut self.next);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// What is written after each reading of a process of which NVML shows 1500Mi. A reading is its
    /// MiB and its changes.
    fn overheads(readings: &[(u64, u64)]) -> Vec<Option<u64>> {
        let mut last = None;
        let mut now = Instant::now();
        let read = |&(mib, changes): &(u64, u64)| {
            let sampled_at = now + Duration::from_millis(900);
            now += Duration::from_secs(1);
            let count = Count {
                allocated: Bytes::mib(mib),
                changes,
            };
            let history = *last.insert(History::next(last, count, now));
            history
                .overhead(Bytes::mib(1500), sampled_at)
                .map(Bytes::floor_mib)
        };
        readings.iter().map(read).collect()
    }

    #[test]
    fn the_difference_counts_only_once_the_process_has_stood_still() {
        assert_eq!(
            overheads(&[(1000, 1); 4]),
            [None, Some(500), Some(500), Some(500)]
        );
    }

    #[test]
    fn memory_that_was_allocated_and_freed_between_two_readings_is_not_taken_for_overhead() {
        assert_eq!(overheads(&[(0, 0), (0, 2), (0, 4), (0, 6)]), [None; 4]);
    }

    #[test]
    fn managed_memory_that_nvml_does_not_show_leaves_the_charge_as_it_is() {
        assert_eq!(overheads(&[(2000, 1); 3]), [None; 3]);
    }
}
