//! The exports of `libcuda.so.1`: enough of the driver API to open a context, allocate and make load.
#![allow(unsafe_code, non_snake_case)]

use std::{env, path::Path, thread, time::Duration};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tranche_api::units::Bytes;

use crate::{
    mps::{self, Admission, Message},
    nvml::exports,
    visible::{CudaDevice, cuda_devices, position},
    wire::{Code, Connection, Node, Request, Role, Root, cuda_error::*},
};

const MULTIPROCESSOR_COUNT: i32 = 16;
const WORK: Duration = Duration::from_millis(20);

struct Driver {
    root: Root,
    devices: Vec<CudaDevice>,
    role: Role,
    /// The open context's connection and SM count.
    context: Option<(Connection, u32)>,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

fn init() -> Result<Driver, Code> {
    let root = Root::own().filter(|root| root.has_node("nvidiactl")).ok_or(NO_DEVICE)?;
    let node: Node = root.call(&Request::Node).map_err(|_| NO_DEVICE)?;
    let mut devices = cuda_devices(&root, &node.gpus);
    if devices.is_empty() {
        return Err(NO_DEVICE);
    }
    if !root.has_node("nvidia-uvm") {
        return Err(UNKNOWN);
    }
    // Without a daemon the process silently runs without MPS, and so without limits.
    let Ok(mut control) = Connection::to(&mps::pipe_directory().join("control")) else {
        return Ok(Driver { root, devices, role: Role::Plain, context: None });
    };
    let admission: Admission = control.call(&Message::Client, MPS_CONNECTION_FAILED)?;
    if admission.shared_file.is_some_and(|name| !Path::new("/dev/shm").join(name).exists()) {
        return Err(MPS_CONNECTION_FAILED);
    }
    devices.retain(|device| device.uuid == admission.device);
    if devices.is_empty() {
        return Err(NO_DEVICE);
    }
    let own_percent = env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok().and_then(|text| mps::parse_percent(&text));
    let thread_percent = own_percent.unwrap_or(100.0).min(admission.limits.thread_percent);
    let variable = env::var("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT").unwrap_or_default();
    let memory = memory_limit(&variable, &devices, admission.limits.memory);
    Ok(Driver { root, devices, role: Role::Client { server: admission.server, memory, thread_percent }, context: None })
}

/// The lower of the server's limit and the variable's. An entry for an unseen device removes both.
fn memory_limit(variable: &str, devices: &[CudaDevice], server: Option<Bytes>) -> Option<Bytes> {
    let mut limit = server;
    for (device, size) in variable.split(',').filter_map(|entry| entry.split_once('=')) {
        position(devices, device)?;
        limit = limit.into_iter().chain(mps::parse_memory(size)).min();
    }
    limit
}

fn with<T>(action: impl FnOnce(&mut Driver) -> Result<T, Code>) -> Result<T, Code> {
    action(DRIVER.lock().as_mut().ok_or(NOT_INITIALIZED)?)
}

fn device(ordinal: i32) -> Result<CudaDevice, Code> {
    with(|driver| usize::try_from(ordinal).ok().and_then(|at| driver.devices.get(at)).cloned().ok_or(INVALID_DEVICE))
}

fn in_context<T: DeserializeOwned>(request: &Request) -> Result<T, Code> {
    with(|driver| driver.context.as_mut().ok_or(INVALID_CONTEXT)?.0.call(request, UNKNOWN))
}

fn set<T>(out: Option<&mut T>, value: T) -> Result<(), Code> {
    out.map(|out| *out = value).ok_or(INVALID_VALUE)
}

exports! {
    fn cuInit(_flags: u32) {
        let mut driver = DRIVER.lock();
        if driver.is_none() {
            *driver = Some(init()?);
        }
        Ok(())
    }

    fn cuDeviceGetCount(out: Option<&mut i32>) { set(out, with(|driver| Ok(driver.devices.len() as i32))?) }
    fn cuDeviceGet(out: Option<&mut i32>, ordinal: i32) { device(ordinal).and_then(|_| set(out, ordinal)) }

    fn cuDeviceGetName(out: *mut u8, size: i32, ordinal: i32) {
        let name = device(ordinal)?.name;
        let room = usize::try_from(size).ok().filter(|room| *room > 0 && !out.is_null()).ok_or(INVALID_VALUE)?;
        // SAFETY: the caller passes a buffer of `size` bytes.
        let buffer = unsafe { std::slice::from_raw_parts_mut(out, room) };
        buffer.fill(0);
        buffer.iter_mut().zip(name.bytes().take(room - 1)).for_each(|(slot, byte)| *slot = byte);
        Ok(())
    }

    fn cuDeviceGetAttribute(out: Option<&mut u32>, attribute: i32, ordinal: i32) {
        let all = device(ordinal)?.sm_count;
        if attribute != MULTIPROCESSOR_COUNT {
            return Err(INVALID_VALUE);
        }
        set(out, with(|driver| Ok(driver.context.as_ref().map_or(all, |(_, sms)| *sms)))?)
    }

    fn cuDevicePrimaryCtxRetain(out: Option<&mut usize>, ordinal: i32) {
        let device = device(ordinal)?.uuid;
        with(|driver| {
            if driver.context.is_none() {
                let mut connection = driver.root.connect().map_err(|_| UNKNOWN)?;
                let sms = connection.call(&Request::Open { device, role: driver.role }, UNKNOWN)?;
                driver.context = Some((connection, sms));
            }
            set(out, 1)
        })
    }

    fn cuCtxSetCurrent(_context: usize) { in_context(&Request::Synchronize) }
    fn cuCtxSynchronize() { in_context(&Request::Synchronize) }

    fn cuMemAlloc_v2(out: Option<&mut u64>, size: u64) {
        if size == 0 {
            return Err(INVALID_VALUE);
        }
        in_context::<()>(&Request::Allocate(Bytes(size))).and_then(|()| set(out, 1 << 40))
    }

    // Managed memory counts against no limit.
    fn cuMemAllocManaged(out: Option<&mut u64>, _size: u64, _flags: u32) {
        in_context::<()>(&Request::Synchronize).and_then(|()| set(out, 1 << 41))
    }

    fn cuMemsetD8_v2(_address: u64, _value: u8, _size: u64) {
        thread::sleep(WORK);
        in_context(&Request::Work { millis: WORK.as_millis() as u64 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_lowers_the_limit_and_a_bad_entry_removes_it() {
        let devices = [CudaDevice { uuid: "GPU-a".into(), name: String::new(), sm_count: 1 }];
        let limit = |variable| memory_limit(variable, &devices, Some(Bytes::gib(2)));
        assert_eq!([limit(""), limit("0=1G"), limit("GPU-a=8G")], [2, 1, 2].map(|gib| Some(Bytes::gib(gib))));
        assert_eq!(limit("0=1G,1=1G"), None);
    }
}
