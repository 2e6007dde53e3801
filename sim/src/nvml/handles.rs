//! Defines what an NVML device handle is in the simulator, and asks the daemon about the device
//! behind one.

use serde::de::DeserializeOwned;

use crate::{
    hardware::Instance,
    wire::{
        Code, GpuView, Node, Process, Request, Root,
        nvml_error::{DRIVER_NOT_LOADED, NOT_SUPPORTED},
    },
};

/// An `nvmlDevice_t`. The low byte is the GPU's position plus one. The bits above it are the MIG
/// instance's position plus one, or zero for the whole GPU.
pub type Handle = usize;

const INSTANCE_SHIFT: u32 = 8;

pub fn gpu_handle(position: usize) -> Handle {
    position + 1
}

pub fn instance_handle(gpu: Handle, position: usize) -> Handle {
    gpu | ((position + 1) << INSTANCE_SHIFT)
}

pub fn gpu_position(handle: Handle) -> usize {
    (handle & 0xff).wrapping_sub(1)
}

pub fn call_daemon<T: DeserializeOwned>(request: &Request) -> Result<T, Code> {
    Root::own().ok_or(DRIVER_NOT_LOADED)?.call(request)
}

pub fn query_node() -> Result<Node, Code> {
    call_daemon(&Request::Node)
}

/// The GPUs whose device nodes the caller has.
pub fn visible_gpus() -> Result<Vec<Handle>, Code> {
    let root = Root::own().ok_or(DRIVER_NOT_LOADED)?;
    let node: Node = root.call(&Request::Node)?;
    let mut handles = Vec::new();
    for (position, gpu) in node.gpus.iter().enumerate() {
        if root.sees(gpu) {
            handles.push(gpu_handle(position));
        }
    }
    Ok(handles)
}

/// The present state of the GPU behind `handle`. This fails if the GPU is lost, or if the fault
/// `unsupported` has been injected for `field`.
pub fn query(handle: Handle, field: &str) -> Result<GpuView, Code> {
    let view: GpuView = call_daemon(&Request::Gpu(gpu_position(handle)))?;
    if view.unsupported.iter().any(|name| name == field) {
        return Err(NOT_SUPPORTED);
    }
    Ok(view)
}

/// Returns `None` for the handle of a whole GPU.
pub fn instance_of(view: &GpuView, handle: Handle) -> Option<&Instance> {
    let position = (handle >> INSTANCE_SHIFT).checked_sub(1)?;
    view.gpu.instances.get(position)
}

/// The processes on the GPU, or only those on the MIG instance if `handle` is an instance's.
pub fn processes_on(view: &GpuView, handle: Handle) -> impl Iterator<Item = &Process> {
    let only = instance_of(view, handle);
    view.processes
        .iter()
        .filter(move |process| only.is_none_or(|instance| instance.uuid == process.device))
}
