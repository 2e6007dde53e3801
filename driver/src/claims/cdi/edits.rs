//! CDI's `containerEdits`: the changes that the runtime makes to a container before it starts.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use serde::Serialize;

use crate::host::root::{self, DriverRoot, Library};

/// NVIDIA's CUDA images have this directory on their library path.
pub const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
/// Those images also have newer builds of some of the driver's libraries in the first of these
/// directories. NVIDIA's framework images use the second.
const COMPAT_DIRS: [&str; 2] = ["/usr/local/cuda/compat", "/usr/local/cuda/compat/lib.real"];
const COMPAT_LIBRARIES: [&str; 4] = [
    "libcuda",
    "libcudadebugger",
    "libnvidia-nvvm",
    "libnvidia-ptxjitcompiler",
];
/// Mesa's GBM loads NVIDIA's allocator under this path, from the system's library directory.
const GBM_BACKEND: &str = "gbm/nvidia-drm_gbm.so";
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
    #[serde(skip_serializing_if = "Option::is_none")]
    file_mode: Option<u32>,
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

/// What becomes of the CUDA forward compatibility libraries that an image may have.
#[derive(Clone, Copy, PartialEq)]
pub enum CompatLibraries {
    /// The host's are mounted over them. They would get around the shim, and on most GPUs and
    /// drivers they do not work.
    Covered,
    /// NVIDIA's hook chooses them if they suit the host's driver.
    LeftToHook,
}

/// The directories in which the loaders of the usual distributions look by themselves.
pub fn system_library_dirs() -> [PathBuf; 2] {
    [
        Path::new("/usr/lib").join(root::triplet()),
        "/usr/lib64".into(),
    ]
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
            // On the host only one group may open a DRM node, and a container's user is not in it.
            file_mode: name.starts_with("dri/").then_some(0o666),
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

    /// Mounts `file` under each name of `library`, wherever any image will look for it. The ld
    /// cache alone is not enough, because a distroless image has no configuration to build one
    /// from. `root` is a path of the container that leads to its `/`.
    pub fn mount_library(
        &mut self,
        library: &Library,
        file: &Path,
        compat: CompatLibraries,
        root: &Path,
    ) {
        let mut mount = |path: PathBuf| {
            let below_root = path.strip_prefix("/").unwrap_or(&path);
            self.mount(file, root.join(below_root), MountMode::ReadOnly)
        };
        let has_compat_build = COMPAT_LIBRARIES.contains(&library.stem());
        let mut dirs = system_library_dirs().to_vec();
        // The library path comes before the ld cache, and would overrule the hook's choice.
        if !has_compat_build || compat == CompatLibraries::Covered {
            dirs.push(LIBRARY_DIR.into());
        }
        for dir in dirs {
            for name in &library.names {
                mount(dir.join(name));
            }
            if library.stem() == "libnvidia-allocator" {
                mount(dir.join(GBM_BACKEND));
            }
        }
        if has_compat_build
            && compat == CompatLibraries::Covered
            && let Some(soname) = library.soname()
        {
            for dir in COMPAT_DIRS {
                mount(Path::new(dir).join(soname));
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
