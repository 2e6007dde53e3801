//! NVML's functions that list the MIG instances of a GPU and describe them.

use nvml_wrapper_sys::bindings as sys;

use super::{
    handles::{Handle, instance_handle, instance_of, query},
    output::write_out,
};
use crate::{
    ffi::exports,
    hardware::{Gpu, MAX_MIG_INSTANCES},
    wire::{
        Code,
        nvml_error::{INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED},
    },
};

/// Among the simulated models, this is true of the A100, H100, H200 and B200.
fn supports_mig(gpu: &Gpu) -> bool {
    let version = gpu.compute_capability;
    (8..=10).contains(&version.major()) && version.minor() == 0
}

exports!(
    fn nvmlDeviceGetMigMode(
        handle: Handle,
        current: *mut u32,
        pending: *mut u32,
    ) -> Result<(), Code> {
        let gpu = query(handle, "mig")?.gpu;
        if !supports_mig(&gpu) {
            return Err(NOT_SUPPORTED);
        }
        let mode = u32::from(!gpu.instances.is_empty());
        write_out(current, mode)?;
        write_out(pending, mode)
    }

    fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, out: *mut u32) -> Result<(), Code> {
        query(handle, "mig")?;
        write_out(out, MAX_MIG_INSTANCES)
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(
        handle: Handle,
        index: u32,
        out: *mut Handle,
    ) -> Result<(), Code> {
        let view = query(handle, "mig")?;
        let mig_handle = instance_handle(handle, index as usize);
        instance_of(&view, mig_handle).ok_or(NOT_FOUND)?;
        write_out(out, mig_handle)
    }

    fn nvmlDeviceGetGpuInstanceId(handle: Handle, out: *mut u32) -> Result<(), Code> {
        let view = query(handle, "mig")?;
        let instance = instance_of(&view, handle).ok_or(NOT_SUPPORTED)?;
        write_out(out, instance.id)
    }

    fn nvmlDeviceGetComputeInstanceId(handle: Handle, out: *mut u32) -> Result<(), Code> {
        let view = query(handle, "mig")?;
        instance_of(&view, handle).ok_or(NOT_SUPPORTED)?;
        // Each simulated GPU instance has a single compute instance.
        write_out(out, 0)
    }

    fn nvmlDeviceGetAttributes_v2(
        handle: Handle,
        out: Option<&mut sys::nvmlDeviceAttributes_t>,
    ) -> Result<(), Code> {
        let view = query(handle, "mig")?;
        let out = out.ok_or(INVALID_ARGUMENT)?;
        let instance = instance_of(&view, handle).ok_or(NOT_SUPPORTED)?;
        out.multiprocessorCount = instance.sm_count;
        out.memorySizeMB = instance.memory.floor_mib();
        Ok(())
    }
);
