//! Changes one GPU's compute mode, and later restores the mode that it had before.

use anyhow::{Context, Result, ensure};

use super::record::Record;
use crate::host::{
    filesystem::Host,
    nvml::{self, Library, Loaded},
};

pub struct ComputeMode {
    host: Host,
    /// NVML stays loaded until the mode is restored, because a package upgrade can delete its file
    /// in between. It is open only for a moment, so that other GPUs can be reset.
    nvml: Option<Loaded>,
    /// The mode that this keeper has set.
    current: Option<u32>,
}

impl ComputeMode {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            nvml: None,
            current: None,
        }
    }

    pub fn current(&self) -> Option<u32> {
        self.current
    }

    fn open_nvml(&mut self, record: &Record) -> Result<Library> {
        if let Some(library) = self.nvml.as_ref().and_then(|loaded| loaded.open().ok()) {
            return Ok(library);
        }
        // The kernel module may have been replaced since, and then so has the file.
        self.nvml = None;
        let path = self.host.local(&record.nvml);
        let successor = path.with_file_name("libnvidia-ml.so.1");
        let loaded =
            Loaded::load(if path.exists() { &path } else { &successor }).context("loading NVML")?;
        let library = loaded.open().context("opening NVML")?;
        self.nvml = Some(loaded);
        Ok(library)
    }

    pub fn set(&mut self, record: &mut Record, wanted: u32) -> Result<()> {
        let nvml = self.open_nvml(record)?;
        match nvml.compute_mode(&record.uuid) {
            Err(nvml::Error::NotSupported) => {}
            Err(error) => return Err(error).context("reading the compute mode"),
            Ok(present) if present == wanted => {}
            Ok(present) => {
                // The record is saved first, so that no crash can lose the former mode.
                record.former_mode.get_or_insert(present);
                record.save()?;
                nvml.set_compute_mode(&record.uuid, wanted)
                    .context("setting the compute mode")?;
                ensure!(
                    nvml.compute_mode(&record.uuid)? == wanted,
                    "the compute mode did not change"
                );
            }
        }
        self.current = Some(wanted);
        Ok(())
    }

    /// If this fails, the record keeps the former mode for the next attempt.
    pub fn restore(&mut self, record: &mut Record) -> Result<()> {
        self.current = None;
        let Some(former) = record.former_mode else {
            self.nvml = None;
            return Ok(());
        };
        match self
            .open_nvml(record)?
            .set_compute_mode(&record.uuid, former)
        {
            // A GPU that has gone took its mode with it.
            Ok(()) | Err(nvml::Error::NotFound) => {}
            Err(error) => return Err(error).context("restoring the compute mode"),
        }
        self.nvml = None;
        record.former_mode = None;
        Ok(record.save()?)
    }
}
