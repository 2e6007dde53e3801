//! CUDA's stream-ordered allocator: the functions that manage memory pools and allocate from them.

use tranche_api::units::Bytes;

use super::arguments::{Properties, Unused, write_out};
use crate::{
    cuda::{
        driver::with_driver,
        records::{Address, Handle, Ordinal},
    },
    ffi::exports,
    wire::{Code, cuda_error::INVALID_VALUE},
};

// Values of `CUmemPool_attribute`.
const POOL_RELEASE_THRESHOLD: u32 = 4;
const POOL_RESERVED: u32 = 5;
const POOL_USED: u32 = 7;

fn allocate_async(
    out: Option<&mut Address>,
    size: u64,
    pool: Option<Handle>,
    stream: Handle,
) -> Result<(), Code> {
    let out = out.ok_or(INVALID_VALUE)?;
    *out = with_driver(|driver| driver.allocate_async(Bytes(size), pool, stream))?;
    Ok(())
}

exports!(
    fn cuMemAllocAsync(out: Option<&mut Address>, size: u64, stream: Handle) -> Result<(), Code> {
        allocate_async(out, size, None, stream)
    }

    fn cuMemAllocAsync_ptsz(
        out: Option<&mut Address>,
        size: u64,
        stream: Handle,
    ) -> Result<(), Code> {
        allocate_async(out, size, None, stream)
    }

    fn cuMemAllocFromPoolAsync(
        out: Option<&mut Address>,
        size: u64,
        pool: Handle,
        stream: Handle,
    ) -> Result<(), Code> {
        allocate_async(out, size, Some(pool), stream)
    }

    fn cuMemAllocFromPoolAsync_ptsz(
        out: Option<&mut Address>,
        size: u64,
        pool: Handle,
        stream: Handle,
    ) -> Result<(), Code> {
        allocate_async(out, size, Some(pool), stream)
    }

    fn cuMemFreeAsync(address: Address, stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free_async(address, stream))
    }

    fn cuMemFreeAsync_ptsz(address: Address, stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free_async(address, stream))
    }

    fn cuDeviceGetDefaultMemPool(out: Option<&mut Handle>, device: Ordinal) -> Result<(), Code> {
        let pool = with_driver(|driver| driver.default_pool(device))?;
        write_out(out, pool)
    }

    fn cuDeviceGetMemPool(out: Option<&mut Handle>, device: Ordinal) -> Result<(), Code> {
        let pool = with_driver(|driver| driver.default_pool(device))?;
        write_out(out, pool)
    }

    fn cuMemPoolTrimTo(pool: Handle, keep: u64) -> Result<(), Code> {
        with_driver(|driver| driver.trim(pool, Bytes(keep)))
    }

    fn cuMemPoolCreate(
        out: Option<&mut Handle>,
        properties: Option<&Properties>,
    ) -> Result<(), Code> {
        let device = properties.ok_or(INVALID_VALUE)?.device();
        let pool = with_driver(|driver| Ok(driver.create_pool(device)))?;
        write_out(out, pool)
    }

    // Only the pool of managed memory is simulated.
    fn cuMemGetDefaultMemPool(
        out: Option<&mut Handle>,
        _location: Unused,
        _kind: u32,
    ) -> Result<(), Code> {
        let pool = with_driver(|driver| Ok(driver.create_pool(None)))?;
        write_out(out, pool)
    }

    // Blocks that are still in use outlive their pool.
    fn cuMemPoolDestroy(pool: Handle) -> Result<(), Code> {
        with_driver(|driver| {
            let state = driver.pool(pool)?;
            state.destroyed = true;
            state.freed_on_stream = Bytes(0);
            driver.trim(pool, Bytes(0))
        })
    }

    fn cuMemPoolGetAttribute(
        pool: Handle,
        attribute: u32,
        out: Option<&mut u64>,
    ) -> Result<(), Code> {
        let pool = with_driver(|driver| driver.pool(pool).copied())?;
        match attribute {
            POOL_RELEASE_THRESHOLD => write_out(out, pool.release_threshold.0),
            POOL_RESERVED => write_out(out, pool.reserved.0),
            POOL_USED => write_out(out, pool.used.0),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuMemPoolSetAttribute(
        pool: Handle,
        attribute: u32,
        value: Option<&u64>,
    ) -> Result<(), Code> {
        if attribute != POOL_RELEASE_THRESHOLD {
            return Err(INVALID_VALUE);
        }
        let value = value.ok_or(INVALID_VALUE)?;
        with_driver(|driver| {
            driver.pool(pool)?.release_threshold = Bytes(*value);
            Ok(())
        })
    }
);
