//! Catches up on the XIDs that came while no driver was listening to NVML.

use std::{io, path::PathBuf, time::Duration};

use crate::host::{
    files,
    filesystem::Host,
    gpu::NvmlSnapshot,
    kernel_log::{self, LoggedXid},
    nvml::Xid,
    paths::Paths,
    root::DriverRoot,
};

/// The kernel logs an XID at about the time that NVML reports it.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);

pub struct MissedXids {
    /// It holds the time of the latest XID that a driver has seen, in microseconds since the boot.
    path: PathBuf,
}

impl MissedXids {
    pub fn new(paths: &Paths) -> Self {
        Self {
            path: paths.run_dir.join("xids-seen"),
        }
    }

    pub fn mark_seen(&self) -> io::Result<()> {
        let time = kernel_log::now() + CLOCK_TOLERANCE;
        files::write(&self.path, time.as_micros().to_string().as_bytes())
    }

    /// Leaves out those that are older than `max_age`, after which a GPU would be back in service.
    pub fn read(
        &self,
        host: &Host,
        root: &DriverRoot,
        snapshot: &NvmlSnapshot,
        max_age: Duration,
    ) -> io::Result<Vec<Xid>> {
        let seen = std::fs::read_to_string(&self.path)
            .ok()
            .and_then(|text| text.parse().ok());
        let since =
            Duration::from_micros(seen.unwrap_or(0)).max(kernel_log::now().saturating_sub(max_age));
        let log = root.kernel_log(host).ok_or(io::ErrorKind::NotFound)?;
        let on_gpu = |logged: &LoggedXid| {
            let gpu = snapshot
                .gpus
                .iter()
                .find(|gpu| gpu.bus_id.starts_with(&logged.pci_device))?;
            Some(Xid {
                gpu_uuid: gpu.uuid.clone(),
                code: logged.code,
            })
        };
        let logged = kernel_log::read_xids(&log)?;
        Ok(logged
            .iter()
            .filter(|logged| logged.time > since)
            .filter_map(on_gpu)
            .collect())
    }
}
