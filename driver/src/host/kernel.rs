//! Reads what the kernel and NVIDIA's modules show in `/proc` and `/sys`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{files, filesystem::Host, root::DriverRoot};

impl DriverRoot {
    /// Lists the places where a path of `/proc` or `/sys` can be. The driver root comes first,
    /// because the simulator has its own.
    fn kernel_paths(&self, host: &Host, path: &str) -> [PathBuf; 3] {
        let absolute = Path::new("/").join(path);
        [
            host.local(&self.path.join(path)),
            host.local(&absolute),
            absolute,
        ]
    }

    pub(super) fn read_kernel_file(&self, host: &Host, path: &str) -> Option<String> {
        let paths = self.kernel_paths(host, path);
        paths.iter().find_map(|path| fs::read_to_string(path).ok())
    }

    fn list_kernel_dir(&self, host: &Host, path: &str) -> Vec<String> {
        let dir = self
            .kernel_paths(host, path)
            .into_iter()
            .find(|dir| dir.exists());
        let mut names = dir
            .and_then(|dir| files::names(&dir).ok())
            .unwrap_or_default();
        names.sort();
        names
    }

    /// Reads NVIDIA's `mig-minors` file, which names the device nodes of MIG instances.
    pub fn mig_minors(&self, host: &Host) -> String {
        self.read_kernel_file(host, "proc/driver/nvidia-caps/mig-minors")
            .unwrap_or_default()
    }

    /// The kernel writes -1 where it does not know.
    pub(crate) fn numa_node(&self, host: &Host, bus_id: &str) -> Option<u32> {
        let path = format!("sys/bus/pci/devices/{bus_id}/numa_node");
        self.read_kernel_file(host, &path)?.trim().parse().ok()
    }

    /// Returns the version of NVIDIA's kernel module, if it is loaded.
    pub(crate) fn module_version(&self, host: &Host) -> Option<String> {
        Some(
            self.read_kernel_file(host, "sys/module/nvidia/version")?
                .trim()
                .into(),
        )
    }

    pub(crate) fn kernel_log(&self, host: &Host) -> Option<PathBuf> {
        self.kernel_paths(host, "dev/kmsg")
            .into_iter()
            .find(|path| path.exists())
    }

    pub(crate) fn has_cgroup_v2(&self, host: &Host) -> bool {
        self.read_kernel_file(host, "sys/fs/cgroup/cgroup.controllers")
            .is_some()
    }

    /// Lists the minor number of each GPU that the kernel module has found.
    pub(super) fn gpu_minors(&self, host: &Host) -> Vec<u32> {
        let dir = "proc/driver/nvidia/gpus";
        let minor_of = |bus_id: &String| {
            let information =
                self.read_kernel_file(host, &format!("{dir}/{bus_id}/information"))?;
            let minor = information
                .lines()
                .find_map(|line| line.strip_prefix("Device Minor:"))?;
            minor.trim().parse().ok()
        };
        self.list_kernel_dir(host, dir)
            .iter()
            .filter_map(minor_of)
            .collect()
    }

    /// Lists the device nodes through which EGL and Vulkan reach a GPU, relative to `/dev`.
    pub(crate) fn drm_nodes(&self, host: &Host, bus_id: &str) -> Vec<String> {
        self.list_kernel_dir(host, &format!("sys/bus/pci/devices/{bus_id}/drm"))
            .iter()
            .filter(|name| name.starts_with("card") || name.starts_with("renderD"))
            .map(|name| format!("dri/{name}"))
            .filter(|name| host.local(&self.dev.join(name)).exists())
            .collect()
    }
}
