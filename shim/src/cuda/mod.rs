//! The functions that the shim exports as `libcuda.so.1`. Each one passes its call to the module
//! that counts that kind of memory. In the list, `real` calls NVIDIA's function of the same name.
//!
//! A name without `_v2` is the old form, whose sizes have 32 bits. In a function whose name ends in
//! `_ptsz`, the null stream means the calling thread's own stream.

mod api;
mod arrays;
mod blocks;
mod captures;
mod code;
mod contexts;
mod copies;
mod current;
mod environment;
mod graphs;
mod launches;
mod pools;
mod process;
mod refusals;
mod totals;
mod virtual_memory;
mod waiting;

use self::api::{
    Address, AllocationNode, AllocationProperties, Array2d, Array3d, Device, Handle, LIBRARY,
    Location, MISSING_FUNCTION, NodeParameters, PoolProperties, Stream,
};
use crate::{
    activity,
    wrap::{Pointer, SUCCESS, Status, wrappers},
};

/// An argument that the shim only passes on.
type Opaque = usize;

wrappers! {
    |real| then refusals::record;
    fn cuGetProcAddress(name: Opaque, function: Pointer<usize>, version: i32, flags: u64)
        => replace_with_wrapper(function, real());
    fn cuGetProcAddress_v2(
        name: Opaque, function: Pointer<usize>, version: i32, flags: u64, found: Opaque
    ) => replace_with_wrapper(function, real());

    fn cuInit(flags: u32) => environment::initialise(real);

    fn cuMemGetInfo(free: Pointer<u32>, total: Pointer<u32>)
        => totals::free_and_total(free, total, real());
    fn cuMemGetInfo_v2(free: Pointer<u64>, total: Pointer<u64>)
        => totals::free_and_total(free, total, real());
    fn cuDeviceTotalMem(total: Pointer<u32>, device: Device)
        => totals::total(total, device, real());
    fn cuDeviceTotalMem_v2(total: Pointer<u64>, device: Device)
        => totals::total(total, device, real());

    fn cuDevicePrimaryCtxRetain(context: Pointer<Handle>, device: Device)
        => contexts::retain_primary(context, device, real);
    fn cuDevicePrimaryCtxRelease(device: Device) => contexts::release_primary(device, real());
    fn cuDevicePrimaryCtxRelease_v2(device: Device) => contexts::release_primary(device, real());
    fn cuDevicePrimaryCtxReset(device: Device) => contexts::reset_primary(device, real());
    fn cuDevicePrimaryCtxReset_v2(device: Device) => contexts::reset_primary(device, real());
    fn cuCtxCreate(context: Pointer<Handle>, flags: u32, device: Device)
        => contexts::create(context, device, real);
    fn cuCtxCreate_v2(context: Pointer<Handle>, flags: u32, device: Device)
        => contexts::create(context, device, real);
    fn cuCtxCreate_v3(
        context: Pointer<Handle>, affinities: Opaque, count: i32, flags: u32, device: Device
    ) => contexts::create(context, device, real);
    fn cuCtxCreate_v4(context: Pointer<Handle>, parameters: Opaque, flags: u32, device: Device)
        => contexts::create(context, device, real);
    fn cuCtxDestroy(context: Handle) => contexts::destroy(context, real());
    fn cuCtxDestroy_v2(context: Handle) => contexts::destroy(context, real());

    fn cuModuleLoad(module: Pointer<Handle>, path: Opaque)
        => code::load(module, api::cuModuleUnload, real);
    fn cuModuleLoadData(module: Pointer<Handle>, image: Opaque)
        => code::load(module, api::cuModuleUnload, real);
    fn cuModuleLoadDataEx(
        module: Pointer<Handle>, image: Opaque, count: u32, options: Opaque, values: Opaque
    ) => code::load(module, api::cuModuleUnload, real);
    fn cuModuleLoadFatBinary(module: Pointer<Handle>, image: Opaque)
        => code::load(module, api::cuModuleUnload, real);
    fn cuLibraryLoadData(
        library: Pointer<Handle>,
        image: Opaque,
        jit_options: Opaque,
        jit_values: Opaque,
        jit_count: u32,
        options: Opaque,
        values: Opaque,
        count: u32
    ) => code::load(library, api::cuLibraryUnload, real);
    fn cuLibraryLoadFromFile(
        library: Pointer<Handle>,
        path: Opaque,
        jit_options: Opaque,
        jit_values: Opaque,
        jit_count: u32,
        options: Opaque,
        values: Opaque,
        count: u32
    ) => code::load(library, api::cuLibraryUnload, real);
    fn cuGraphInstantiate(
        executable: Pointer<Handle>, graph: Handle, node: Opaque, log: Opaque, log_size: u64
    ) => code::load(executable, api::cuGraphExecDestroy, real);
    fn cuGraphInstantiate_v2(
        executable: Pointer<Handle>, graph: Handle, node: Opaque, log: Opaque, log_size: u64
    ) => code::load(executable, api::cuGraphExecDestroy, real);
    fn cuGraphInstantiateWithFlags(executable: Pointer<Handle>, graph: Handle, flags: u64)
        => code::load(executable, api::cuGraphExecDestroy, real);
    fn cuGraphInstantiateWithParams(executable: Pointer<Handle>, graph: Handle, parameters: Opaque)
        => code::load(executable, api::cuGraphExecDestroy, real);
    fn cuGraphInstantiateWithParams_ptsz(
        executable: Pointer<Handle>, graph: Handle, parameters: Opaque
    ) => code::load(executable, api::cuGraphExecDestroy, real);
    fn cuCtxSetLimit(limit: u32, value: u64) => code::load_for_good(real);
    fn cuFuncLoad(function: Opaque) => code::load_for_good(real);
    fn cuKernelGetFunction(function: Opaque, kernel: Opaque) => code::load_for_good(real);
    fn cuLibraryGetModule(module: Opaque, library: Opaque) => code::load_for_good(real);
    fn cuModuleGetFunction(function: Opaque, module: Opaque, name: Opaque)
        => code::load_for_good(real);

    fn cuMemAlloc(address: Pointer<u32>, size: u32) => blocks::allocate(address, size.into(), real);
    fn cuMemAlloc_v2(address: Pointer<u64>, size: u64) => blocks::allocate(address, size, real);
    fn cuMemAllocManaged(address: Pointer<u64>, size: u64, flags: u32)
        => blocks::allocate(address, size, real);
    fn cuMemAllocPitch(
        address: Pointer<u32>, pitch: Pointer<u32>, width: u32, height: u32, element: u32
    ) => blocks::allocate_pitched(address, pitch, width, height, real);
    fn cuMemAllocPitch_v2(
        address: Pointer<u64>, pitch: Pointer<u64>, width: u64, height: u64, element: u32
    ) => blocks::allocate_pitched(address, pitch, width, height, real);
    fn cuMemFree(address: u32) => blocks::free(address.into(), real);
    fn cuMemFree_v2(address: Address) => blocks::free(address, real);

    fn cuMemCreate(
        handle: Pointer<Handle>, size: u64, properties: Pointer<AllocationProperties>, flags: u64
    ) => virtual_memory::create(handle, size, properties, real);
    fn cuMemRetainAllocationHandle(handle: Pointer<Handle>, address: Address)
        => virtual_memory::retain(handle, address, real());
    fn cuMemRelease(handle: Handle) => virtual_memory::release(handle, real);
    fn cuMemMap(address: Address, size: u64, offset: u64, handle: Handle, flags: u64)
        => virtual_memory::map(address, size, handle, real());
    fn cuMemUnmap(address: Address, size: u64) => virtual_memory::unmap(address, size, real);

    fn cuMemAllocAsync(address: Pointer<u64>, size: u64, stream: Stream)
        => blocks::allocate_async(address, size, None, stream, real);
    fn cuMemAllocAsync_ptsz(address: Pointer<u64>, size: u64, stream: Stream)
        => blocks::allocate_async(address, size, None, stream.per_thread(), real);
    fn cuMemAllocFromPoolAsync(address: Pointer<u64>, size: u64, pool: Handle, stream: Stream)
        => blocks::allocate_async(address, size, Some(pool), stream, real);
    fn cuMemAllocFromPoolAsync_ptsz(address: Pointer<u64>, size: u64, pool: Handle, stream: Stream)
        => blocks::allocate_async(address, size, Some(pool), stream.per_thread(), real);
    fn cuMemFreeAsync(address: Address, stream: Stream) => blocks::free(address, real);
    fn cuMemFreeAsync_ptsz(address: Address, stream: Stream) => blocks::free(address, real);
    fn cuMemPoolCreate(pool: Pointer<Handle>, properties: Pointer<PoolProperties>)
        => pools::create(pool, properties, real());
    fn cuMemGetDefaultMemPool(pool: Pointer<Handle>, location: Pointer<Location>, kind: u32)
        => pools::track_returned(pool, location.get(), kind, real());
    fn cuMemGetMemPool(pool: Pointer<Handle>, location: Pointer<Location>, kind: u32)
        => pools::track_returned(pool, location.get(), kind, real());
    fn cuMemPoolDestroy(pool: Handle) => pools::destroy(pool, real);
    fn cuMemPoolTrimTo(pool: Handle, keep: u64) => pools::recount_after(real());
    // A pool gives memory back when the program synchronises.
    fn cuCtxSynchronize() => pools::recount_after(activity::wait(real));
    fn cuCtxSynchronize_v2(context: Handle) => pools::recount_after(activity::wait(real));
    fn cuEventSynchronize(event: Handle) => pools::recount_after(activity::wait(real));
    fn cuStreamSynchronize(stream: Stream) => pools::recount_after(activity::wait(real));
    fn cuStreamSynchronize_ptsz(stream: Stream) => pools::recount_after(activity::wait(real));
    fn cuEventQuery(event: Handle) => activity::query(real());
    fn cuStreamQuery(stream: Stream) => activity::query(real());
    fn cuStreamQuery_ptsz(stream: Stream) => activity::query(real());

    fn cuArrayCreate(array: Pointer<Handle>, shape: Pointer<Array2d<u32>>)
        => arrays::create_2d(array, shape, real);
    fn cuArrayCreate_v2(array: Pointer<Handle>, shape: Pointer<Array2d<u64>>)
        => arrays::create_2d(array, shape, real);
    fn cuArray3DCreate(array: Pointer<Handle>, shape: Pointer<Array3d<u32>>)
        => arrays::create(array, shape, 1, real);
    fn cuArray3DCreate_v2(array: Pointer<Handle>, shape: Pointer<Array3d<u64>>)
        => arrays::create(array, shape, 1, real);
    fn cuMipmappedArrayCreate(array: Pointer<Handle>, shape: Pointer<Array3d<u64>>, levels: u32)
        => arrays::create(array, shape, levels, real);
    fn cuArrayDestroy(array: Handle) => arrays::destroy(array, real);
    fn cuMipmappedArrayDestroy(array: Handle) => arrays::destroy(array, real);

    fn cuStreamBeginCapture(stream: Stream) => captures::begin(real);
    fn cuStreamBeginCapture_ptsz(stream: Stream) => captures::begin(real);
    fn cuStreamBeginCapture_v2(stream: Stream, mode: u32) => captures::begin(real);
    fn cuStreamBeginCapture_v2_ptsz(stream: Stream, mode: u32) => captures::begin(real);
    fn cuStreamBeginCaptureToGraph(
        stream: Stream, graph: Handle, after: Opaque, edges: Opaque, count: u64, mode: u32
    ) => captures::begin(real);
    fn cuStreamBeginCaptureToGraph_ptsz(
        stream: Stream, graph: Handle, after: Opaque, edges: Opaque, count: u64, mode: u32
    ) => captures::begin(real);
    fn cuStreamBeginRecaptureToGraph(
        stream: Stream, mode: u32, graph: Handle, callback: Opaque, data: Opaque
    ) => captures::begin(real);
    fn cuStreamBeginRecaptureToGraph_ptsz(
        stream: Stream, mode: u32, graph: Handle, callback: Opaque, data: Opaque
    ) => captures::begin(real);
    fn cuStreamEndCapture(stream: Stream, graph: Opaque) => captures::end(stream, real);
    fn cuStreamEndCapture_ptsz(stream: Stream, graph: Opaque)
        => captures::end(stream.per_thread(), real);

    fn cuGraphAddMemAllocNode(
        node: Opaque, graph: Handle, after: Opaque, count: u64, parameters: Pointer<AllocationNode>
    ) => graphs::add_allocation_node(parameters.get(), real);
    fn cuGraphAddNode(
        node: Opaque, graph: Handle, after: Opaque, count: u64, parameters: Pointer<NodeParameters>
    ) => graphs::add_node(parameters, real);
    fn cuGraphAddNode_v2(
        node: Opaque,
        graph: Handle,
        after: Opaque,
        edges: Opaque,
        count: u64,
        parameters: Pointer<NodeParameters>
    ) => graphs::add_node(parameters, real);
    fn cuGraphAddNode_v3(
        node: Opaque,
        graph: Handle,
        after: Opaque,
        edges: Opaque,
        count: u64,
        parameters: Pointer<NodeParameters>
    ) => graphs::add_node(parameters, real);
    fn cuGraphUpload(graph: Handle, stream: Stream) => graphs::upload(stream, real);
    fn cuGraphUpload_ptsz(graph: Handle, stream: Stream)
        => graphs::upload(stream.per_thread(), real);
    fn cuGraphLaunch(graph: Handle, stream: Stream) => graphs::launch(graph, stream, real);
    fn cuGraphLaunch_ptsz(graph: Handle, stream: Stream)
        => graphs::launch(graph, stream.per_thread(), real);
    fn cuDeviceGraphMemTrim(device: Device) => pools::recount_after(real());
}

/// The CUDA runtime gets its functions from `cuGetProcAddress`, which returns the addresses of
/// NVIDIA's own exports. Comparing addresses needs no table of which name means which function in
/// which version of CUDA.
fn replace_with_wrapper(function: Pointer<usize>, status: Status) -> Status {
    if status == SUCCESS {
        function.update(|real| {
            let wrapper = wrapper_of(real).or_else(|| launches::wrapper_of(real));
            wrapper.or_else(|| copies::wrapper_of(real)).unwrap_or(real)
        });
    }
    status
}
