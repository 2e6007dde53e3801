//! Adds the hook to the CDI devices of shares, and reports if it has failed.

use std::{io, path::PathBuf, sync::Arc};

use anyhow::Result;
use tranche_api::units::Bytes;

use super::hook;
use crate::{
    claims::{
        cdi::DeviceSetup,
        enforcer::{EnforcementStatus, Enforcer},
        ledger::{PreparedClaim, PreparedDevice},
    },
    enforce::hook_program::HookProgram,
    host::{
        files,
        paths::{ClaimUid, Paths},
        root::DriverRoot,
    },
    inventory::Device,
};

const SUBCOMMAND: &str = "shm-hook";

pub struct ShmSize {
    pub paths: Paths,
    pub size: Bytes,
    pub hook_program: Arc<HookProgram>,
}

impl ShmSize {
    fn error_file(&self, claim: &ClaimUid) -> PathBuf {
        self.paths.shm_errors_dir().join(claim.as_str())
    }
}

impl Enforcer for ShmSize {
    fn prepare(
        &self,
        claim: &PreparedClaim,
        _: &DriverRoot,
        devices: &mut [DeviceSetup],
    ) -> Result<()> {
        for device in devices {
            if device.cdi.prepared.is_share()
                && !device.cdi.is_sum
                && let Ok(mut command) = self.hook_program.command(SUBCOMMAND)
            {
                command.extend(hook::arguments(self.size, &claim.uid));
                device.edits.add_hook("createRuntime", command);
            }
        }
        Ok(())
    }

    fn unprepare(&self, claim: &ClaimUid) -> Result<()> {
        Ok(files::remove(&self.error_file(claim))?)
    }

    fn claims(&self) -> io::Result<Vec<ClaimUid>> {
        let names = files::names(&self.paths.shm_errors_dir())?;
        Ok(names
            .iter()
            .filter_map(|name| ClaimUid::parse(name))
            .collect())
    }

    fn status(
        &self,
        claim: &ClaimUid,
        _: &PreparedDevice,
        _: Option<&Device>,
    ) -> EnforcementStatus {
        let error = self.hook_program.command(SUBCOMMAND).err();
        match error.or_else(|| std::fs::read_to_string(self.error_file(claim)).ok()) {
            Some(error) => EnforcementStatus::inactive(format!(
                "/dev/shm was not enlarged ({error}); mount an emptyDir there if you need more than 64Mi"
            )),
            None => EnforcementStatus::default(),
        }
    }
}
