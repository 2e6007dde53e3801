//! Runs the decisions against a model of one card, whose tenants start, allocate, load kernels, end
//! and start again at random, while the driver is paused at times and NVML's samples are stale.

use fastrand::Rng;

use super::*;

const CAPACITY: Bytes = Bytes::gib(14);

#[derive(Debug, Default)]
struct GpuProduct {
    shares: Vec<Share>,
    /// For each share, the memory that the shim cannot refuse.
    kernels: Vec<Bytes>,
}

#[derive(Debug, Default)]
struct Counts {
    bursts: u32,
    kills: u32,
    while_paused: u32,
    waits: u32,
}

impl GpuProduct {
    fn really_held(&self, index: usize) -> Bytes {
        self.shares[index].allocated + self.kernels[index]
    }

    fn free(&self) -> Bytes {
        CAPACITY
            - (0..self.shares.len())
                .map(|index| self.really_held(index))
                .sum()
    }

    fn sample(&mut self) {
        for index in 0..self.shares.len() {
            let held = self.really_held(index);
            self.shares[index].sampled = held;
            self.shares[index].counted = held;
        }
    }

    fn end_process(&mut self, index: usize) {
        self.shares[index].allocated = Bytes(0);
        self.shares[index].counted = Bytes(0);
        self.kernels[index] = Bytes(0);
    }

    /// Allocates as the shim does, and returns whether that has worked.
    fn allocate(&mut self, index: usize, size: Bytes) -> bool {
        let fits = size <= self.free();
        let share = &mut self.shares[index];
        let is_allowed = share.counted + size <= share.allowance;
        if fits && is_allowed {
            share.allocated = share.allocated + size;
            share.counted = share.counted + size;
        }
        fits && is_allowed
    }

    fn set_allowances(&mut self) {
        let allowances = allowances(&self.shares, CAPACITY, true);
        for (share, allowance) in self.shares.iter_mut().zip(allowances) {
            assert!(share.request <= allowance && allowance <= share.limit);
            share.allowance = allowance;
        }
    }

    /// The driver answers once nobody is in the way. Each victim tries to get its memory again.
    fn ask(&mut self, index: usize, wanted: Option<Bytes>, counts: &mut Counts) {
        self.shares[index].wanted = wanted.into_iter().collect();
        self.shares[index].has_question = true;
        for _ in 0..=self.shares.len() {
            self.sample();
            self.set_allowances();
            let Some(Shortage { share, .. }) = find_shortage(&self.shares, CAPACITY) else {
                self.shares[index].wanted.clear();
                self.shares[index].has_question = false;
                return;
            };
            let Share {
                request, allocated, ..
            } = self.shares[share];
            assert!(
                self.really_held(share) > request,
                "killed within its request: {self:?}"
            );
            counts.kills += 1;
            self.end_process(share);
            self.allocate(share, allocated);
        }
        panic!("the shortage does not end: {self:?}");
    }

    fn prepare(&mut self, rng: &mut Rng, counts: &mut Counts) {
        let unbooked = CAPACITY - self.shares.iter().map(|share| share.request).sum();
        let request = Bytes::gib(rng.u64(1..=6)).min(unbooked);
        if request > Bytes(0) {
            self.shares.push(Share {
                request,
                limit: if rng.bool() { CAPACITY } else { request },
                allowance: request,
                can_wait: true,
                ..Share::default()
            });
            self.kernels.push(Bytes(0));
            self.ask(self.shares.len() - 1, None, counts);
        }
    }

    fn try_to_allocate(&mut self, index: usize, size: Bytes, is_paused: bool, counts: &mut Counts) {
        let total = self.really_held(index) + size;
        let Share { request, limit, .. } = self.shares[index];
        if total > request {
            if !is_paused && total <= limit {
                self.ask(index, Some(total), counts);
            }
            counts.bursts += u32::from(self.allocate(index, size));
        } else if self.allocate(index, size) {
            counts.while_paused += u32::from(is_paused);
        } else {
            // It waits for the driver, and only a neighbour's kernels may be the reason.
            assert!(self.kernels.iter().any(|size| *size > Bytes(0)), "{self:?}");
            counts.waits += 1;
            self.ask(index, Some(total), counts);
            assert!(
                self.allocate(index, size),
                "refused within its request: {self:?}"
            );
        }
    }
}

#[test]
fn no_allocation_within_a_request_is_refused() {
    let mut counts = Counts::default();
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let mut card = GpuProduct::default();
        let loads_kernels = rng.bool();
        let mut is_paused = false;
        card.prepare(&mut rng, &mut counts);
        for _ in 0..200 {
            let index = rng.usize(..card.shares.len());
            let rest = card.shares[index].request - card.really_held(index);
            match rng.u8(..20) {
                0 => is_paused = !is_paused,
                1 | 2 if !is_paused => card.prepare(&mut rng, &mut counts),
                3 if card.shares.len() > 1 && !is_paused => {
                    card.shares.remove(index);
                    card.kernels.remove(index);
                }
                4 => card.end_process(index),
                5 | 6 if !is_paused => card.set_allowances(),
                7 if !is_paused => card.sample(),
                8..11 if loads_kernels => {
                    let margin = Bytes(format::margin(card.shares[index].request.0));
                    card.kernels[index] = margin.min(card.kernels[index] + card.free());
                }
                11..15 => card.try_to_allocate(index, rest, is_paused, &mut counts),
                _ => {
                    card.try_to_allocate(index, Bytes::mib(rng.u64(..6000)), is_paused, &mut counts)
                }
            }
        }
    }
    let Counts {
        bursts,
        kills,
        while_paused,
        waits,
    } = counts;
    assert!(
        [bursts, kills, while_paused, waits]
            .iter()
            .all(|count| *count > 100),
        "{counts:?}"
    );
}
