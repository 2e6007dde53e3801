//! What the calling process can see: its own file, and the devices whose nodes it was given.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr},
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use nix::libc;
use tranche_api::device::Version;

use crate::{
    hardware::{Gpu, Instance},
    wire::Root,
};

/// The shared object or the program that this code was loaded from.
pub fn own_file() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success its file name lives as long as this object is
    // loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_file as *const libc::c_void, &mut info) != 0
            && !info.dli_fname.is_null();
        found.then(|| PathBuf::from(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())))
    };
    match name.filter(|name| {
        name.file_name()
            .is_some_and(|file| file.as_bytes().starts_with(b"lib"))
    }) {
        Some(library) => Some(fs::canonicalize(&library).unwrap_or(library)),
        None => std::env::current_exe().ok(),
    }
}

pub fn pid_namespace(process: &str) -> String {
    fs::read_link(format!("/proc/{process}/ns/pid"))
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

impl Root {
    pub fn has_node(&self, name: &str) -> bool {
        self.0.join("dev").join(name).exists()
    }

    pub fn sees(&self, gpu: &Gpu) -> bool {
        self.has_node(&format!("nvidia{}", gpu.minor))
    }

    pub fn sees_instance(&self, gpu: &Gpu, instance: &Instance) -> bool {
        instance
            .capabilities(gpu.minor)
            .iter()
            .all(|minor| self.has_node(&format!("nvidia-caps/nvidia-cap{minor}")))
    }
}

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
        all.extend(
            gpu.instances
                .iter()
                .filter(|instance| root.sees_instance(gpu, instance))
                .map(|instance| {
                    let name = format!("{} MIG {}", gpu.name, instance.profile);
                    CudaDevice {
                        uuid: instance.uuid.clone(),
                        name,
                        sm_count: instance.sm_count,
                        compute_capability,
                    }
                }),
        );
    }
    match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list
            .split(',')
            .map_while(|entry| position(&all, entry))
            .map(|at| all[at].clone())
            .collect(),
        Err(_) => all,
    }
}

/// Resolves an ordinal, a UUID or the start of one.
pub fn position(devices: &[CudaDevice], entry: &str) -> Option<usize> {
    match entry.parse::<usize>() {
        Ok(ordinal) => (ordinal < devices.len()).then_some(ordinal),
        Err(_) => devices
            .iter()
            .position(|device| !entry.is_empty() && device.uuid.starts_with(entry)),
    }
}
