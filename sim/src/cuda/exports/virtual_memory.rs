//! CUDA's virtual memory management: the functions that create physical memory and map it to
//! addresses.

use tranche_api::units::Bytes;

use super::arguments::{PAGE, Properties, Unused, write_out};
use crate::{
    cuda::{
        driver::with_driver,
        records::{Address, Handle},
    },
    ffi::exports,
    wire::{Code, cuda_error::INVALID_VALUE},
};

/// For a function that has nothing to simulate, but that fails before `cuInit`.
fn require_init() -> Result<(), Code> {
    with_driver(|_| Ok(()))
}

exports!(
    fn cuMemGetAllocationGranularity(
        out: Option<&mut u64>,
        _properties: Unused,
        _option: u32,
    ) -> Result<(), Code> {
        write_out(out, PAGE)
    }

    fn cuMemCreate(
        out: Option<&mut Handle>,
        size: u64,
        properties: Option<&Properties>,
        _flags: u64,
    ) -> Result<(), Code> {
        if size == 0 || !size.is_multiple_of(PAGE) {
            return Err(INVALID_VALUE);
        }
        let properties = properties.ok_or(INVALID_VALUE)?;
        let handle =
            with_driver(|driver| driver.create_physical(properties.device(), Bytes(size)))?;
        write_out(out, handle)
    }

    fn cuMemAddressReserve(
        out: Option<&mut Address>,
        size: u64,
        _alignment: u64,
        _wanted: Address,
        _flags: u64,
    ) -> Result<(), Code> {
        let address = with_driver(|driver| Ok(driver.new_address(Bytes(size))))?;
        write_out(out, address)
    }

    fn cuMemAddressFree(_address: Address, _size: u64) -> Result<(), Code> {
        require_init()
    }

    fn cuMemSetAccess(
        _address: Address,
        _size: u64,
        _access: Unused,
        _count: u64,
    ) -> Result<(), Code> {
        require_init()
    }

    fn cuMemRelease(handle: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.release_physical(handle))
    }

    fn cuMemMap(
        address: Address,
        size: u64,
        _offset: u64,
        handle: Handle,
        _flags: u64,
    ) -> Result<(), Code> {
        with_driver(|driver| driver.map(address, size, handle))
    }

    fn cuMemUnmap(address: Address, size: u64) -> Result<(), Code> {
        with_driver(|driver| driver.unmap(address, size))
    }

    fn cuMemRetainAllocationHandle(out: Option<&mut Handle>, address: Address) -> Result<(), Code> {
        let handle = with_driver(|driver| driver.retain_mapped(address))?;
        write_out(out, handle)
    }
);
