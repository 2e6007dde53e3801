//! CUDA's functions that start the library, list the devices and describe them.

use super::arguments::write_out;
use crate::{
    cuda::{
        driver::{initialise, with_driver},
        records::Ordinal,
    },
    ffi::exports,
    hardware::cuda_version,
    wire::{
        Code, Node, Request, Root,
        cuda_error::{INVALID_VALUE, NO_DEVICE, UNKNOWN},
    },
};

// Values of `CUdevice_attribute`.
const MULTIPROCESSOR_COUNT: i32 = 16;
const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
const COMPUTE_CAPABILITY_MINOR: i32 = 76;

fn device_uuid(out: Option<&mut [u8; 16]>, device: Ordinal) -> Result<(), Code> {
    let uuid = with_driver(|driver| Ok(driver.device(device)?.uuid.clone()))?;
    let digits: String = uuid.split('-').skip(1).collect();
    let number = u128::from_str_radix(&digits, 16).map_err(|_| UNKNOWN)?;
    write_out(out, number.to_be_bytes())
}

exports!(
    fn cuInit(_flags: u32) -> Result<(), Code> {
        initialise()
    }

    fn cuDriverGetVersion(out: Option<&mut i32>) -> Result<(), Code> {
        let root = Root::own().ok_or(NO_DEVICE)?;
        let node: Node = root.call(&Request::Node).map_err(|_| NO_DEVICE)?;
        write_out(out, cuda_version(&node.driver))
    }

    fn cuDeviceGetCount(out: Option<&mut i32>) -> Result<(), Code> {
        let count = with_driver(|driver| Ok(driver.devices.len() as i32))?;
        write_out(out, count)
    }

    fn cuDeviceGet(out: Option<&mut i32>, device: Ordinal) -> Result<(), Code> {
        with_driver(|driver| {
            driver.device(device)?;
            write_out(out, device)
        })
    }

    fn cuDeviceGetUuid(out: Option<&mut [u8; 16]>, device: Ordinal) -> Result<(), Code> {
        device_uuid(out, device)
    }

    fn cuDeviceGetUuid_v2(out: Option<&mut [u8; 16]>, device: Ordinal) -> Result<(), Code> {
        device_uuid(out, device)
    }

    fn cuDeviceTotalMem_v2(out: Option<&mut u64>, device: Ordinal) -> Result<(), Code> {
        let total = with_driver(|driver| driver.total_memory(device))?;
        write_out(out, total.0)
    }

    fn cuDeviceGetName(out: *mut u8, size: i32, device: Ordinal) -> Result<(), Code> {
        let name = with_driver(|driver| Ok(driver.device(device)?.name.clone()))?;
        if size <= 0 || out.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller passes a buffer of `size` bytes.
        let buffer = unsafe { std::slice::from_raw_parts_mut(out, size as usize) };
        let length = name.len().min(buffer.len() - 1);
        buffer.fill(0);
        buffer[..length].copy_from_slice(&name.as_bytes()[..length]);
        Ok(())
    }

    fn cuDeviceGetAttribute(
        out: Option<&mut u32>,
        attribute: i32,
        device: Ordinal,
    ) -> Result<(), Code> {
        let value = with_driver(|driver| match attribute {
            MULTIPROCESSOR_COUNT => driver.sm_count(device),
            COMPUTE_CAPABILITY_MAJOR => Ok(driver.device(device)?.compute_capability.major()),
            COMPUTE_CAPABILITY_MINOR => Ok(driver.device(device)?.compute_capability.minor()),
            _ => Err(INVALID_VALUE),
        })?;
        write_out(out, value)
    }
);
