//! Loads `libcuda.so.1`, and declares the functions and structures of `cuda.h` that this crate
//! uses.

use std::{
    ffi::{CString, OsStr, c_char, c_int, c_uint, c_void},
    ptr,
};

use crate::error::{Error, NOT_SUPPORTED};

/// Functions that are newer than this version of CUDA are found by their exported names.
const CUDA_VERSION: c_int = 11040;
pub const NAME_BUFFER_SIZE: usize = 96;

/// An address in GPU memory.
pub type Address = u64;
/// Identifies a context, a stream, a pool or another of CUDA's objects.
pub type Handle = u64;

/// How a program finds CUDA's functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// By their exported names, as a program that is linked with `-lcuda` does.
    Exports,
    /// Through `cuGetProcAddress` where the driver has it, as the CUDA runtime does.
    GetProcAddress,
}

/// `CUmemPoolProps`, which also serves as `CUmemAllocationProp` because that starts the same way.
#[repr(C)]
pub struct Properties {
    pub kind: u32,
    pub handle_kinds: u32,
    pub location_kind: u32,
    pub device: c_int,
    pub rest: [u64; 9],
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
pub struct AllocationNode {
    pub properties: Properties,
    pub access: [u64; 2],
    pub size: usize,
    pub address: u64,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
pub struct ArrayShape {
    pub sides: [usize; 3],
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

/// The arguments of each checkpoint call have this size. Zeros are the defaults.
pub type CheckpointOptions = [u64; 8];

pub struct Library {
    loaded: libloading::Library,
    lookup: Lookup,
}

impl Library {
    pub fn load(path: impl AsRef<OsStr>, lookup: Lookup) -> Result<Self, Error> {
        // SAFETY: libcuda's initialisers have no preconditions.
        let loaded = unsafe { libloading::Library::new(path) }?;
        Ok(Self { loaded, lookup })
    }

    /// The address of a function. One that this driver lacks is reported as not supported.
    fn find(&self, name: &'static str) -> Result<*const c_void, Error> {
        let address = match self.lookup {
            Lookup::Exports => self.find_export(name),
            Lookup::GetProcAddress => self
                .ask_get_proc_address(name)
                .filter(|address| !address.is_null())
                .or_else(|| self.find_export(name)),
        };
        match address {
            Some(address) if !address.is_null() => Ok(address),
            _ => Err(Error::Call {
                call: name,
                code: NOT_SUPPORTED,
            }),
        }
    }

    fn find_export(&self, name: &str) -> Option<*const c_void> {
        // SAFETY: the symbol is read only as an address.
        let symbol = unsafe { self.loaded.get::<*const c_void>(name.as_bytes()) };
        Some(*symbol.ok()?)
    }

    /// Returns `None` if the driver has no `cuGetProcAddress`, and null if that does not know the
    /// function.
    fn ask_get_proc_address(&self, name: &str) -> Option<*const c_void> {
        type GetProcAddress =
            unsafe extern "C" fn(*const c_char, *mut *const c_void, c_int, u64) -> c_int;
        let base_name = CString::new(name.trim_end_matches("_v2")).unwrap_or_default();
        let mut address = ptr::null();
        // SAFETY: this is the signature in cuda.h, and both pointers are to locals.
        unsafe {
            let get_proc_address = self
                .loaded
                .get::<GetProcAddress>(b"cuGetProcAddress")
                .ok()?;
            get_proc_address(base_name.as_ptr(), &mut address, CUDA_VERSION, 0);
        }
        Some(address)
    }
}

/// Gives [`Library`] a method for each of these functions, which turns the status into a `Result`.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?);)*) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Library {$(
            pub fn $name(&self, $($argument: $kind),*) -> Result<(), Error> {
                type Function = unsafe extern "C" fn($($kind),*) -> c_int;
                let call = stringify!($name);
                let address = self.find(call)?;
                // SAFETY: each signature below is the one that cuda.h gives that name.
                let code = unsafe {
                    let function = std::mem::transmute::<*const c_void, Function>(address);
                    function($($argument),*)
                };
                if code == 0 { Ok(()) } else { Err(Error::Call { call, code }) }
            }
        )*}
    };
}

functions!(
    fn cuInit(flags: c_uint);
    fn cuDeviceGet(device: &mut c_int, ordinal: c_int);
    fn cuDeviceGetCount(count: &mut c_int);
    fn cuDeviceGetName(name: &mut [u8; NAME_BUFFER_SIZE], length: c_int, device: c_int);
    fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    fn cuDeviceTotalMem_v2(total: &mut usize, device: c_int);
    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    fn cuCtxSetCurrent(context: Handle);
    fn cuCtxSynchronize();
    fn cuModuleLoadData(module: &mut Handle, image: *const c_char);
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);

    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    fn cuMemAlloc_v2(address: &mut Address, size: usize);
    fn cuMemAllocHost_v2(address: &mut usize, size: usize);
    fn cuMemAllocManaged(address: &mut Address, size: usize, flags: c_uint);
    fn cuMemAllocPitch_v2(
        address: &mut Address,
        pitch: &mut usize,
        width: usize,
        height: usize,
        element_size: c_uint,
    );
    fn cuMemsetD8_v2(address: Address, value: u8, size: usize);
    fn cuMemcpyDtoH_v2(host: &mut u8, device: Address, size: usize);
    fn cuMemFree_v2(address: Address);

    fn cuLaunchKernel(
        function: Handle,
        grid_width: c_uint,
        grid_height: c_uint,
        grid_depth: c_uint,
        block_width: c_uint,
        block_height: c_uint,
        block_depth: c_uint,
        shared_memory: c_uint,
        stream: Handle,
        parameters: usize,
        extra: usize,
    );
    fn cuStreamQuery(stream: Handle);
    fn simEncodeVideo(microseconds: c_uint);

    fn cuCheckpointProcessLock(pid: c_uint, options: &mut CheckpointOptions);
    fn cuCheckpointProcessCheckpoint(pid: c_uint, options: &mut CheckpointOptions);
    fn cuCheckpointProcessRestore(pid: c_uint, options: &mut CheckpointOptions);
    fn cuCheckpointProcessUnlock(pid: c_uint, options: &mut CheckpointOptions);

    fn cuArray3DCreate_v2(array: &mut Handle, shape: &ArrayShape);
    fn cuArrayDestroy(array: Handle);
    fn cuMipmappedArrayCreate(array: &mut Handle, shape: &ArrayShape, levels: c_uint);
    fn cuMipmappedArrayDestroy(array: Handle);

    fn cuMemCreate(handle: &mut Handle, size: usize, properties: &Properties, flags: u64);
    fn cuMemRelease(handle: Handle);
    fn cuMemAddressReserve(
        address: &mut Address,
        size: usize,
        alignment: usize,
        wanted: Address,
        flags: u64,
    );
    fn cuMemAddressFree(address: Address, size: usize);
    fn cuMemMap(address: Address, size: usize, offset: usize, handle: Handle, flags: u64);
    fn cuMemUnmap(address: Address, size: usize);

    fn cuMemPoolCreate(pool: &mut Handle, properties: &Properties);
    fn cuMemPoolDestroy(pool: Handle);
    fn cuMemAllocAsync(address: &mut Address, size: usize, stream: Handle);
    fn cuMemAllocFromPoolAsync(address: &mut Address, size: usize, pool: Handle, stream: Handle);
    fn cuMemFreeAsync(address: Address, stream: Handle);

    fn cuStreamCreate(stream: &mut Handle, flags: c_uint);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint);
    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle);

    fn cuGraphCreate(graph: &mut Handle, flags: c_uint);
    fn cuGraphDestroy(graph: Handle);
    fn cuGraphAddMemAllocNode(
        node: &mut Handle,
        graph: Handle,
        dependencies: usize,
        dependency_count: usize,
        parameters: &mut AllocationNode,
    );
    fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64);
    fn cuGraphLaunch(executable: Handle, stream: Handle);
    fn cuGraphExecDestroy(executable: Handle);
    fn cuDeviceGraphMemTrim(device: c_int);
);
