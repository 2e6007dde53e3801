//! Gives a process outside any container a share through the shim, for the trial and the hardware
//! check.
//!
//! It is one directory of links, which stands for what CDI mounts. A process gets the share by
//! loading its libraries from there.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err::{self as fs, os::unix::fs::symlink};
use tranche_shim::format::{Limit, SHARES_DIR};

use super::{
    libraries::{Libraries, WRAPPERS},
    share_files::ShareFiles,
};
use crate::host::{filesystem::Host, root::DriverRoot};

pub struct Standalone {
    pub dir: PathBuf,
}

impl Standalone {
    /// Without `shim`, the links lead straight to NVIDIA's libraries, for comparison.
    pub fn create(
        dir: &Path,
        host: &Host,
        root: &DriverRoot,
        shim: Option<&Libraries>,
    ) -> Result<Self> {
        fs::create_dir_all(dir.join(SHARES_DIR))?;
        for library in &root.libraries {
            let mut target = std::path::absolute(host.local(&library.path))?;
            let wrapper = WRAPPERS
                .iter()
                .find(|wrapper| library.has_name(wrapper.soname));
            if let Some((wrapper, shim)) = wrapper.zip(shim) {
                symlink(&target, dir.join(wrapper.real_name()))?;
                target = shim.dir.join(wrapper.soname);
            }
            for name in &library.names {
                symlink(&target, dir.join(name))?;
            }
        }
        Ok(Self { dir: dir.into() })
    }

    pub fn add_share(&self, name: &str, limit: &Limit) -> Result<ShareFiles> {
        let files = ShareFiles::new(&self.dir.join(SHARES_DIR), name);
        files.create(limit)?;
        Ok(files)
    }

    pub fn libcuda(&self) -> PathBuf {
        self.dir.join("libcuda.so.1")
    }
}
