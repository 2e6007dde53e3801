//! The CUDA driver API, loaded at run time, as far as testing a GPU's limits needs it.
#![allow(unsafe_code)]

use std::{
    ffi::{OsStr, c_int, c_uint, c_void},
    ptr,
};

use libloading::Library;

pub const OUT_OF_MEMORY: c_int = 2;
const MULTIPROCESSOR_COUNT: c_int = 16;
const MEM_ATTACH_GLOBAL: c_uint = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load CUDA; was a GPU given to this container? {0}")]
    Load(#[from] libloading::Error),
    #[error("{call} failed with CUDA error {code}")]
    Call { call: &'static str, code: c_int },
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Call { code: OUT_OF_MEMORY, .. })
    }
}

/// A block of GPU memory. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Block {
    address: u64,
    size: usize,
}

/// A context on `cuda:0`, current on the thread that opened it.
pub struct Context {
    library: Library,
    device: c_int,
}

macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*)) => {{
        // SAFETY: each use spells out the signature that cuda.h gives this symbol, and passes pointers to locals.
        let code = unsafe {
            $library.get::<unsafe extern "C" fn($($kind),*) -> c_int>(stringify!($name).as_bytes())?($($argument),*)
        };
        if code == 0 { Ok(()) } else { Err(Error::Call { call: stringify!($name), code }) }
    }};
}

impl Context {
    pub fn open(library: impl AsRef<OsStr>) -> Result<Self, Error> {
        // SAFETY: libcuda's initialisers have no preconditions.
        let library = unsafe { Library::new(library) }?;
        let (mut device, mut context) = (0, ptr::null_mut());
        call!(library, cuInit(0 => c_uint))?;
        call!(library, cuDeviceGet(&mut device => *mut c_int, 0 => c_int))?;
        call!(library, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, device => c_int))?;
        call!(library, cuCtxSetCurrent(context => *mut c_void))?;
        Ok(Self { library, device })
    }

    pub fn device_count(&self) -> Result<i32, Error> {
        let mut count = 0;
        call!(self.library, cuDeviceGetCount(&mut count => *mut c_int)).map(|()| count)
    }

    pub fn name(&self) -> Result<String, Error> {
        let mut name = [0_u8; 96];
        call!(self.library, cuDeviceGetName(name.as_mut_ptr() => *mut u8, 95 => c_int, self.device => c_int))?;
        Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned())
    }

    /// Under MPS, the SMs that this process may use.
    pub fn sm_count(&self) -> Result<i32, Error> {
        let mut count = 0;
        call!(self.library, cuDeviceGetAttribute(&mut count => *mut c_int, MULTIPROCESSOR_COUNT => c_int, self.device => c_int))?;
        Ok(count)
    }

    pub fn allocate(&self, size: usize) -> Result<Block, Error> {
        let mut address = 0;
        call!(self.library, cuMemAlloc_v2(&mut address => *mut u64, size => usize))?;
        Ok(Block { address, size })
    }

    pub fn allocate_managed(&self, size: usize) -> Result<Block, Error> {
        let mut address = 0;
        call!(self.library, cuMemAllocManaged(&mut address => *mut u64, size => usize, MEM_ATTACH_GLOBAL => c_uint))?;
        Ok(Block { address, size })
    }

    /// Makes the GPU write to all of `block`, and waits for it.
    pub fn fill(&self, block: Block) -> Result<(), Error> {
        call!(self.library, cuMemsetD8_v2(block.address => u64, 1 => u8, block.size => usize))?;
        self.synchronize()
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        call!(self.library, cuCtxSynchronize())
    }
}
