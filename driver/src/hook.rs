//! Sets a container's hard GPU memory limit. Its cgroup does not exist at prepare, so the runtime
//! calls this hook.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tranche_api::{text::stable_hash, units::Bytes};

use crate::{
    files,
    nvml::Library,
    paths::{ClaimUid, Paths},
    watchdog::cgroup,
};

/// Well within the hook's own timeout, which would fail the container.
const TIMEOUT: Duration = Duration::from_secs(20);
/// What NVML links to and this program may not.
const NVML_NEEDS: [&str; 4] = ["libpthread.so.0", "libm.so.6", "libdl.so.2", "librt.so.1"];

#[derive(Clone, clap::Args)]
pub struct Options {
    #[arg(long)]
    nvml: PathBuf,
    #[arg(long)]
    gpu: String,
    #[arg(long)]
    bytes: u64,
    /// The CDI device, which starts with the claim's UID
    #[arg(long)]
    part: String,
}

/// The outcome for one CDI device in one container, in a file named `<part>_<container>`.
#[derive(Serialize, Deserialize)]
pub struct Record {
    gpu: String,
    bytes: Bytes,
    pub error: Option<String>,
}

#[derive(Deserialize)]
struct ContainerState {
    id: String,
    pid: u32,
}

fn read(path: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// A limit that cannot be set is recorded, and the container starts under the watchdog alone.
pub fn run(paths: &Paths, options: Options) -> Result<()> {
    let state: ContainerState = serde_json::from_reader(io::stdin())?;
    let (dir, suffix) = (
        paths.limits_dir(),
        format!("_{:016x}", stable_hash(&state.id)),
    );
    let own = format!("{}{suffix}", options.part);
    // Several shares of one GPU in one container add up.
    let siblings = files::names(&dir)?
        .into_iter()
        .filter(|name| name.ends_with(&suffix) && *name != own);
    let earlier = siblings
        .filter_map(|name| read(&dir.join(name)))
        .filter(|record| record.gpu == options.gpu);
    let limit = earlier.map(|record| record.bytes).sum::<Bytes>() + Bytes(options.bytes);

    let ((sender, receiver), job) = (mpsc::channel(), options.clone());
    thread::spawn(move || sender.send(set(&job, state.pid, limit)));
    let outcome = receiver
        .recv_timeout(TIMEOUT)
        .unwrap_or_else(|_| Err(anyhow!("NVML does not answer")));
    let record = Record {
        gpu: options.gpu,
        bytes: Bytes(options.bytes),
        error: outcome.err().map(|error| format!("{error:#}")),
    };
    Ok(files::write(&dir.join(own), &serde_json::to_vec(&record)?)?)
}

fn set(options: &Options, pid: u32, limit: Bytes) -> Result<()> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let path = format!(
        "/sys/fs/cgroup{}",
        cgroup::own_path(&cgroups).context("the container has no cgroup of its own")?
    );
    let nvml = Library::open(&options.nvml)?;
    nvml.set_cgroup_limit(&options.gpu, &path, limit)
        .context("NVML refused the limit")?;
    let read = nvml.cgroup_limit(&options.gpu, &path)?;
    ensure!(read == limit, "the limit of {limit} reads back as {read}");
    Ok(())
}

/// Each record's claim and path.
pub fn list(paths: &Paths) -> Vec<(ClaimUid, PathBuf)> {
    let entry = |name: &String| {
        Some((
            ClaimUid::parse(name.split_once('_')?.0.rsplit_once('-')?.0)?,
            paths.limits_dir().join(name),
        ))
    };
    files::names(&paths.limits_dir())
        .unwrap_or_default()
        .iter()
        .filter_map(entry)
        .collect()
}

/// For each claim that a container has started with: whether every limit was set, or an error.
pub fn outcomes(paths: &Paths) -> BTreeMap<ClaimUid, Result<(), String>> {
    let mut outcomes = BTreeMap::new();
    for (claim, record) in list(paths)
        .into_iter()
        .filter_map(|(claim, path)| Some((claim, read(&path)?)))
    {
        let outcome = outcomes.entry(claim).or_insert(Ok(()));
        *outcome = record.error.map_or(outcome.clone(), Err);
    }
    outcomes
}

/// Whether a limit could not be set for any present container on this GPU.
pub(crate) fn has_failed_on(paths: &Paths, gpu: &str) -> bool {
    list(paths)
        .iter()
        .filter_map(|(_, path)| read(path))
        .any(|record| record.gpu == gpu && record.error.is_some())
}

/// Copies this program to the host with its loader and libraries, since the host may have no glibc.
/// Returns the command that runs the copy.
pub fn install(paths: &Paths) -> Result<Vec<String>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let mapped = |prefix: &str| {
        let mut files = maps
            .lines()
            .filter_map(|line| line.split_whitespace().nth(5))
            .map(Path::new);
        files.find(|path| {
            path.file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(prefix))
        })
    };
    let (loader, libc) = mapped("ld-linux")
        .zip(mapped("libc.so"))
        .context("cannot find this program's loader")?;
    let mut sources = vec![
        (std::env::current_exe()?, "tranche-driver"),
        (loader.into(), "ld.so"),
        (libc.into(), "libc.so.6"),
    ];
    sources.extend(mapped("libgcc_s").map(|path| (path.into(), "libgcc_s.so.1")));
    sources.extend(NVML_NEEDS.map(|name| (libc.with_file_name(name), name)));

    // One directory for all releases: a spec may outlive the driver that wrote it.
    let dir = paths.plugin_dir().join("hook");
    fs::create_dir_all(&dir)?;
    for (source, name) in sources {
        let (target, original) = (
            dir.join(name),
            fs::metadata(&source).with_context(|| source.display().to_string())?,
        );
        if !fs::metadata(&target)
            .is_ok_and(|copy| (copy.len(), copy.mtime()) == (original.len(), original.mtime()))
        {
            let temporary = dir.join(format!("{name}.{}", std::process::id()));
            fs::copy(&source, &temporary)
                .and_then(|_| fs::File::open(&temporary)?.set_modified(original.modified()?))
                .and_then(|()| fs::rename(&temporary, &target))
                .inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        }
    }
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let command = [
        text(&dir.join("ld.so")),
        "--library-path".into(),
        text(&dir),
        text(&dir.join("tranche-driver")),
    ];
    // A hook that cannot run, as on a noexec mount, would fail every container.
    let trial = std::process::Command::new(&command[0])
        .args(&command[1..])
        .arg("--version")
        .output();
    ensure!(
        trial.is_ok_and(|output| output.status.success()),
        "programs in {} cannot be run",
        dir.display()
    );
    Ok(command
        .into_iter()
        .chain([
            "limit-hook".into(),
            format!("--run-dir={}", paths.run_dir.display()),
        ])
        .collect())
}

pub fn arguments(nvml: &Path, gpu: &str, limit: Bytes, part: &str) -> [String; 4] {
    [
        format!("--nvml={}", nvml.display()),
        format!("--gpu={gpu}"),
        format!("--bytes={}", limit.0),
        format!("--part={part}"),
    ]
}
