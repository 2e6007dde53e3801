//! What makes the processes of a container clients of an MPS server, within their share.

use std::path::{Path, PathBuf};

use tranche_api::config::Priority;

use crate::{
    claims::{
        cdi::{ContainerEdits, MountMode},
        ledger::PreparedDevice,
    },
    host::child::DEV_SHM,
};

/// The pipe directory in a container. It is not MPS's default, `/tmp/nvidia-mps`, because NVIDIA's
/// toolkit mounts the host's own there.
pub const PIPE_DIR: &str = "/run/tranche-mps";
/// The server has one budget of connections. This is MPS's own default, but some programs ask for
/// more unless the variable is set, and far fewer contexts then fit.
pub const CONNECTIONS: (&str, u32) = ("CUDA_DEVICE_MAX_CONNECTIONS", 2);

/// The directories on the host through which a client reaches its server.
#[derive(Clone, Debug)]
pub(crate) struct ClientDirs {
    pub pipe: PathBuf,
    /// The server's `/dev/shm`, if the client gets that in place of its own.
    pub shm: Option<PathBuf>,
}

impl ClientDirs {
    pub fn add_to(&self, edits: &mut ContainerEdits, share: &PreparedDevice) {
        edits.mount(&self.pipe, PIPE_DIR, MountMode::ReadOnly);
        if let Some(shm) = &self.shm {
            edits.mount(shm, DEV_SHM, MountMode::Writable);
        }
        for (name, value) in environment(share, Path::new(PIPE_DIR)) {
            edits.set_env(name, value);
        }
    }

    /// Returns `None` if the edits do not make a container an MPS client.
    pub fn find_in(edits: &ContainerEdits) -> Option<Self> {
        Some(Self {
            pipe: edits.mounted_at(PIPE_DIR)?.into(),
            shm: edits.mounted_at(DEV_SHM).map(Into::into),
        })
    }
}

/// A share that has no limit on its SMs may use all of them.
pub(crate) fn active_thread_percentage(share: &PreparedDevice) -> u64 {
    match share.sm_limit() {
        0 => 100,
        percent => percent,
    }
}

pub(crate) fn environment(share: &PreparedDevice, pipe: &Path) -> Vec<(&'static str, String)> {
    let per_process = share.process_memory_limit.unwrap_or(share.memory_limit());
    // A client sees only its server's GPU, which is therefore device 0.
    let memory_limit = format!("0={}M", per_process.min(share.memory_limit()).floor_mib());
    let priority = u8::from(share.priority == Priority::Low);
    vec![
        ("CUDA_MPS_PIPE_DIRECTORY", pipe.display().to_string()),
        ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", memory_limit),
        (
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
            active_thread_percentage(share).to_string(),
        ),
        ("CUDA_MPS_CLIENT_PRIORITY", priority.to_string()),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::claims::ledger::PreparedClaim;

    #[test]
    fn a_container_gets_its_limits_and_its_servers_directories() {
        let mut edits = ContainerEdits::default();
        let dirs = ClientDirs {
            pipe: "/p".into(),
            shm: Some("/s".into()),
        };
        dirs.add_to(&mut edits, &PreparedClaim::example("a").devices[0]);
        let expected = [
            "CUDA_MPS_PIPE_DIRECTORY=/run/tranche-mps",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=3072M",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25",
            "CUDA_MPS_CLIENT_PRIORITY=1",
        ];
        assert_eq!(json!(edits)["env"], json!(expected));
        assert_eq!(ClientDirs::find_in(&edits).unwrap().shm, dirs.shm);
    }
}
