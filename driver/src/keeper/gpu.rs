//! Keeps one GPU's daemon, mount and compute mode in line with its holders.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde::{Deserialize, Serialize};

use super::protocol::{Holder, Incident, Running, Timesliced};
use crate::{
    files,
    mps::{Control, Daemon, Launch, Namespace, Protocol, reply::ServerState},
    nvml::{self, Library},
    paths::{ClaimUid, Paths},
    root::Host,
};

/// A server leaves FAULT by itself when its clients exit, which most do at once.
const FAULT_PATIENCE: Duration = Duration::from_secs(5);

/// In the run directory, which a reboot empties just as it resets the compute mode.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Record {
    uuid: String,
    nvml: PathBuf,
    former_mode: Option<u32>,
    /// Set once tenants may have mounted the directories.
    running: Option<Running>,
}

struct Live {
    daemon: Daemon,
    server: u32,
    nvml: PathBuf,
    namespaces: BTreeMap<ClaimUid, Vec<Namespace>>,
    bad_since: Option<Instant>,
}

pub struct Gpu {
    paths: Paths,
    device: String,
    shm_size: String,
    record: Record,
    live: Option<Live>,
    /// Why the daemon is down, if tenants lost it.
    loss: Option<String>,
}

impl Gpu {
    pub fn new(paths: &Paths, device: &str, shm_size: &str) -> Self {
        let file =
            fs::read(paths.daemons_dir().join(device).join("record.json")).unwrap_or_default();
        let record: Record = serde_json::from_slice(&file).unwrap_or_default();
        let loss = record
            .running
            .is_some()
            .then(|| "the MPS keeper was restarted".into());
        Self {
            paths: paths.clone(),
            device: device.into(),
            shm_size: shm_size.into(),
            record,
            live: None,
            loss,
        }
    }

    fn dir(&self) -> PathBuf {
        self.paths.daemons_dir().join(&self.device)
    }

    fn save(&self) -> Result<()> {
        Ok(files::write(
            &self.dir().join("record.json"),
            &serde_json::to_vec(&self.record)?,
        )?)
    }

    fn host(&self) -> Host {
        Host(self.paths.host_root.clone())
    }

    pub fn running(&self) -> Option<Running> {
        self.live.as_ref().and(self.record.running.clone())
    }

    pub fn client(&self) -> Option<(Control, u32)> {
        self.live
            .as_ref()
            .map(|live| (live.daemon.control.clone(), live.server))
    }

    pub fn sync(&mut self, added: Option<ClaimUid>) -> Result<Option<Running>> {
        if let Some(claim) = added
            && self
                .live
                .as_mut()
                .is_some_and(|live| !live.daemon.has_exited())
        {
            self.add_namespaces([&claim]);
            self.follow_timesliced_claims()?;
            return Ok(self.running());
        }
        let holders = Holder::list(&self.paths)?
            .into_iter()
            .filter(|(device, _)| *device == self.device);
        let claims: BTreeSet<ClaimUid> = holders.map(|(_, claim)| claim).collect();
        if claims.is_empty() {
            return self.tear_down().map(|()| None);
        }
        if self
            .live
            .as_mut()
            .is_some_and(|live| live.daemon.has_exited())
        {
            self.lose("the MPS control daemon died");
        }
        if self.live.is_none() {
            self.start(&claims)
                .inspect_err(|_| drop(self.restore_mode()))?;
        }
        self.drop_namespaces(&claims)?;
        self.add_namespaces(&claims);
        self.follow_timesliced_claims()?;
        Ok(self.running())
    }

    /// Gives up a daemon that no longer serves. The next sync starts another.
    pub fn check(&mut self) {
        let host = self.host();
        let Some(live) = &mut self.live else { return };
        let (cause, patience) = match live.daemon.control.server() {
            _ if live.daemon.has_exited() => ("the MPS control daemon died", Duration::ZERO),
            _ if !host.local(&live.nvml).exists() => {
                ("NVIDIA's driver was replaced", Duration::ZERO)
            }
            Ok(Some((pid, ServerState::Active))) if pid == live.server => {
                return live.bad_since = None;
            }
            Ok(Some((pid, _))) if pid == live.server => {
                ("the MPS server was stuck in FAULT", FAULT_PATIENCE)
            }
            Ok(_) => ("the MPS server exited", Duration::ZERO),
            Err(_) => (
                "the MPS control daemon stopped answering",
                3 * FAULT_PATIENCE,
            ),
        };
        if live.bad_since.get_or_insert_with(Instant::now).elapsed() >= patience {
            self.lose(cause);
        }
    }

    fn lose(&mut self, cause: &str) {
        tracing::warn!(device = self.device, cause, "restarting MPS");
        (self.live, self.loss) = (None, Some(cause.into()));
    }

    fn start(&mut self, claims: &BTreeSet<ClaimUid>) -> Result<()> {
        let (host, dir) = (self.host(), self.dir());
        let mut holders = claims
            .iter()
            .filter_map(|claim| Holder::read(&self.paths, &self.device, claim));
        let holder = holders
            .find(|holder| host.local(&holder.root.nvml).exists())
            .context("NVIDIA's driver has gone")?;
        let shm = dir.join("shm");
        files::at(&shm, fs::create_dir_all(&shm))?;
        if fs::metadata(&shm)?.dev() == fs::metadata(&dir)?.dev() {
            let options = format!("size={},mode=1777", self.shm_size);
            mount(
                Some("tranche-shm"),
                &shm,
                Some("tmpfs"),
                MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
                Some(options.as_str()),
            )
            .with_context(|| format!("mounting a tmpfs with {options} on {}", shm.display()))?;
        }
        (self.record.uuid, self.record.nvml) = (holder.uuid.clone(), holder.root.nvml.clone());
        let default_mode = self.has_timesliced_claims()?;
        self.set_mode(default_mode)?;

        let launch = Launch {
            host: &host,
            root: &holder.root,
            dir: &dir,
            uuid: &holder.uuid,
            shm: Some(&shm),
            verbose: true,
        };
        let serve = |protocol| -> Result<(Daemon, u32)> {
            let daemon = launch.multi_user(protocol)?;
            if protocol == Protocol::V2 {
                daemon.control.set_ceiling(holder.ceiling)?;
            }
            let server = daemon.start_server(&holder.uuid)?;
            if protocol == Protocol::V3 {
                let probe = Namespace {
                    name: "probe".into(),
                    memory: holder.ceiling,
                    sm_percent: 50,
                    priority: Default::default(),
                };
                daemon
                    .control
                    .create_namespace(&probe)
                    .and_then(|()| daemon.control.delete_namespace(&probe.name))?;
            }
            Ok((daemon, server))
        };
        // Tenants have mounted the directories of the protocol that they started with.
        let former = self.record.running.clone();
        let mut running = former.clone().unwrap_or(Running {
            device: self.device.clone(),
            protocol: holder.protocol,
            ..Running::default()
        });
        let (daemon, server) = match serve(running.protocol) {
            Err(error) if former.is_none() && running.protocol == Protocol::V3 => {
                (running.protocol, running.fallback) = (
                    Protocol::V2,
                    Some(format!("protocol 3 is not available: {error:#}")),
                );
                serve(Protocol::V2)?
            }
            result => result?,
        };
        running.server_pid = server;
        running.default_mode = default_mode;
        if let Some(cause) = self.loss.take() {
            let at = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
            running.incident = Some(Incident {
                at,
                cause,
                claims: claims.iter().cloned().collect(),
            });
        }
        tracing::info!(device = self.device, daemon = daemon.pid(), server, protocol = ?running.protocol, "MPS is up");
        self.record.running = Some(running);
        self.live = Some(Live {
            daemon,
            server,
            nvml: holder.root.nvml,
            namespaces: BTreeMap::new(),
            bad_since: None,
        });
        self.save()
    }

    fn drop_namespaces(&mut self, kept: &BTreeSet<ClaimUid>) -> Result<()> {
        let Some(live) = &mut self.live else {
            return Ok(());
        };
        for (_, namespaces) in live
            .namespaces
            .extract_if(.., |claim, _| !kept.contains(claim))
        {
            namespaces
                .iter()
                .try_for_each(|namespace| live.daemon.control.delete_namespace(&namespace.name))?;
        }
        Ok(())
    }

    fn add_namespaces<'a>(&mut self, claims: impl IntoIterator<Item = &'a ClaimUid>) {
        let Some(live) = self
            .live
            .as_mut()
            .filter(|live| live.daemon.control.protocol == Protocol::V3)
        else {
            return;
        };
        let control = &live.daemon.control;
        // The driver checks that its own directory exists, so one claim's failure here is no other
        // claim's.
        for claim in claims {
            if !live.namespaces.contains_key(claim)
                && let Some(holder) = Holder::read(&self.paths, &self.device, claim)
            {
                match holder
                    .namespaces
                    .iter()
                    .try_for_each(|namespace| control.create_namespace(namespace))
                {
                    Ok(()) => drop(live.namespaces.insert(claim.clone(), holder.namespaces)),
                    Err(error) => tracing::warn!(%claim, %error, "no MPS namespace"),
                }
            }
        }
    }

    fn nvml(&self) -> Result<Library, nvml::Error> {
        Library::open(&self.host().local(&self.record.nvml))
    }

    fn has_timesliced_claims(&self) -> Result<bool> {
        Ok(Timesliced::list(&self.paths)?
            .iter()
            .any(|(device, _)| *device == self.device))
    }

    fn follow_timesliced_claims(&mut self) -> Result<()> {
        let default_mode = self.has_timesliced_claims()?;
        if self
            .running()
            .is_some_and(|running| running.default_mode != default_mode)
        {
            self.set_mode(default_mode)?;
            self.record
                .running
                .iter_mut()
                .for_each(|running| running.default_mode = default_mode);
            self.save()?;
        }
        Ok(())
    }

    /// `EXCLUSIVE_PROCESS` keeps out a process that has lost its way to MPS, but also every tenant
    /// that does without.
    fn set_mode(&mut self, default_mode: bool) -> Result<()> {
        let wanted = if default_mode {
            nvml::DEFAULT_MODE
        } else {
            nvml::EXCLUSIVE_PROCESS
        };
        let (nvml, uuid) = (
            self.nvml().context("opening NVML")?,
            self.record.uuid.clone(),
        );
        match nvml.compute_mode(&uuid) {
            Err(nvml::Error::NotSupported) => return Ok(()),
            mode => self
                .record
                .former_mode
                .get_or_insert(mode.context("reading the compute mode")?),
        };
        self.save()?;
        nvml.set_compute_mode(&uuid, wanted)
            .context("setting the compute mode")?;
        ensure!(
            nvml.compute_mode(&uuid)? == wanted,
            "the compute mode did not change"
        );
        Ok(())
    }

    fn restore_mode(&mut self) -> Result<()> {
        let Some(mode) = self.record.former_mode else {
            return Ok(());
        };
        // A driver or a GPU that has gone took the mode with it.
        if self.host().local(&self.record.nvml).exists() {
            match self
                .nvml()
                .and_then(|nvml| nvml.set_compute_mode(&self.record.uuid, mode))
            {
                Ok(()) | Err(nvml::Error::NotFound) => {}
                Err(error) => return Err(error).context("restoring the compute mode"),
            }
        }
        self.record.former_mode = None;
        self.save()
    }

    /// For a keeper that stops. Directories that tenants have mounted stay for the next one.
    pub fn suspend(&mut self) -> Result<()> {
        self.live = None;
        if Holder::list(&self.paths)?
            .iter()
            .any(|(device, _)| *device == self.device)
        {
            self.restore_mode()
        } else {
            self.tear_down()
        }
    }

    fn tear_down(&mut self) -> Result<()> {
        (self.live, self.loss, self.record.running) = (None, None, None);
        let dir = self.dir();
        if dir.exists() {
            let _ = umount2(&dir.join("shm"), MntFlags::MNT_DETACH);
            self.restore_mode()?;
            files::at(&dir, fs::remove_dir_all(&dir))?;
            tracing::info!(device = self.device, "MPS is down");
        }
        Ok(())
    }
}
