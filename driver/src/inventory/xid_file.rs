//! Keeps the XIDs that hold GPUs out of service in a file, until the node reboots. NVML reports an
//! XID only once, so a driver that restarts would otherwise offer the GPU again.

use std::{io, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::health::XidsByUuid;
use crate::host::{files, paths::Paths};

#[derive(Default, Serialize, Deserialize)]
struct Content {
    xids: XidsByUuid,
}

pub struct XidFile {
    path: PathBuf,
    saved: XidsByUuid,
}

impl XidFile {
    /// A file that cannot be read counts as empty.
    pub fn load(paths: &Paths) -> Self {
        Self::at(paths.run_dir.join("faults.json"))
    }

    fn at(path: PathBuf) -> Self {
        let bytes = std::fs::read(&path).unwrap_or_default();
        let content: Content = serde_json::from_slice(&bytes).unwrap_or_default();
        Self {
            path,
            saved: content.xids,
        }
    }

    pub fn saved(&self) -> &XidsByUuid {
        &self.saved
    }

    pub fn save(&mut self, xids: XidsByUuid) -> io::Result<()> {
        if xids == self.saved {
            return Ok(());
        }
        let content = Content { xids };
        if content.xids.is_empty() {
            files::remove(&self.path)?;
        } else {
            files::write(&self.path, &serde_json::to_vec(&content)?)?;
        }
        self.saved = content.xids;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_is_written_the_same_and_goes_with_the_last_fault() {
        let fixture = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures/faults-v1");
        let xids = XidFile::at(fixture.clone()).saved;
        assert_eq!(xids, [("GPU-1f3a9c20-0".into(), 48)].into());

        let dir = tempfile::tempdir().unwrap();
        let mut file = XidFile::at(dir.path().join("faults.json"));
        file.save(xids).unwrap();
        assert_eq!(
            std::fs::read(&file.path).unwrap(),
            std::fs::read(fixture).unwrap()
        );
        file.save(XidsByUuid::new()).unwrap();
        assert!(!file.path.exists());
    }
}
