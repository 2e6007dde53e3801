//! Asks NVML what each GPU is, and what state it is in.

use nvml_wrapper::{
    Device, enums::device::SampleValue, error::nvml_try, struct_wrappers::device::PciInfo,
    structs::device::FieldId, sys_exports::field_id,
};
use tranche_api::{device::Version, units::Bytes};

use super::{Error, Library, links::Links, mig_devices, optional};
use crate::host::gpu::{MigInstance, NvmlSnapshot, PhysicalGpu, RecoveryAction};

impl Library {
    pub fn snapshot(&self) -> Result<NvmlSnapshot, Error> {
        let mut snapshot = NvmlSnapshot::default();
        for index in self.indexes()? {
            match self.physical_gpu(index) {
                Ok(gpu) => snapshot.gpus.push(gpu),
                Err(error) => {
                    if matches!(error, Error::ResetRequired) {
                        snapshot.reset_required.insert(index);
                    }
                    snapshot.unreadable.push((index, error.to_string()));
                }
            }
        }
        Links::add_to(&mut snapshot.gpus, &self.nvml, &mut self.links.lock());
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
        // A cgroup that has no limit answers "not supported", so only a missing call means
        // anything.
        let cgroup_limits = !matches!(
            self.cgroup_limit(&uuid, "/sys/fs/cgroup"),
            Err(Error::FunctionNotFound)
        );
        let field = |id| read_field(&device, id);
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
            nvlink_group: None,
            pcie_switch: None,
            total_memory: Bytes(memory.as_ref().map_or(0, |memory| memory.total)),
            usable_memory: memory.map(|memory| Bytes(memory.total) - Bytes(memory.reserved)),
            instances: in_mig_mode.then(|| self.mig_instances(&device)),
            compute_processes: device
                .running_compute_processes()
                .map_or(0, |all| all.len()),
            awaits_reset: device.are_pages_pending_retired().unwrap_or(false)
                || field(field_id::NVML_FI_DEV_REMAPPED_PENDING) != 0,
            remap_failed: field(field_id::NVML_FI_DEV_REMAPPED_FAILURE) != 0,
            recovery_action: recovery_action(field(field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)),
            cgroup_limits,
        })
    }

    fn mig_instances(&self, parent: &Device) -> Vec<MigInstance> {
        mig_devices(parent)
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
}

/// Gives 0 for a field that this GPU or driver does not have. Unlike the call for remapped rows,
/// the fields also work in MIG mode.
fn read_field(device: &Device, id: u32) -> u64 {
    let sample = device
        .field_values_for(&[FieldId(id)])
        .ok()
        .and_then(|mut samples| samples.pop()?.ok());
    match sample.and_then(|sample| sample.value.ok()) {
        Some(SampleValue::U32(value)) => value.into(),
        Some(SampleValue::U64(value)) => value,
        Some(SampleValue::I64(value)) => value.unsigned_abs(),
        Some(SampleValue::F64(_)) | None => 0,
    }
}

/// `code` is an `nvmlDeviceGpuRecoveryAction_t`. One that is not known keeps the GPU out of
/// service.
fn recovery_action(code: u64) -> RecoveryAction {
    match code {
        0 => RecoveryAction::None,
        3 | 5 => RecoveryAction::RecoverLinks,
        2 | 7 => RecoveryAction::Reboot,
        _ => RecoveryAction::Reset,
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
