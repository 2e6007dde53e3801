//! What a keeper stores about one GPU for the keeper after it. The file is in the run directory,
//! which a reboot empties just as it resets the compute mode.

use std::{
    io,
    path::{Path, PathBuf},
};

use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::{enforce::mps::protocol::MpsServerStatus, host::files};

pub const FILE_NAME: &str = "record.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    /// The GPU's directory, which has this file and those of the MPS daemon.
    #[serde(skip)]
    pub dir: PathBuf,
    pub uuid: String,
    /// The host path of NVML.
    pub nvml: PathBuf,
    /// The compute mode that has to be restored.
    pub former_mode: Option<u32>,
    /// This is set for as long as tenants may have the daemon's directories mounted.
    #[serde(rename = "running")]
    pub server: Option<MpsServerStatus>,
}

impl Record {
    pub fn load(dir: &Path) -> Self {
        let file = fs::read(dir.join(FILE_NAME)).unwrap_or_default();
        Self {
            dir: dir.into(),
            ..serde_json::from_slice(&file).unwrap_or_default()
        }
    }

    pub fn save(&self) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        files::write(&self.dir.join(FILE_NAME), &serde_json::to_vec(self)?)
    }
}
