//! NVML's functions that find a GPU, say what it is, and get or set its compute mode.

use std::ffi::c_char;

use nvml_wrapper_sys::bindings as sys;
use tranche_api::products;

use super::{
    handles::{
        Handle, call_daemon, gpu_handle, gpu_position, instance_handle, instance_of, query,
        query_node, visible_gpus,
    },
    output::{write_out, write_text},
    session,
};
use crate::{
    ffi::{exports, read_string},
    hardware::{Gpu, pci_bus, pci_bus_id},
    wire::{
        Code, Request,
        nvml_error::{INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED},
    },
};

fn find_by_uuid(gpus: &[Gpu], uuid: &str) -> Option<Handle> {
    for (position, gpu) in gpus.iter().enumerate() {
        let handle = gpu_handle(position);
        if gpu.uuid == uuid {
            return Some(handle);
        }
        let mut instances = gpu.instances.iter();
        if let Some(position) = instances.position(|instance| instance.uuid == uuid) {
            return Some(instance_handle(handle, position));
        }
    }
    None
}

/// The value of `nvmlBrandType_t` for a brand's name.
fn brand_code(brand: &str) -> u32 {
    match brand {
        "Quadro" => 1,
        "Tesla" => 2,
        "GeForce" => 5,
        "NvidiaRTX" => 13,
        "Nvidia" => 14,
        _ => 0,
    }
}

exports!(
    fn nvmlDeviceGetCount_v2(out: *mut u32) -> Result<(), Code> {
        write_out(out, visible_gpus()?.len() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut Handle) -> Result<(), Code> {
        let handle = *visible_gpus()?
            .get(index as usize)
            .ok_or(INVALID_ARGUMENT)?;
        // A lost GPU is counted, but it has no handle.
        query(handle, "")?;
        session::attach(gpu_position(handle));
        write_out(out, handle)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut Handle) -> Result<(), Code> {
        let uuid = read_string(uuid).ok_or(INVALID_ARGUMENT)?;
        let handle = find_by_uuid(&query_node()?.gpus, &uuid).ok_or(NOT_FOUND)?;
        // The search attaches every GPU that it passes.
        (0..=gpu_position(handle)).for_each(session::attach);
        write_out(out, handle)
    }

    fn nvmlDeviceGetUUID(handle: Handle, out: *mut c_char, size: u32) -> Result<(), Code> {
        let view = query(handle, "uuid")?;
        let uuid = match instance_of(&view, handle) {
            Some(instance) => &instance.uuid,
            None => &view.gpu.uuid,
        };
        write_text(out, size, uuid)
    }

    fn nvmlDeviceGetName(handle: Handle, out: *mut c_char, size: u32) -> Result<(), Code> {
        let view = query(handle, "name")?;
        let name = match instance_of(&view, handle) {
            Some(instance) => format!("{} MIG {}", view.gpu.name, instance.profile),
            None => view.gpu.name.clone(),
        };
        write_text(out, size, &name)
    }

    fn nvmlDeviceGetBrand(handle: Handle, out: *mut u32) -> Result<(), Code> {
        let gpu = query(handle, "brand")?.gpu;
        write_out(out, brand_code(&gpu.brand))
    }

    fn nvmlDeviceGetCudaComputeCapability(
        handle: Handle,
        major: *mut u32,
        minor: *mut u32,
    ) -> Result<(), Code> {
        let version = query(handle, "compute-capability")?.gpu.compute_capability;
        write_out(major, version.major())?;
        write_out(minor, version.minor())
    }

    fn nvmlDeviceGetNumGpuCores(handle: Handle, out: *mut u32) -> Result<(), Code> {
        let gpu = query(handle, "cores")?.gpu;
        if !gpu.instances.is_empty() {
            return Err(NOT_SUPPORTED);
        }
        write_out(
            out,
            gpu.sm_count * products::cores_per_sm(gpu.compute_capability),
        )
    }

    fn nvmlDeviceGetMinorNumber(handle: Handle, out: *mut u32) -> Result<(), Code> {
        write_out(out, query(handle, "minor")?.gpu.minor)
    }

    fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: *mut sys::nvmlPciInfo_t) -> Result<(), Code> {
        query(handle, "pci")?;
        let position = gpu_position(handle);
        let mut info = sys::nvmlPciInfo_t {
            busIdLegacy: [0; 16],
            domain: 0,
            bus: pci_bus(position),
            device: 0,
            pciDeviceId: 0x10de,
            pciSubSystemId: 0,
            busId: [0; 32],
        };
        write_text(info.busId.as_mut_ptr(), 32, &pci_bus_id(position))?;
        write_out(out, info)
    }

    fn nvmlDeviceGetComputeMode(handle: Handle, out: *mut u32) -> Result<(), Code> {
        write_out(out, query(handle, "compute-mode")?.compute_mode)
    }

    fn nvmlDeviceSetComputeMode(handle: Handle, mode: u32) -> Result<(), Code> {
        query(handle, "compute-mode")?;
        call_daemon(&Request::SetComputeMode {
            gpu: gpu_position(handle),
            mode,
        })
    }
);
