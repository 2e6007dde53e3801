//! Reads a share's limit, adds up what all its processes use, and records this process's own use in
//! a slot of the usage file.
//!
//! A process writes only its own slot, and the share's use is the sum of the slots. A slot counts
//! while its process holds a file lock on it. The kernel drops that lock however the process ends,
//! so there is nothing to clean up.

use alloc::{boxed::Box, format, string::String};
use core::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

use crate::{
    activity,
    format::{
        self, ACTIVITY_SUFFIX, LIMIT_SUFFIX, Limit, SLOTS, USAGE_SUFFIX, liveness_byte,
        ownership_byte,
    },
    libc::{self, File},
};

type Slot = format::Slot<AtomicU64>;
type Usage = format::Usage<AtomicU64>;
type Activity = format::Activity<AtomicU64>;

pub struct Share {
    pub limit: Limit,
    usage_path: String,
    /// `None` if the file cannot be mapped. The limit then holds for each process by itself.
    usage: Option<&'static Usage>,
    activity: Option<&'static Activity>,
    /// Taken when the process first uses the share.
    own: Option<OwnSlot>,
    /// The latest question that no driver has answered, and for how many seconds it has waited.
    unanswered: Option<(u64, u32)>,
}

#[derive(Clone, Copy)]
struct OwnSlot {
    slot: &'static Slot,
    /// False if the usage file had no slot to give, so that only this process knows of this one.
    in_file: bool,
}

/// A question to the driver. It is withdrawn when it is dropped.
pub struct Question {
    usage: &'static Usage,
    slot: &'static Slot,
    bytes: u64,
    number: u64,
}

impl Question {
    pub fn is_answered(&self) -> bool {
        self.usage.answered.load(SeqCst) >= self.number
    }

    /// False if another thread has asked for something else since.
    pub fn still_stands(&self) -> bool {
        self.slot.wanted.load(SeqCst) == self.bytes
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        let _ = self
            .slot
            .wanted
            .compare_exchange(self.bytes, 0, SeqCst, SeqCst);
    }
}

fn overhead(slot: &Slot) -> u64 {
    format::overhead(
        slot.contexts.load(SeqCst),
        slot.generation.load(SeqCst),
        slot.measured.load(SeqCst),
    )
}

fn charge(slot: &Slot) -> u64 {
    slot.allocated.load(SeqCst).saturating_add(overhead(slot))
}

fn set_contexts(slot: &Slot, bytes: u64) {
    slot.contexts.store(bytes, SeqCst);
    slot.generation.fetch_add(1, SeqCst);
}

fn empty(slot: &Slot) {
    slot.allocated.store(0, SeqCst);
    slot.wanted.store(0, SeqCst);
    set_contexts(slot, 0);
}

/// Maps a file for as long as the process lives.
///
/// # Safety
/// Any bytes are a valid `T`, and others may change them at any time.
unsafe fn map<T>(path: &str) -> Option<&'static T> {
    let address = File::open_to_write(path)?.map(size_of::<T>())?;
    // SAFETY: the mapping has the size of `T`, and is never unmapped.
    Some(unsafe { address.cast::<T>().as_ref() })
}

impl Share {
    /// `stem` is the path of the share's files, without their suffixes.
    pub fn open(stem: &str) -> Option<Self> {
        let limit =
            Limit::decode(&File::open_to_read(&format!("{stem}{LIMIT_SUFFIX}"))?.read_text()?)?;
        let usage_path = format!("{stem}{USAGE_SUFFIX}");
        // SAFETY: both types consist of atomics.
        let (usage, activity) =
            unsafe { (map(&usage_path), map(&format!("{stem}{ACTIVITY_SUFFIX}"))) };
        Some(Self {
            limit,
            usage_path,
            usage,
            activity,
            own: None,
            unanswered: None,
        })
    }

    fn slots(&self) -> impl Iterator<Item = &'static Slot> + use<> {
        self.usage.into_iter().flat_map(|usage| {
            usage
                .slots
                .iter()
                .take(usage.slots_taken.load(SeqCst) as usize)
        })
    }

    /// See [`format::Usage::left_behind`].
    pub fn left_behind(&self) -> u64 {
        // Only a driver would correct a figure that is damaged.
        let usage = self.usage.filter(|_| self.limit.has_driver);
        usage.map_or(0, |usage| usage.left_behind.load(SeqCst))
    }

    /// See [`format::Usage::overdrawn`].
    pub fn overdrawn(&self) -> u64 {
        self.usage.map_or(0, |usage| usage.overdrawn.load(Relaxed))
    }

    fn charge_outside_slots(&self) -> u64 {
        let private = self.own.filter(|own| !own.in_file);
        private
            .map_or(0, |own| charge(own.slot))
            .saturating_add(self.left_behind())
    }

    /// The share's use, without any system call. It may still include processes that have ended.
    pub fn used_at_most(&self) -> u64 {
        self.slots()
            .map(charge)
            .fold(self.charge_outside_slots(), u64::saturating_add)
    }

    /// The share's exact use. It leaves out the processes that have ended, and empties their slots.
    pub fn used(&self) -> u64 {
        let Some(file) = File::open_to_write(&self.usage_path) else {
            return self.used_at_most();
        };
        let mut sum = self.charge_outside_slots();
        for (index, slot) in self
            .slots()
            .enumerate()
            .filter(|(_, slot)| charge(slot) > 0)
        {
            let is_own = self.own.is_some_and(|own| core::ptr::eq(own.slot, slot));
            if is_own || file.is_locked(liveness_byte(index)) {
                sum = sum.saturating_add(charge(slot));
            } else if file.try_lock(ownership_byte(index)) {
                empty(slot);
            }
        }
        sum
    }

    fn take_slot(&self) -> Option<&'static Slot> {
        let usage = self.usage?;
        let file = File::open_to_write(&self.usage_path)?;
        let index = (0..SLOTS).find(|index| file.try_lock(ownership_byte(*index)))?;
        let slot = usage.slots.get(index)?;
        empty(slot);
        slot.pid.store(libc::getpid() as u64, SeqCst);
        slot.pid_namespace
            .store(libc::pid_namespace().unwrap_or(0), SeqCst);
        usage.slots_taken.fetch_max(index as u64 + 1, SeqCst);

        let second = File::open_to_write(&self.usage_path)?;
        if second.try_lock(liveness_byte(index)) {
            second.keep_locks();
        }
        if file.is_locked(liveness_byte(index)) {
            return file.keep_locks().map(|()| slot);
        }
        // On overlayfs a mapping keeps no lock, so there the descriptor has to stay open.
        let is_live = file.try_lock(liveness_byte(index));
        core::mem::forget(file);
        is_live.then_some(slot)
    }

    /// False while other processes have all the slots. This one would then have the whole limit to
    /// itself.
    pub fn can_count_this_process(&mut self) -> bool {
        let may_be_full = |usage: &Usage| usage.slots_taken.load(SeqCst) == SLOTS as u64;
        if self.own.is_none() && self.usage.is_some_and(may_be_full) {
            self.own = self.take_slot().map(|slot| OwnSlot {
                slot,
                in_file: true,
            });
            return self.own.is_some();
        }
        true
    }

    fn own_slot(&mut self) -> &'static Slot {
        let own = self.own.unwrap_or_else(|| match self.take_slot() {
            Some(slot) => OwnSlot {
                slot,
                in_file: true,
            },
            None => OwnSlot {
                slot: Box::leak(Box::default()),
                in_file: false,
            },
        });
        self.own.insert(own).slot
    }

    /// What this process has allocated from this share.
    pub fn allocated(&self) -> u64 {
        self.own.map_or(0, |own| own.slot.allocated.load(Relaxed))
    }

    pub fn overhead(&self) -> u64 {
        self.own.map_or(0, |own| overhead(own.slot))
    }

    /// It stands until the driver measures the process.
    pub fn set_overhead(&mut self, bytes: u64) {
        let slot = self.own_slot();
        let measured = format::measurement(bytes, slot.generation.load(SeqCst));
        slot.measured.store(measured, SeqCst);
    }

    pub fn set_allocated(&mut self, bytes: u64) {
        let slot = self.own_slot();
        slot.changes
            .store(slot.changes.load(Relaxed).wrapping_add(1), Relaxed);
        slot.allocated.store(bytes, SeqCst);
    }

    pub fn set_context_count(&mut self, count: u64) {
        let bytes = self.limit.context_bytes.saturating_mul(count);
        set_contexts(self.own_slot(), bytes);
    }

    pub fn activity_totals(&self) -> Option<&'static activity::Totals> {
        Some(&self.activity?.totals)
    }

    /// From now on, this process's work counts as that of this share.
    pub fn start_counting_activity(&mut self) {
        let own = self.own_slot();
        let index = self.slots().position(|slot| core::ptr::eq(slot, own));
        if let Some((file, index)) = self.activity.zip(index) {
            activity::start_counting(&file.totals, &file.slots[index], libc::getpid() as u64);
        }
    }

    /// See [`format::Usage::allowance`].
    pub fn allowance(&self) -> u64 {
        let stored = self.usage.map_or(0, |usage| usage.allowance.load(SeqCst));
        stored.max(self.limit.memory_bytes)
    }

    /// See [`format::Usage::available`].
    pub fn available(&self) -> u64 {
        match self.usage.map_or(0, |usage| usage.available.load(Relaxed)) {
            0 => u64::MAX,
            available => available,
        }
    }

    /// Returns `None` if no driver would see the question, or if this process has already waited
    /// that long for a driver that has not come back since.
    pub fn ask_for(&mut self, bytes: u64, patience_seconds: u32) -> Option<Question> {
        let slot = self.own_slot();
        let usage = self
            .usage
            .filter(|_| self.limit.has_driver && self.own.is_some_and(|own| own.in_file))?;
        let is_in_vain =
            |(number, waited)| waited >= patience_seconds && usage.answered.load(SeqCst) < number;
        if self.unanswered.is_some_and(is_in_vain) {
            return None;
        }
        if bytes > 0 {
            slot.wanted.store(bytes, SeqCst);
        }
        Some(Question {
            usage,
            slot,
            bytes,
            number: usage.asked.fetch_add(1, SeqCst).wrapping_add(1),
        })
    }

    pub fn give_up(&mut self, question: &Question, patience_seconds: u32) {
        self.unanswered = Some((question.number, patience_seconds));
    }

    /// For a forked child. The slot stays its parent's.
    pub fn forget_own_slot(&mut self) {
        self.own = None;
    }
}
