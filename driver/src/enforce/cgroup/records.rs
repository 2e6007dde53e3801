//! The files in which the hook records whether it could set a limit. There is one for each CDI
//! device in each container, named `<CDI device>_<hash of the container ID>`.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tranche_api::{text::stable_hash, units::Bytes};

use crate::host::{
    files,
    paths::{ClaimUid, Paths},
};

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// The GPU's UUID.
    pub(crate) gpu: String,
    /// What this CDI device adds to the container's limit.
    pub(crate) bytes: Bytes,
    /// Why the limit could not be set.
    pub error: Option<String>,
}

pub(crate) struct RecordFile {
    pub path: PathBuf,
    pub claim: ClaimUid,
    pub container_hash: String,
}

impl RecordFile {
    pub fn new(paths: &Paths, cdi_device: &str, container_id: &str) -> Option<Self> {
        let name = format!("{cdi_device}_{:016x}", stable_hash(container_id));
        Self::from_name(&paths.limits_dir(), &name)
    }

    fn from_name(dir: &Path, name: &str) -> Option<Self> {
        let (cdi_device, container_hash) = name.split_once('_')?;
        let (claim, _number) = cdi_device.rsplit_once('-')?;
        Some(Self {
            path: dir.join(name),
            claim: ClaimUid::parse(claim)?,
            container_hash: container_hash.into(),
        })
    }

    pub fn list(paths: &Paths) -> io::Result<Vec<Self>> {
        let dir = paths.limits_dir();
        let names = files::names(&dir)?;
        Ok(names
            .iter()
            .filter_map(|name| Self::from_name(&dir, name))
            .collect())
    }

    pub fn read(&self) -> Option<Record> {
        serde_json::from_slice(&fs::read(&self.path).ok()?).ok()
    }

    pub fn write(&self, record: &Record) -> io::Result<()> {
        files::write(&self.path, &serde_json::to_vec(record)?)
    }
}
