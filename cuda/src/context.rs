//! A CUDA context on one device, and the simple things that a program can ask of it.

use std::ffi::{CString, OsStr, c_int, c_uint};

use nix::unistd::ForkResult;

use crate::{
    error::Error,
    library::{Address, Handle, Library, Lookup, NAME_BUFFER_SIZE},
};

const MULTIPROCESSOR_COUNT: c_int = 16;
const MEM_ATTACH_GLOBAL: c_uint = 1;

/// A block of GPU memory. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Block {
    pub(crate) address: Address,
    size: usize,
}

#[derive(Clone, Copy)]
pub struct Module(Handle);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryInfo {
    pub free: usize,
    pub total: usize,
}

/// A device's primary context, current on the thread that opened it.
pub struct Context {
    pub(crate) library: Library,
    pub(crate) device: c_int,
}

impl Context {
    pub fn open_device(
        library: impl AsRef<OsStr>,
        ordinal: i32,
        lookup: Lookup,
    ) -> Result<Self, Error> {
        let library = Library::load(library, lookup)?;
        let mut device = 0;
        let mut context = 0;
        library.cuInit(0)?;
        library.cuDeviceGet(&mut device, ordinal)?;
        library.cuDevicePrimaryCtxRetain(&mut context, device)?;
        library.cuCtxSetCurrent(context)?;
        Ok(Self { library, device })
    }

    pub fn memory_info(&self) -> Result<MemoryInfo, Error> {
        let mut free = 0;
        let mut total = 0;
        self.library.cuMemGetInfo_v2(&mut free, &mut total)?;
        Ok(MemoryInfo { free, total })
    }

    /// The total memory that the device's properties report.
    pub fn device_total(&self) -> Result<usize, Error> {
        let mut total = 0;
        self.library.cuDeviceTotalMem_v2(&mut total, self.device)?;
        Ok(total)
    }

    pub fn device_count(&self) -> Result<i32, Error> {
        let mut count = 0;
        self.library.cuDeviceGetCount(&mut count)?;
        Ok(count)
    }

    pub fn name(&self) -> Result<String, Error> {
        let mut name = [0; NAME_BUFFER_SIZE];
        let max_length = NAME_BUFFER_SIZE as c_int - 1;
        self.library
            .cuDeviceGetName(&mut name, max_length, self.device)?;
        Ok(String::from_utf8_lossy(&name)
            .trim_end_matches('\0')
            .to_owned())
    }

    /// The number of SMs. Under MPS, it counts only those that this process may use.
    pub fn sm_count(&self) -> Result<i32, Error> {
        let mut count = 0;
        self.library
            .cuDeviceGetAttribute(&mut count, MULTIPROCESSOR_COUNT, self.device)?;
        Ok(count)
    }

    pub fn allocate(&self, size: usize) -> Result<Block, Error> {
        let mut address = 0;
        self.library.cuMemAlloc_v2(&mut address, size)?;
        Ok(Block { address, size })
    }

    pub fn allocate_managed(&self, size: usize) -> Result<Block, Error> {
        let mut address = 0;
        self.library
            .cuMemAllocManaged(&mut address, size, MEM_ATTACH_GLOBAL)?;
        Ok(Block { address, size })
    }

    /// Loads a module from PTX. The simulator reads `text` as the module's size in bytes.
    pub fn load_module(&self, text: &str) -> Result<Module, Error> {
        let text = CString::new(text).unwrap_or_default();
        let mut module = 0;
        self.library.cuModuleLoadData(&mut module, text.as_ptr())?;
        Ok(Module(module))
    }

    /// The simulator reads `name` as the kernel's size in bytes.
    pub fn load_kernel(&self, module: Module, name: &str) -> Result<(), Error> {
        let name = CString::new(name).unwrap_or_default();
        self.library
            .cuModuleGetFunction(&mut 0, module.0, name.as_ptr())
    }

    /// Allocates memory of the host that the GPU can reach. It lasts as long as the process.
    pub fn allocate_pinned(&self, size: usize) -> Result<(), Error> {
        self.library.cuMemAllocHost_v2(&mut 0, size)
    }

    /// Forks a child that only keeps this process's descriptors open, and returns its PID.
    pub fn fork_idle_child(&self) -> Result<i32, Error> {
        // SAFETY: the child makes only system calls, which is safe after a fork.
        unsafe {
            match nix::unistd::fork().map_err(Error::Fork)? {
                ForkResult::Parent { child } => Ok(child.as_raw()),
                ForkResult::Child => loop {
                    nix::unistd::pause();
                },
            }
        }
    }

    /// Makes the GPU write to all of `block`, and waits for it.
    pub fn fill(&self, block: Block) -> Result<(), Error> {
        self.library.cuMemsetD8_v2(block.address, 1, block.size)?;
        self.synchronize()
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        self.library.cuCtxSynchronize()
    }
}
