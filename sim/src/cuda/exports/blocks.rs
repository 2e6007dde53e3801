//! CUDA's functions that allocate and free plain, pitched and managed memory, and that report how
//! much memory is free.

use tranche_api::units::Bytes;

use super::arguments::{write_optional, write_out};
use crate::{
    cuda::{driver::with_driver, records::Address},
    ffi::{exports, to_status},
    wire::{Code, MemoryInfo, Request, cuda_error::INVALID_VALUE},
};

/// Each row of a pitched block starts at a multiple of this.
const PITCH_ALIGNMENT: u64 = 512;

fn allocate(out: Option<&mut Address>, size: u64) -> Result<(), Code> {
    if size == 0 {
        return Err(INVALID_VALUE);
    }
    let out = out.ok_or(INVALID_VALUE)?;
    *out = with_driver(|driver| {
        let address = driver.new_address(Bytes(size));
        driver.allocate(address, Bytes(size))
    })?;
    Ok(())
}

/// With the fault `bypass-shim`, `cuGetProcAddress` returns this in place of `cuMemAlloc_v2`. The
/// shim does not know its address.
pub extern "C" fn private_mem_alloc(out: Option<&mut Address>, size: u64) -> Code {
    // Without `black_box`, the compiler could merge this function with the export.
    to_status(std::hint::black_box(allocate(out, size)))
}

exports!(
    fn cuMemGetInfo_v2(free: Option<&mut u64>, total: Option<&mut u64>) -> Result<(), Code> {
        let info: MemoryInfo = with_driver(|driver| driver.call_in_context(&Request::MemoryInfo))?;
        write_optional(free, info.free.0);
        write_optional(total, info.total.0);
        Ok(())
    }

    // This is the old form, whose sizes have 32 bits.
    fn cuMemGetInfo(free: Option<&mut u32>, total: Option<&mut u32>) -> Result<(), Code> {
        let info: MemoryInfo = with_driver(|driver| driver.call_in_context(&Request::MemoryInfo))?;
        let narrow = |size: Bytes| u32::try_from(size.0).unwrap_or(u32::MAX);
        write_optional(free, narrow(info.free));
        write_optional(total, narrow(info.total));
        Ok(())
    }

    // No address fits the old form's 32 bits.
    fn cuMemAlloc(_out: Option<&mut u32>, _size: u32) -> Result<(), Code> {
        Err(crate::wire::cuda_error::INVALID_CONTEXT)
    }

    fn cuMemAlloc_v2(out: Option<&mut Address>, size: u64) -> Result<(), Code> {
        allocate(out, size)
    }

    fn cuMemFree_v2(address: Address) -> Result<(), Code> {
        if address == 0 {
            return Ok(());
        }
        with_driver(|driver| driver.free(address))
    }

    fn cuMemAllocPitch_v2(
        out: Option<&mut Address>,
        pitch: Option<&mut u64>,
        width: u64,
        height: u64,
        _element: u32,
    ) -> Result<(), Code> {
        let row = width
            .checked_next_multiple_of(PITCH_ALIGNMENT)
            .ok_or(INVALID_VALUE)?;
        write_out(pitch, row)?;
        allocate(out, row.saturating_mul(height))
    }

    // The memory is never freed, since only short trials ask for it.
    fn cuMemAllocHost_v2(out: Option<&mut *mut u8>, size: usize) -> Result<(), Code> {
        with_driver(|driver| driver.call_in_context::<()>(&Request::Synchronize))?;
        write_out(out, vec![0; size].leak().as_mut_ptr())
    }

    // Managed memory counts against none of NVIDIA's limits.
    fn cuMemAllocManaged(out: Option<&mut Address>, size: u64, _flags: u32) -> Result<(), Code> {
        let address = with_driver(|driver| {
            let address = driver.new_address(Bytes(size));
            driver.allocate(address, Bytes(0))
        })?;
        write_out(out, address)
    }
);
