//! The driver's side of MPS. It has the keeper put each GPU of a claim into the state that the
//! claim needs, and makes the claim's containers clients of the server.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tranche_api::text::stable_hash;

use super::{
    client,
    protocol::{KeeperError, MpsRequest, MpsServerStatus, Request, TimesliceRequest, call_keeper},
    servers::MpsServers,
};
use crate::{
    claims::{
        cdi::{CdiDevice, DeviceSetup},
        enforcer::{EnforcementStatus, Enforcer},
        ledger::{Access, PreparedClaim, PreparedDevice},
    },
    config::Config,
    host::{
        failpoint, files,
        mps::{Namespace, Protocol},
        nvml,
        paths::{ClaimUid, Paths},
        root::DriverRoot,
    },
    inventory::Device,
};

/// The kubelet gives a prepare 45 seconds.
const START_TIMEOUT: Duration = Duration::from_secs(35);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Takes the place of a claim's UID in the holder file of a server that is started before any
/// claim is prepared. So every released keeper starts that server as it does any other.
pub(super) static EARLY_HOLDER: LazyLock<ClaimUid> =
    LazyLock::new(|| ClaimUid::parse("early").expect("letters are allowed in a UID"));

pub struct Mps {
    paths: Paths,
    protocol: Protocol,
    servers: MpsServers,
}

fn namespace(device: &CdiDevice) -> Namespace {
    Namespace {
        // The name is short, because it becomes a part of a socket's path.
        name: format!("s{:016x}", stable_hash(&device.name)),
        memory: device.grant.memory_limit(),
        sm_percent: client::active_thread_percentage(&device.grant),
        priority: device.grant.priority,
    }
}

impl Mps {
    pub fn new(paths: Paths, config: &Config, servers: MpsServers) -> Self {
        let protocol = match config.mps_protocol.get() {
            3 => Protocol::V3,
            _ => Protocol::V2,
        };
        Self {
            paths,
            protocol,
            servers,
        }
    }

    /// Lists the UUIDs of the GPUs that have a holder file. These outlast a damaged ledger.
    pub fn gpus_in_use(&self) -> Vec<String> {
        let holders = MpsRequest::list(&self.paths).unwrap_or_default();
        let one_for_each_device: BTreeMap<_, _> = holders.into_iter().collect();
        one_for_each_device
            .iter()
            .filter_map(|(device, claim)| MpsRequest::read(&self.paths, device, claim))
            .map(|request| request.uuid)
            .collect()
    }

    fn sync(
        &self,
        device: &str,
        added: Option<ClaimUid>,
        timeout: Duration,
    ) -> Result<Option<MpsServerStatus>, KeeperError> {
        let request = Request::Sync {
            device: device.into(),
            added,
        };
        call_keeper(&self.paths, &request, timeout)
    }

    /// Tells whether the keeper runs MPS on a GPU, or has changed its compute mode.
    fn keeper_manages(&self, device: &str) -> bool {
        self.paths.daemons_dir().join(device).exists()
    }

    pub(super) fn write_holder(
        &self,
        claim: &ClaimUid,
        root: &DriverRoot,
        gpu: &Device,
        namespaces: Vec<Namespace>,
    ) -> Result<()> {
        let request = MpsRequest {
            uuid: gpu.offer.uuid.clone(),
            root: root.clone(),
            ceiling: gpu.offer.capacity.memory,
            protocol: self.protocol,
            namespaces,
        };
        let path = MpsRequest::path(&self.paths, &gpu.offer.name, claim);
        Ok(files::write(&path, &serde_json::to_vec(&request)?)?)
    }

    pub(super) fn remove_early_holder(&self, device: &str) -> io::Result<()> {
        files::remove(&MpsRequest::path(&self.paths, device, &EARLY_HOLDER))
    }

    /// Has the keeper start or stop a server now, which it would otherwise do at its next check.
    pub(super) fn notify_keeper(&self, device: &str) {
        if let Err(error) = self.sync(device, None, STOP_TIMEOUT) {
            tracing::warn!(device, "{error}; the keeper will catch up by itself");
        }
    }

    /// `shares` are all of the claim's MPS shares of `gpu`.
    fn start_mps(
        &self,
        claim: &ClaimUid,
        root: &DriverRoot,
        gpu: &Device,
        shares: Vec<&mut DeviceSetup>,
    ) -> Result<()> {
        let name = &gpu.offer.name;
        let namespaces = shares.iter().map(|share| namespace(&share.cdi)).collect();
        self.write_holder(claim, root, gpu, namespaces)?;
        self.remove_early_holder(name)?;
        failpoint::kill_at(&self.paths, "prepare-after-holder");
        let server = self.sync(name, Some(claim.clone()), START_TIMEOUT)?;
        let server = server.with_context(|| format!("MPS on {name} did not start"))?;

        for share in shares {
            let dirs = server.client_dirs(&self.paths, &namespace(&share.cdi).name);
            ensure!(
                dirs.pipe.join("control").exists(),
                "MPS on {name} has no pipe for this share; see this node's tranche-mps pod"
            );
            dirs.add_to(&mut share.edits, &share.cdi.grant);
        }
        Ok(())
    }

    /// Gets a GPU that has MPS into the default compute mode, for a claim that does without it.
    fn allow_timeslicing(&self, claim: &ClaimUid, root: &DriverRoot, gpu: &Device) -> Result<()> {
        let name = &gpu.offer.name;
        let request = TimesliceRequest {
            uuid: gpu.offer.uuid.clone(),
            nvml: root.nvml.clone(),
        };
        let path = TimesliceRequest::path(&self.paths, name, claim);
        files::write(&path, &serde_json::to_vec(&request)?)?;
        self.remove_early_holder(name)?;
        let server = match self.sync(name, None, START_TIMEOUT) {
            // The GPU is very likely in the default mode, so the claim need not wait for a keeper.
            Err(KeeperError::Unreachable(_)) if !self.keeper_manages(name) => None,
            result => result?,
        };
        // A keeper of the first release ignores these files, and stays while its node has shares.
        if server.is_some_and(|server| !server.default_mode) {
            let nvml = nvml::Library::open(&self.paths.host().local(&root.nvml))?;
            nvml.set_compute_mode(&request.uuid, nvml::DEFAULT_MODE)
                .context("setting the compute mode")?;
        }
        Ok(())
    }

    /// A server that is left from earlier tenants would keep this claim's processes off the GPU.
    fn ensure_stopped(&self, device: &str) -> Result<()> {
        let has_early_holder = MpsRequest::path(&self.paths, device, &EARLY_HOLDER).exists();
        self.remove_early_holder(device)?;
        if has_early_holder || self.keeper_manages(device) {
            let server = self.sync(device, None, STOP_TIMEOUT)?;
            ensure!(
                server.is_none(),
                "MPS still runs on {device}; the next attempt will find it stopped"
            );
        }
        Ok(())
    }

    fn all_requests(&self) -> io::Result<Vec<(String, ClaimUid)>> {
        let mut requests = MpsRequest::list(&self.paths)?;
        requests.extend(TimesliceRequest::list(&self.paths)?);
        Ok(requests)
    }
}

impl Enforcer for Mps {
    fn prepare(
        &self,
        claim: &PreparedClaim,
        root: &DriverRoot,
        devices: &mut [DeviceSetup],
    ) -> Result<()> {
        let mut shares_by_gpu: BTreeMap<String, Vec<&mut DeviceSetup>> = BTreeMap::new();
        for device in devices {
            let prepared = &device.cdi.grant;
            match prepared.access {
                Access::Mps => shares_by_gpu
                    .entry(prepared.device.clone())
                    .or_default()
                    .push(device),
                Access::Timeslice if prepared.opted_out_of_mps => {
                    self.allow_timeslicing(&claim.uid, root, device.gpu)?
                }
                Access::Timeslice | Access::Exclusive => self.ensure_stopped(&prepared.device)?,
                Access::Admin => {}
            }
        }
        for shares in shares_by_gpu.into_values() {
            self.start_mps(&claim.uid, root, shares[0].gpu, shares)?;
        }
        Ok(())
    }

    fn unprepare(&self, claim: &ClaimUid) -> Result<()> {
        let own = self
            .all_requests()?
            .into_iter()
            .filter(|(_, owner)| owner == claim);
        let devices: BTreeSet<String> = own.map(|(device, _)| device).collect();
        for device in devices {
            files::remove(&MpsRequest::path(&self.paths, &device, claim))?;
            files::remove(&TimesliceRequest::path(&self.paths, &device, claim))?;
            failpoint::kill_at(&self.paths, "unprepare-after-holder");
            self.notify_keeper(&device);
        }
        Ok(())
    }

    fn claims(&self) -> io::Result<Vec<ClaimUid>> {
        Ok(self
            .all_requests()?
            .into_iter()
            .map(|(_, claim)| claim)
            .filter(|claim| *claim != *EARLY_HOLDER)
            .collect())
    }

    fn status(
        &self,
        _: &ClaimUid,
        share: &PreparedDevice,
        _: Option<&Device>,
    ) -> EnforcementStatus {
        server_status(share, self.servers.on(&share.device))
    }
}

/// Says what a GPU's server, if it has one, does for a share.
fn server_status(share: &PreparedDevice, server: Option<MpsServerStatus>) -> EnforcementStatus {
    let Some(server) = server.filter(|_| share.access == Access::Mps) else {
        return EnforcementStatus::default();
    };
    let name = match server.protocol {
        Protocol::V2 => "mps-environment",
        Protocol::V3 => "mps-namespace",
    };
    EnforcementStatus {
        holds_memory: Some(name),
        holds_sms: (share.sm_limit() > 0).then_some(name),
        note: server.fallback,
    }
}
