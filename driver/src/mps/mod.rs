//! The one module that speaks to NVIDIA's Multi-Process Service.

mod control;
mod daemon;
pub mod reply;

pub use control::{Control, Error, Namespace, Protocol, SERVER, wait};
pub(crate) use daemon::give_shm;
pub use daemon::{Daemon, Launch};

use crate::root::{DriverRoot, Host};

/// Whether this driver's MPS can serve several UIDs. The daemon that it starts to find out touches
/// no GPU.
pub fn probe(host: &Host, root: &DriverRoot) -> Result<(), String> {
    if root.mps_control.is_none() || root.mps_server.is_none() {
        return Err(
            "the driver root has no nvidia-cuda-mps-control and nvidia-cuda-mps-server".into(),
        );
    }
    let dir = tempfile::tempdir().map_err(|error| format!("cannot try MPS: {error}"))?;
    let launch = Launch {
        host,
        root,
        dir: dir.path(),
        uuid: "",
        shm: None,
        verbose: false,
    };
    let explain = |error| {
        format!("MPS has no multi-user mode here, which needs NVIDIA driver 555 or later ({error})")
    };
    launch.multi_user(Protocol::V2).map(drop).map_err(explain)
}
