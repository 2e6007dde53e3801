//! The one module that speaks NVML. The rest of the driver sees plain values.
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
    struct_wrappers::device::ProcessInfo,
};
use tranche_api::{device::Version, status::Usage, units::Bytes};

use crate::inventory::{Card, Instance, Survey};

pub const DEFAULT_MODE: u32 = 0;
pub const EXCLUSIVE_PROCESS: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub used: Usage,
    pub mps_client: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub used: Usage,
    pub processes: Vec<Process>,
}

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
    /// For the calls of driver 615, which the wrapper does not have.
    raw: libloading::Library,
}

impl Library {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init()?;
        // SAFETY: the wrapper has just loaded this file, so no initialiser runs again.
        Ok(Self {
            nvml,
            raw: unsafe { libloading::Library::new(path) }?,
        })
    }

    pub fn survey(&self) -> Result<Survey, Error> {
        let cuda = self
            .nvml
            .sys_cuda_driver_version()
            .map_or(0, i32::unsigned_abs);
        let read = |index| {
            self.nvml
                .device_by_index(index)
                .and_then(|device| self.card(index, &device))
        };
        let (mut cards, mut unreadable) = (Vec::new(), Vec::new());
        for index in 0..self.nvml.device_count()? {
            match read(index) {
                Ok(card) => cards.push(card),
                Err(error) => unreadable.push((index, error.to_string())),
            }
        }
        Ok(Survey {
            driver_version: Version::lenient(&self.nvml.sys_driver_version().unwrap_or_default()),
            cuda_version: Version(cuda / 1000, cuda % 1000 / 10, 0),
            cards,
            unreadable,
        })
    }

    fn card(&self, index: u32, device: &Device) -> Result<Card, Error> {
        let uuid = device.uuid()?;
        let mig = optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0);
        let slots = if mig {
            device.mig_device_count().unwrap_or(0)
        } else {
            0
        };
        let bus = |pci: nvml_wrapper::struct_wrappers::device::PciInfo| {
            let function = pci.bus_id.rsplit('.').next().unwrap_or("0");
            format!(
                "{:04x}:{:02x}:{:02x}.{function}",
                pci.domain, pci.bus, pci.device
            )
        };
        let version = device
            .cuda_compute_capability()
            .map(|cc| Version(cc.major.unsigned_abs(), cc.minor.unsigned_abs(), 0));
        let memory = optional(device.memory_info())?;
        Ok(Card {
            index,
            name: optional(device.name())?.unwrap_or_default(),
            brand: device
                .brand()
                .map(|brand| format!("{brand:?}"))
                .unwrap_or_default(),
            compute_capability: optional(version)?.unwrap_or_default(),
            cores: optional(device.num_cores())?.unwrap_or(0),
            minor: optional(device.minor_number())?,
            bus_id: device.pci_info().map(bus).unwrap_or_default(),
            total_memory: Bytes(memory.as_ref().map_or(0, |memory| memory.total)),
            usable_memory: memory.map(|memory| Bytes(memory.total) - Bytes(memory.reserved)),
            instances: mig.then(|| {
                (0..slots)
                    .filter_map(|slot| self.instance(&device.mig_device_by_index(slot).ok()?))
                    .collect()
            }),
            compute_processes: device
                .running_compute_processes()
                .map_or(0, |processes| processes.len()),
            awaits_reset: device.are_pages_pending_retired().unwrap_or(false),
            cgroup_limits: !matches!(
                self.cgroup_limit(&uuid, "/sys/fs/cgroup"),
                Err(Error::FunctionNotFound | Error::NotSupported)
            ),
            uuid,
        })
    }

    fn instance(&self, device: &Device) -> Option<Instance> {
        let (attributes, lib) = (device.attributes().ok()?, self.nvml.lib());
        let [mut gpu_instance, mut compute_instance] = [0; 2];
        // SAFETY: the handle is live, and both calls write one unsigned integer.
        unsafe {
            nvml_try(lib.nvmlDeviceGetGpuInstanceId.as_ref().ok()?(
                device.handle(),
                &mut gpu_instance,
            ))
            .ok()?;
            nvml_try(lib.nvmlDeviceGetComputeInstanceId.as_ref().ok()?(
                device.handle(),
                &mut compute_instance,
            ))
            .ok()?;
        }
        Some(Instance {
            uuid: device.uuid().ok()?,
            profile: device
                .name()
                .ok()
                .and_then(|name| Some(name.split_once(" MIG ")?.1.to_owned()))
                .unwrap_or_default(),
            memory: Bytes::mib(attributes.memory_size_mb),
            sm_count: attributes.multiprocessor_count,
            gpu_instance,
            compute_instance,
        })
    }

    pub fn sample(&self, uuid: &str) -> Result<Sample, Error> {
        let device = self.nvml.device_by_uuid(uuid)?;
        let mut processes = BTreeMap::new();
        // The list of MPS clients has no spare room, so it fails when one arrives between its two
        // calls.
        let clients = device
            .mps_running_compute_processes()
            .or_else(|_| device.mps_running_compute_processes());
        for (list, mps_client) in [(device.running_compute_processes(), false), (clients, true)] {
            for ProcessInfo {
                pid,
                used_gpu_memory,
                ..
            } in optional(list)?.unwrap_or_default()
            {
                let memory_bytes = if let UsedGpuMemory::Used(bytes) = used_gpu_memory {
                    Some(Bytes(bytes))
                } else {
                    None
                };
                processes.insert(
                    pid,
                    Process {
                        pid,
                        used: Usage {
                            memory_bytes,
                            sm_percent: None,
                        },
                        mps_client,
                    },
                );
            }
        }
        let since = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_sub(Duration::from_secs(2));
        let load = match device.process_utilization_stats(since.as_micros() as u64) {
            Err(Error::NotFound) => Some(Vec::new()),
            samples => samples.ok(),
        };
        for process in processes.values_mut() {
            let newest = load.as_ref().map(|all| {
                all.iter()
                    .filter(|s| s.pid == process.pid)
                    .max_by_key(|s| s.timestamp)
            });
            process.used.sm_percent =
                newest.map(|sample| sample.map_or(0, |sample| sample.sm_util));
        }
        let memory_bytes = optional(device.memory_info())?.map(|memory| Bytes(memory.used));
        let used = Usage {
            memory_bytes,
            sm_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
        };
        Ok(Sample {
            used,
            processes: processes.into_values().collect(),
        })
    }

    pub fn total_memory(&self, uuid: &str) -> Result<Bytes, Error> {
        self.nvml
            .device_by_uuid(uuid)?
            .memory_info()
            .map(|memory| Bytes(memory.total))
    }

    pub fn compute_mode(&self, uuid: &str) -> Result<u32, Error> {
        self.nvml
            .device_by_uuid(uuid)?
            .compute_mode()
            .map(|mode| mode.as_c())
    }

    pub fn set_compute_mode(&self, uuid: &str, mode: u32) -> Result<(), Error> {
        self.nvml
            .device_by_uuid(uuid)?
            .set_compute_mode(ComputeMode::try_from(mode)?)
    }

    /// The hard limit of a cgroup on a GPU.
    pub fn cgroup_limit(&self, uuid: &str, cgroup: &str) -> Result<Bytes, Error> {
        self.memory_limits("nvmlDeviceGetMemoryLimits_v1", uuid, cgroup, Bytes(0))
    }

    /// The soft limit stays 0: any other has to be reset before the cgroup goes, or it leaks in the
    /// parents.
    pub fn set_cgroup_limit(&self, uuid: &str, cgroup: &str, hard: Bytes) -> Result<(), Error> {
        self.memory_limits("nvmlDeviceSetMemoryLimits_v1", uuid, cgroup, hard)
            .map(drop)
    }

    fn memory_limits(
        &self,
        symbol: &str,
        uuid: &str,
        cgroup: &str,
        hard: Bytes,
    ) -> Result<Bytes, Error> {
        type Call = unsafe extern "C" fn(*mut c_void, *mut MemoryLimits) -> c_uint;
        let (device, cgroup) = (self.nvml.device_by_uuid(uuid)?, CString::new(cgroup)?);
        let mut limits = MemoryLimits {
            cgroup: cgroup.as_ptr(),
            soft: 0,
            hard: hard.0,
            used: 0,
        };
        // SAFETY: this is the signature in NVML's reference, and the handle and the string outlive
        // the call.
        unsafe {
            let call = self
                .raw
                .get::<Call>(symbol.as_bytes())
                .map_err(|_| Error::FunctionNotFound)?;
            nvml_try(call(device.handle().cast(), &mut limits))?;
        }
        Ok(Bytes(limits.hard))
    }

    /// Follows the XIDs of those of `uuids` that report any.
    pub fn events(&self, uuids: &[String]) -> Events<'_> {
        let Ok(mut set) = self.nvml.create_event_set() else {
            return Events {
                set: None,
                gpus: Vec::new(),
            };
        };
        let mut gpus = Vec::new();
        for (at, uuid) in uuids.iter().enumerate() {
            let Ok(device) = self.nvml.device_by_uuid(uuid.as_str()) else {
                continue;
            };
            match device.register_events(EventTypes::CRITICAL_XID_ERROR, set) {
                Ok(grown) => set = grown,
                // A failed registration takes the whole set with it.
                Err(_) => return self.events(&[&uuids[..at], &uuids[at + 1..]].concat()),
            }
            gpus.push((device, uuid.clone()));
        }
        Events {
            set: Some(set),
            gpus,
        }
    }
}

/// `None` for a field that this GPU or driver does not have. An error for a GPU that does not
/// answer.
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

pub struct Events<'a> {
    set: Option<EventSet<'a>>,
    gpus: Vec<(Device<'a>, String)>,
}

impl Events<'_> {
    /// The next XID and its GPU, or `None` after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<(&str, u64)> {
        let set = self.set.as_ref().filter(|_| !self.gpus.is_empty());
        match set.map(|set| set.wait(timeout.as_millis() as u32)) {
            Some(Ok(event)) => {
                let Some(XidError::Value(xid)) = event.event_data else {
                    return None;
                };
                // SAFETY: the handles are only compared. A lost GPU cannot be asked for its UUID.
                let gpu = self
                    .gpus
                    .iter()
                    .find(|(device, _)| unsafe { device.handle() == event.device.handle() })?;
                Some((&gpu.1, xid))
            }
            Some(Err(Error::Timeout)) => None,
            // An error comes at once, and would make the caller spin.
            _ => {
                std::thread::sleep(timeout);
                None
            }
        }
    }
}
