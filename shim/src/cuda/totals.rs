//! Reports the share as the card's total and free memory.

use super::{
    api::Device,
    code,
    current::Current,
    pools,
    process::{PROCESS, gpu_of},
};
use crate::wrap::{Pointer, SUCCESS, Status};

fn lower<Size: Copy + Ord + TryFrom<u64>>(figure: Pointer<Size>, ceiling: u64) {
    if let Ok(ceiling) = Size::try_from(ceiling) {
        figure.update(|real| real.min(ceiling));
    }
}

pub fn free_and_total<Size: Copy + Ord + TryFrom<u64> + Into<u64>>(
    free: Pointer<Size>,
    total: Pointer<Size>,
    status: Status,
) -> Status {
    if status == SUCCESS
        && let Some(current) = Current::get()
    {
        pools::recount_all();
        code::measure_if_outdated(current.gpu);
        PROCESS.with(|process| {
            current.count_if_unseen(process);
            let gpu = process.gpu(current.gpu);
            gpu.record_reading_of_total();
            free.update(|real| {
                gpu.reported_free(gpu.used(), real.into())
                    .try_into()
                    .unwrap_or(real)
            });
            lower(total, gpu.allocatable());
        });
    }
    status
}

pub fn total<Size: Copy + Ord + TryFrom<u64>>(
    total: Pointer<Size>,
    device: Device,
    status: Status,
) -> Status {
    if status == SUCCESS
        && let Some(gpu) = gpu_of(device)
    {
        lower(
            total,
            PROCESS.with(|process| process.gpu(gpu).allocatable()),
        );
    }
    status
}
