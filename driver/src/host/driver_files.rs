//! Finds the libraries and the other files of one installation of NVIDIA's driver that a container
//! needs. They are those that NVIDIA's container toolkit gives it.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use object::{
    LittleEndian as LE, ReadCache, elf,
    read::elf::{Dyn, FileHeader},
};
use serde::{Deserialize, Serialize};

use super::{files, filesystem::Host};

/// The compute and video libraries, each with the version in its soname. These are found even where
/// the files lack the driver's version in their names.
const KNOWN_LIBRARIES: [(&str, &str); 10] = [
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
/// Programs also ask for these libraries by a further name. `libGLX_indirect.so.0` is left out: in
/// many images it is a link to Mesa's library, which a mount there would cover.
const OTHER_NAMES: [(&str, &str); 3] = [
    ("libcuda", "libcuda.so"),
    ("libnvidia-opticalflow", "libnvidia-opticalflow.so"),
    ("libnvidia-vulkan-producer", "libnvidia-vulkan-producer.so"),
];
/// EGL's platform libraries have versions of their own.
const EGL_PLATFORM_PREFIX: &str = "libnvidia-egl-";
/// This belongs to X.Org, which loads it from a directory of its own.
const GLX_SERVER: &str = "libglxserver_nvidia.so";

/// The last is for GKE, which has Vulkan's files at the top of the driver root.
const CONFIG_DIRS: [&str; 4] = ["etc", "usr/local/share", "usr/share", ""];
/// Through these, the loaders of OpenCL and Vulkan find NVIDIA's libraries.
const CONFIGS_FOR_ETC: [&str; 6] = [
    "OpenCL/vendors/nvidia.icd",
    "vulkan/icd.d/nvidia_icd.json",
    "vulkan/icd.d/nvidia_icd.x86_64.json",
    "vulkan/icd.d/nvidia_icd.aarch64.json",
    "vulkan/icd.d/nvidia_layers.json",
    "vulkan/implicit_layer.d/nvidia_layers.json",
];
/// These do the same for EGL, OptiX and X.Org.
const CONFIGS_FOR_USR_SHARE: [&str; 9] = [
    "glvnd/egl_vendor.d/10_nvidia.json",
    "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "egl/egl_external_platform.d/10_nvidia_wayland.json",
    "egl/egl_external_platform.d/15_nvidia_gbm.json",
    "egl/egl_external_platform.d/20_nvidia_xcb.json",
    "egl/egl_external_platform.d/20_nvidia_xlib.json",
    "nvidia/nvoptix.bin",
    "X11/xorg.conf.d/10-nvidia.conf",
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub path: PathBuf,
    /// Its versioned name comes first, then the other names that programs open it by.
    pub names: Vec<String>,
}

impl Library {
    fn new(path: PathBuf, file_name: String, soname: Option<String>) -> Self {
        let other_name = OTHER_NAMES
            .iter()
            .find(|(name, _)| *name == stem(&file_name));
        let mut names = vec![file_name];
        names.extend(soname);
        names.extend(other_name.map(|(_, name)| name.to_string()));
        names.dedup();
        Self { path, names }
    }

    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// The name that has only a major version.
    pub(crate) fn soname(&self) -> Option<&str> {
        let has_only_major = |name: &&String| {
            name.split_once(".so.")
                .is_some_and(|(_, version)| !version.contains('.'))
        };
        self.names.iter().find(has_only_major).map(String::as_str)
    }

    /// Its name without `.so` and the version.
    pub(crate) fn stem(&self) -> &str {
        self.names.first().map_or("", |name| stem(name))
    }
}

fn stem(file_name: &str) -> &str {
    file_name
        .split_once(".so")
        .map_or(file_name, |(stem, _)| stem)
}

/// A file other than a library.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverFile {
    pub on_host: PathBuf,
    pub in_container: PathBuf,
}

pub(super) struct Search<'a> {
    pub host: &'a Host,
    pub root: &'a Path,
    /// The directory of NVML, relative to `root`.
    pub library_dir: &'a Path,
    /// The driver's version, if the name of NVML's file has it.
    pub version: Option<&'a str>,
}

impl Search<'_> {
    fn find(&self, path: &Path) -> Option<PathBuf> {
        self.host.resolve(self.root, path)
    }

    fn list(&self, dir: &Path) -> Vec<String> {
        let names = self
            .find(dir)
            .and_then(|dir| files::names(&self.host.local(&dir)).ok());
        let mut names = names.unwrap_or_default();
        names.sort();
        names
    }

    fn library_dirs(&self) -> Vec<PathBuf> {
        let mut dirs = vec![self.library_dir.into(), self.library_dir.join("vdpau")];
        // Debian keeps the libraries that have no soname in the directory above `nvidia/current`.
        if self.library_dir.ends_with("nvidia/current") {
            dirs.extend(self.library_dir.ancestors().nth(2).map(PathBuf::from));
        }
        dirs
    }

    pub fn libraries(&self) -> Vec<Library> {
        let mut dirs = self.library_dirs();
        dirs.retain(|dir| self.find(dir).is_some());
        let mut libraries: Vec<Library> = KNOWN_LIBRARIES
            .iter()
            .filter_map(|(stem, major)| self.known_library(&dirs, stem, major))
            .collect();
        for dir in &dirs {
            for name in self
                .list(dir)
                .into_iter()
                .filter(|name| self.is_driver_library(name))
            {
                let is_new = libraries.iter().all(|known| known.stem() != stem(&name));
                if is_new && let Some(path) = self.find(&dir.join(&name)) {
                    let soname = read_soname(&self.host.local(&path));
                    libraries.push(Library::new(path, name, soname));
                }
            }
        }
        libraries
    }

    fn known_library(&self, dirs: &[PathBuf], stem: &str, major: &str) -> Option<Library> {
        let soname = format!("{stem}.so.{major}");
        let versioned = format!("{stem}.so.{}", self.version.unwrap_or(major));
        let mut candidates = dirs
            .iter()
            .flat_map(|dir| [dir.join(&versioned), dir.join(&soname)]);
        let path = candidates.find_map(|path| self.find(&path))?;
        Some(Library::new(path, versioned, Some(soname)))
    }

    fn is_driver_library(&self, name: &str) -> bool {
        let Some((stem, version)) = name.split_once(".so.") else {
            return false;
        };
        let is_egl_platform = stem.starts_with(EGL_PLATFORM_PREFIX) && version.contains('.');
        (Some(version) == self.version || is_egl_platform) && !name.starts_with(GLX_SERVER)
    }

    pub fn other_files(&self) -> Vec<DriverFile> {
        let mut found = Vec::new();
        for (target, names) in [
            ("/etc", &CONFIGS_FOR_ETC[..]),
            ("/usr/share", &CONFIGS_FOR_USR_SHARE),
        ] {
            for name in names {
                let on_host = CONFIG_DIRS
                    .iter()
                    .find_map(|dir| self.find(&Path::new(dir).join(name)));
                found.extend(on_host.map(|on_host| DriverFile {
                    on_host,
                    in_container: Path::new(target).join(name),
                }));
            }
        }
        if let Some(version) = self.version {
            found.extend(self.xorg_modules(version));
            let firmware = Path::new("lib/firmware/nvidia").join(version);
            for name in self.list(&firmware) {
                found.extend(self.at_same_path(&firmware, &name, &name));
            }
        }
        found
    }

    /// They keep their paths, because the driver's X.Org configuration names them.
    fn xorg_modules(&self, version: &str) -> Vec<DriverFile> {
        let mut dirs = vec![self.library_dir.join("nvidia/xorg")];
        for parent in [
            self.library_dir,
            Path::new("usr/lib"),
            Path::new("usr/lib64"),
        ] {
            dirs.extend(
                ["drivers", "extensions"].map(|kind| parent.join("xorg/modules").join(kind)),
            );
        }
        let glx_server = format!("{GLX_SERVER}.{version}");
        let find = |(name, in_container): (&str, &str)| {
            dirs.iter()
                .find_map(|dir| self.at_same_path(dir, name, in_container))
        };
        let modules = [
            ("nvidia_drv.so", "nvidia_drv.so"),
            (&glx_server, GLX_SERVER),
        ];
        modules.into_iter().filter_map(find).collect()
    }

    fn at_same_path(&self, dir: &Path, name: &str, name_in_container: &str) -> Option<DriverFile> {
        Some(DriverFile {
            on_host: self.find(&dir.join(name))?,
            in_container: Path::new("/").join(dir).join(name_in_container),
        })
    }
}

/// Reads the name by which programs load a library. Only the file's tables are read.
fn read_soname(library: &Path) -> Option<String> {
    let data = &ReadCache::new(File::open(library).ok()?);
    let sections = elf::FileHeader64::<LE>::parse(data)
        .ok()?
        .sections(LE, data)
        .ok()?;
    let (entries, strings_index) = sections.dynamic(LE, data).ok()??;
    let strings = sections.strings(LE, data, strings_index).ok()?;
    let entry = entries
        .iter()
        .find(|entry| entry.d_tag(LE) == elf::DT_SONAME)?;
    let soname = str::from_utf8(entry.string(LE, strings).ok()?).ok()?;
    // The name becomes a part of paths.
    (!soname.contains('/')).then(|| soname.into())
}
