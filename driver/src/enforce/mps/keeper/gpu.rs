//! Keeps one GPU's MPS server, its gates and its compute mode in line with what its claims
//! need.

use std::{collections::BTreeSet, io, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};
use fs_err as fs;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use tranche_api::units::Bytes;

use super::{
    compute_mode::ComputeMode,
    decisions::Claims,
    gates::Gates,
    record::{self, Record},
    server::{Server, ServerHandle},
};
use crate::{
    enforce::mps::protocol::{Dirs, MpsRequest, MpsRestart, MpsServerStatus, TimesliceRequest},
    host::{
        device_nodes, files,
        mps::Protocol,
        nvml,
        paths::{ClaimUid, Paths},
    },
};

/// Every CUDA process that finds this file in its `/dev/shm` loads the library that it names.
const INJECTION_FILE: &str = "cuda_injection_path_shm";

pub struct Gpu {
    paths: Paths,
    device: String,
    shm_size: Bytes,
    record: Record,
    compute_mode: ComputeMode,
    server: Option<Server>,
    gates: Gates,
    /// Why the server is down, if tenants were using it.
    restart_cause: Option<&'static str>,
}

impl Gpu {
    /// Starts from what an earlier keeper has recorded, if anything.
    pub fn load(paths: &Paths, device: &str, shm_size: Bytes) -> Self {
        let record = Record::load(&paths.daemons_dir().join(device));
        Self {
            paths: paths.clone(),
            device: device.into(),
            shm_size,
            restart_cause: record
                .server
                .is_some()
                .then_some("the MPS keeper was restarted"),
            record,
            compute_mode: ComputeMode::new(paths.host()),
            server: None,
            gates: Gates::new(Dirs::of(paths, device)),
        }
    }

    /// Returns `None` if no server runs.
    pub fn status(&self) -> Option<MpsServerStatus> {
        self.server.as_ref()?;
        Some(MpsServerStatus {
            default_mode: self.compute_mode.current() == Some(nvml::DEFAULT_MODE),
            ..self.record.server.clone()?
        })
    }

    pub fn server_handle(&self) -> Option<ServerHandle> {
        self.server.as_ref().map(Server::handle)
    }

    /// Stops a server that fails. The next sync starts another.
    pub fn check_server(&mut self) {
        let Some(mut server) = self.server.take() else {
            return;
        };
        let Some(cause) = server.check(|| self.may_have_clients()) else {
            self.server = Some(server);
            return;
        };
        tracing::warn!(device = self.device, cause, "restarting MPS");
        self.restart_cause = Some(cause);
    }

    /// Nothing is known of the processes of a tenant that does not come through a gate.
    fn may_have_clients(&self) -> bool {
        let avoids_gate = |claim: &ClaimUid| {
            let request = MpsRequest::read(&self.paths, &self.device, claim);
            request
                .and_then(|request| request.isolation)
                .is_some_and(|isolation| !isolation.has_gate)
        };
        let claims = self.read_claims().ok();
        self.gates.has_clients()
            || claims.is_none_or(|claims| claims.with_mps.iter().any(avoids_gate))
    }

    pub fn sync(&mut self, added: Option<ClaimUid>) -> Result<()> {
        if self.server.as_mut().is_some_and(Server::daemon_has_exited) {
            self.check_server();
        }
        // Most calls add a tenant to a running server, and need no look at the other tenants.
        if let Some(claim) = added.filter(|_| self.server.is_some()) {
            self.admit(&claim);
            return Ok(());
        }

        let claims = self.read_claims()?;
        self.gates.close_except(&claims.with_mps)?;
        if claims.with_mps.is_empty() {
            self.stop_server()?;
        }
        let Some(mode) = claims.compute_mode() else {
            self.compute_mode.restore(&mut self.record)?;
            return Ok(files::remove_dir(&self.record.dir)?);
        };
        if self.server.is_none() && !claims.with_mps.is_empty() {
            let result = self.start_server(&claims.with_mps, mode);
            if result.is_err() && claims.without_mps.is_empty() {
                let _ = self.compute_mode.restore(&mut self.record);
            }
            result?;
        } else if self.compute_mode.current() != Some(mode) {
            self.identify_gpu(&claims.without_mps);
            self.compute_mode.set(&mut self.record, mode)?;
            // The directory shows the next check that there is something to undo.
            self.record.save()?;
        }

        if let Some(server) = &mut self.server {
            server.delete_namespaces_except(&claims.with_mps)?;
        }
        for claim in &claims.with_mps {
            self.admit(claim);
        }
        Ok(())
    }

    /// For a keeper that ends. Directories that tenants have mounted stay for the next keeper, and
    /// so does the default compute mode while tenants depend on it.
    pub fn shut_down(&mut self) -> Result<()> {
        self.server = None;
        let claims = self.read_claims()?;
        if claims.compute_mode().is_none() {
            return self.sync(None);
        }
        if claims.without_mps.is_empty() {
            self.compute_mode.restore(&mut self.record)?;
        }
        Ok(())
    }

    fn read_claims(&self) -> io::Result<Claims> {
        let on_this_gpu = |requests: Vec<(String, ClaimUid)>| {
            let own = requests
                .into_iter()
                .filter(|(device, _)| *device == self.device);
            own.map(|(_, claim)| claim).collect()
        };
        Ok(Claims {
            with_mps: on_this_gpu(MpsRequest::list(&self.paths)?),
            without_mps: on_this_gpu(TimesliceRequest::list(&self.paths)?),
        })
    }

    /// A GPU that has no holder file gets its UUID and its NVML from these claims.
    fn identify_gpu(&mut self, without_mps: &BTreeSet<ClaimUid>) {
        let read = |claim| TimesliceRequest::read(&self.paths, &self.device, claim);
        if let Some(request) = without_mps.iter().find_map(read) {
            self.record.uuid = request.uuid;
            self.record.nvml = request.nvml;
        }
    }

    /// Gives each share of a claim its namespace and its gate. A failure is only logged, so that it
    /// harms no other claim. The driver notices it, because a socket is then missing.
    fn admit(&mut self, claim: &ClaimUid) {
        let Some(server) = &mut self.server else {
            return;
        };
        if self.gates.has(claim) && !server.lacks_namespaces_of(claim) {
            return;
        }
        let Some(request) = MpsRequest::read(&self.paths, &self.device, claim) else {
            return;
        };
        let mut result = server.add_namespaces(claim, &request.namespaces);
        if result.is_ok() && !self.gates.has(claim) {
            result = self
                .gates
                .open(claim, &request.namespaces, server.protocol());
        }
        if let Err(error) = result {
            tracing::warn!(%claim, "its shares cannot reach MPS: {error:#}");
        }
    }

    fn start_server(&mut self, claims: &BTreeSet<ClaimUid>, compute_mode: u32) -> Result<()> {
        let host = self.paths.host();
        // After an upgrade of NVIDIA's driver, some holder files may still name the old one.
        let request = claims
            .iter()
            .filter_map(|claim| MpsRequest::read(&self.paths, &self.device, claim))
            .find(|request| host.local(&request.root.nvml).exists())
            .context("NVIDIA's driver has gone")?;
        device_nodes::update_own_container(&host, &request.root);
        let daemon_dir = Dirs::of(&self.paths, &self.device).daemon();
        self.mount_shm(&daemon_dir)?;
        self.record.uuid.clone_from(&request.uuid);
        self.record.nvml.clone_from(&request.root.nvml);
        self.compute_mode.set(&mut self.record, compute_mode)?;

        // Tenants have mounted the directories of the protocol that they started with, so only the
        // first server can choose.
        let may_choose_protocol = self.record.server.is_none();
        let mut status = self.record.server.clone().unwrap_or(MpsServerStatus {
            device: self.device.clone(),
            protocol: request.protocol,
            ..MpsServerStatus::default()
        });
        let start = |protocol| Server::start(&host, &daemon_dir, &request, protocol);
        let server = match start(status.protocol) {
            Err(error) if may_choose_protocol && status.protocol == Protocol::V3 => {
                status.protocol = Protocol::V2;
                status.fallback = Some(format!("protocol 3 is not available: {error:#}"));
                start(Protocol::V2)?
            }
            result => result?,
        };

        if let Err(error) = self.gates.open_for_earlier_containers(status.protocol) {
            tracing::warn!("containers of the keeper before cannot reach MPS: {error:#}");
        }
        status.server_pid = server.process.pid;
        status.has_gates = true;
        if let Some(cause) = self.restart_cause.take() {
            status.last_restart = Some(MpsRestart {
                at: jiff::Timestamp::now().strftime("%FT%TZ").to_string(),
                cause: cause.into(),
                claims: claims.iter().cloned().collect(),
            });
        }
        self.record.server = Some(status);
        self.server = Some(server);
        Ok(self.record.save()?)
    }

    /// This is the server's `/dev/shm`. Only trusted tenants ever get it, and only if the server
    /// cannot do without that.
    fn mount_shm(&self, daemon_dir: &Path) -> Result<()> {
        let shm = daemon_dir.join("shm");
        fs::create_dir_all(&shm)?;
        let is_mounted = fs::metadata(&shm)?.dev() != fs::metadata(daemon_dir)?.dev();
        if is_mounted {
            // A tenant may have made a directory of that name, which does no harm.
            let _ = files::remove(&shm.join(INJECTION_FILE));
            return Ok(());
        }
        let options = format!("size={},mode=1777", self.shm_size.0);
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(
            Some("tranche-shm"),
            &shm,
            Some("tmpfs"),
            flags,
            Some(options.as_str()),
        )
        .with_context(|| format!("mounting a tmpfs with {options} on {}", shm.display()))
    }

    /// Removes all of the GPU's files but the record, which may still have a mode to restore.
    fn stop_server(&mut self) -> Result<()> {
        self.server = None;
        self.restart_cause = None;
        if self.record.server.take().is_some() {
            self.record.save()?;
            tracing::info!(device = self.device, "MPS is down");
        }
        let dir = &self.record.dir;
        // A keeper before 0.3.0 has used the second. This fails where nothing is mounted.
        for parent in [&Dirs::of(&self.paths, &self.device).daemon(), dir] {
            let _ = umount2(&parent.join("shm"), MntFlags::MNT_DETACH);
        }
        for name in files::names(dir)? {
            if !name.starts_with(record::FILE_NAME) {
                files::remove_dir(&dir.join(name))?;
            }
        }
        Ok(())
    }
}
