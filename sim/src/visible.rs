//! Decides which GPUs and MIG instances the calling process can see. As on a real node, it sees
//! those whose device nodes it was given.

use tranche_api::device::Version;

use crate::{
    hardware::{Gpu, Instance},
    wire::Root,
};

impl Root {
    pub fn has_device_node(&self, name: &str) -> bool {
        self.path().join("dev").join(name).exists()
    }

    pub fn sees(&self, gpu: &Gpu) -> bool {
        self.has_device_node(&format!("nvidia{}", gpu.minor))
    }

    pub fn sees_instance(&self, gpu: &Gpu, instance: &Instance) -> bool {
        instance
            .capabilities(gpu.minor)
            .iter()
            .all(|minor| self.has_device_node(&format!("nvidia-caps/nvidia-cap{minor}")))
    }
}

/// A GPU or a MIG instance as CUDA lists it.
#[derive(Clone, Default)]
pub struct CudaDevice {
    pub uuid: String,
    pub name: String,
    pub sm_count: u32,
    pub compute_capability: Version,
}

/// The devices in CUDA's order, after `CUDA_VISIBLE_DEVICES`. The list ends at the first entry that
/// matches nothing.
pub fn cuda_devices(root: &Root, gpus: &[Gpu]) -> Vec<CudaDevice> {
    let mut all = Vec::new();
    for gpu in gpus.iter().filter(|gpu| root.sees(gpu)) {
        let compute_capability = gpu.compute_capability;
        if gpu.instances.is_empty() {
            all.push(CudaDevice {
                uuid: gpu.uuid.clone(),
                name: gpu.name.clone(),
                sm_count: gpu.sm_count,
                compute_capability,
            });
        }
        for instance in &gpu.instances {
            if root.sees_instance(gpu, instance) {
                all.push(CudaDevice {
                    uuid: instance.uuid.clone(),
                    name: format!("{} MIG {}", gpu.name, instance.profile),
                    sm_count: instance.sm_count,
                    compute_capability,
                });
            }
        }
    }
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else {
        return all;
    };
    list.split(',')
        .map_while(|entry| position(&all, entry))
        .map(|index| all[index].clone())
        .collect()
}

/// Finds the device that `entry` names by its ordinal, its UUID or the start of its UUID.
pub fn position(devices: &[CudaDevice], entry: &str) -> Option<usize> {
    match entry.parse::<usize>() {
        Ok(ordinal) => (ordinal < devices.len()).then_some(ordinal),
        Err(_) => devices
            .iter()
            .position(|device| !entry.is_empty() && device.uuid.starts_with(entry)),
    }
}
