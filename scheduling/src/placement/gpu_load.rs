//! This file says what a new tenant costs on one GPU, by those that are there. The unit is one
//! more neighbour.

use crate::model::{CapacityName, ConsumedCapacity, Gpu};

/// For all the SMs of the GPU, if others have booked them. What they may burst to counts half.
const BOOKED_SMS: f32 = 4.0;
/// For all the memory of the GPU, if others may burst into it.
const OTHERS_BURSTS: f32 = 4.0;
/// For a tenant that could borrow nothing of what its own limit allows.
const NOTHING_TO_BORROW: f32 = 4.0;
/// For putting a share that books SMs beside one that books none.
const MIXED_TENANTS: f32 = 8.0;
/// For all the memory of the GPU, if others have booked it. It only breaks ties.
const BOOKED_MEMORY: f32 = 0.5;

pub fn load(gpu: &Gpu, new: ConsumedCapacity) -> f32 {
    let others = gpu.expected;
    let mut load = 0.0;
    if others != ConsumedCapacity::default() {
        let sm_percent = others.amounts[CapacityName::SmPercent].as_f64() as f32
            + others.burst_sm_percent as f32 / 2.0;
        load += others.amounts[CapacityName::Shares].as_f64() as f32
            + BOOKED_SMS * sm_percent / 100.0
            + BOOKED_MEMORY * gpu.model.fraction(others.amounts, CapacityName::Memory);
    }
    if others.burst_mib > 0 {
        load += OTHERS_BURSTS * others.burst_mib as f32
            / gpu.model.total.memory().floor_mib().max(1) as f32;
    }
    if new.burst_mib > 0 {
        let unbooked_mib = gpu.free(others + new).memory().floor_mib() as f32;
        let to_borrow = (unbooked_mib - others.burst_mib as f32) / new.burst_mib as f32;
        load += NOTHING_TO_BORROW * (1.0 - to_borrow.clamp(0.0, 1.0));
    }
    if mixes_tenants(gpu, new) {
        load += MIXED_TENANTS;
    }
    load
}

/// Whether a share that books SMs would be beside one that has no cap.
pub fn mixes_tenants(gpu: &Gpu, new: ConsumedCapacity) -> bool {
    let books_sms =
        |used: ConsumedCapacity| used.amounts[CapacityName::SmPercent] != Default::default();
    (new.without_sms > 0 && books_sms(gpu.expected))
        || (books_sms(new) && gpu.expected.without_sms > 0)
}
