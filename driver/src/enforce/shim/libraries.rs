//! Puts the shim's two libraries on the node.
//!
//! Each pair of a Tranche release and an NVIDIA driver has a directory of its own, and no file in
//! it ever changes. So an upgrade of either leaves running containers with the library that they
//! have mapped.

use std::{
    fs::{File, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use fs_err as fs;
use tranche_api::text::stable_hash;
use tranche_shim::format::{REAL_CUDA, REAL_NVML};

use super::exports;
use crate::host::{files, filesystem::Host, root::DriverRoot};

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

    fn install(&self, dir: &Path, host: &Host, root: &DriverRoot) -> Result<()> {
        let names = exports::functions_of(&self.real_path(host, root)?)?;
        // The temporary name is unique, because during an upgrade two drivers can do this at once.
        let file = tempfile::NamedTempFile::new_in(dir)?;
        fs::write(&file, exports::with_exports(self.code, &names)?)?;
        fs::set_permissions(&file, Permissions::from_mode(0o755))?;
        file.as_file().sync_data()?;
        file.persist(dir.join(self.soname))?;
        Ok(())
    }
}

/// Returns a hash that changes whenever NVIDIA's two libraries are replaced.
pub fn nvidia_stamp(host: &Host, root: &DriverRoot) -> Result<String> {
    let mut listing = String::new();
    for wrapper in &WRAPPERS {
        let path = wrapper.real_path(host, root)?;
        let metadata = fs::metadata(&path)?;
        listing += &format!(
            "{} {} {}\n",
            path.display(),
            metadata.len(),
            metadata.mtime()
        );
    }
    Ok(format!("{:016x}", stable_hash(&listing)))
}

fn hash_of_own_code() -> u64 {
    let mut hasher = DefaultHasher::new();
    for wrapper in &WRAPPERS {
        wrapper.code.hash(&mut hasher);
    }
    hasher.finish()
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
        let dir = parent.join(format!("{:016x}-{nvidia_stamp}", hash_of_own_code()));
        fs::create_dir_all(&dir)?;
        let lock: File = fs::File::open(&dir)?.into();
        lock.lock_shared()?;
        for wrapper in &WRAPPERS {
            if !dir.join(wrapper.soname).exists() {
                wrapper.install(&dir, host, root)?;
            }
        }
        Ok(Self {
            dir,
            nvidia_stamp,
            _lock: lock,
        })
    }
}

/// Removes the libraries that no claim uses and no running driver has installed.
pub fn remove_unused(parent: &Path, is_used: impl Fn(&Path) -> bool) -> Result<()> {
    for name in files::names(parent)? {
        let dir = parent.join(name);
        // The lock comes first. A driver that has let go of its libraries prepares no more claims
        // with them.
        let lock: File = fs::File::open(&dir)?.into();
        if lock.try_lock().is_ok() && !is_used(&dir) {
            fs::remove_dir_all(&dir)?;
        }
    }
    Ok(())
}
