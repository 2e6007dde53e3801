//! Declares the types and constants of `cuda.h` that the shim reads, and the queries that it makes
//! to NVIDIA's library.

use core::ffi::CStr;

use crate::{
    format::REAL_CUDA,
    wrap::{SUCCESS, Status, real_functions},
};

pub const LIBRARY: &CStr = REAL_CUDA;
pub const OUT_OF_MEMORY: Status = 2;
/// `CUDA_ERROR_NOT_SUPPORTED`.
pub const MISSING_FUNCTION: Status = 801;

const ALLOCATION_MANAGED: u32 = 2;
const LOCATION_DEVICE: u32 = 1;
const LOCATION_PART_OF_DEVICE: u32 = 6;
const STREAM_PER_THREAD: Stream = Stream(2);
const CAPTURE_STATUS_NONE: u32 = 0;
const CAPTURE_MODE_RELAXED: u32 = 2;
const POOL_RESERVED_MEM_CURRENT: u32 = 5;
const GRAPH_RESERVED_MEM_CURRENT: u32 = 2;
pub const NODE_TYPE_MEM_ALLOC: u32 = 10;

/// A device's ordinal.
pub type Device = i32;
pub type Address = u64;
/// A context, a pool, an array or another object of NVIDIA's.
pub type Handle = u64;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(Handle);

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    /// `None` for the host's memory.
    pub fn device(self) -> Option<Device> {
        match self.kind {
            LOCATION_DEVICE => Some(self.id),
            LOCATION_PART_OF_DEVICE => Some(self.id & 0xff),
            _ => None,
        }
    }

    /// The device that a pool at this location is charged to. A pool of managed memory is charged
    /// even if it is on the host.
    pub fn device_of_pool(self, allocation_type: u32) -> Option<Device> {
        self.device()
            .or_else(|| current_device().filter(|_| allocation_type == ALLOCATION_MANAGED))
    }
}

/// The start of `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AllocationProperties {
    kinds: [u32; 2],
    pub location: Location,
}

/// `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolProperties {
    pub allocation_type: u32,
    handle_types: u32,
    pub location: Location,
    rest: [u64; 9],
}

/// The start of `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AllocationNode {
    pub pool: PoolProperties,
    access: [u64; 2],
    pub size: u64,
}

/// The start of `CUgraphNodeParams`. `allocation` is valid only if `kind` is
/// [`NODE_TYPE_MEM_ALLOC`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct NodeParameters {
    pub kind: u32,
    reserved: [u32; 3],
    pub allocation: AllocationNode,
}

/// `CUDA_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array2d<Size> {
    pub width: Size,
    pub height: Size,
    pub format: u32,
    pub channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array3d<Size> {
    pub width: Size,
    pub height: Size,
    pub depth: Size,
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

real_functions! {
    fn cuDeviceGetCount(count: &mut i32);
    fn cuDeviceGetUuid(uuid: &mut [u8; 16], device: Device);
    fn cuDevicePrimaryCtxGetState(device: Device, flags: &mut u32, active: &mut i32);
    fn cuCtxGetCurrent(context: &mut Handle);
    fn cuCtxGetDevice(device: &mut Device);
    fn cuCtxSynchronize();
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: &mut Handle);
    fn cuStreamGetCtx(stream: Stream, context: &mut Handle);
    fn cuStreamIsCapturing(stream: Stream, status: &mut u32);
    fn cuStreamSynchronize(stream: Stream);
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);
    fn cuDeviceGetMemPool(pool: &mut Handle, device: Device);
    fn cuDeviceGetDefaultMemPool(pool: &mut Handle, device: Device);
    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: &mut u64);
    fn cuMemPoolTrimTo(pool: Handle, keep: u64);
    fn cuMemFreeAsync(address: Address, stream: Stream);
    fn cuDeviceGetGraphMemAttribute(device: Device, attribute: u32, value: &mut u64);
    fn cuDeviceGraphMemTrim(device: Device);
    fn cuGraphUpload(graph: Handle, stream: Stream);
    fn cuGraphExecDestroy(graph: Handle);
    fn cuModuleUnload(module: Handle);
    fn cuLibraryUnload(library: Handle);
    fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64);
}

/// The value that a call writes, if it succeeds.
fn query<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == SUCCESS).then_some(value)
}

pub fn device_uuid(device: Device) -> Option<[u8; 16]> {
    query(|uuid| cuDeviceGetUuid(uuid, device))
}

/// What NVIDIA's library reports as free in the current context.
pub fn free_memory() -> Option<u64> {
    query(|free| cuMemGetInfo_v2(free, &mut 0))
}

pub fn current_context() -> Option<Handle> {
    query(cuCtxGetCurrent)
}

pub fn current_device() -> Option<Device> {
    query(cuCtxGetDevice)
}

pub fn primary_context_has_ended(device: Device) -> bool {
    query(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active)) == Some(0)
}

pub fn current_pool(device: Device) -> Option<Handle> {
    query(|pool| cuDeviceGetMemPool(pool, device))
}

/// The device whose default pool this is.
pub fn device_of_default_pool(pool: Handle) -> Option<Device> {
    (0..query(cuDeviceGetCount)?)
        .find(|device| query(|default| cuDeviceGetDefaultMemPool(default, *device)) == Some(pool))
}

pub fn reserved_by_pool(pool: Handle) -> Option<u64> {
    query(|bytes| cuMemPoolGetAttribute(pool, POOL_RESERVED_MEM_CURRENT, bytes))
}

pub fn reserved_by_graphs(device: Device) -> Option<u64> {
    query(|bytes| cuDeviceGetGraphMemAttribute(device, GRAPH_RESERVED_MEM_CURRENT, bytes))
}

/// While the program captures a graph, CUDA forbids some calls and invalidates the capture if they
/// are made. This lifts that rule for the shim's own calls.
pub fn without_disturbing_capture<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = CAPTURE_MODE_RELAXED;
    let exchanged = cuThreadExchangeStreamCaptureMode(&mut mode) == SUCCESS;
    let result = work();
    if exchanged {
        cuThreadExchangeStreamCaptureMode(&mut mode);
    }
    result
}

impl Stream {
    /// The stream that a `_ptsz` function means.
    pub fn per_thread(self) -> Self {
        if self.0 == 0 { STREAM_PER_THREAD } else { self }
    }

    /// Whether its work goes into a graph and is not run.
    pub fn is_capturing(self) -> bool {
        query(|status| cuStreamIsCapturing(self, status))
            .is_some_and(|status| status != CAPTURE_STATUS_NONE)
    }

    pub fn device(self) -> Option<Device> {
        let context = query(|context| cuStreamGetCtx(self, context));
        match context {
            Some(other)
                if context != current_context() && cuCtxPushCurrent_v2(other) == SUCCESS =>
            {
                let device = current_device();
                cuCtxPopCurrent_v2(&mut 0);
                device
            }
            _ => current_device(),
        }
    }
}
