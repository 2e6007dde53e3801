//! Finds out whether this node's MPS can serve pods that run as different UIDs.

use super::{control::Protocol, daemon::Launch};
use crate::host::{filesystem::Host, root::DriverRoot};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ProbeError {
    #[error("the driver root has no nvidia-cuda-mps-control and nvidia-cuda-mps-server")]
    ToolsMissing,
    #[error("MPS has no multi-user mode here, which needs NVIDIA driver 555 or later ({0})")]
    NoMultiUser(String),
    #[error("the MPS control daemon did not start, and will be tried again ({0})")]
    Start(String),
}

impl ProbeError {
    /// Tells whether only another version of NVIDIA's driver can change the outcome.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::NoMultiUser(_))
    }
}

/// Starts a control daemon in multi-user mode, and stops it again. The daemon touches no GPU.
pub fn check_multi_user(host: &Host, root: &DriverRoot) -> Result<(), ProbeError> {
    if root.mps_control.is_none() || root.mps_server.is_none() {
        return Err(ProbeError::ToolsMissing);
    }
    let dir = tempfile::tempdir().map_err(|error| ProbeError::Start(error.to_string()))?;
    let launch = Launch {
        host,
        root,
        dir: dir.path(),
        uuid: "",
        shm: None,
        verbose: false,
    };
    if launch.multi_user(Protocol::V2).is_ok() {
        return Ok(());
    }
    // The mode is to blame only if a daemon starts without it, and then again fails with it.
    if let Err(error) = launch.start(Protocol::V2, &[]) {
        return Err(ProbeError::Start(format!("{error:#}")));
    }
    match launch.multi_user(Protocol::V2) {
        Ok(_) => Ok(()),
        Err(error) => Err(ProbeError::NoMultiUser(error.to_string())),
    }
}
