//! One GPU's running MPS control daemon and server, with the namespaces of its claims.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result};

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
    pub process: ProcessId,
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
    /// `dir` is the daemon's directory, in which `shm` has been mounted.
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
            process: ProcessId::of(pid).context("the MPS server exited at once")?,
            nvml_file: host.local(&request.root.nvml),
            namespaces: BTreeMap::new(),
            health: ServerHealth::default(),
        })
    }

    pub fn handle(&self) -> ServerHandle {
        ServerHandle {
            control: self.daemon.control.clone(),
            pid: self.process.pid,
        }
    }

    pub fn daemon_has_exited(&mut self) -> bool {
        self.daemon.has_exited()
    }

    pub fn protocol(&self) -> Protocol {
        self.daemon.control.protocol
    }

    /// Returns the cause for a restart, if one is due.
    pub fn check(&mut self, may_have_clients: impl FnOnce() -> bool) -> Option<&'static str> {
        let observation = self.observe(may_have_clients);
        self.health.step(observation, Instant::now())
    }

    /// Only the end of its process shows that the server has exited. The daemon's word does not.
    fn observe(&mut self, may_have_clients: impl FnOnce() -> bool) -> Observation {
        let answer = self.daemon.control.server_state(self.process.pid);
        if self.daemon.has_exited() {
            return Observation::DaemonExited;
        }
        if !self.process.exists() {
            return Observation::ServerExited;
        }
        match answer {
            Ok(Some(ServerState::Active)) => Observation::Active,
            Ok(Some(ServerState::Starting | ServerState::Fault)) => Observation::Faulted,
            Err(mps::Error::Run(_)) => Observation::ControlToolReplaced,
            _ if !self.nvml_file.exists() => Observation::ControlToolReplaced,
            answer => {
                tracing::warn!(?answer, "the MPS control daemon does not answer");
                Observation::DaemonSilent {
                    may_have_clients: may_have_clients(),
                }
            }
        }
    }

    /// Only a protocol 3 server has namespaces.
    pub fn lacks_namespaces_of(&self, claim: &ClaimUid) -> bool {
        self.protocol() == Protocol::V3 && !self.namespaces.contains_key(claim)
    }

    pub fn add_namespaces(&mut self, claim: &ClaimUid, namespaces: &[Namespace]) -> Result<()> {
        if self.lacks_namespaces_of(claim) {
            for namespace in namespaces {
                self.daemon.control.create_namespace(namespace)?;
            }
            self.namespaces.insert(claim.clone(), namespaces.into());
        }
        Ok(())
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
