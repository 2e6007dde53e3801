//! The one module that calls NVML, NVIDIA's management library. The rest of the driver sees the
//! plain values of [`super::gpu`].
#![allow(unsafe_code)]

mod links;
mod sample;
mod snapshot;
mod xids;

use std::{
    collections::BTreeSet,
    ffi::{CString, c_char, c_uint, c_void},
    path::{Path, PathBuf},
};

pub use nvml_wrapper::error::NvmlError as Error;
use nvml_wrapper::{
    Device, Nvml, bitmasks::InitFlags, enum_wrappers::device::ComputeMode, error::nvml_try,
};
use tranche_api::units::Bytes;

pub use self::xids::{Xid, XidWatch};

/// The compute mode in which any number of processes can use a GPU.
pub const DEFAULT_MODE: u32 = 0;
/// The compute mode in which only one process can use a GPU. Under MPS, that is the server.
pub const EXCLUSIVE_PROCESS: u32 = 3;

/// The argument of both memory limit calls. The setter does not read the last field.
#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

/// NVML's code, which is in memory but has not been started and so keeps no GPU in use.
///
/// It can still be opened after a package upgrade has deleted its file, because the loader finds it
/// by its path. It is then the only NVML that works with the loaded kernel module.
pub struct Loaded {
    path: PathBuf,
    _code: libloading::Library,
}

impl Loaded {
    pub fn load(path: &Path) -> Result<Self, Error> {
        // SAFETY: this is NVIDIA's library, whose initialisers are safe to run.
        let code = unsafe { libloading::Library::new(path) }?;
        Ok(Self {
            path: path.into(),
            _code: code,
        })
    }

    pub fn open(&self) -> Result<Library, Error> {
        Library::open(&self.path)
    }

    /// Opens NVML without touching the GPUs that have these indexes, so that they can be reset.
    pub fn open_except(&self, left_out: &BTreeSet<u32>) -> Result<Library, Error> {
        let mut library = Library::start(&self.path, InitFlags::NO_ATTACH)?;
        library.left_out.clone_from(left_out);
        Ok(library)
    }
}

/// An open NVML. It keeps its GPUs from being reset, and the kernel module from being unloaded.
pub struct Library {
    nvml: Nvml,
    /// The same library again, for the calls of driver 615 that `nvml_wrapper` does not have.
    raw: libloading::Library,
    /// The indexes of the GPUs that no call may touch.
    left_out: BTreeSet<u32>,
    links: parking_lot::Mutex<Option<links::Links>>,
}

impl Library {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::start(path, InitFlags::empty())
    }

    fn start(path: &Path, flags: InitFlags) -> Result<Self, Error> {
        let nvml = Nvml::builder()
            .lib_path(path.as_os_str())
            .flags(flags)
            .init()?;
        // SAFETY: the wrapper has just loaded this file, so no initialiser runs again.
        let raw = unsafe { libloading::Library::new(path) }?;
        Ok(Self {
            nvml,
            raw,
            left_out: BTreeSet::new(),
            links: Default::default(),
        })
    }

    fn indexes(&self) -> Result<impl Iterator<Item = u32>, Error> {
        Ok((0..self.nvml.device_count()?).filter(|index| !self.left_out.contains(index)))
    }

    /// Finds a GPU or a MIG instance.
    fn device(&self, uuid: &str) -> Result<Device<'_>, Error> {
        if self.left_out.is_empty() {
            return self.nvml.device_by_uuid(uuid);
        }
        // NVML's own search would touch every GPU that it passes.
        let has_uuid = |device: &Device| device.uuid().is_ok_and(|own| own == uuid);
        for gpu in self
            .indexes()?
            .filter_map(|index| self.nvml.device_by_index(index).ok())
        {
            if has_uuid(&gpu) {
                return Ok(gpu);
            }
            if uuid.starts_with("MIG-")
                && let Some(instance) = mig_devices(&gpu).find(has_uuid)
            {
                return Ok(instance);
            }
        }
        Err(Error::NotFound)
    }

    pub fn total_memory(&self, uuid: &str) -> Result<Bytes, Error> {
        let memory = self.device(uuid)?.memory_info()?;
        Ok(Bytes(memory.total))
    }

    pub fn compute_mode(&self, uuid: &str) -> Result<u32, Error> {
        Ok(self.device(uuid)?.compute_mode()?.as_c())
    }

    pub fn set_compute_mode(&self, uuid: &str, mode: u32) -> Result<(), Error> {
        let mode = ComputeMode::try_from(mode)?;
        self.device(uuid)?.set_compute_mode(mode)
    }

    /// Reads the hard memory limit of a cgroup on a GPU.
    pub fn cgroup_limit(&self, uuid: &str, cgroup: &str) -> Result<Bytes, Error> {
        self.call_memory_limits("nvmlDeviceGetMemoryLimits_v1", uuid, cgroup, Bytes(0))
    }

    /// Sets the hard limit. The soft limit stays 0, because any other value has to be reset before
    /// the cgroup goes, or it stays charged to the parent cgroups.
    pub fn set_cgroup_limit(&self, uuid: &str, cgroup: &str, hard: Bytes) -> Result<(), Error> {
        self.call_memory_limits("nvmlDeviceSetMemoryLimits_v1", uuid, cgroup, hard)?;
        Ok(())
    }

    fn call_memory_limits(
        &self,
        function: &str,
        uuid: &str,
        cgroup: &str,
        hard: Bytes,
    ) -> Result<Bytes, Error> {
        type Function = unsafe extern "C" fn(*mut c_void, *mut MemoryLimits) -> c_uint;
        let device = self.device(uuid)?;
        let cgroup = CString::new(cgroup)?;
        let mut limits = MemoryLimits {
            cgroup: cgroup.as_ptr(),
            soft: 0,
            hard: hard.0,
            used: 0,
        };
        // SAFETY: this is the signature in NVML's reference, and the handle and the string outlive
        // the call.
        unsafe {
            let function = self.raw.get::<Function>(function.as_bytes());
            let function = function.map_err(|_| Error::FunctionNotFound)?;
            nvml_try(function(device.handle().cast(), &mut limits))?;
        }
        Ok(Bytes(limits.hard))
    }
}

/// Gives `None` for a field that this GPU or driver does not have. Only a GPU that does not answer
/// at all gives an error.
fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(
            error @ (Error::GpuLost
            | Error::DriverNotLoaded
            | Error::Uninitialized
            | Error::ResetRequired),
        ) => Err(error),
        other => Ok(other.ok()),
    }
}

/// The count is that of the possible instances, so some indexes have none.
fn mig_devices<'nvml>(gpu: &Device<'nvml>) -> impl Iterator<Item = Device<'nvml>> {
    (0..gpu.mig_device_count().unwrap_or(0)).filter_map(|index| gpu.mig_device_by_index(index).ok())
}
