//! CDI's `containerEdits`: the changes that the runtime makes to a container before it starts.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use serde::Serialize;

use crate::host::root::{self, DriverRoot, Library};

/// NVIDIA's CUDA images have this directory on their library path.
pub const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
const HOOK_TIMEOUT_SECONDS: u32 = 30;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerEdits {
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: PathBuf,
    host_path: PathBuf,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
    options: [&'static str; 5],
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: &'static str,
    path: String,
    args: Vec<String>,
    timeout: u32,
}

#[derive(Clone, Copy)]
pub enum MountMode {
    ReadOnly,
    Writable,
}

impl ContainerEdits {
    pub fn set_env(&mut self, name: &str, value: impl Display) {
        self.env.push(format!("{name}={value}"));
    }

    /// `name` is relative to `/dev`.
    pub fn add_device_node(&mut self, root: &DriverRoot, name: &str) {
        self.device_nodes.push(DeviceNode {
            path: Path::new("/dev").join(name),
            host_path: root.dev.join(name),
        });
    }

    pub fn mount(&mut self, host_path: &Path, container_path: impl Into<PathBuf>, mode: MountMode) {
        let mode = match mode {
            MountMode::ReadOnly => "ro",
            MountMode::Writable => "rw",
        };
        self.mounts.push(Mount {
            host_path: host_path.into(),
            container_path: container_path.into(),
            options: [mode, "nosuid", "nodev", "rbind", "rprivate"],
        });
    }

    /// Mounts `file` under each name of `library`, wherever the container will look for it.
    pub fn mount_library(&mut self, root: &DriverRoot, library: &Library, file: &Path) {
        let mut dirs = vec![PathBuf::from(LIBRARY_DIR)];
        // Without the hook that updates the ld cache, the library has to lie where the image's
        // loader looks by itself, and that depends on the image.
        if root.cdi_hook.is_none() {
            dirs.push(Path::new("/usr/lib").join(root::triplet()));
            dirs.push("/usr/lib64".into());
        }
        for dir in dirs {
            for name in &library.names {
                self.mount(file, dir.join(name), MountMode::ReadOnly);
            }
        }
    }

    /// `hook_name` is one of the OCI runtime specification's, such as `createContainer`.
    pub fn add_hook(&mut self, hook_name: &'static str, command: Vec<String>) {
        self.hooks.push(Hook {
            hook_name,
            path: command.first().cloned().unwrap_or_default(),
            args: command,
            timeout: HOOK_TIMEOUT_SECONDS,
        });
    }

    /// Returns the host path that is mounted at a path of the container.
    pub fn mounted_at(&self, container_path: &str) -> Option<&Path> {
        let container_path = Path::new(container_path);
        let mount = self
            .mounts
            .iter()
            .find(|mount| mount.container_path == container_path)?;
        Some(&mount.host_path)
    }
}
