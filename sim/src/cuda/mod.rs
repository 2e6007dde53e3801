//! The exports of `libcuda.so.1`: enough of the driver API to open contexts, allocate in every way,
//! and make load.
#![allow(unsafe_code, non_snake_case)]

mod driver;
mod lookup;
mod memory;

use std::{
    ffi::{CStr, c_char},
    thread,
    time::Duration,
};

use tranche_api::units::Bytes;

use self::{
    driver::{CONTEXT_STACK, Handle, Ordinal, current_context, with},
    memory::{Address, GraphNode},
};
use crate::{
    hardware::cuda_version,
    nvml::exports,
    wire::{Code, MemoryInfo, Node, Request, Root, cuda_error::*},
};

const MULTIPROCESSOR_COUNT: i32 = 16;
const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
const COMPUTE_CAPABILITY_MINOR: i32 = 76;
const LOCATION_DEVICE: u32 = 1;
const POOL_RELEASE_THRESHOLD: u32 = 4;
const POOL_RESERVED: u32 = 5;
const POOL_USED: u32 = 7;
const GRAPH_USED: u32 = 0;
const GRAPH_RESERVED: u32 = 2;
const NODE_TYPE_MEM_ALLOC: u32 = 10;
const ARRAY_WITHOUT_MEMORY: u32 = 0x40 | 0x80;
const PITCH_ALIGNMENT: u64 = 512;
const PAGE: u64 = 2 << 20;
const WORK: Duration = Duration::from_millis(20);

/// An argument that the simulator does not read.
type Unused = usize;

/// The start of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    kinds: [u32; 2],
    location_kind: u32,
    location_id: Ordinal,
}

impl Properties {
    fn device(&self) -> Option<Ordinal> {
        (self.location_kind == LOCATION_DEVICE).then_some(self.location_id)
    }
}

#[repr(C)]
struct AllocationNode {
    properties: Properties,
    unused: [u64; 11],
    size: u64,
    address: Address,
}

#[repr(C)]
struct NodeParameters {
    kind: u32,
    reserved: [u32; 3],
    allocation: AllocationNode,
}

#[repr(C)]
struct Array2d {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

#[repr(C)]
struct Array3d {
    sides: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

fn set<T>(out: Option<&mut T>, value: T) -> Result<(), Code> {
    out.map(|out| *out = value).ok_or(INVALID_VALUE)
}

fn get_proc_address(
    name: *const c_char,
    out: Option<&mut usize>,
    version: i32,
    flags: u64,
) -> Result<bool, Code> {
    if name.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller passes a C string.
    let found = lookup::find(
        &unsafe { CStr::from_ptr(name) }.to_string_lossy(),
        version,
        flags,
    );
    set(out, found.unwrap_or(0)).map(|()| found.is_some())
}

fn device_uuid(out: Option<&mut [u8; 16]>, device: Ordinal) -> Result<(), Code> {
    let uuid = with(|driver| Ok(driver.device(device)?.uuid.clone()))?;
    let digits: String = uuid.split('-').skip(1).collect();
    set(
        out,
        u128::from_str_radix(&digits, 16)
            .map_err(|_| UNKNOWN)?
            .to_be_bytes(),
    )
}

fn create_context(out: Option<&mut Handle>, device: Ordinal) -> Result<(), Code> {
    let out = out.ok_or(INVALID_VALUE)?;
    *out = with(|driver| driver.create_context(device))?;
    CONTEXT_STACK.with_borrow_mut(|stack| stack.push(*out));
    Ok(())
}

fn allocate(out: Option<&mut Address>, size: u64) -> Result<(), Code> {
    let out = out.filter(|_| size > 0).ok_or(INVALID_VALUE)?;
    *out = with(|driver| {
        let address = driver.new_address(Bytes(size));
        driver.allocate(address, Bytes(size))
    })?;
    Ok(())
}

/// What the fault `bypass-shim` hands out in place of the export.
extern "C" fn private_mem_alloc(out: Option<&mut Address>, size: u64) -> Code {
    std::hint::black_box(allocate(out, size)).err().unwrap_or(0)
}

fn allocate_async(
    out: Option<&mut Address>,
    size: u64,
    pool: Option<Handle>,
    stream: Handle,
) -> Result<(), Code> {
    let out = out.ok_or(INVALID_VALUE)?;
    *out = with(|driver| driver.allocate_async(Bytes(size), pool, stream))?;
    Ok(())
}

fn create_array(
    out: Option<&mut Handle>,
    shape: Option<&Array3d>,
    levels: u32,
) -> Result<(), Code> {
    let (out, shape) = out.zip(shape).ok_or(INVALID_VALUE)?;
    let channel_size = match shape.format {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        _ => 4,
    };
    let level_size = |level: u32| {
        let sides = shape.sides.iter().map(|side| (side >> level).max(1));
        Bytes(sides.fold(
            channel_size * u64::from(shape.channels),
            u64::saturating_mul,
        ))
    };
    let size = (0..levels.min(32))
        .filter(|_| shape.flags & ARRAY_WITHOUT_MEMORY == 0)
        .map(level_size)
        .sum();
    *out = with(|driver| {
        let handle = driver.new_handle();
        driver.allocate(handle, size)
    })?;
    Ok(())
}

fn add_allocation_node(
    out: Option<&mut Handle>,
    graph: Handle,
    node: Option<&mut AllocationNode>,
) -> Result<(), Code> {
    let node = node.ok_or(INVALID_VALUE)?;
    let (device, size) = (
        node.properties.device().ok_or(INVALID_VALUE)?,
        Bytes(node.size),
    );
    with(|driver| {
        node.address = driver.new_address(size);
        driver.add_node(
            graph,
            GraphNode::Allocate {
                device,
                address: node.address,
                size,
            },
        )?;
        set(out, driver.new_handle())
    })
}

fn add_node(
    out: Option<&mut Handle>,
    graph: Handle,
    node: Option<&mut NodeParameters>,
) -> Result<(), Code> {
    match node.ok_or(INVALID_VALUE)? {
        NodeParameters {
            kind: NODE_TYPE_MEM_ALLOC,
            allocation,
            ..
        } => add_allocation_node(out, graph, Some(allocation)),
        _ => set(out, with(|driver| Ok(driver.new_handle()))?),
    }
}

// The library and its devices.
exports! {
    fn cuInit(_flags: u32) { driver::initialise() }

    fn cuDriverGetVersion(out: Option<&mut i32>) {
        let node: Node = Root::own().ok_or(NO_DEVICE)?.call(&Request::Node).map_err(|_| NO_DEVICE)?;
        set(out, cuda_version(&node.driver))
    }

    fn cuGetProcAddress(name: *const c_char, out: Option<&mut usize>, version: i32, flags: u64) {
        get_proc_address(name, out, version, flags)?.then_some(()).ok_or(NOT_FOUND)
    }

    fn cuGetProcAddress_v2(name: *const c_char, out: Option<&mut usize>, version: i32, flags: u64, missing: Option<&mut u32>) {
        let found = get_proc_address(name, out, version, flags)?;
        set(missing, u32::from(!found)).or(Ok(()))
    }

    fn cuDeviceGetCount(out: Option<&mut i32>) { set(out, with(|driver| Ok(driver.devices.len() as i32))?) }
    fn cuDeviceGet(out: Option<&mut i32>, device: Ordinal) { with(|driver| driver.device(device).and_then(|_| set(out, device))) }
    fn cuDeviceGetUuid(out: Option<&mut [u8; 16]>, device: Ordinal) { device_uuid(out, device) }
    fn cuDeviceGetUuid_v2(out: Option<&mut [u8; 16]>, device: Ordinal) { device_uuid(out, device) }
    fn cuDeviceTotalMem_v2(out: Option<&mut u64>, device: Ordinal) { set(out, with(|driver| driver.total_memory(device))?.0) }

    fn cuDeviceGetName(out: *mut u8, size: i32, device: Ordinal) {
        let name = with(|driver| Ok(driver.device(device)?.name.clone()))?;
        let room = usize::try_from(size).ok().filter(|room| *room > 0 && !out.is_null()).ok_or(INVALID_VALUE)?;
        // SAFETY: the caller passes a buffer of `size` bytes.
        let buffer = unsafe { std::slice::from_raw_parts_mut(out, room) };
        buffer.fill(0);
        buffer.iter_mut().zip(name.bytes().take(room - 1)).for_each(|(slot, byte)| *slot = byte);
        Ok(())
    }

    fn cuDeviceGetAttribute(out: Option<&mut u32>, attribute: i32, device: Ordinal) {
        set(out, with(|driver| match attribute {
            MULTIPROCESSOR_COUNT => driver.sm_count(device),
            COMPUTE_CAPABILITY_MAJOR => Ok(driver.device(device)?.compute_capability.0),
            COMPUTE_CAPABILITY_MINOR => Ok(driver.device(device)?.compute_capability.1),
            _ => Err(INVALID_VALUE),
        })?)
    }
}

// Contexts, streams and work.
exports! {
    fn cuDevicePrimaryCtxRetain(out: Option<&mut Handle>, device: Ordinal) { set(out, with(|driver| driver.retain_primary(device))?) }
    fn cuDevicePrimaryCtxRelease_v2(device: Ordinal) { with(|driver| driver.release_primary(device)) }
    fn cuDevicePrimaryCtxReset_v2(device: Ordinal) { with(|driver| driver.reset_primary(device)) }

    fn cuDevicePrimaryCtxGetState(device: Ordinal, flags: Option<&mut u32>, active: Option<&mut i32>) {
        set(flags, 0).and(set(active, with(|driver| Ok(driver.primary_context(device).is_some().into()))?))
    }

    fn cuCtxCreate_v2(out: Option<&mut Handle>, _flags: u32, device: Ordinal) { create_context(out, device) }
    fn cuCtxCreate_v3(out: Option<&mut Handle>, _affinities: Unused, _count: i32, _flags: u32, device: Ordinal) { create_context(out, device) }
    fn cuCtxCreate_v4(out: Option<&mut Handle>, _parameters: Unused, _flags: u32, device: Ordinal) { create_context(out, device) }

    fn cuCtxDestroy_v2(context: Handle) {
        CONTEXT_STACK.with_borrow_mut(|stack| stack.pop_if(|current| *current == context));
        with(|driver| driver.destroy_context(context))
    }

    fn cuCtxSetCurrent(context: Handle) {
        CONTEXT_STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        with(|driver| driver.device_of(context))?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(out: Option<&mut Handle>) {
        let popped = CONTEXT_STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
        set(out, popped).or(Ok(()))
    }

    fn cuCtxGetCurrent(out: Option<&mut Handle>) { set(out, current_context()) }
    fn cuCtxGetDevice(out: Option<&mut Ordinal>) { set(out, with(|driver| driver.current_device())?) }

    // It spoils every capture that is open.
    fn cuCtxSynchronize() {
        with(|driver| {
            driver.memory.captures.clear();
            driver.synchronize()
        })
    }

    fn cuStreamCreate(out: Option<&mut Handle>, _flags: u32) {
        with(|driver| {
            driver.current_device()?;
            let stream = driver.new_handle();
            driver.streams.insert(stream, current_context());
            set(out, stream)
        })
    }

    fn cuStreamDestroy_v2(stream: Handle) { with(|driver| driver.streams.remove(&stream).map(drop).ok_or(INVALID_VALUE)) }
    fn cuStreamGetCtx(stream: Handle, out: Option<&mut Handle>) { set(out, with(|driver| Ok(driver.context_of(stream)))?) }
    fn cuStreamSynchronize(_stream: Handle) { with(|driver| driver.synchronize()) }
    fn cuStreamSynchronize_ptsz(_stream: Handle) { with(|driver| driver.synchronize()) }

    fn cuMemsetD8_v2(_address: Address, _value: u8, _size: u64) {
        thread::sleep(WORK);
        with(|driver| driver.call_in_context(&Request::Work { millis: WORK.as_millis() as u64 }))
    }
}

// Blocks, arrays and virtual memory.
exports! {
    // Either pointer may be null.
    fn cuMemGetInfo_v2(free: Option<&mut u64>, total: Option<&mut u64>) {
        let info: MemoryInfo = with(|driver| driver.call_in_context(&Request::MemoryInfo))?;
        let _ = (set(free, info.free.0), set(total, info.total.0));
        Ok(())
    }

    fn cuMemGetInfo(free: Option<&mut u32>, total: Option<&mut u32>) {
        let info: MemoryInfo = with(|driver| driver.call_in_context(&Request::MemoryInfo))?;
        let narrow = |size: Bytes| u32::try_from(size.0).unwrap_or(u32::MAX);
        let _ = (set(free, narrow(info.free)), set(total, narrow(info.total)));
        Ok(())
    }

    fn cuMemAlloc_v2(out: Option<&mut Address>, size: u64) { allocate(out, size) }
    fn cuMemFree_v2(address: Address) { if address == 0 { Ok(()) } else { with(|driver| driver.free(address)) } }

    fn cuMemAllocPitch_v2(out: Option<&mut Address>, pitch: Option<&mut u64>, width: u64, height: u64, _element: u32) {
        let row = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(INVALID_VALUE)?;
        set(pitch, row).and_then(|()| allocate(out, row.saturating_mul(height)))
    }

    // Managed memory counts against none of NVIDIA's limits.
    fn cuMemAllocManaged(out: Option<&mut Address>, size: u64, _flags: u32) {
        set(out, with(|driver| {
            let address = driver.new_address(Bytes(size));
            driver.allocate(address, Bytes(0))
        })?)
    }

    fn cuArrayCreate_v2(out: Option<&mut Handle>, shape: Option<&Array2d>) {
        let &Array2d { width, height, format, channels } = shape.ok_or(INVALID_VALUE)?;
        create_array(out, Some(&Array3d { sides: [width, height, 0], format, channels, flags: 0 }), 1)
    }

    fn cuArray3DCreate_v2(out: Option<&mut Handle>, shape: Option<&Array3d>) { create_array(out, shape, 1) }
    fn cuMipmappedArrayCreate(out: Option<&mut Handle>, shape: Option<&Array3d>, levels: u32) { create_array(out, shape, levels) }
    fn cuArrayDestroy(array: Handle) { with(|driver| driver.free(array)) }
    fn cuMipmappedArrayDestroy(array: Handle) { with(|driver| driver.free(array)) }

    fn cuMemGetAllocationGranularity(out: Option<&mut u64>, _properties: Unused, _option: u32) { set(out, PAGE) }

    fn cuMemCreate(out: Option<&mut Handle>, size: u64, properties: Option<&Properties>, _flags: u64) {
        let properties = properties.filter(|_| size > 0 && size.is_multiple_of(PAGE)).ok_or(INVALID_VALUE)?;
        set(out, with(|driver| driver.create_physical(properties.device(), Bytes(size)))?)
    }

    fn cuMemAddressReserve(out: Option<&mut Address>, size: u64, _alignment: u64, _wanted: Address, _flags: u64) {
        set(out, with(|driver| Ok(driver.new_address(Bytes(size))))?)
    }

    fn cuMemAddressFree(_address: Address, _size: u64) { with(|_| Ok(())) }
    fn cuMemSetAccess(_address: Address, _size: u64, _access: Unused, _count: u64) { with(|_| Ok(())) }
    fn cuMemRelease(handle: Handle) { with(|driver| driver.release_physical(handle)) }
    fn cuMemMap(address: Address, size: u64, _offset: u64, handle: Handle, _flags: u64) { with(|driver| driver.map(address, size, handle)) }
    fn cuMemUnmap(address: Address, size: u64) { with(|driver| driver.unmap(address, size)) }
    fn cuMemRetainAllocationHandle(out: Option<&mut Handle>, address: Address) { set(out, with(|driver| driver.retain_mapped(address))?) }
}

// Pools.
exports! {
    fn cuMemAllocAsync(out: Option<&mut Address>, size: u64, stream: Handle) { allocate_async(out, size, None, stream) }
    fn cuMemAllocAsync_ptsz(out: Option<&mut Address>, size: u64, stream: Handle) { allocate_async(out, size, None, stream) }
    fn cuMemAllocFromPoolAsync(out: Option<&mut Address>, size: u64, pool: Handle, stream: Handle) { allocate_async(out, size, Some(pool), stream) }
    fn cuMemAllocFromPoolAsync_ptsz(out: Option<&mut Address>, size: u64, pool: Handle, stream: Handle) { allocate_async(out, size, Some(pool), stream) }
    fn cuMemFreeAsync(address: Address, stream: Handle) { with(|driver| driver.free_async(address, stream)) }
    fn cuMemFreeAsync_ptsz(address: Address, stream: Handle) { with(|driver| driver.free_async(address, stream)) }
    fn cuDeviceGetDefaultMemPool(out: Option<&mut Handle>, device: Ordinal) { set(out, with(|driver| driver.default_pool(device))?) }
    fn cuDeviceGetMemPool(out: Option<&mut Handle>, device: Ordinal) { set(out, with(|driver| driver.default_pool(device))?) }
    fn cuMemPoolTrimTo(pool: Handle, keep: u64) { with(|driver| driver.trim(pool, Bytes(keep))) }

    fn cuMemPoolCreate(out: Option<&mut Handle>, properties: Option<&Properties>) {
        let device = properties.ok_or(INVALID_VALUE)?.device();
        set(out, with(|driver| Ok(driver.create_pool(device)))?)
    }

    // Only the pool of managed memory is simulated.
    fn cuMemGetDefaultMemPool(out: Option<&mut Handle>, _location: Unused, _kind: u32) {
        set(out, with(|driver| Ok(driver.create_pool(None)))?)
    }

    // Blocks that are still in use outlive it.
    fn cuMemPoolDestroy(pool: Handle) {
        with(|driver| {
            let state = driver.pool(pool)?;
            state.destroyed = true;
            state.freed_on_stream = Bytes(0);
            driver.trim(pool, Bytes(0))
        })
    }

    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, out: Option<&mut u64>) {
        let pool = with(|driver| driver.pool(pool).copied())?;
        match attribute {
            POOL_RELEASE_THRESHOLD => set(out, pool.release_threshold.0),
            POOL_RESERVED => set(out, pool.reserved.0),
            POOL_USED => set(out, pool.used.0),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: Option<&u64>) {
        let value = value.filter(|_| attribute == POOL_RELEASE_THRESHOLD).ok_or(INVALID_VALUE)?;
        with(|driver| driver.pool(pool).map(|pool| pool.release_threshold = Bytes(*value)))
    }
}

// Graphs. Their nodes run in the order in which they were added.
exports! {
    fn cuGraphCreate(out: Option<&mut Handle>, _flags: u32) { set(out, with(|driver| Ok(driver.create_graph(Vec::new())))?) }
    fn cuGraphDestroy(graph: Handle) { with(|driver| driver.memory.graphs.remove(&graph).map(drop).ok_or(INVALID_VALUE)) }
    fn cuGraphExecDestroy(graph: Handle) { with(|driver| driver.memory.graphs.remove(&graph).map(drop).ok_or(INVALID_VALUE)) }
    fn cuGraphUpload(graph: Handle, _stream: Handle) { with(|driver| driver.upload(graph)) }
    fn cuGraphUpload_ptsz(graph: Handle, _stream: Handle) { with(|driver| driver.upload(graph)) }
    fn cuGraphLaunch(graph: Handle, _stream: Handle) { with(|driver| driver.launch(graph)) }
    fn cuGraphLaunch_ptsz(graph: Handle, _stream: Handle) { with(|driver| driver.launch(graph)) }

    fn cuGraphAddMemAllocNode(out: Option<&mut Handle>, graph: Handle, _after: Unused, _count: u64, node: Option<&mut AllocationNode>) {
        add_allocation_node(out, graph, node)
    }

    fn cuGraphAddNode(out: Option<&mut Handle>, graph: Handle, _after: Unused, _count: u64, node: Option<&mut NodeParameters>) {
        add_node(out, graph, node)
    }

    fn cuGraphAddNode_v2(out: Option<&mut Handle>, graph: Handle, _after: Unused, _edges: Unused, _count: u64, node: Option<&mut NodeParameters>) {
        add_node(out, graph, node)
    }

    fn cuGraphAddMemFreeNode(out: Option<&mut Handle>, graph: Handle, _after: Unused, _count: u64, address: Address) {
        with(|driver| driver.add_node(graph, GraphNode::Free(address)).and_then(|()| set(out, driver.new_handle())))
    }

    fn cuGraphInstantiateWithFlags(out: Option<&mut Handle>, graph: Handle, _flags: u64) {
        with(|driver| {
            let nodes = driver.graph(graph)?.clone();
            set(out, driver.create_graph(nodes))
        })
    }

    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) {
        with(|driver| {
            let graph = driver.create_graph(Vec::new());
            driver.memory.captures.insert(stream, graph);
            Ok(())
        })
    }

    fn cuStreamEndCapture(stream: Handle, out: Option<&mut Handle>) {
        set(out, with(|driver| driver.memory.captures.remove(&stream).ok_or(INVALID_VALUE))?)
    }

    fn cuStreamIsCapturing(stream: Handle, out: Option<&mut u32>) {
        set(out, with(|driver| Ok(driver.memory.captures.contains_key(&stream).into()))?)
    }

    fn cuDeviceGraphMemTrim(device: Ordinal) {
        with(|driver| {
            let pool = driver.graph_pool(device)?;
            driver.trim(pool, Bytes(0))
        })
    }

    fn cuDeviceGetGraphMemAttribute(device: Ordinal, attribute: u32, out: Option<&mut u64>) {
        let pool = with(|driver| {
            let pool = driver.graph_pool(device)?;
            driver.pool(pool).copied()
        })?;
        match attribute {
            GRAPH_USED => set(out, pool.used.0),
            GRAPH_RESERVED => set(out, pool.reserved.0),
            _ => Err(INVALID_VALUE),
        }
    }
}

// Modules.
exports! {
    // A module's code takes memory through no allocating call. The simulator takes its size from the image's text.
    fn cuModuleLoadData(out: Option<&mut Handle>, image: *const c_char) {
        if image.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: an image for the simulator is a C string, as PTX is.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
        let size = text.parse().unwrap_or(Bytes(PAGE));
        set(out, with(|driver| {
            let handle = driver.new_handle();
            driver.allocate(handle, size)
        })?)
    }

    fn cuModuleUnload(module: Handle) { with(|driver| driver.free(module)) }
}
