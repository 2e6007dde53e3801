//! The CUDA driver API, loaded at run time, as far as testing a GPU's limits needs it.
#![allow(unsafe_code)]

mod ways;

use std::{
    ffi::{CString, OsStr, c_char, c_int, c_uint, c_void},
    ptr,
};

use libloading::Library;

#[doc(hidden)]
pub use self::ways::{Held, Way};

pub const OUT_OF_MEMORY: c_int = 2;
const NOT_SUPPORTED: c_int = 801;
/// The oldest version of CUDA that has every function used here.
const CUDA_VERSION: c_int = 11040;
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
        matches!(
            self,
            Self::Call {
                code: OUT_OF_MEMORY,
                ..
            }
        )
    }

    /// Whether this GPU or this version of NVIDIA's driver lacks the function.
    pub fn is_not_supported(&self) -> bool {
        matches!(
            self,
            Self::Call {
                code: NOT_SUPPORTED,
                ..
            }
        )
    }
}

/// A block of GPU memory. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Block {
    address: u64,
    size: usize,
}

/// How a program finds CUDA's functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// By their exported names, as a program that is linked with `-lcuda` does.
    Exports,
    /// Through `cuGetProcAddress` where the driver has it, as the CUDA runtime does.
    GetProcAddress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryInfo {
    pub free: usize,
    pub total: usize,
}

struct Functions {
    library: Library,
    lookup: Lookup,
}

impl Functions {
    fn find(&self, name: &'static str) -> Result<*const c_void, Error> {
        type GetProcAddress =
            unsafe extern "C" fn(*const c_char, *mut *const c_void, c_int, u64) -> c_int;
        let mut address = ptr::null();
        // SAFETY: this is the signature in cuda.h, and the other symbol is read only as an address.
        unsafe {
            match self.library.get::<GetProcAddress>(b"cuGetProcAddress") {
                Ok(get) if self.lookup == Lookup::GetProcAddress => {
                    let base_name = CString::new(name.trim_end_matches("_v2")).unwrap_or_default();
                    get(base_name.as_ptr(), &mut address, CUDA_VERSION, 0);
                }
                _ => {
                    address = self
                        .library
                        .get::<*const c_void>(name.as_bytes())
                        .map_or(ptr::null(), |found| *found)
                }
            }
        }
        if address.is_null() {
            Err(Error::Call {
                call: name,
                code: NOT_SUPPORTED,
            })
        } else {
            Ok(address)
        }
    }
}

/// A device's primary context, current on the thread that opened it.
pub struct Context {
    library: Functions,
    device: c_int,
}

macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*)) => {
        $library.find(stringify!($name)).and_then(|address| {
            // SAFETY: each use spells out the signature that cuda.h gives this symbol, and passes pointers to locals.
            let code = unsafe {
                std::mem::transmute::<*const c_void, unsafe extern "C" fn($($kind),*) -> c_int>(address)($($argument),*)
            };
            if code == 0 { Ok(()) } else { Err(Error::Call { call: stringify!($name), code }) }
        })
    };
}
pub(crate) use call;

impl Context {
    /// On `cuda:0`.
    pub fn open(library: impl AsRef<OsStr>) -> Result<Self, Error> {
        Self::open_device(library, 0, Lookup::Exports)
    }

    pub fn open_device(
        library: impl AsRef<OsStr>,
        ordinal: i32,
        lookup: Lookup,
    ) -> Result<Self, Error> {
        // SAFETY: libcuda's initialisers have no preconditions.
        let library = Functions {
            library: unsafe { Library::new(library) }?,
            lookup,
        };
        let (mut device, mut context) = (0, ptr::null_mut());
        call!(library, cuInit(0 => c_uint))?;
        call!(library, cuDeviceGet(&mut device => *mut c_int, ordinal => c_int))?;
        call!(library, cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, device => c_int))?;
        call!(library, cuCtxSetCurrent(context => *mut c_void))?;
        Ok(Self { library, device })
    }

    pub fn memory_info(&self) -> Result<MemoryInfo, Error> {
        let (mut free, mut total) = (0, 0);
        call!(self.library, cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize))?;
        Ok(MemoryInfo { free, total })
    }

    /// The total that the device's properties give.
    pub fn device_total(&self) -> Result<usize, Error> {
        let mut total = 0;
        call!(self.library, cuDeviceTotalMem_v2(&mut total => *mut usize, self.device => c_int))
            .map(|()| total)
    }

    pub fn device_count(&self) -> Result<i32, Error> {
        let mut count = 0;
        call!(self.library, cuDeviceGetCount(&mut count => *mut c_int)).map(|()| count)
    }

    pub fn name(&self) -> Result<String, Error> {
        let mut name = [0_u8; 96];
        call!(self.library, cuDeviceGetName(name.as_mut_ptr() => *mut u8, 95 => c_int, self.device => c_int))?;
        Ok(String::from_utf8_lossy(&name)
            .trim_end_matches('\0')
            .to_owned())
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

    /// `text` is PTX. The simulator reads it as the module's size in bytes.
    pub fn load_module(&self, text: &str) -> Result<(), Error> {
        let text = CString::new(text).unwrap_or_default();
        call!(self.library, cuModuleLoadData(&mut 0 => *mut u64, text.as_ptr() => *const c_char))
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
