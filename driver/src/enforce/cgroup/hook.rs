//! The OCI hook that sets a container's limit. The runtime calls it on the host, once for each
//! share of the container, after it has made the container's cgroup.

use std::{
    io,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tranche_api::units::Bytes;

use super::records::{Record, RecordFile};
use crate::host::{nvml::Library, paths::Paths, process};

/// This is well within the hook's own timeout, which would keep the container from starting.
const NVML_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, clap::Args)]
pub struct Options {
    #[arg(long)]
    nvml: PathBuf,
    /// The GPU's UUID
    #[arg(long)]
    gpu: String,
    #[arg(long)]
    bytes: u64,
    /// The CDI device, whose name starts with the claim's UID
    #[arg(long = "part")]
    cdi_device: String,
}

/// The command line for [`Options`].
pub fn arguments(nvml: &Path, gpu: &str, limit: Bytes, cdi_device: &str) -> [String; 4] {
    [
        format!("--nvml={}", nvml.display()),
        format!("--gpu={gpu}"),
        format!("--bytes={}", limit.0),
        format!("--part={cdi_device}"),
    ]
}

/// What the runtime writes to a hook's standard input.
#[derive(Deserialize)]
struct ContainerState {
    id: String,
    pid: u32,
}

/// A limit that cannot be set is only recorded, and the container starts under the other enforcers.
pub fn run(paths: &Paths, options: Options) -> Result<()> {
    let container: ContainerState = serde_json::from_reader(io::stdin())?;
    let own_file =
        RecordFile::new(paths, &options.cdi_device, &container.id).context("no such CDI device")?;
    // Several shares of one GPU in one container add up.
    let other_shares: Bytes = RecordFile::list(paths)?
        .iter()
        .filter(|file| file.container_hash == own_file.container_hash && file.path != own_file.path)
        .filter_map(RecordFile::read)
        .filter(|record| record.gpu == options.gpu)
        .map(|record| record.bytes)
        .sum();
    let limit = other_shares + Bytes(options.bytes);

    let outcome = set_limit_in_time(options.clone(), container.pid, limit);
    own_file.write(&Record {
        gpu: options.gpu,
        bytes: Bytes(options.bytes),
        error: outcome.err().map(|error| format!("{error:#}")),
    })?;
    Ok(())
}

/// A call to NVML cannot be cancelled, so it runs on a thread that can be left behind.
fn set_limit_in_time(options: Options, pid: u32, limit: Bytes) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(set_limit(&options, pid, limit)));
    receiver
        .recv_timeout(NVML_TIMEOUT)
        .map_err(|_| anyhow!("NVML does not answer"))?
}

fn set_limit(options: &Options, pid: u32, limit: Bytes) -> Result<()> {
    let cgroup = process::read_cgroup(pid)?.context("the container has no cgroup of its own")?;
    let path = format!("/sys/fs/cgroup{cgroup}");
    let nvml = Library::open(&options.nvml)?;
    nvml.set_cgroup_limit(&options.gpu, &path, limit)
        .context("NVML refused the limit")?;
    let read = nvml.cgroup_limit(&options.gpu, &path)?;
    ensure!(read == limit, "the limit of {limit} reads back as {read}");
    Ok(())
}
