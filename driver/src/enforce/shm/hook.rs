//! The OCI hook that enlarges a pod's `/dev/shm`. The runtime calls it on the host, before each
//! container with a share starts.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::{TMPFS_MAGIC, statfs},
};
use serde::Deserialize;
use tranche_api::units::Bytes;

use crate::host::{
    child::DEV_SHM,
    files,
    paths::{ClaimUid, Paths},
    process,
};

/// What containerd and CRI-O give a pod. Any other size is somebody's choice.
const RUNTIME_DEFAULT: Bytes = Bytes::mib(64);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    bytes: u64,
    #[arg(long)]
    claim: String,
}

/// The command line for [`Options`].
pub(super) fn arguments(size: Bytes, claim: &ClaimUid) -> Vec<String> {
    vec![format!("--bytes={}", size.0), format!("--claim={claim}")]
}

/// What the runtime writes to a hook's standard input.
#[derive(Deserialize)]
struct ContainerState {
    bundle: PathBuf,
}

/// The bundle's `config.json`.
#[derive(Deserialize)]
struct ContainerConfig {
    mounts: Vec<Mount>,
}

#[derive(Deserialize)]
struct Mount {
    destination: PathBuf,
    #[serde(default)]
    source: PathBuf,
}

/// A failure is only recorded, for the claim's status, and the container starts with 64Mi.
pub fn run(paths: &Paths, options: Options) -> Result<()> {
    let claim = ClaimUid::parse(&options.claim).context("no such claim")?;
    if let Err(error) = enlarge(Bytes(options.bytes)) {
        let record = paths.shm_errors_dir().join(claim.as_str());
        files::write(&record, format!("{error:#}").as_bytes())?;
    }
    Ok(())
}

fn enlarge(size: Bytes) -> Result<()> {
    let container: ContainerState = serde_json::from_reader(io::stdin())?;
    let config = fs_err::read(container.bundle.join("config.json"))?;
    let Some(dir) = runtimes_shm(serde_json::from_slice(&config)?) else {
        return Ok(());
    };
    let present = statfs(&dir).with_context(|| format!("reading {}", dir.display()))?;
    let present_size = Bytes(present.blocks() * present.block_size() as u64);
    if present.filesystem_type() != TMPFS_MAGIC || present_size != RUNTIME_DEFAULT {
        return Ok(());
    }
    // A remount clears the flags that it is not given.
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    let options = format!("size={}", size.0);
    mount(
        None::<&str>,
        &dir,
        None::<&str>,
        flags,
        Some(options.as_str()),
    )
    .with_context(|| format!("remounting {}", dir.display()))
}

/// Returns `None` if the container has a volume at `/dev/shm`, or the host's. A runtime keeps its
/// own under the ID of the pod's sandbox.
fn runtimes_shm(config: ContainerConfig) -> Option<PathBuf> {
    let mut mounts = config.mounts.into_iter();
    let source = mounts
        .rfind(|mount| mount.destination == Path::new(DEV_SHM))?
        .source;
    let has_sandbox_id = process::container_ids(source.to_str()?).next().is_some();
    (has_sandbox_id && source.ends_with("shm")).then_some(source)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_tmpfs_that_the_runtime_has_made_is_chosen() {
        let id = "ab".repeat(32);
        let containerd = format!("/run/containerd/io.containerd.grpc.v1.cri/sandboxes/{id}/shm");
        let cri_o = format!("/run/containers/storage/overlay-containers/{id}/userdata/shm");
        let volume = "/var/lib/kubelet/pods/1-2/volumes/kubernetes.io~empty-dir/shm";
        for (sources, expected) in [
            (vec![&*containerd], Some(&containerd)),
            (vec![&cri_o], Some(&cri_o)),
            (vec![volume], None),
            (vec![&containerd, volume], None),
            (vec!["/dev/shm"], None),
            (vec![], None),
        ] {
            let mount = |source| json!({"destination": "/dev/shm/", "source": source});
            let mounts: Vec<_> = sources.iter().map(mount).collect();
            let config = serde_json::from_value(json!({"mounts": mounts})).unwrap();
            assert_eq!(
                runtimes_shm(config),
                expected.map(PathBuf::from),
                "{sources:?}"
            );
        }
    }
}
