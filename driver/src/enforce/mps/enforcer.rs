//! The driver's side of MPS. It has the keeper put each GPU of a claim into the state that the
//! claim needs, and makes the claim's containers clients of the server.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tranche_api::device::Sharing;
use tranche_api::text::stable_hash;

use super::{
    client,
    protocol::{
        Isolation, KeeperError, MpsRequest, MpsServerStatus, Request, TimesliceRequest, call_keeper,
    },
    servers::MpsServers,
    trials::Trials,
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
        mps::{Namespace, Protocol, gate},
        nvml,
        paths::{ClaimUid, Paths},
        root::DriverRoot,
    },
    inventory::{Device, MpsTrials},
};

/// The kubelet gives a prepare 45 seconds.
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(35);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Takes the place of a claim's UID in the holder file of a server that is started before any
/// claim is prepared. So every released keeper starts that server as it does any other.
pub(super) static EARLY_HOLDER: LazyLock<ClaimUid> =
    LazyLock::new(|| ClaimUid::parse("early").expect("letters are allowed in a UID"));

/// The holder of a server that is started only for its trial.
pub(super) static TRIAL_HOLDER: LazyLock<ClaimUid> =
    LazyLock::new(|| ClaimUid::parse("trial").expect("letters are allowed in a UID"));

const OLD_KEEPER: &str = "this node's tranche-mps pod is of an earlier release, which cannot keep \
                          tenants apart; it is replaced once its own tenants have gone";

/// Tells whether a claim's pod is known to leave the number of connections to us.
pub type LeavesConnections = Box<dyn Fn(&PreparedClaim) -> bool + Send + Sync>;

pub struct Mps {
    pub(super) paths: Paths,
    pub(super) protocol: Protocol,
    servers: MpsServers,
    pub(super) trials: Trials,
    /// By device name. The trial on an idle GPU holds its lock, and a prepare waits for that.
    idle_trial_locks: Mutex<BTreeMap<String, Arc<Mutex<()>>>>,
    leaves_connections: LeavesConnections,
}

fn namespace(device: &CdiDevice) -> Namespace {
    Namespace {
        // The name is short, because it becomes a part of a socket's path.
        name: format!("s{:016x}", stable_hash(&device.name)),
        memory: device.prepared.memory_limit(),
        sm_percent: client::active_thread_percentage(&device.prepared),
        priority: device.prepared.priority,
    }
}

impl Mps {
    pub fn new(
        paths: Paths,
        config: &Config,
        servers: MpsServers,
        trials: Arc<MpsTrials>,
        leaves_connections: LeavesConnections,
    ) -> Self {
        Self {
            trials: Trials::new(paths.clone(), config, trials),
            paths,
            protocol: Protocol::of(config),
            servers,
            idle_trial_locks: Mutex::default(),
            leaves_connections,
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

    pub(super) fn idle_trial_lock(&self, device: &str) -> Arc<Mutex<()>> {
        self.idle_trial_locks
            .lock()
            .entry(device.into())
            .or_default()
            .clone()
    }

    /// Whether a claim that was meant to use MPS on a GPU has had to do without it.
    pub fn has_fallen_back(&self, claim: &ClaimUid, device: &str) -> bool {
        self.fallback_reason(claim, device).is_some()
    }

    fn fallback_reason(&self, claim: &ClaimUid, device: &str) -> Option<String> {
        TimesliceRequest::read(&self.paths, device, claim)?.reason
    }

    pub(super) fn sync(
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

    pub(super) fn request(
        &self,
        root: &DriverRoot,
        gpu: &Device,
        namespaces: Vec<Namespace>,
    ) -> MpsRequest {
        MpsRequest {
            uuid: gpu.published.uuid.clone(),
            root: root.clone(),
            ceiling: gpu.published.capacity.memory,
            protocol: self.protocol,
            namespaces,
            isolation: None,
            sets_connections: false,
        }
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

    /// `shares` are all of the claim's MPS shares of `gpu`. What is decided here is recorded in the
    /// keeper's files and then stands, because containers keep the mounts that they started with.
    fn prepare_shares(
        &self,
        claim: &PreparedClaim,
        root: &DriverRoot,
        gpu: &Device,
        shares: Vec<&mut DeviceSetup>,
    ) -> Result<()> {
        let (uid, name) = (&claim.uid, &gpu.published.name);
        let do_without = |reason| self.allow_timeslicing(uid, root, gpu, Some(reason));
        if let Some(reason) = self.fallback_reason(uid, name) {
            return do_without(reason);
        }
        let namespaces = shares.iter().map(|share| namespace(&share.cdi)).collect();
        let mut request = self.request(root, gpu, namespaces);
        let earlier =
            MpsRequest::read(&self.paths, name, uid).filter(|_| self.paths.cdi_file(uid).exists());
        if let Some(earlier) = &earlier {
            request.isolation = earlier.isolation;
            request.sets_connections = earlier.sets_connections;
        } else {
            request.sets_connections = (self.leaves_connections)(claim);
            // With an outcome that is known, the holder file is written only once.
            request.isolation = self
                .trials
                .known(&gpu.published, self.protocol)
                .and_then(Result::ok);
        }
        request.write(&self.paths, name, uid)?;
        self.remove_early_holder(name)?;
        failpoint::kill_at(&self.paths, "prepare-after-holder");
        let server = self.sync(name, Some(uid.clone()), START_TIMEOUT)?;
        let server = server.with_context(|| format!("MPS on {name} did not start"))?;

        let isolation = match (server.has_gates, earlier.map(|earlier| earlier.isolation)) {
            // The claim's containers are as old as the keeper, and stay as they are.
            (false, Some(None)) => Isolation::NONE,
            (false, _) => return do_without(OLD_KEEPER.into()),
            (true, Some(Some(isolation))) => isolation,
            (true, earlier) => {
                let share = &request.namespaces[0];
                let isolation = match self
                    .trials
                    .known_or_run(root, &gpu.published, &server, share)
                {
                    Ok(Ok(isolation)) => isolation,
                    // An earlier release has prepared it, and no new claim joins it on such a GPU.
                    Ok(Err(_)) if earlier.is_some() => Isolation::NONE,
                    Ok(Err(obstacle)) => return do_without(obstacle),
                    // Running containers must not lose their server for a reason that may pass.
                    Err(error) if earlier.is_some() => return Err(error),
                    Err(error) => {
                        return do_without(format!("its trial had no outcome: {error:#}"));
                    }
                };
                if request.isolation.replace(isolation) != Some(isolation) {
                    request.write(&self.paths, name, uid)?;
                }
                isolation
            }
        };
        for (share, namespace) in shares.into_iter().zip(&request.namespaces) {
            let dirs = server.client_dirs(&self.paths, &namespace.name, isolation);
            ensure!(
                dirs.pipe.join(gate::SOCKET).exists(),
                "MPS on {name} has no pipe for this share; see this node's tranche-mps pod"
            );
            dirs.add_to(&mut share.edits, &share.cdi.prepared);
            if request.sets_connections {
                let (variable, count) = client::CONNECTIONS;
                share.edits.set_env(variable, count);
            }
        }
        Ok(())
    }

    /// Gets a GPU that has MPS into the default compute mode, for a claim that does without it.
    /// There is a `reason` if the claim has not asked for that.
    fn allow_timeslicing(
        &self,
        claim: &ClaimUid,
        root: &DriverRoot,
        gpu: &Device,
        reason: Option<String>,
    ) -> Result<()> {
        let name = &gpu.published.name;
        let request = TimesliceRequest {
            uuid: gpu.published.uuid.clone(),
            nvml: root.nvml.clone(),
            reason,
        };
        request.write(&self.paths, name, claim)?;
        files::remove(&MpsRequest::path(&self.paths, name, claim))?;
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
            let prepared = &device.cdi.prepared;
            drop(self.idle_trial_lock(&prepared.device).lock());
            match prepared.access {
                Access::Mps => shares_by_gpu
                    .entry(prepared.device.clone())
                    .or_default()
                    .push(device),
                Access::Timeslice if prepared.opted_out_of_mps => {
                    self.allow_timeslicing(&claim.uid, root, device.gpu, None)?
                }
                Access::Timeslice | Access::Exclusive => self.ensure_stopped(&prepared.device)?,
                Access::Admin => {}
            }
        }
        for shares in shares_by_gpu.into_values() {
            self.prepare_shares(claim, root, shares[0].gpu, shares)?;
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
            .filter(|claim| *claim != *EARLY_HOLDER && *claim != *TRIAL_HOLDER)
            .collect())
    }

    fn status(
        &self,
        claim: &ClaimUid,
        share: &PreparedDevice,
        gpu: Option<&Device>,
    ) -> EnforcementStatus {
        if let Some(gpu) = gpu.filter(|gpu| gpu.published.sharing == Sharing::Timeslice)
            && share.access == Access::Timeslice
        {
            return EnforcementStatus::inactive(format!("no MPS: {}", gpu.sharing_reason));
        }
        if share.access != Access::Mps {
            return EnforcementStatus::default();
        }
        if let Some(reason) = self.fallback_reason(claim, &share.device) {
            return EnforcementStatus {
                access: Some(Access::Timeslice),
                ..EnforcementStatus::inactive(format!("no MPS: {reason}"))
            };
        }
        let Some(server) = self.servers.on(&share.device) else {
            return EnforcementStatus::default();
        };
        let name = match server.protocol {
            Protocol::V2 => "mps-environment",
            Protocol::V3 => "mps-namespace",
        };
        let holder = MpsRequest::read(&self.paths, &share.device, claim);
        let isolation = holder.map(|holder| holder.isolation.unwrap_or(Isolation::NONE));
        let notes = server
            .fallback
            .into_iter()
            .chain(isolation.and_then(describe_risk));
        EnforcementStatus {
            holds_memory: Some(name),
            holds_sms: (share.sm_limit() > 0).then_some(name),
            note: notes.reduce(|first, second| format!("{first}; {second}")),
            access: None,
        }
    }
}

fn describe_risk(isolation: Isolation) -> Option<String> {
    let risk = match (isolation.has_own_shm, isolation.has_gate) {
        (true, true) => return None,
        (true, false) => "can command the MPS daemon",
        (false, true) => "share one /dev/shm, in place of their own",
        (false, false) => {
            "share one /dev/shm, in place of their own, and can command the MPS daemon"
        }
    };
    Some(format!("it and other tenants of its GPU {risk}"))
}
