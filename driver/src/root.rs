//! Finds NVIDIA's driver on the host, and the files of it that a container needs.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{config::Config, files};

const NVML: &str = "libnvidia-ml.so.1";
pub const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
/// The last is where a container has the driver on GKE and on many rented machines, for the
/// hardware check.
const ROOTS: [&str; 5] = [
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
const HOOK_DIRS: [&str; 3] = ["usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit"];
const SOCKETS: [&str; 2] = [
    "run/nvidia-persistenced/socket",
    "run/nvidia-fabricmanager/socket",
];

/// The soname of each library that programs open by one. Others are opened by their full version.
const SONAMES: [(&str, &str); 10] = [
    ("libcuda", "1"),
    ("libnvidia-ml", "1"),
    ("libnvidia-ptxjitcompiler", "1"),
    ("libnvidia-nvvm", "4"),
    ("libnvidia-nvvm70", "4"),
    ("libcudadebugger", "1"),
    ("libnvcuvid", "1"),
    ("libnvidia-encode", "1"),
    ("libnvidia-opticalflow", "1"),
    ("libnvidia-opencl", "1"),
];
const BY_VERSION: [&str; 4] = [
    "libnvidia-gpucomp",
    "libnvidia-tileiras",
    "libnvidia-pkcs11",
    "libnvidia-pkcs11-openssl3",
];

pub fn triplet() -> String {
    format!("{}-linux-gnu", std::env::consts::ARCH)
}

fn library_dirs() -> Vec<PathBuf> {
    let multiarch = format!("usr/lib/{}", triplet());
    let debian = format!("{multiarch}/nvidia/current");
    let others = [
        "usr/lib64",
        "lib64",
        "usr/lib",
        "usr/lib/nvidia/tesla",
        "usr/local/glibc/usr/lib",
        "usr/local/glibc/lib",
        "usr/local/lib",
        "lib",
    ];
    [multiarch.as_str(), &debian]
        .into_iter()
        .chain(others)
        .map(PathBuf::from)
        .collect()
}

/// The host's file system, as this process sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(pub PathBuf);

impl Host {
    pub fn local(&self, host_path: &Path) -> PathBuf {
        self.0
            .join(host_path.strip_prefix("/").unwrap_or(host_path))
    }

    /// The host path of `path` under `root`, with links followed as if `root` were `/`.
    fn resolve(&self, root: &Path, path: &Path) -> Option<PathBuf> {
        let mut rest: Vec<PathBuf> = path
            .components()
            .rev()
            .map(|part| part.as_os_str().into())
            .collect();
        let (mut resolved, mut links) = (root.to_owned(), 0);
        while let Some(part) = rest.pop() {
            match part.components().next()? {
                Component::RootDir => resolved = root.into(),
                Component::ParentDir if resolved != root => drop(resolved.pop()),
                Component::Normal(name) => match fs::read_link(self.local(&resolved.join(name))) {
                    Ok(_) if links == 40 => return None,
                    Ok(target) => {
                        links += 1;
                        rest.extend(
                            target
                                .components()
                                .rev()
                                .map(|part| PathBuf::from(part.as_os_str())),
                        );
                    }
                    Err(_) => resolved.push(name),
                },
                _ => {}
            }
        }
        self.local(&resolved).exists().then_some(resolved)
    }

    /// The first component below `/sys/devices`, such as `pci0000:00`.
    pub fn pcie_root(&self, bus_id: &str) -> Option<String> {
        let target = fs::read_link(self.0.join("sys/bus/pci/devices").join(bus_id)).ok()?;
        target
            .iter()
            .filter_map(|part| part.to_str())
            .find(|part| part.starts_with("pci"))
            .map(Into::into)
    }

    pub fn has_nvidia_card(&self) -> bool {
        let dir = self.0.join("sys/bus/pci/devices");
        let read = |device: &String, file| {
            fs::read_to_string(dir.join(device).join(file)).unwrap_or_default()
        };
        let devices = files::names(&dir).unwrap_or_default();
        devices.iter().any(|device| {
            read(device, "vendor").trim() == "0x10de" && read(device, "class").starts_with("0x03")
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub path: PathBuf,
    /// Its versioned name, then the others that programs open it by.
    pub names: Vec<String>,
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
    pub cdi_hook: Option<PathBuf>,
    pub dev: PathBuf,
    /// Host path and container path.
    pub sockets: Vec<(PathBuf, PathBuf)>,
    pub simulated: bool,
}

/// Where NVML is. It changes when the driver is replaced, even by the same version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    root: PathBuf,
    nvml: PathBuf,
    stamp: (u64, i64, i64),
}

pub fn searched_roots(config: &Config) -> Vec<PathBuf> {
    let roots = if config.driver_roots.is_empty() {
        ROOTS.map(PathBuf::from).into()
    } else {
        config.driver_roots.clone()
    };
    let fallback = config
        .fallback_root
        .clone()
        .filter(|root| !roots.contains(root));
    roots.into_iter().chain(fallback).collect()
}

pub fn locate(host: &Host, config: &Config) -> Option<Location> {
    let dirs: Vec<PathBuf> = config
        .library_dir
        .iter()
        .cloned()
        .chain(library_dirs())
        .collect();
    searched_roots(config)
        .into_iter()
        .filter_map(|root| host.resolve(Path::new("/"), &root))
        .find_map(|root| {
            let nvml = dirs
                .iter()
                .find_map(|dir| host.resolve(&root, &dir.join(NVML)))?;
            let file = fs::metadata(host.local(&nvml)).ok()?;
            Some(Location {
                root,
                nvml,
                stamp: (file.ino(), file.mtime(), file.mtime_nsec()),
            })
        })
}

impl DriverRoot {
    pub fn read(host: &Host, config: &Config, location: &Location) -> Self {
        let (root, top) = (location.root.as_path(), Path::new("/"));
        let binary_dirs = || {
            config
                .binary_dir
                .iter()
                .cloned()
                .chain(BINARY_DIRS.map(PathBuf::from))
        };
        let binary = |name: &str| binary_dirs().find_map(|dir| host.resolve(root, &dir.join(name)));
        let own_dev = host.local(&root.join("dev/nvidiactl")).exists();
        let socket = |path: &&str| {
            let found = host
                .resolve(root, Path::new(path))
                .or_else(|| host.resolve(top, Path::new(path)))?;
            Some((found, top.join(path)))
        };
        let simulated = host.local(&root.join(".simulated")).exists();
        let hook = HOOK_DIRS
            .iter()
            .find_map(|dir| host.resolve(top, &Path::new(dir).join("nvidia-cdi-hook")));
        Self {
            path: root.into(),
            libraries: libraries(host, location),
            nvml: location.nvml.clone(),
            smi: binary("nvidia-smi"),
            mps_control: binary(MPS_CONTROL),
            mps_server: binary("nvidia-cuda-mps-server"),
            // The toolkit belongs to the host's own driver, not to a root that was put beside it.
            cdi_hook: hook.filter(|_| !simulated || root == top),
            dev: config
                .device_root
                .as_deref()
                .unwrap_or(if own_dev { root } else { top })
                .join("dev"),
            sockets: SOCKETS.iter().filter_map(socket).collect(),
            simulated,
        }
    }

    pub fn library(&self, name: &str) -> Option<&Path> {
        self.libraries
            .iter()
            .find(|library| library.names.iter().any(|known| known == name))
            .map(|library| &*library.path)
    }

    /// The lines of `mig-minors`, which name the capability nodes of MIG instances.
    pub fn mig_minors(&self, host: &Host) -> String {
        let file = "proc/driver/nvidia-caps/mig-minors";
        let places = [
            host.local(&self.path.join(file)),
            host.0.join(file),
            Path::new("/").join(file),
        ];
        places
            .iter()
            .find_map(|path| fs::read_to_string(path).ok())
            .unwrap_or_default()
    }
}

/// The compute and video libraries beside NVML that are of its version.
fn libraries(host: &Host, location: &Location) -> Vec<Library> {
    let name = location
        .nvml
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default();
    let version = name.strip_prefix("libnvidia-ml.so.").unwrap_or("1");
    let dir = location
        .nvml
        .parent()
        .and_then(|dir| dir.strip_prefix(&location.root).ok())
        .unwrap_or(Path::new(""));
    // Debian keeps those without a soname one level up from `nvidia/current`.
    let dirs = [
        dir,
        dir.ancestors()
            .nth(2)
            .filter(|_| dir.ends_with("nvidia/current"))
            .unwrap_or(dir),
    ];
    let known = SONAMES
        .iter()
        .map(|(stem, so)| (*stem, Some(*so)))
        .chain(BY_VERSION.map(|stem| (stem, None)));
    let library = |(stem, so): (&str, Option<&str>)| {
        let mut names: Vec<String> = [Some(version), so]
            .into_iter()
            .flatten()
            .map(|v| format!("{stem}.so.{v}"))
            .collect();
        names.dedup();
        let path = dirs.iter().find_map(|dir| {
            names
                .iter()
                .find_map(|name| host.resolve(&location.root, &dir.join(name)))
        })?;
        names.extend((stem == "libcuda").then(|| "libcuda.so".to_owned()));
        Some(Library { path, names })
    };
    known.filter_map(library).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_never_lead_out_of_the_root() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("root/etc")).unwrap();
        fs::write(dir.path().join("root/etc/passwd"), "").unwrap();
        for (name, target) in [
            ("absolute", "/etc/passwd"),
            ("relative", "../../../etc/passwd"),
            ("loop", "loop"),
        ] {
            symlink(target, dir.path().join("root").join(name)).unwrap();
        }
        let resolve = |name| Host(dir.path().into()).resolve(Path::new("/root"), Path::new(name));
        let inside = Some(PathBuf::from("/root/etc/passwd"));
        assert_eq!(
            ["absolute", "relative", "loop", "missing"].map(resolve),
            [inside.clone(), inside, None, None]
        );
    }

    #[test]
    fn the_pcie_root_comes_from_sysfs() {
        let dir = tempfile::tempdir().unwrap();
        let devices = dir.path().join("sys/bus/pci/devices");
        fs::create_dir_all(&devices).unwrap();
        symlink(
            "../../../devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0",
            devices.join("0000:3b:00.0"),
        )
        .unwrap();
        assert_eq!(
            Host(dir.path().into()).pcie_root("0000:3b:00.0").as_deref(),
            Some("pci0000:3a")
        );
    }
}
