//! Ends a tenant's process in a way that spares the other clients of its MPS server.

use std::io;

use super::attribution::Process;
use crate::{enforce::mps::MpsServers, host::process};

pub struct Target {
    pub mps_servers: MpsServers,
    pub device: String,
    pub process: Process,
}

impl Target {
    pub fn terminate_client(&self) {
        let id = self.process.id;
        if self.process.mps_client
            && id.exists()
            && let Err(error) = self.mps_servers.terminate_client(&self.device, id.pid)
        {
            tracing::warn!(pid = id.pid, "terminate_client: {error}");
        }
    }

    /// Kills the children that keep the memory of a process that has ended. NVML does not name them.
    /// They are the later processes of its container that have CUDA loaded and no context.
    pub fn kill_children(&self, with_context: &[u32]) -> io::Result<Vec<u32>> {
        let mut children = process::with_cuda_in_cgroup(&self.process.cgroup)?;
        children.retain(|child| {
            child.start_time >= self.process.id.start_time && !with_context.contains(&child.pid)
        });
        children.retain(|child| child.kill().is_ok());
        Ok(children.iter().map(|child| child.pid).collect())
    }

    pub fn kill(&self) -> io::Result<()> {
        self.terminate_client();
        match self.process.id.kill() {
            // A client often exits by itself once its GPU work has been stopped.
            Err(_) if self.process.mps_client && !self.process.id.exists() => Ok(()),
            result => result,
        }
    }
}
