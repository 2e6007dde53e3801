//! Names the files and directories that the driver keeps on its node. Each has the same path on
//! the host and in the driver's container.

use std::{fs::DirBuilder, io, os::unix::fs::DirBuilderExt, path::PathBuf};

use serde::{Deserialize, Serialize};
use tranche_api::names::DRIVER;

use super::{files, filesystem::Host};

/// A claim's UID, checked to be safe in file, CDI and socket names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClaimUid(String);

impl TryFrom<String> for ClaimUid {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let safe = text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if safe {
            Ok(Self(text))
        } else {
            Err(format!("{text:?} is not the UID of a claim"))
        }
    }
}

impl ClaimUid {
    pub fn parse(text: &str) -> Option<Self> {
        text.to_owned().try_into().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Display for ClaimUid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Paths {
    /// Where the host's root is mounted
    #[arg(long, global = true, default_value = "/")]
    pub host_root: PathBuf,
    #[arg(long, global = true, default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// For what does not outlive a reboot. It has to be short: an MPS pipe's path holds 87 bytes
    #[arg(long, global = true, default_value = "/run/tranche")]
    pub run_dir: PathBuf,
    #[arg(long, global = true, default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
}

impl Paths {
    pub(crate) fn host(&self) -> Host {
        Host(self.host_root.clone())
    }

    /// Holds the DRA socket and the ledger, and outlasts a reboot.
    pub fn plugin_dir(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(DRIVER)
    }

    /// The kubelet finds its plugins by their sockets in this directory.
    pub fn registry_dir(&self) -> PathBuf {
        self.kubelet_dir.join("plugins_registry")
    }

    pub fn keeper_socket(&self) -> PathBuf {
        self.run_dir.join("keeper.sock")
    }

    /// Has a file for each claim that needs an MPS server.
    pub fn holders_dir(&self) -> PathBuf {
        self.run_dir.join("holders")
    }

    /// Has a directory for each GPU's MPS control daemon.
    pub fn daemons_dir(&self) -> PathBuf {
        self.run_dir.join("mps")
    }

    /// Has a record for each container whose cgroup limit the driver has tried to set.
    pub fn limits_dir(&self) -> PathBuf {
        self.run_dir.join("limits")
    }

    /// Has a file for each claim whose `/dev/shm` could not be enlarged.
    pub(crate) fn shm_errors_dir(&self) -> PathBuf {
        self.run_dir.join("shm-errors")
    }

    /// Has a directory for each claim, with the files that the shim reads.
    pub(crate) fn shim_dir(&self) -> PathBuf {
        self.run_dir.join("shim")
    }

    /// Has a file for each claim that does without MPS on a GPU that has it.
    pub(crate) fn timesliced_dir(&self) -> PathBuf {
        self.run_dir.join("timesliced")
    }

    pub fn cdi_file(&self, claim: &ClaimUid) -> PathBuf {
        self.cdi_dir.join(format!("{DRIVER}-claim_{claim}.json"))
    }

    /// Lists the claims that have a CDI spec.
    pub fn cdi_claims(&self) -> io::Result<Vec<ClaimUid>> {
        let prefix = format!("{DRIVER}-claim_");
        let to_claim =
            |name: &String| ClaimUid::parse(name.strip_prefix(&prefix)?.strip_suffix(".json")?);
        let names = files::names(&self.cdi_dir)?;
        Ok(names.iter().filter_map(to_claim).collect())
    }

    /// The directories are closed to the host's other users, who could otherwise reach every GPU's
    /// MPS pipe.
    pub fn create_run_dirs(&self) -> io::Result<()> {
        for dir in [
            self.holders_dir(),
            self.daemons_dir(),
            self.limits_dir(),
            self.shim_dir(),
            self.shm_errors_dir(),
            self.timesliced_dir(),
        ] {
            // `fs_err` has no `DirBuilder`, so the path is added to the error here.
            let created = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
            created.map_err(|error| {
                io::Error::new(error.kind(), format!("{}: {error}", dir.display()))
            })?;
        }
        Ok(())
    }

    pub fn create_plugin_dirs(&self) -> io::Result<()> {
        for dir in [&self.plugin_dir(), &self.registry_dir(), &self.cdi_dir] {
            fs_err::create_dir_all(dir)?;
        }
        self.create_run_dirs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_cannot_leave_its_directory() {
        assert!(ClaimUid::parse("0b2e-11aa").is_some());
        assert_eq!(
            ["", "../x", "a/b", "a.b", "-a"].map(ClaimUid::parse),
            [None, None, None, None, None]
        );
    }
}
