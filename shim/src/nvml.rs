//! The functions that the shim exports as `libnvidia-ml.so.1`. They make `nvidia-smi` and
//! monitoring libraries see the share as the card's memory.
//!
//! As on a whole card, NVML's total is a little more than CUDA's. It is the whole share, and the
//! memory for a context shows as reserved until a process uses it.

use alloc::vec::Vec;
use core::ffi::CStr;

use crate::{
    format::REAL_NVML,
    gpu::{self, Gpu, Uuid},
    mutex::{Mutex, survive_fork},
    wrap::{Pointer, SUCCESS, Status, real_functions, wrappers},
};

const LIBRARY: &CStr = REAL_NVML;
/// `NVML_ERROR_FUNCTION_NOT_FOUND`.
const MISSING_FUNCTION: Status = 13;
const UUID_BUFFER_SIZE: usize = 96;

type Device = usize;

/// `nvmlMemory_t`. Its `used` includes what is reserved.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemoryV1 {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlMemory_v2_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

static GPUS: Mutex<Option<Vec<Gpu>>> = Mutex::new(None);
survive_fork!(GPUS, |_: &mut _| ());

real_functions! {
    fn nvmlDeviceGetUUID(device: Device, uuid: &mut [u8; UUID_BUFFER_SIZE], size: u32);
}

wrappers! {
    |real| then core::convert::identity;
    fn nvmlDeviceGetMemoryInfo(device: Device, memory: Pointer<MemoryV1>)
        => memory_v1(device, memory, real());
    fn nvmlDeviceGetMemoryInfo_v2(device: Device, memory: Pointer<MemoryV2>)
        => memory_v2(device, memory, real());
}

struct ShareMemory {
    total: u64,
    free: u64,
    used: u64,
}

/// `None` for a GPU of which the container has no share.
fn share_memory(device: Device, free_on_card: u64) -> Option<ShareMemory> {
    let mut buffer = [0; UUID_BUFFER_SIZE];
    if nvmlDeviceGetUUID(device, &mut buffer, UUID_BUFFER_SIZE as u32) != SUCCESS {
        return None;
    }
    let uuid = Uuid::parse(CStr::from_bytes_until_nul(&buffer).ok()?.to_str().ok()?)?;
    let loaded = GPUS.with(|gpus| gpus.is_none()).then(gpu::load);
    GPUS.with(|gpus| {
        let gpus = gpus.get_or_insert_with(|| loaded.unwrap_or_default());
        let gpu = gpus.iter().find(|gpu| gpu.uuid == uuid)?;
        let used = gpu.used().min(gpu.limit());
        Some(ShareMemory {
            total: gpu.limit(),
            free: gpu.reported_free(used, free_on_card),
            used,
        })
    })
}

fn memory_v1(device: Device, memory: Pointer<MemoryV1>, status: Status) -> Status {
    if status == SUCCESS {
        memory.update(|card| match share_memory(device, card.free) {
            Some(ShareMemory { total, free, .. }) => MemoryV1 {
                total,
                free,
                used: total - free,
            },
            None => card,
        });
    }
    status
}

fn memory_v2(device: Device, memory: Pointer<MemoryV2>, status: Status) -> Status {
    if status == SUCCESS {
        memory.update(|card| match share_memory(device, card.free) {
            Some(ShareMemory { total, free, used }) => MemoryV2 {
                total,
                free,
                used,
                reserved: total - used - free,
                ..card
            },
            None => card,
        });
    }
    status
}
