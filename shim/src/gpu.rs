//! Adds up a container's shares of each GPU, and checks every allocation against their limit.
//!
//! A container usually has one share of a GPU. If it has several, a process fills them in order.

use alloc::{format, vec::Vec};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::{
    activity,
    format::LARGEST_NEED,
    format::{self, CONTAINER_DIR, LIMIT_SUFFIX, MIB, SHARES_DIR},
    libc,
    share::{Question, Share},
};

/// NVIDIA's driver hands out memory in pages of this size.
pub const PAGE: u64 = 2 * MIB;
/// How often a process tries again after another one has asked for the same memory at the same
/// moment.
const MAX_ATTEMPTS: usize = 100;

/// A GPU's UUID as a number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Uuid(pub u128);

impl Uuid {
    pub fn parse(text: &str) -> Option<Self> {
        let mut digits = text.strip_prefix("GPU-")?.chars().filter(|c| *c != '-');
        digits
            .try_fold(0_u128, |value, digit| {
                Some(value << 4 | u128::from(digit.to_digit(16)?))
            })
            .map(Self)
    }
}

/// Something that a process is about to get from NVIDIA's driver.
#[derive(Clone, Copy)]
pub enum Charge {
    Bytes(u64),
    Context,
}

pub struct Gpu {
    pub uuid: Uuid,
    /// Never empty. Contexts are charged to the first.
    shares: Vec<Share>,
    context_count: u64,
    /// What the shares would have held with the latest charge that the driver may yet let in.
    pub shortfall: Option<u64>,
    /// What they would have held with the latest charge, if that did not fit.
    pub refused: Option<u64>,
    /// A launch does not say which GPU it is for, so activity is counted only if there is one.
    is_only: bool,
}

/// The GPUs of which this process has a share. This calls the loader.
///
/// A container has its shares in a fixed place. When the driver tests the shim there is no
/// container, and the shares are beside the library.
pub fn load() -> Vec<Gpu> {
    let list = |parent: &str| {
        let dir = format!("{parent}/{SHARES_DIR}");
        libc::list_dir(&dir).map(|names| (dir, names))
    };
    let (dir, mut names) = list(CONTAINER_DIR)
        .or_else(|| list(&libc::own_dir()?))
        .unwrap_or_default();
    names.sort_unstable();
    let stems = names
        .iter()
        .filter_map(|name| name.strip_suffix(LIMIT_SUFFIX));
    let mut gpus: Vec<Gpu> = Vec::new();
    for share in stems.filter_map(|stem| Share::open(&format!("{dir}/{stem}"))) {
        let Some(uuid) = Uuid::parse(&share.limit.gpu_uuid) else {
            continue;
        };
        match gpus.iter_mut().find(|gpu| gpu.uuid == uuid) {
            Some(gpu) => gpu.shares.push(share),
            None => gpus.push(Gpu {
                uuid,
                shares: [share].into(),
                context_count: 0,
                shortfall: None,
                refused: None,
                is_only: false,
            }),
        }
    }
    if let [only] = &mut gpus[..] {
        only.is_only = true;
    }
    gpus
}

impl Gpu {
    fn sum(&self, of: impl Fn(&Share) -> u64) -> u64 {
        self.shares.iter().map(of).fold(0, u64::saturating_add)
    }

    pub fn request(&self) -> u64 {
        self.sum(|share| share.limit.memory_bytes)
    }

    /// Several shares of one GPU have no burst.
    pub fn limit(&self) -> u64 {
        match &self.shares[..] {
            [only] => only.limit.burst_bytes.unwrap_or(only.limit.memory_bytes),
            _ => self.request(),
        }
    }

    fn allowance(&self) -> u64 {
        self.sum(Share::allowance).min(self.limit())
    }

    /// Asks the driver to let the shares hold `total`. The first share speaks for all.
    pub fn ask_for(&mut self, total: u64, patience_seconds: u32) -> Option<Question> {
        self.shares.first_mut()?.ask_for(total, patience_seconds)
    }

    pub fn give_up(&mut self, question: &Question, patience_seconds: u32) {
        if let Some(first) = self.shares.first_mut() {
            first.give_up(question, patience_seconds);
        }
    }

    /// What to report as free. A neighbour may have filled the card, but it would be stopped.
    pub fn reported_free(&self, used: u64, free_on_card: u64) -> u64 {
        let available = self.sum(Share::available).saturating_sub(used);
        let overdrawn = self.shares.first().map_or(0, Share::overdrawn);
        self.free(used)
            .min(available)
            .min(free_on_card.saturating_add(overdrawn))
    }

    /// What this process is charged.
    pub fn own_charge(&self) -> u64 {
        self.sum(Share::allocated)
            .saturating_add(self.own_overhead())
    }

    /// The part of that which is not for its allocations.
    pub fn own_overhead(&self) -> u64 {
        self.shares.first().map_or(0, Share::overhead)
    }

    pub fn set_own_overhead(&mut self, bytes: u64) {
        if let Some(first) = self.shares.first_mut() {
            first.set_overhead(bytes);
        }
    }

    pub fn used(&self) -> u64 {
        self.sum(Share::used)
    }

    fn context_bytes(&self) -> u64 {
        self.shares
            .first()
            .map_or(0, |share| share.limit.context_bytes)
    }

    /// What one process can allocate: the limit less its context. A program that takes a fraction
    /// of this fits.
    pub fn allocatable(&self) -> u64 {
        self.limit().saturating_sub(self.context_bytes()).max(PAGE)
    }

    /// The largest allocation that fits while the shares' processes hold `used`.
    fn free(&self, used: u64) -> u64 {
        let free = self.limit().saturating_sub(used).min(self.allocatable());
        free - free % PAGE
    }

    pub fn has_context(&self) -> bool {
        self.context_count > 0
    }

    /// Whether `bytes` more would fit. The system calls that tell which processes have ended are
    /// made only if the quick sum says no.
    pub fn has_room_for(&mut self, bytes: u64) -> bool {
        let allowance = self.allowance();
        if self.sum(Share::used_at_most).saturating_add(bytes) <= allowance {
            self.refused = None;
            return true;
        }
        self.may_hold(self.used().saturating_add(bytes))
    }

    /// Code may also take the margin, so that a share that is full can still load its kernels.
    pub fn may_hold_with_code(&mut self, total: u64) -> bool {
        total
            <= self
                .request()
                .saturating_add(format::margin(self.request()))
            || self.may_hold(total)
    }

    fn may_hold(&mut self, total: u64) -> bool {
        let fits = total <= self.allowance();
        self.refused = (!fits).then_some(total);
        // What ended processes have left behind may have gone since the driver last looked.
        let of_living = total.saturating_sub(self.sum(Share::left_behind));
        self.shortfall = (!fits && of_living <= self.limit()).then_some(total);
        fits
    }

    /// Adds the charge if it fits, and returns whether it did.
    ///
    /// No lock is shared between processes. Each adds its charge and then checks the sum, so of two
    /// that race for the same memory, at least one sees the other and takes its charge back.
    pub fn try_charge(&mut self, charge: Charge) -> bool {
        if !self.shares.iter_mut().all(Share::can_count_this_process) {
            return false;
        }
        let bytes = match charge {
            Charge::Bytes(0) => return true,
            Charge::Bytes(bytes) => bytes,
            // A context's size is not exact, so it is no reason to keep a share's only process from
            // starting.
            Charge::Context if self.used() == 0 && self.context_bytes() > self.limit() => {
                self.force_charge(charge);
                return true;
            }
            Charge::Context => self.context_bytes(),
        };
        for _ in 0..MAX_ATTEMPTS {
            if !self.has_room_for(bytes) {
                return false;
            }
            self.force_charge(charge);
            if self.has_room_for(0) {
                self.record_peak();
                return true;
            }
            self.refund(charge);
            libc::sched_yield();
        }
        false
    }

    /// Charges what the process already has, whether it fits or not.
    pub fn force_charge(&mut self, charge: Charge) {
        let Charge::Bytes(mut left) = charge else {
            return self.set_context_count(self.context_count + 1);
        };
        let Some((last, others)) = self.shares.split_last_mut() else {
            return;
        };
        for share in others {
            let part = left.min(
                share
                    .limit
                    .memory_bytes
                    .saturating_sub(share.used_at_most()),
            );
            share.set_allocated(share.allocated() + part);
            left -= part;
        }
        last.set_allocated(last.allocated().saturating_add(left));
    }

    pub fn refund(&mut self, charge: Charge) {
        let Charge::Bytes(mut left) = charge else {
            return self.set_context_count(self.context_count.saturating_sub(1));
        };
        for share in self.shares.iter_mut().rev() {
            let part = left.min(share.allocated());
            share.set_allocated(share.allocated() - part);
            left -= part;
        }
    }

    fn set_context_count(&mut self, count: u64) {
        self.context_count = count;
        if let Some(first) = self.shares.first_mut() {
            first.set_context_count(count);
            if self.is_only {
                first.start_counting_activity();
            }
        }
    }

    fn activity_totals(&self) -> Option<&'static activity::Totals> {
        self.shares.first()?.activity_totals()
    }

    /// The driver's samples would miss a short peak.
    fn record_peak(&self) {
        let held = self.own_charge();
        if let Some(totals) = self
            .activity_totals()
            .filter(|totals| totals.peak.load(Relaxed) < held)
        {
            totals.peak.store(held, Relaxed);
        }
    }

    /// A program that looks only once it holds much, as PyTorch does for an error's message, does
    /// not size itself by what it sees.
    pub fn record_reading_of_total(&self) {
        if let Some(totals) = self
            .activity_totals()
            .filter(|_| self.sum(Share::allocated) < self.limit() / 4)
        {
            totals.reads_total.store(1, Relaxed);
        }
    }

    /// Returns the number of the refusal, or `None` if the latest charge did fit.
    pub fn record_refusal(&mut self) -> Option<u64> {
        let total = self.refused.take()?;
        let totals = self.activity_totals()?;
        let earlier = totals
            .refused_held
            .load(SeqCst)
            .saturating_add(totals.refused_asked.load(SeqCst));
        if earlier == 0 || earlier > LARGEST_NEED || (earlier..=LARGEST_NEED).contains(&total) {
            let held = self.used();
            totals
                .refused_asked
                .store(total.saturating_sub(held), SeqCst);
            totals.refused_held.store(held, SeqCst);
        }
        Some(totals.refusals.fetch_add(1, SeqCst).wrapping_add(1))
    }

    /// For a forked child, which has none of its parent's GPU memory.
    pub fn forget_charges(&mut self) {
        activity::stop_counting();
        self.context_count = 0;
        self.shares.iter_mut().for_each(Share::forget_own_slot);
    }
}
