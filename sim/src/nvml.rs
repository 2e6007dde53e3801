//! The exports of `libnvidia-ml.so.1`. Callers keep NVML's contract: every pointer is valid for its
//! documented size.
#![allow(unsafe_code, non_snake_case)]

use std::{
    ffi::{CStr, c_char},
    thread,
    time::{Duration, Instant, SystemTime},
};

use nvml_wrapper_sys::bindings as sys;
use serde::de::DeserializeOwned;
use tranche_api::{cards, device::VOLTA, units::Bytes};

use crate::{
    hardware::{Instance, cuda_version},
    wire::{Code, GpuView, Node, Process, Request, Role, Root, nvml_error::*},
};

/// The GPU's position plus one in the low byte, and the MIG instance's plus one above it.
type Handle = usize;

fn call<T: DeserializeOwned>(request: &Request) -> Result<T, Code> {
    Root::own().ok_or(DRIVER_NOT_LOADED)?.call(request)
}

fn position(handle: Handle) -> usize {
    (handle & 0xff).wrapping_sub(1)
}

/// The GPUs whose device nodes the caller has.
fn visible() -> Result<Vec<Handle>, Code> {
    let root = Root::own().ok_or(DRIVER_NOT_LOADED)?;
    let node: Node = root.call(&Request::Node)?;
    Ok((1..)
        .zip(&node.gpus)
        .filter(|(_, gpu)| root.sees(gpu))
        .map(|(handle, _)| handle)
        .collect())
}

fn view(handle: Handle, field: &str) -> Result<GpuView, Code> {
    let view: GpuView = call(&Request::Gpu(position(handle)))?;
    if view.unsupported.iter().any(|name| name == field) {
        Err(NOT_SUPPORTED)
    } else {
        Ok(view)
    }
}

fn instance(view: &GpuView, handle: Handle) -> Option<&Instance> {
    view.gpu.instances.get((handle >> 8).checked_sub(1)?)
}

fn processes(view: &GpuView, handle: Handle) -> impl Iterator<Item = &Process> {
    let only = instance(view, handle);
    view.processes
        .iter()
        .filter(move |process| only.is_none_or(|instance| instance.uuid == process.device))
}

fn memory(handle: Handle, version: u32) -> Result<sys::nvmlMemory_v2_t, Code> {
    let view = view(handle, "memory")?;
    if view.gpu.unified {
        return Err(NOT_SUPPORTED);
    }
    let (total, reserved) = instance(&view, handle)
        .map_or((view.gpu.total, view.gpu.reserved), |instance| {
            (instance.memory, Bytes(0))
        });
    let used: Bytes = processes(&view, handle).map(|process| process.used).sum();
    let free = total - reserved - used;
    Ok(sys::nvmlMemory_v2_t {
        version,
        total: total.0,
        reserved: reserved.0,
        free: free.0,
        used: used.0,
    })
}

fn put<T>(out: *mut T, value: T) -> Result<(), Code> {
    if out.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    // SAFETY: the caller passes a pointer to a `T`.
    unsafe { out.write(value) };
    Ok(())
}

fn put_text(out: *mut c_char, size: u32, text: &str) -> Result<(), Code> {
    if text.len() >= size as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    text.bytes()
        .chain([0])
        .enumerate()
        .try_for_each(|(at, byte)| put(out.wrapping_add(at), byte as c_char))
}

fn put_list<T>(out: *mut T, count: Option<&mut u32>, items: Vec<T>) -> Result<(), Code> {
    let room = std::mem::replace(count.ok_or(INVALID_ARGUMENT)?, items.len() as u32);
    if items.len() > room as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    items
        .into_iter()
        .enumerate()
        .try_for_each(|(at, item)| put(out.wrapping_add(at), item))
}

fn text(pointer: *const c_char) -> Result<String, Code> {
    if pointer.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    // SAFETY: the caller passes a C string.
    Ok(unsafe { CStr::from_ptr(pointer) }
        .to_string_lossy()
        .into_owned())
}

fn put_processes(
    handle: Handle,
    count: Option<&mut u32>,
    out: *mut sys::nvmlProcessInfo_t,
    mps: bool,
) -> Result<(), Code> {
    let view = view(handle, "processes")?;
    if mps && view.gpu.compute_capability < VOLTA {
        return Err(NOT_SUPPORTED);
    }
    let chosen = processes(&view, handle)
        .filter(|process| matches!(process.role, Role::Client { .. }) == mps);
    let info = |process: &Process| sys::nvmlProcessInfo_t {
        pid: process.pid,
        usedGpuMemory: process.used.0,
        gpuInstanceId: u32::MAX,
        computeInstanceId: u32::MAX,
    };
    put_list(out, count, chosen.map(info).collect())
}

#[repr(C)]
struct SetLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

#[repr(C)]
struct GetLimits {
    limits: SetLimits,
    used: u64,
}

struct EventSet {
    next: usize,
    gpus: Vec<usize>,
}

/// Defines C functions whose bodies may use `?`, and whose result is the status.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> Code {
            fn body($($argument: $kind),*) -> Result<(), Code> $body
            body($($argument),*).err().unwrap_or(0)
        }
    )*};
}
pub(crate) use exports;

exports! {
    fn nvmlInit() { visible().map(drop) }
    fn nvmlInit_v2() { visible().map(drop) }
    fn nvmlInitWithFlags(_flags: u32) { visible().map(drop) }
    fn nvmlShutdown() { Ok(()) }
    fn nvmlSystemGetDriverVersion(out: *mut c_char, size: u32) { put_text(out, size, &call::<Node>(&Request::Node)?.driver) }
    fn nvmlSystemGetCudaDriverVersion_v2(out: *mut i32) { put(out, cuda_version(&call::<Node>(&Request::Node)?.driver)) }
    fn nvmlDeviceGetCount_v2(out: *mut u32) { put(out, visible()?.len() as u32) }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut Handle) {
        let handle = *visible()?.get(index as usize).ok_or(INVALID_ARGUMENT)?;
        view(handle, "")?;
        put(out, handle)
    }

    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut Handle) {
        let (uuid, node) = (text(uuid)?, call::<Node>(&Request::Node)?);
        let handle = (1..).zip(&node.gpus).find_map(|(handle, gpu)| {
            let instance = gpu.instances.iter().position(|instance| instance.uuid == uuid);
            instance.map(|at| handle | (at + 1) << 8).or((gpu.uuid == uuid).then_some(handle))
        });
        put(out, handle.ok_or(NOT_FOUND)?)
    }

    fn nvmlDeviceGetUUID(handle: Handle, out: *mut c_char, size: u32) {
        let view = view(handle, "uuid")?;
        put_text(out, size, instance(&view, handle).map_or(&view.gpu.uuid, |instance| &instance.uuid))
    }

    fn nvmlDeviceGetName(handle: Handle, out: *mut c_char, size: u32) {
        let view = view(handle, "name")?;
        let suffix = instance(&view, handle).map(|instance| format!(" MIG {}", instance.profile));
        put_text(out, size, &(view.gpu.name.clone() + &suffix.unwrap_or_default()))
    }

    fn nvmlDeviceGetBrand(handle: Handle, out: *mut u32) {
        let brand = view(handle, "brand")?.gpu.brand;
        let codes = [("Quadro", 1), ("Tesla", 2), ("GeForce", 5), ("NvidiaRTX", 13), ("Nvidia", 14)];
        put(out, codes.iter().find(|(name, _)| *name == brand).map_or(0, |(_, code)| *code))
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: Handle, major: *mut u32, minor: *mut u32) {
        let version = view(handle, "compute-capability")?.gpu.compute_capability;
        put(major, version.0).and(put(minor, version.1))
    }

    fn nvmlDeviceGetNumGpuCores(handle: Handle, out: *mut u32) {
        let gpu = view(handle, "cores")?.gpu;
        if !gpu.instances.is_empty() {
            return Err(NOT_SUPPORTED);
        }
        put(out, gpu.sm_count * cards::cores_per_sm(gpu.compute_capability))
    }

    fn nvmlDeviceGetMinorNumber(handle: Handle, out: *mut u32) { put(out, view(handle, "minor")?.gpu.minor) }

    fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: *mut sys::nvmlPciInfo_t) {
        view(handle, "pci")?;
        let bus = 0x3b + position(handle) as u32;
        let mut info = sys::nvmlPciInfo_t {
            busIdLegacy: [0; 16], domain: 0, bus, device: 0, pciDeviceId: 0x10de, pciSubSystemId: 0, busId: [0; 32],
        };
        put_text(info.busId.as_mut_ptr(), 32, &format!("00000000:{bus:02X}:00.0"))?;
        put(out, info)
    }

    // In this older form, what is reserved counts as used.
    fn nvmlDeviceGetMemoryInfo(handle: Handle, out: *mut sys::nvmlMemory_t) {
        let sys::nvmlMemory_v2_t { total, free, .. } = memory(handle, 0)?;
        put(out, sys::nvmlMemory_t { total, free, used: total - free })
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, out: Option<&mut sys::nvmlMemory_v2_t>) {
        let out = out.ok_or(INVALID_ARGUMENT)?;
        *out = memory(handle, out.version)?;
        Ok(())
    }

    fn nvmlDeviceGetUtilizationRates(handle: Handle, out: *mut [u32; 2]) {
        let view = view(handle, "utilization")?;
        if !view.gpu.instances.is_empty() {
            return Err(NOT_SUPPORTED);
        }
        put(out, [view.processes.iter().map(|process| process.sm_percent).sum::<u32>().min(100), 0])
    }

    fn nvmlDeviceGetProcessUtilization(handle: Handle, out: *mut sys::nvmlProcessUtilizationSample_t, count: Option<&mut u32>, _since: u64) {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        let sample = |process: &Process| sys::nvmlProcessUtilizationSample_t {
            pid: process.pid, timeStamp: now, smUtil: process.sm_percent, memUtil: 0, encUtil: 0, decUtil: 0,
        };
        let samples: Vec<_> = view(handle, "utilization")?.processes.iter().filter(|p| p.sm_percent > 0).map(sample).collect();
        if samples.is_empty() { Err(NOT_FOUND) } else { put_list(out, count, samples) }
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(handle: Handle, count: Option<&mut u32>, out: *mut sys::nvmlProcessInfo_t) {
        put_processes(handle, count, out, false)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(handle: Handle, count: Option<&mut u32>, out: *mut sys::nvmlProcessInfo_t) {
        put_processes(handle, count, out, true)
    }

    fn nvmlDeviceGetComputeMode(handle: Handle, out: *mut u32) { put(out, view(handle, "compute-mode")?.compute_mode) }

    fn nvmlDeviceSetComputeMode(handle: Handle, mode: u32) {
        view(handle, "compute-mode")?;
        call(&Request::SetComputeMode { gpu: position(handle), mode })
    }

    fn nvmlDeviceGetMigMode(handle: Handle, current: *mut u32, pending: *mut u32) {
        let gpu = view(handle, "mig")?.gpu;
        if !matches!((gpu.compute_capability.0, gpu.compute_capability.1), (8..=10, 0)) {
            return Err(NOT_SUPPORTED);
        }
        let mode = u32::from(!gpu.instances.is_empty());
        put(current, mode).and(put(pending, mode))
    }

    fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, out: *mut u32) { view(handle, "mig").and_then(|_| put(out, 7)) }

    fn nvmlDeviceGetMigDeviceHandleByIndex(handle: Handle, index: u32, out: *mut Handle) {
        let child = handle | (index as usize + 1) << 8;
        instance(&view(handle, "mig")?, child).ok_or(NOT_FOUND)?;
        put(out, child)
    }

    fn nvmlDeviceGetGpuInstanceId(handle: Handle, out: *mut u32) {
        put(out, instance(&view(handle, "mig")?, handle).ok_or(NOT_SUPPORTED)?.id)
    }

    fn nvmlDeviceGetComputeInstanceId(handle: Handle, out: *mut u32) {
        instance(&view(handle, "mig")?, handle).ok_or(NOT_SUPPORTED).and_then(|_| put(out, 0))
    }

    fn nvmlDeviceGetAttributes_v2(handle: Handle, out: Option<&mut sys::nvmlDeviceAttributes_t>) {
        let (view, out) = (view(handle, "mig")?, out.ok_or(INVALID_ARGUMENT)?);
        let instance = instance(&view, handle).ok_or(NOT_SUPPORTED)?;
        (out.multiprocessorCount, out.memorySizeMB) = (instance.sm_count, instance.memory.floor_mib());
        Ok(())
    }

    fn nvmlDeviceSetMemoryLimits_v1(handle: Handle, limits: Option<&SetLimits>) {
        let limits = limits.ok_or(INVALID_ARGUMENT)?;
        let (cgroup, hard) = (text(limits.cgroup)?, Some(Bytes(limits.hard)));
        call::<(u64, u64)>(&Request::CgroupLimit { gpu: position(handle), cgroup, hard }).map(drop)
    }

    fn nvmlDeviceGetMemoryLimits_v1(handle: Handle, out: Option<&mut GetLimits>) {
        let out = out.ok_or(INVALID_ARGUMENT)?;
        let cgroup = text(out.limits.cgroup)?;
        (out.limits.hard, out.used) = call(&Request::CgroupLimit { gpu: position(handle), cgroup, hard: None })?;
        Ok(())
    }

    fn nvmlEventSetCreate(out: *mut Box<EventSet>) {
        put(out, Box::new(EventSet { next: call::<Node>(&Request::Node)?.events, gpus: Vec::new() }))
    }

    fn nvmlEventSetFree(set: Option<Box<EventSet>>) { set.map(drop).ok_or(INVALID_ARGUMENT) }

    fn nvmlDeviceRegisterEvents(handle: Handle, _types: u64, set: Option<&mut EventSet>) {
        view(handle, "events")?;
        set.ok_or(INVALID_ARGUMENT)?.gpus.push(position(handle));
        Ok(())
    }

    fn nvmlEventSetWait_v2(set: Option<&mut EventSet>, out: *mut sys::nvmlEventData_t, timeout_ms: u32) {
        let (set, deadline) = (set.ok_or(INVALID_ARGUMENT)?, Instant::now() + Duration::from_millis(timeout_ms.into()));
        loop {
            while let Some((gpu, xid)) = call::<Option<(usize, u64)>>(&Request::Event(set.next))? {
                set.next += 1;
                if set.gpus.contains(&gpu) {
                    return put(out, sys::nvmlEventData_t {
                        device: std::ptr::without_provenance_mut(gpu + 1),
                        eventType: sys::nvmlEventTypeXidCriticalError.into(),
                        eventData: xid,
                        gpuInstanceId: u32::MAX,
                        computeInstanceId: u32::MAX,
                    });
                }
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(TIMEOUT)?;
            thread::sleep(left.min(Duration::from_millis(250)));
        }
    }
}
