//! Puts the shim's two libraries on the node.
//!
//! Each pair of a Tranche release and an NVIDIA driver has a directory of its own, and no file in
//! it ever changes. So an upgrade of either leaves running containers with the library that they
//! have mapped.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tranche_api::text::stable_hash;
use tranche_shim::format::{REAL_CUDA, REAL_NVML};

use super::exports;
use crate::{
    files,
    root::{DriverRoot, Host},
};

/// One of the shim's libraries.
pub struct Wrapper {
    pub soname: &'static str,
    /// The name under which it needs NVIDIA's library of that soname.
    real_name: &'static std::ffi::CStr,
    code: &'static [u8],
}

pub static WRAPPERS: [Wrapper; 2] = [
    Wrapper {
        soname: "libcuda.so.1",
        real_name: REAL_CUDA,
        code: include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1")),
    },
    Wrapper {
        soname: "libnvidia-ml.so.1",
        real_name: REAL_NVML,
        code: include_bytes!(concat!(env!("OUT_DIR"), "/libnvidia-ml.so.1")),
    },
];

impl Wrapper {
    pub fn real_name(&self) -> String {
        self.real_name.to_string_lossy().into_owned()
    }

    fn real_path(&self, host: &Host, root: &DriverRoot) -> Result<PathBuf> {
        let path = root
            .library(self.soname)
            .with_context(|| format!("the driver root has no {}", self.soname))?;
        Ok(host.local(path))
    }
}

/// Changes whenever NVIDIA's two libraries are replaced.
pub fn nvidia_stamp(host: &Host, root: &DriverRoot) -> Result<String> {
    let mut files = String::new();
    for wrapper in &WRAPPERS {
        let path = wrapper.real_path(host, root)?;
        let metadata = files::at(&path, fs::metadata(&path))?;
        files += &format!(
            "{} {} {}\n",
            path.display(),
            metadata.len(),
            metadata.mtime()
        );
    }
    Ok(format!("{:016x}", stable_hash(&files)))
}

/// An installed pair of libraries. No driver removes it while this value lives.
pub struct Libraries {
    pub dir: PathBuf,
    pub nvidia_stamp: String,
    _lock: File,
}

impl Libraries {
    pub fn install(parent: &Path, host: &Host, root: &DriverRoot) -> Result<Self> {
        let nvidia_stamp = nvidia_stamp(host, root)?;
        let mut release = DefaultHasher::new();
        WRAPPERS
            .iter()
            .for_each(|wrapper| wrapper.code.hash(&mut release));
        let dir = parent.join(format!("{:016x}-{nvidia_stamp}", release.finish()));
        files::at(&dir, fs::create_dir_all(&dir))?;
        let lock = files::at(&dir, File::open(&dir))?;
        lock.lock_shared()?;
        for wrapper in WRAPPERS
            .iter()
            .filter(|wrapper| !dir.join(wrapper.soname).exists())
        {
            let names = exports::functions_of(&wrapper.real_path(host, root)?)?;
            // Under a name of its own, because two drivers can be at this during an upgrade.
            let file = files::at(&dir, tempfile::NamedTempFile::new_in(&dir))?;
            files::at(
                file.path(),
                fs::write(&file, exports::with_link_names(wrapper.code, &names)?),
            )?;
            file.as_file()
                .set_permissions(fs::Permissions::from_mode(0o755))?;
            file.as_file().sync_data()?;
            file.persist(dir.join(wrapper.soname))?;
        }
        Ok(Self {
            dir,
            nvidia_stamp,
            _lock: lock,
        })
    }
}

/// Removes the libraries that no claim names and no running driver has installed.
pub fn remove_unused(parent: &Path, is_named: impl Fn(&Path) -> bool) -> Result<()> {
    for dir in files::names(parent)?.iter().map(|name| parent.join(name)) {
        // The lock comes first. A driver that has let go of its libraries prepares no more claims
        // with them.
        let lock = files::at(&dir, File::open(&dir))?;
        if lock.try_lock().is_ok() && !is_named(&dir) {
            files::at(&dir, fs::remove_dir_all(&dir))?;
        }
    }
    Ok(())
}
