//! Finds the driver root, which is the directory under which NVIDIA's driver is installed, and the
//! files in it that a container needs.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::filesystem::Host;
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

/// NVIDIA's compute and video libraries, each with the version in its soname. Programs open those
/// that have no soname by the driver's full version.
const LIBRARIES: [(&str, Option<&str>); 14] = [
    ("libcuda", Some("1")),
    ("libnvidia-ml", Some("1")),
    ("libnvidia-ptxjitcompiler", Some("1")),
    ("libnvidia-nvvm", Some("4")),
    ("libnvidia-nvvm70", Some("4")),
    ("libcudadebugger", Some("1")),
    ("libnvcuvid", Some("1")),
    ("libnvidia-encode", Some("1")),
    ("libnvidia-opticalflow", Some("1")),
    ("libnvidia-opencl", Some("1")),
    ("libnvidia-gpucomp", None),
    ("libnvidia-tileiras", None),
    ("libnvidia-pkcs11", None),
    ("libnvidia-pkcs11-openssl3", None),
];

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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub path: PathBuf,
    /// Its versioned name comes first, then the other names that programs open it by.
    pub names: Vec<String>,
}

impl Library {
    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }
}

/// One installation of NVIDIA's driver. All paths are the host's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DriverRoot {
    pub path: PathBuf,
    pub nvml: PathBuf,
    pub libraries: Vec<Library>,
    pub smi: Option<PathBuf>,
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
        let has_own_device_nodes = host.local(&root.join("dev/nvidiactl")).exists();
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
        let cdi_hook = CDI_HOOK_DIRS
            .iter()
            .find_map(|dir| host.resolve(host_root, &Path::new(dir).join("nvidia-cdi-hook")));
        Self {
            path: root.into(),
            libraries: find_libraries(host, location),
            nvml: location.nvml.clone(),
            smi: find_binary("nvidia-smi"),
            mps_control: find_binary(MPS_CONTROL),
            mps_server: find_binary(MPS_SERVER),
            // The toolkit belongs to the host's own driver, and not to a simulated one beside it.
            cdi_hook: cdi_hook.filter(|_| !simulated || root == host_root),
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
    pub fn library(&self, name: &str) -> Option<&Path> {
        let library = self
            .libraries
            .iter()
            .find(|library| library.has_name(name))?;
        Some(&library.path)
    }

    /// Reads NVIDIA's `mig-minors` file, which names the device nodes of MIG instances.
    pub fn mig_minors(&self, host: &Host) -> String {
        let file = "proc/driver/nvidia-caps/mig-minors";
        let on_host = Path::new("/").join(file);
        [
            host.local(&self.path.join(file)),
            host.local(&on_host),
            on_host,
        ]
        .iter()
        .find_map(|path| fs::read_to_string(path).ok())
        .unwrap_or_default()
    }
}

/// Finds the libraries that lie beside NVML and are of its version.
fn find_libraries(host: &Host, location: &Location) -> Vec<Library> {
    let nvml_name = location
        .nvml
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let version = nvml_name.strip_prefix("libnvidia-ml.so.").unwrap_or("1");
    let nvml_dir = location.nvml.parent().unwrap_or(&location.root);
    let nvml_dir = nvml_dir
        .strip_prefix(&location.root)
        .unwrap_or(Path::new(""));
    let mut dirs = vec![nvml_dir];
    // Debian keeps the libraries that have no soname in the directory above `nvidia/current`.
    if nvml_dir.ends_with("nvidia/current") {
        dirs.extend(nvml_dir.ancestors().nth(2));
    }

    let mut libraries = Vec::new();
    for (stem, soname_version) in LIBRARIES {
        let mut names = vec![format!("{stem}.so.{version}")];
        names.extend(soname_version.map(|version| format!("{stem}.so.{version}")));
        names.dedup();
        let found = dirs
            .iter()
            .flat_map(|dir| names.iter().map(|name| dir.join(name)))
            .find_map(|path| host.resolve(&location.root, &path));
        let Some(path) = found else { continue };
        // Programs that are compiled in the container link against this name.
        if stem == "libcuda" {
            names.push("libcuda.so".into());
        }
        libraries.push(Library { path, names });
    }
    libraries
}
