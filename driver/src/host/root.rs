//! Finds the driver root, which is the directory under which NVIDIA's driver is installed, and the
//! files in it that a container needs.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

pub use super::driver_files::{DriverFile, Library};
use super::{driver_files::Search, filesystem::Host};
use crate::config::Config;

const NVML: &str = "libnvidia-ml.so.1";
pub const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
const MPS_SERVER: &str = "nvidia-cuda-mps-server";

/// The last one is where a container has the driver on GKE and on many rented machines. The
/// hardware check runs in such containers.
const USUAL_ROOTS: [&str; 5] = [
    "/run/nvidia/driver",
    "/home/kubernetes/bin/nvidia",
    "/opt/nvidia",
    "/",
    "/usr/local/nvidia",
];
const BINARY_DIRS: [&str; 6] = [
    "usr/bin",
    "usr/sbin",
    "bin",
    "sbin",
    "usr/local/bin",
    "usr/libexec/nvidia/tesla/bin",
];
const CDI_HOOK_DIRS: [&str; 3] = ["usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit"];
const SOCKETS: [&str; 2] = [
    "run/nvidia-persistenced/socket",
    "run/nvidia-fabricmanager/socket",
];

/// A container gets these beside `nvidia-smi`. It gets no MPS tool, which could change its limits.
const OTHER_TOOLS: [&str; 2] = ["nvidia-debugdump", "nvidia-xconfig"];

/// The name of Debian's and Ubuntu's library directory for this processor.
pub fn triplet() -> String {
    format!("{}-linux-gnu", std::env::consts::ARCH)
}

fn library_dirs(config: &Config) -> Vec<PathBuf> {
    let multiarch = format!("usr/lib/{}", triplet());
    let debian = format!("{multiarch}/nvidia/current");
    let usual = [
        &multiarch,
        &debian,
        "usr/lib64",
        "lib64",
        "usr/lib",
        "usr/lib/nvidia/tesla",
        "usr/local/glibc/usr/lib",
        "usr/local/glibc/lib",
        "usr/local/lib",
        "lib",
    ];
    let configured = config.library_dir.clone();
    configured
        .into_iter()
        .chain(usual.map(PathBuf::from))
        .collect()
}

/// One installation of NVIDIA's driver. All paths are the host's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DriverRoot {
    pub path: PathBuf,
    pub nvml: PathBuf,
    pub libraries: Vec<Library>,
    /// What graphics and OpenCL need besides libraries, the firmware, and some tools.
    pub files: Vec<DriverFile>,
    pub smi: Option<PathBuf>,
    /// `nvidia-modprobe`, which loads the kernel modules.
    pub modprobe: Option<PathBuf>,
    pub mps_control: Option<PathBuf>,
    pub mps_server: Option<PathBuf>,
    /// `nvidia-cdi-hook` from NVIDIA's container toolkit, which updates a container's ld cache.
    pub cdi_hook: Option<PathBuf>,
    /// The directory of the device nodes.
    pub dev: PathBuf,
    /// The path on the host and the path in a container, for each socket of NVIDIA's daemons.
    pub sockets: Vec<(PathBuf, PathBuf)>,
    pub simulated: bool,
}

/// Where NVML is. It changes when the driver is replaced, even by the same version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    root: PathBuf,
    nvml: PathBuf,
    inode: u64,
    modified: SystemTime,
}

impl Location {
    pub(crate) fn nvml(&self) -> &Path {
        &self.nvml
    }

    /// The driver's version, if the name of NVML's file has it.
    pub(crate) fn version(&self) -> Option<&str> {
        version_in_name(&self.nvml)
    }
}

fn version_in_name(nvml: &Path) -> Option<&str> {
    let suffix = nvml
        .file_name()?
        .to_str()?
        .strip_prefix("libnvidia-ml.so.")?;
    suffix.contains('.').then_some(suffix)
}

/// Lists the directories in which [`locate`] looks, in order.
pub fn searched_roots(config: &Config) -> Vec<PathBuf> {
    let mut roots = if config.driver_roots.is_empty() {
        USUAL_ROOTS.map(PathBuf::from).into()
    } else {
        config.driver_roots.clone()
    };
    if let Some(fallback) = &config.fallback_root
        && !roots.contains(fallback)
    {
        roots.push(fallback.clone());
    }
    roots
}

/// Finds the first root that has NVML.
pub fn locate(host: &Host, config: &Config) -> Option<Location> {
    let dirs = library_dirs(config);
    searched_roots(config).iter().find_map(|root| {
        let root = host.resolve(Path::new("/"), root)?;
        let nvml = dirs
            .iter()
            .find_map(|dir| host.resolve(&root, &dir.join(NVML)))?;
        let file = fs::metadata(host.local(&nvml)).ok()?;
        Some(Location {
            root,
            nvml,
            inode: file.ino(),
            modified: file.modified().ok()?,
        })
    })
}

impl DriverRoot {
    pub fn read(host: &Host, config: &Config, location: &Location) -> Self {
        let root = location.root.as_path();
        let host_root = Path::new("/");
        let simulated = host.local(&root.join(".simulated")).exists();
        // The directory decides, as it does for NVIDIA's toolkit, because a reboot leaves it empty.
        let has_own_device_nodes = host.local(&root.join("dev")).is_dir();
        let device_root = match &config.device_root {
            Some(configured) => configured,
            None if has_own_device_nodes => root,
            None => host_root,
        };
        let find_binary = |name: &str| {
            let configured = config.binary_dir.clone();
            let mut dirs = configured.into_iter().chain(BINARY_DIRS.map(PathBuf::from));
            dirs.find_map(|dir| host.resolve(root, &dir.join(name)))
        };
        let find_socket = |path: &Path| {
            let on_host = host
                .resolve(root, path)
                .or_else(|| host.resolve(host_root, path))?;
            Some((on_host, host_root.join(path)))
        };
        // The host's toolkit belongs to the host's own driver, and not to a simulated one beside
        // it.
        let toolkit_root = if simulated { root } else { host_root };
        let cdi_hook = CDI_HOOK_DIRS
            .iter()
            .find_map(|dir| host.resolve(toolkit_root, &Path::new(dir).join("nvidia-cdi-hook")));

        let nvml_dir = location.nvml.parent().unwrap_or(root);
        let search = Search {
            host,
            root,
            library_dir: nvml_dir.strip_prefix(root).unwrap_or(Path::new("")),
            version: location.version(),
        };
        let mut files = search.other_files();
        for tool in OTHER_TOOLS {
            let in_container = Path::new("/usr/bin").join(tool);
            files.extend(find_binary(tool).map(|on_host| DriverFile {
                on_host,
                in_container,
            }));
        }
        Self {
            path: root.into(),
            libraries: search.libraries(),
            files,
            modprobe: find_binary("nvidia-modprobe"),
            nvml: location.nvml.clone(),
            smi: find_binary("nvidia-smi"),
            mps_control: find_binary(MPS_CONTROL),
            mps_server: find_binary(MPS_SERVER),
            cdi_hook,
            dev: device_root.join("dev"),
            sockets: SOCKETS
                .iter()
                .map(Path::new)
                .filter_map(find_socket)
                .collect(),
            simulated,
        }
    }

    /// Finds a library by any of its names.
    /// Makes `dir` a directory of links to NVIDIA's libraries. Their own directory cannot go on the
    /// library path, because the host's libc lies there too and may not suit this image's loader.
    pub(crate) fn link_libraries(&self, host: &Host, dir: &Path) -> std::io::Result<()> {
        super::files::remove_dir(dir)?;
        fs_err::create_dir(dir)?;
        for library in &self.libraries {
            let target = std::path::absolute(host.local(&library.path))?;
            for name in &library.names {
                fs_err::os::unix::fs::symlink(&target, dir.join(name))?;
            }
        }
        Ok(())
    }

    pub fn library(&self, name: &str) -> Option<&Path> {
        let library = self
            .libraries
            .iter()
            .find(|library| library.has_name(name))?;
        Some(&library.path)
    }

    pub(crate) fn version(&self) -> Option<&str> {
        version_in_name(&self.nvml)
    }
}
