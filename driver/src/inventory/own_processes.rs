//! Keeps Tranche's own MPS servers from being taken for host processes. During an upgrade, the old
//! driver may run a trial just as the new one takes its first look, which would time-slice the GPU.

use std::path::Path;

use tranche_api::device::{Kind, device_name};

use crate::host::{files, gpu::NvmlSnapshot};

/// `daemons_dir` has an entry for each GPU on which the keeper runs MPS.
pub(super) fn snapshot_without_them<E>(
    daemons_dir: &Path,
    take: impl FnOnce() -> Result<NvmlSnapshot, E>,
) -> Result<NvmlSnapshot, E> {
    let list = || files::names(daemons_dir).unwrap_or_default();
    // A server may start or stop during the snapshot.
    let (before, mut snapshot, after) = (list(), take()?, list());
    for gpu in &mut snapshot.gpus {
        let name = device_name(Kind::Gpu, &gpu.uuid);
        if before.contains(&name) || after.contains(&name) {
            gpu.compute_processes = 0;
        }
    }
    Ok(snapshot)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::host::gpu::PhysicalGpu;

    #[test]
    fn a_server_that_stops_or_starts_during_the_snapshot_is_no_host_process() {
        let dir = tempfile::tempdir().unwrap();
        let [stopping, starting] =
            ["gpu-aaaaaaaa", "gpu-bbbbbbbb"].map(|name| dir.path().join(name));
        fs::create_dir(&stopping).unwrap();
        let gpu = |digit: &str| PhysicalGpu {
            uuid: format!("GPU-{}", digit.repeat(8)),
            compute_processes: 1,
            ..PhysicalGpu::default()
        };
        let take = || {
            fs::rename(&stopping, &starting)?;
            std::io::Result::Ok(NvmlSnapshot {
                gpus: ["a", "b", "c"].map(gpu).into(),
                ..NvmlSnapshot::default()
            })
        };
        let gpus = snapshot_without_them(dir.path(), take).unwrap().gpus;
        assert_eq!(
            Vec::from_iter(gpus.iter().map(|gpu| gpu.compute_processes)),
            [0, 0, 1]
        );
    }
}
