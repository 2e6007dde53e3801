//! Tells the shim what each process holds beyond its allocations: its contexts, modules and stacks.
//!
//! No allocating call shows these, but NVML's figure for the process includes them. The difference
//! is written to the process's slot, where it ends with the process.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt};

use tranche_api::units::Bytes;
use tranche_shim::format;

use super::share_files::{ShareFiles, Slot};

/// NVML's sample is older than our look at the slots. After this many equal looks, it was surely
/// taken between two.
const EQUAL_LOOKS: u32 = 3;

/// A process as NVML shows it.
pub struct Sampled {
    pub host_pid: u32,
    pub used: Bytes,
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
    equal_looks: u32,
}

impl History {
    fn next(last: Option<Self>, count: Count) -> Self {
        let before = last
            .filter(|last| last.count == count)
            .map_or(0, |last| last.equal_looks);
        Self {
            count,
            equal_looks: before.saturating_add(1),
        }
    }

    /// `None` while the two figures may be from different moments. Also where NVML shows less than
    /// was allocated, as it does for managed memory that lies on the host.
    fn overhead(self, used: Bytes) -> Option<Bytes> {
        (self.equal_looks >= EQUAL_LOOKS && used > self.count.allocated)
            .then(|| used - self.count.allocated)
    }
}

/// The PID that a process knows itself by, and the inode of its PID namespace.
fn own_identity(host_pid: u32) -> Option<(u64, u64)> {
    let status = fs::read(format!("/proc/{host_pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let pid = status
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))?
        .split_whitespace()
        .last()?
        .parse()
        .ok()?;
    Some((
        pid,
        fs::metadata(format!("/proc/{host_pid}/ns/pid")).ok()?.ino(),
    ))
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
            slots.extend(
                share
                    .live_slots()
                    .unwrap_or_default()
                    .into_iter()
                    .map(|(index, slot)| (share, index, slot)),
            );
        }
        if slots.is_empty() {
            return false;
        }
        for Sampled { host_pid, used } in processes {
            let identity = own_identity(host_pid);
            let own = || {
                slots
                    .iter()
                    .filter(|(.., slot)| identity == Some((slot.pid, slot.pid_namespace)))
            };
            let key = (device.to_owned(), host_pid);
            let history = History::next(
                self.last.get(&key).copied(),
                Count::of(own().map(|(.., slot)| slot)),
            );
            self.next.insert(key, history);
            if let Some(overhead) = history.overhead(used)
                && let Some((share, index, slot)) = own().find(|(.., slot)| slot.contexts > 0)
                && let measured = format::measurement(overhead.0, slot.generation)
                && measured != slot.measured
                && let Err(error) = share.set_measured(*index, measured)
            {
                tracing::warn!(host_pid, "writing to {}: {error}", share.usage.display());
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
    use super::*;

    /// What is written after each look at a process of which NVML shows 1500Mi. A look is its MiB
    /// and its changes.
    fn overheads(looks: &[(u64, u64)]) -> Vec<Option<u64>> {
        let mut last = None;
        let look = |&(mib, changes): &(u64, u64)| {
            let history = *last.insert(History::next(
                last,
                Count {
                    allocated: Bytes::mib(mib),
                    changes,
                },
            ));
            history.overhead(Bytes::mib(1500)).map(Bytes::floor_mib)
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn the_difference_counts_only_once_the_process_has_stood_still() {
        assert_eq!(
            overheads(&[(1000, 1); 4]),
            [None, None, Some(500), Some(500)]
        );
    }

    #[test]
    fn memory_that_was_allocated_and_freed_between_two_looks_is_not_taken_for_overhead() {
        assert_eq!(overheads(&[(0, 2), (0, 2), (0, 4), (0, 6)]), [None; 4]);
    }

    #[test]
    fn managed_memory_that_nvml_does_not_show_leaves_the_charge_as_it_is() {
        assert_eq!(overheads(&[(2000, 1); 3]), [None; 3]);
    }
}
