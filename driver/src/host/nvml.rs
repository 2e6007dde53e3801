//! The one module that calls NVML, NVIDIA's management library. The rest of the driver sees the
//! plain values of [`super::gpu`].
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ffi::{CString, c_char, c_uint, c_void},
    path::Path,
    time::{Duration, SystemTime},
};

pub use nvml_wrapper::error::NvmlError as Error;
use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::ComputeMode,
    enums::{device::UsedGpuMemory, event::XidError},
    error::nvml_try,
    struct_wrappers::device::{PciInfo, ProcessInfo, ProcessUtilizationSample},
};
use tranche_api::{device::Version, status::Usage, units::Bytes};

use super::gpu::{MigInstance, NvmlSnapshot, PhysicalGpu, Sample, SampledProcess};

/// The compute mode in which any number of processes can use a GPU.
pub const DEFAULT_MODE: u32 = 0;
/// The compute mode in which only one process can use a GPU. Under MPS, that is the server.
pub const EXCLUSIVE_PROCESS: u32 = 3;

/// A process that did no work within this time counts as idle.
const UTILIZATION_WINDOW: Duration = Duration::from_secs(2);

/// The argument of both memory limit calls. The setter does not read the last field.
#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

pub struct Library {
    nvml: Nvml,
    /// The same library again, for the calls of driver 615 that `nvml_wrapper` does not have.
    raw: libloading::Library,
}

impl Library {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init()?;
        // SAFETY: the wrapper has just loaded this file, so no initialiser runs again.
        let raw = unsafe { libloading::Library::new(path) }?;
        Ok(Self { nvml, raw })
    }

    pub fn snapshot(&self) -> Result<NvmlSnapshot, Error> {
        let mut snapshot = NvmlSnapshot::default();
        for index in 0..self.nvml.device_count()? {
            match self.physical_gpu(index) {
                Ok(gpu) => snapshot.cards.push(gpu),
                Err(error) => snapshot.unreadable.push((index, error.to_string())),
            }
        }
        let driver_version = self.nvml.sys_driver_version().unwrap_or_default();
        snapshot.driver_version = Version::lenient(&driver_version);
        // NVML gives CUDA 12.4 as 12040.
        let cuda = self
            .nvml
            .sys_cuda_driver_version()
            .map_or(0, i32::unsigned_abs);
        snapshot.cuda_version = Version(cuda / 1000, cuda % 1000 / 10, 0);
        Ok(snapshot)
    }

    fn physical_gpu(&self, index: u32) -> Result<PhysicalGpu, Error> {
        let device = self.nvml.device_by_index(index)?;
        let uuid = device.uuid()?;
        let in_mig_mode = optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0);
        let capability = optional(device.cuda_compute_capability())?;
        let memory = optional(device.memory_info())?;
        let cgroup_limits = !matches!(
            self.cgroup_limit(&uuid, "/sys/fs/cgroup"),
            Err(Error::FunctionNotFound | Error::NotSupported)
        );
        Ok(PhysicalGpu {
            index,
            uuid,
            name: optional(device.name())?.unwrap_or_default(),
            brand: device
                .brand()
                .map(|brand| format!("{brand:?}"))
                .unwrap_or_default(),
            compute_capability: capability.map_or(Version::default(), |capability| {
                Version(
                    capability.major.unsigned_abs(),
                    capability.minor.unsigned_abs(),
                    0,
                )
            }),
            cores: optional(device.num_cores())?.unwrap_or(0),
            minor: optional(device.minor_number())?,
            bus_id: device.pci_info().map(sysfs_bus_id).unwrap_or_default(),
            total_memory: Bytes(memory.as_ref().map_or(0, |memory| memory.total)),
            usable_memory: memory.map(|memory| Bytes(memory.total) - Bytes(memory.reserved)),
            instances: in_mig_mode.then(|| self.mig_instances(&device)),
            compute_processes: device
                .running_compute_processes()
                .map_or(0, |all| all.len()),
            awaits_reset: device.are_pages_pending_retired().unwrap_or(false),
            cgroup_limits,
        })
    }

    fn mig_instances(&self, parent: &Device) -> Vec<MigInstance> {
        // The count is that of the possible instances, so some indexes have none.
        (0..parent.mig_device_count().unwrap_or(0))
            .filter_map(|index| parent.mig_device_by_index(index).ok())
            .filter_map(|device| self.mig_instance(&device))
            .collect()
    }

    fn mig_instance(&self, device: &Device) -> Option<MigInstance> {
        let get_gpu_instance = self.nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref().ok()?;
        let get_compute_instance = self
            .nvml
            .lib()
            .nvmlDeviceGetComputeInstanceId
            .as_ref()
            .ok()?;
        let mut gpu_instance = 0;
        let mut compute_instance = 0;
        // SAFETY: the handle is live, and both calls write one unsigned integer.
        unsafe {
            nvml_try(get_gpu_instance(device.handle(), &mut gpu_instance)).ok()?;
            nvml_try(get_compute_instance(device.handle(), &mut compute_instance)).ok()?;
        }
        let attributes = device.attributes().ok()?;
        let name = device.name().unwrap_or_default();
        let profile = name
            .split_once(" MIG ")
            .map_or("", |(_product, profile)| profile);
        Some(MigInstance {
            uuid: device.uuid().ok()?,
            profile: profile.into(),
            memory: Bytes::mib(attributes.memory_size_mb),
            sm_count: attributes.multiprocessor_count,
            gpu_instance,
            compute_instance,
        })
    }

    pub fn sample(&self, uuid: &str) -> Result<Sample, Error> {
        let device = self.nvml.device_by_uuid(uuid)?;
        // The list of MPS clients has no spare room, so it fails when a client arrives between the
        // call that counts them and the call that fetches them.
        let mps_clients = device
            .mps_running_compute_processes()
            .or_else(|_| device.mps_running_compute_processes());
        let others = device.running_compute_processes();
        let utilization = recent_utilization(&device);

        // A process can be in both lists. The later entry wins, and marks it as an MPS client.
        let mut processes = BTreeMap::new();
        for (list, mps_client) in [(others, false), (mps_clients, true)] {
            for info in optional(list)?.unwrap_or_default() {
                let used = process_usage(&info, utilization.as_deref());
                let pid = info.pid;
                processes.insert(
                    pid,
                    SampledProcess {
                        pid,
                        used,
                        mps_client,
                    },
                );
            }
        }
        Ok(Sample {
            used: Usage {
                memory_bytes: optional(device.memory_info())?.map(|memory| Bytes(memory.used)),
                sm_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            },
            processes: processes.into_values().collect(),
        })
    }

    pub fn total_memory(&self, uuid: &str) -> Result<Bytes, Error> {
        let memory = self.nvml.device_by_uuid(uuid)?.memory_info()?;
        Ok(Bytes(memory.total))
    }

    pub fn compute_mode(&self, uuid: &str) -> Result<u32, Error> {
        Ok(self.nvml.device_by_uuid(uuid)?.compute_mode()?.as_c())
    }

    pub fn set_compute_mode(&self, uuid: &str, mode: u32) -> Result<(), Error> {
        let mode = ComputeMode::try_from(mode)?;
        self.nvml.device_by_uuid(uuid)?.set_compute_mode(mode)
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
        let device = self.nvml.device_by_uuid(uuid)?;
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

    /// Starts to collect the XIDs of these GPUs. A GPU that cannot report any is left out.
    pub fn watch_xids(&self, uuids: &[String]) -> XidWatch<'_> {
        let Ok(mut set) = self.nvml.create_event_set() else {
            return XidWatch::default();
        };
        let mut gpus = Vec::new();
        for (position, uuid) in uuids.iter().enumerate() {
            let Ok(device) = self.nvml.device_by_uuid(uuid.as_str()) else {
                continue;
            };
            match device.register_events(EventTypes::CRITICAL_XID_ERROR, set) {
                Ok(larger_set) => set = larger_set,
                // A failed registration frees the whole set, so the others have to start again.
                Err(_) => {
                    let mut others = uuids.to_vec();
                    others.remove(position);
                    return self.watch_xids(&others);
                }
            }
            gpus.push(WatchedGpu {
                device,
                uuid: uuid.clone(),
            });
        }
        let set = (!gpus.is_empty()).then_some(set);
        XidWatch { set, gpus }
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

/// NVML writes the PCI domain with eight digits, and sysfs with four.
fn sysfs_bus_id(pci: PciInfo) -> String {
    let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
    format!(
        "{:04x}:{:02x}:{:02x}.{function}",
        pci.domain, pci.bus, pci.device
    )
}

/// Returns `None` if the GPU does not tell how much each process works.
fn recent_utilization(device: &Device) -> Option<Vec<ProcessUtilizationSample>> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let since = now.saturating_sub(UTILIZATION_WINDOW);
    match device.process_utilization_stats(since.as_micros() as u64) {
        // This is NVML's answer when no process did any work.
        Err(Error::NotFound) => Some(Vec::new()),
        samples => samples.ok(),
    }
}

fn process_usage(info: &ProcessInfo, utilization: Option<&[ProcessUtilizationSample]>) -> Usage {
    let memory_bytes = match info.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(Bytes(bytes)),
        UsedGpuMemory::Unavailable => None,
    };
    let sm_percent = utilization.map(|samples| {
        let own = samples.iter().filter(|sample| sample.pid == info.pid);
        let newest = own.max_by_key(|sample| sample.timestamp);
        newest.map_or(0, |sample| sample.sm_util)
    });
    Usage {
        memory_bytes,
        sm_percent,
    }
}

/// An error that NVIDIA's driver has reported for a GPU.
pub struct Xid {
    pub gpu_uuid: String,
    pub code: u64,
}

struct WatchedGpu<'a> {
    device: Device<'a>,
    uuid: String,
}

/// NVML queues the XIDs of some GPUs for as long as this lives.
#[derive(Default)]
pub struct XidWatch<'a> {
    set: Option<EventSet<'a>>,
    gpus: Vec<WatchedGpu<'a>>,
}

impl XidWatch<'_> {
    /// Returns the next XID, or `None` if none comes within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<Xid> {
        let timeout_millis = timeout.as_millis() as u32;
        let event = match self.set.as_ref().map(|set| set.wait(timeout_millis)) {
            Some(Ok(event)) => event,
            Some(Err(Error::Timeout)) => return None,
            // Any other error comes at once, and would make the caller spin.
            Some(Err(_)) | None => {
                std::thread::sleep(timeout);
                return None;
            }
        };
        let Some(XidError::Value(code)) = event.event_data else {
            return None;
        };
        // A lost GPU cannot be asked for its UUID, so it is found by its handle.
        // SAFETY: the handles are only compared.
        let is_source = |gpu: &&WatchedGpu| unsafe { gpu.device.handle() == event.device.handle() };
        let gpu_uuid = self.gpus.iter().find(is_source)?.uuid.clone();
        Some(Xid { gpu_uuid, code })
    }
}
