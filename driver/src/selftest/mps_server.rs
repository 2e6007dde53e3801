//! Runs an MPS control daemon and server for the self-test alone, and starts clients of it.

use std::{fs::Permissions, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result};
use fs_err as fs;
use tranche_api::units::Bytes;

use super::target::Target;
use crate::{
    enforce::shim::trial::GpuAccess,
    host::{
        mps::{Daemon, Launch, Protocol},
        tenant::CudaProcess,
    },
};

/// The daemon's default memory limit. No client may have more, whatever its environment says.
pub const CEILING: Bytes = Bytes::gib(2);

/// The server stops when this is dropped.
pub struct MpsServer<'a> {
    pub target: &'a Target,
    pub daemon: Daemon,
    pub pid: u32,
    pub is_multi_user: bool,
}

fn pipe_variable(daemon: &Daemon) -> (&'static str, String) {
    (
        "CUDA_MPS_PIPE_DIRECTORY",
        daemon.control.pipe.display().to_string(),
    )
}

impl<'a> MpsServer<'a> {
    /// `name` tells its directory from those of other servers.
    pub fn start(target: &'a Target, name: &str) -> Result<Self> {
        let uuid = &target.device.published.uuid;
        let dir = target.scratch_dir().join(name);
        fs::create_dir_all(&dir)?;
        // A client with another UID has to reach the pipe.
        fs::set_permissions(target.scratch_dir(), Permissions::from_mode(0o755))?;
        let launch = Launch {
            host: &target.host,
            root: &target.root,
            dir: &dir,
            uuid,
            shm: None,
            verbose: false,
        };
        let (daemon, is_multi_user) = match launch.multi_user(Protocol::V2) {
            Ok(daemon) => (daemon, true),
            Err(_) => (launch.start(Protocol::V2, &[])?, false),
        };
        daemon.control.set_ceiling(CEILING)?;
        let pid = if nix::unistd::geteuid().is_root() {
            daemon.start_server(uuid)?
        } else {
            // Only root may ask for root's server. A first client starts the user's own.
            drop(CudaProcess::start(
                &target.libcuda()?,
                &[pipe_variable(&daemon)],
                None,
            )?);
            daemon
                .control
                .server_info()?
                .context("no MPS server started")?
                .pid
        };
        Ok(Self {
            target,
            daemon,
            pid,
            is_multi_user,
        })
    }

    pub fn access(&self) -> GpuAccess {
        GpuAccess {
            gpu_uuid: self.target.device.published.uuid.clone(),
            environment: vec![pipe_variable(&self.daemon)],
            shm: None,
        }
    }

    pub fn start_client(&self, memory: Bytes, sm_percent: u32) -> Result<CudaProcess> {
        self.start_client_with(&format!("0={}M", memory.floor_mib()), sm_percent, None)
    }

    /// `memory_limit` is the value of `CUDA_MPS_PINNED_DEVICE_MEM_LIMIT`.
    pub fn start_client_with(
        &self,
        memory_limit: &str,
        sm_percent: u32,
        uid: Option<u32>,
    ) -> Result<CudaProcess> {
        let environment = [
            pipe_variable(&self.daemon),
            ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", memory_limit.into()),
            ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", sm_percent.to_string()),
        ];
        CudaProcess::start(&self.target.libcuda()?, &environment, uid)
    }
}
