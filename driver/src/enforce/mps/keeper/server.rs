//! One GPU's running MPS control daemon and server, with the namespaces of its claims.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;

use super::decisions::{Observation, ServerHealth};
use crate::{
    enforce::mps::protocol::MpsRequest,
    host::{
        filesystem::Host,
        mps::{self, Control, Daemon, Launch, Namespace, Protocol, reply::ServerState},
        paths::ClaimUid,
        process::ProcessId,
    },
};

/// Dropping this stops the daemon and the server.
pub struct Server {
    daemon: Daemon,
    pub pid: u32,
    /// The NVML of the driver that it was started from. This file goes when that is replaced.
    nvml_file: PathBuf,
    namespaces: BTreeMap<ClaimUid, Vec<Namespace>>,
    health: ServerHealth,
}

/// Lets a caller reach the server without holding the GPU's lock.
pub struct ServerHandle {
    control: Control,
    pid: u32,
}

impl ServerHandle {
    pub fn terminate_client(&self, client: u32) -> Result<(), mps::Error> {
        self.control.terminate_client(self.pid, client)
    }
}

impl Server {
    /// `dir` is the GPU's directory, in which `shm` has been mounted.
    pub fn start(
        host: &Host,
        dir: &Path,
        request: &MpsRequest,
        protocol: Protocol,
    ) -> Result<Self> {
        let launch = Launch {
            host,
            root: &request.root,
            dir,
            uuid: &request.uuid,
            shm: Some(&dir.join("shm")),
            verbose: true,
        };
        let daemon = launch.multi_user(protocol)?;
        if protocol == Protocol::V2 {
            daemon.control.set_ceiling(request.ceiling)?;
        }
        let pid = daemon.start_server(&request.uuid)?;
        // If namespaces do not work, that has to show now, while protocol 2 is still an option.
        if protocol == Protocol::V3 {
            let probe = Namespace {
                name: "probe".into(),
                memory: request.ceiling,
                sm_percent: 50,
                priority: Default::default(),
            };
            daemon.control.create_namespace(&probe)?;
            daemon.control.delete_namespace(&probe.name)?;
        }
        tracing::info!(
            gpu = request.uuid,
            daemon = daemon.pid(),
            pid,
            ?protocol,
            "MPS is up"
        );
        Ok(Self {
            daemon,
            pid,
            nvml_file: host.local(&request.root.nvml),
            namespaces: BTreeMap::new(),
            health: ServerHealth::default(),
        })
    }

    pub fn handle(&self) -> ServerHandle {
        ServerHandle {
            control: self.daemon.control.clone(),
            pid: self.pid,
        }
    }

    pub fn daemon_has_exited(&mut self) -> bool {
        self.daemon.has_exited()
    }

    /// Returns the cause for a restart, if one is due.
    pub fn check(&mut self) -> Option<&'static str> {
        let observation = self.observe();
        self.health.step(observation, Instant::now())
    }

    fn observe(&mut self) -> Observation {
        let answer = self.daemon.control.server_info();
        if self.daemon.has_exited() {
            return Observation::DaemonExited;
        }
        match answer {
            Ok(Some(server)) if server.pid == self.pid => match server.state {
                ServerState::Active => Observation::Active,
                ServerState::Starting | ServerState::Fault => Observation::Faulted,
            },
            Ok(_) => Observation::ServerExited,
            Err(_) if ProcessId::of(self.pid).is_none() => Observation::ServerExited,
            Err(mps::Error::Run(_)) => Observation::ControlToolReplaced,
            Err(_) if !self.nvml_file.exists() => Observation::ControlToolReplaced,
            Err(_) => Observation::DaemonSilent,
        }
    }

    /// Only a protocol 3 server has namespaces.
    pub fn lacks_namespaces_of(&self, claim: &ClaimUid) -> bool {
        self.daemon.control.protocol == Protocol::V3 && !self.namespaces.contains_key(claim)
    }

    /// A failure is only logged, so that it harms no other claim. The driver notices it, because
    /// the claim's pipe directory is then missing.
    pub fn add_namespaces(&mut self, claim: &ClaimUid, namespaces: Vec<Namespace>) {
        for namespace in &namespaces {
            if let Err(error) = self.daemon.control.create_namespace(namespace) {
                tracing::warn!(%claim, %error, "no MPS namespace");
                return;
            }
        }
        self.namespaces.insert(claim.clone(), namespaces);
    }

    pub fn delete_namespaces_except(&mut self, kept: &BTreeSet<ClaimUid>) -> Result<()> {
        for (_, namespaces) in self
            .namespaces
            .extract_if(.., |claim, _| !kept.contains(claim))
        {
            for namespace in namespaces {
                self.daemon.control.delete_namespace(&namespace.name)?;
            }
        }
        Ok(())
    }
}
