//! Adds the hook to the CDI devices of shares, and reports whether it has set their limits.

use std::{io, sync::Arc};

use anyhow::Result;

use super::{hook, records::RecordFile};
use crate::{
    claims::{
        cdi::{DeviceSetup, ReportedTotal},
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

pub struct CgroupLimit {
    paths: Paths,
    hook_program: Arc<HookProgram>,
}

impl CgroupLimit {
    pub fn new(paths: Paths, hook_program: Arc<HookProgram>) -> Self {
        Self {
            paths,
            hook_program,
        }
    }

    /// Returns the hook's command, or the reason why containers on this GPU get no limit.
    fn hook_command(&self, gpu: &Device) -> Result<Vec<String>, String> {
        match &gpu.no_cgroup_limit {
            Some(reason) => Err(reason.clone()),
            None => self.hook_program.command("limit-hook"),
        }
    }

    /// Tells whether the hook has failed for any container that is on this GPU now.
    fn has_failed_on(&self, gpu_uuid: &str) -> io::Result<bool> {
        let files = RecordFile::list(&self.paths)?;
        let mut records = files.iter().filter_map(RecordFile::read);
        Ok(records.any(|record| record.gpu == gpu_uuid && record.error.is_some()))
    }

    fn files_of(&self, claim: &ClaimUid) -> io::Result<Vec<RecordFile>> {
        let mut files = RecordFile::list(&self.paths)?;
        files.retain(|file| file.claim == *claim);
        Ok(files)
    }
}

impl Enforcer for CgroupLimit {
    fn prepare(
        &self,
        _: &PreparedClaim,
        root: &DriverRoot,
        devices: &mut [DeviceSetup],
    ) -> Result<()> {
        for device in devices
            .iter_mut()
            .filter(|device| device.cdi.prepared.is_share())
        {
            let Ok(command) = self.hook_command(device.gpu) else {
                continue;
            };
            let share = &device.cdi.prepared;
            // The hook adds a container's shares up by itself.
            if !device.cdi.is_sum {
                let arguments = hook::arguments(
                    &root.nvml,
                    &share.uuid,
                    share.memory_limit(),
                    &device.cdi.name,
                );
                device
                    .edits
                    .add_hook("createRuntime", [command, arguments.into()].concat());
            }
            if !self.has_failed_on(&share.uuid)? {
                device.reported_total = ReportedTotal::Limit;
            }
        }
        Ok(())
    }

    fn unprepare(&self, claim: &ClaimUid) -> Result<()> {
        for file in self.files_of(claim)? {
            files::remove(&file.path)?;
        }
        Ok(())
    }

    fn claims(&self) -> io::Result<Vec<ClaimUid>> {
        Ok(RecordFile::list(&self.paths)?
            .into_iter()
            .map(|file| file.claim)
            .collect())
    }

    fn status(
        &self,
        claim: &ClaimUid,
        _: &PreparedDevice,
        gpu: Option<&Device>,
    ) -> EnforcementStatus {
        if let Some(Err(reason)) = gpu.map(|gpu| self.hook_command(gpu)) {
            return EnforcementStatus::inactive(reason);
        }
        let files = self.files_of(claim).unwrap_or_default();
        let records: Vec<_> = files.iter().filter_map(RecordFile::read).collect();
        match records.iter().find_map(|record| record.error.clone()) {
            Some(error) => EnforcementStatus::inactive(error),
            // No container has started yet.
            None if records.is_empty() => EnforcementStatus::default(),
            None => EnforcementStatus::holding_memory("cgroup"),
        }
    }
}
