//! NVML's functions that report a device's memory, and that get or set a cgroup's limit on it.

use std::ffi::c_char;

use nvml_wrapper_sys::bindings as sys;
use tranche_api::units::Bytes;

use super::{
    handles::{Handle, call_daemon, gpu_position, instance_of, processes_on, query},
    output::write_out,
};
use crate::{
    ffi::{exports, read_string},
    wire::{
        Code, Request,
        nvml_error::{INVALID_ARGUMENT, NOT_SUPPORTED},
    },
};

/// The argument of `nvmlDeviceSetMemoryLimits_v1`.
#[repr(C)]
struct SetLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

/// The argument of `nvmlDeviceGetMemoryLimits_v1`.
#[repr(C)]
struct GetLimits {
    limits: SetLimits,
    used: u64,
}

/// `version` is the version of the structure that the caller has asked for.
fn memory(handle: Handle, version: u32) -> Result<sys::nvmlMemory_v2_t, Code> {
    let view = query(handle, "memory")?;
    if view.gpu.unified {
        return Err(NOT_SUPPORTED);
    }
    let mut total = view.gpu.total;
    let mut reserved = view.gpu.reserved;
    if let Some(instance) = instance_of(&view, handle) {
        total = instance.memory;
        reserved = Bytes(0);
    }
    let used: Bytes = processes_on(&view, handle)
        .map(|process| process.used)
        .sum();
    let free = total - reserved - used;
    Ok(sys::nvmlMemory_v2_t {
        version,
        total: total.0,
        reserved: reserved.0,
        free: free.0,
        used: used.0,
    })
}

exports!(
    // In this older form, reserved memory counts as used.
    fn nvmlDeviceGetMemoryInfo(handle: Handle, out: *mut sys::nvmlMemory_t) -> Result<(), Code> {
        let sys::nvmlMemory_v2_t { total, free, .. } = memory(handle, 0)?;
        write_out(
            out,
            sys::nvmlMemory_t {
                total,
                free,
                used: total - free,
            },
        )
    }

    fn nvmlDeviceGetMemoryInfo_v2(
        handle: Handle,
        out: Option<&mut sys::nvmlMemory_v2_t>,
    ) -> Result<(), Code> {
        let out = out.ok_or(INVALID_ARGUMENT)?;
        *out = memory(handle, out.version)?;
        Ok(())
    }

    fn nvmlDeviceSetMemoryLimits_v1(
        handle: Handle,
        limits: Option<&SetLimits>,
    ) -> Result<(), Code> {
        let limits = limits.ok_or(INVALID_ARGUMENT)?;
        let request = Request::CgroupLimit {
            gpu: gpu_position(handle),
            cgroup: read_string(limits.cgroup).ok_or(INVALID_ARGUMENT)?,
            hard: Some(Bytes(limits.hard)),
        };
        call_daemon::<(u64, u64)>(&request)?;
        Ok(())
    }

    fn nvmlDeviceGetMemoryLimits_v1(
        handle: Handle,
        out: Option<&mut GetLimits>,
    ) -> Result<(), Code> {
        let out = out.ok_or(INVALID_ARGUMENT)?;
        let request = Request::CgroupLimit {
            gpu: gpu_position(handle),
            cgroup: read_string(out.limits.cgroup).ok_or(INVALID_ARGUMENT)?,
            hard: None,
        };
        let (limit, used) = call_daemon(&request)?;
        out.limits.hard = limit;
        out.used = used;
        Ok(())
    }
);
