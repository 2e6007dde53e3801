//! Starts and directs a CUDA process, to see what a tenant would see. The self-test and the
//! trials use it. The two sides exchange a line of JSON each way.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::Write,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{Child, Command},
    sync::mpsc::Receiver,
    time::Duration,
};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tranche_api::units::Bytes;
use tranche_cuda::{AllocationMethod, CheckpointStep, Context, Lookup};

use super::{child, nvml};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Request {
    Allocate {
        method: AllocationMethod,
        size: Bytes,
    },
    AllocatePinned(Bytes),
    /// From PTX.
    LoadModule(String),
    Fork,
    /// Of the process with this PID.
    Checkpoint(u32, CheckpointStep),
    ReleaseAll,
    Memory {
        gpu_uuid: String,
    },
}

/// Why CUDA turned the tenant down.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum CudaError {
    #[error("out of memory")]
    OutOfMemory,
    #[error("{0}")]
    NotSupported(String),
    #[error("{0}")]
    Other(String),
}

impl From<tranche_cuda::Error> for CudaError {
    fn from(error: tranche_cuda::Error) -> Self {
        if error.is_out_of_memory() {
            Self::OutOfMemory
        } else if error.is_not_supported() {
            Self::NotSupported(error.to_string())
        } else {
            Self::Other(error.to_string())
        }
    }
}

/// What the tenant is told about its GPU's memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MemorySeen {
    pub free: Bytes,
    pub total: Bytes,
    /// The total in the device's properties.
    pub device_total: Bytes,
    /// `None` where NVML gives no figure.
    pub nvml_total: Option<Bytes>,
    /// What NVML shows for the tenant's own process.
    pub own_use: Option<Bytes>,
    /// Whether NVML lists that process as an MPS client.
    pub is_mps_client: bool,
}

fn memory_seen(
    context: &Context,
    libcuda: &Path,
    gpu_uuid: &str,
) -> Result<MemorySeen, tranche_cuda::Error> {
    let info = context.memory_info()?;
    let nvml = nvml::Library::open(&libcuda.with_file_name("libnvidia-ml.so.1")).ok();
    let sample = nvml.as_ref().and_then(|nvml| nvml.sample(gpu_uuid).ok());
    let processes = sample.unwrap_or_default().processes;
    let own = processes
        .iter()
        .find(|process| process.pid == std::process::id());
    Ok(MemorySeen {
        free: Bytes(info.free as u64),
        total: Bytes(info.total as u64),
        device_total: Bytes(context.device_total()? as u64),
        nvml_total: nvml.and_then(|nvml| nvml.total_memory(gpu_uuid).ok()),
        own_use: own.and_then(|process| process.used.memory_bytes),
        is_mps_client: own.is_some_and(|process| process.mps_client),
    })
}

fn reply(result: Result<impl Serialize, tranche_cuda::Error>) {
    println!("{}", serde_json::json!(result.map_err(CudaError::from)));
}

/// Runs in the tenant's process, and answers requests until its input ends.
pub fn serve(library: &Path) -> Result<()> {
    let context = match Context::open_device(library, 0, Lookup::GetProcAddress) {
        Ok(context) => context,
        Err(error) => {
            reply(Err::<(), _>(error));
            return Ok(());
        }
    };
    reply(context.sm_count());
    let mut held = Vec::new();
    for line in std::io::stdin().lines() {
        match serde_json::from_str(&line?)? {
            Request::Allocate { method, size } => {
                let allocation = context.allocate_by(method, size.0 as usize);
                reply(allocation.map(|allocation| held.push(allocation)));
            }
            Request::AllocatePinned(size) => reply(context.allocate_pinned(size.0 as usize)),
            Request::LoadModule(text) => reply(context.load_module(&text).map(drop)),
            Request::Checkpoint(pid, step) => reply(context.checkpoint(pid, step)),
            Request::Fork => reply(context.fork_idle_child()),
            Request::ReleaseAll => {
                let release = |allocation| context.release(allocation);
                reply(held.drain(..).try_for_each(release));
            }
            Request::Memory { gpu_uuid } => reply(memory_seen(&context, library, &gpu_uuid)),
        }
    }
    Ok(())
}

/// Builds a command that runs this program again. It is reached through /proc, so that another UID
/// needs no access to its directory.
fn own_program() -> Result<Command> {
    // When it was started as `ld.so OPTIONS PROGRAM`, /proc names the loader, and the loader's
    // arguments come first.
    let line = fs::read("/proc/self/cmdline")?;
    let words: Vec<OsString> = line
        .split_inclusive(|byte| *byte == 0)
        .map(|word| OsStr::from_bytes(&word[..word.len() - 1]).into())
        .collect();
    let for_loader = words.len().saturating_sub(std::env::args_os().count());
    let mut command = Command::new("/proc/self/exe");
    command.args(words.iter().skip(1).take(for_loader));
    Ok(command)
}

pub struct CudaProcess {
    child: Child,
    replies: Receiver<String>,
    pub sm_count: u32,
}

impl CudaProcess {
    pub fn start(library: &Path, environment: &[(&str, String)], uid: Option<u32>) -> Result<Self> {
        let mut command = Self::command(library, environment)?;
        if let Some(uid) = uid {
            command.uid(uid).gid(uid);
        }
        Self::spawn(command)
    }

    pub(crate) fn command(library: &Path, environment: &[(&str, String)]) -> Result<Command> {
        let mut command = own_program()?;
        command
            .arg("selftest-tenant")
            .arg(library)
            .env_clear()
            .envs(environment.iter().cloned());
        Ok(command)
    }

    pub(crate) fn spawn(mut command: Command) -> Result<Self> {
        let (child, replies) = child::spawn_with_replies(&mut command)?;
        let mut tenant = Self {
            child,
            replies,
            sm_count: 0,
        };
        tenant.sm_count = tenant.receive().context("no context")?;
        Ok(tenant)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// A refusal by CUDA is a [`CudaError`].
    fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let line = self.replies.recv_timeout(TIMEOUT).ok();
        let line =
            line.with_context(|| format!("the CUDA process hung or died within {TIMEOUT:?}"))?;
        Ok(serde_json::from_str::<Result<T, CudaError>>(&line)??)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let input = self.child.stdin.as_mut().context("no input")?;
        writeln!(input, "{}", serde_json::to_string(request)?)?;
        self.receive()
    }

    /// Whether it could allocate `size` more, and write to it.
    pub fn allocates(&mut self, size: Bytes) -> Result<bool> {
        self.allocates_by(AllocationMethod::Plain, size)
    }

    pub fn allocates_managed(&mut self, size: Bytes) -> Result<bool> {
        self.allocates_by(AllocationMethod::Managed, size)
    }

    pub(crate) fn allocates_by(&mut self, method: AllocationMethod, size: Bytes) -> Result<bool> {
        match self.ask(&Request::Allocate { method, size }) {
            Err(error) if is_out_of_memory(&error) => Ok(false),
            result => result.map(|()| true),
        }
    }

    pub(crate) fn allocate_pinned(&mut self, size: Bytes) -> Result<()> {
        self.ask(&Request::AllocatePinned(size))
    }

    pub(crate) fn load_module(&mut self, ptx: &str) -> Result<()> {
        self.ask(&Request::LoadModule(ptx.into()))
    }

    /// Returns the PID of a child that keeps the tenant's descriptors until it is killed.
    pub(crate) fn fork(&mut self) -> Result<u32> {
        self.ask(&Request::Fork)
    }

    pub(crate) fn checkpoint(&mut self, pid: u32, step: CheckpointStep) -> Result<()> {
        self.ask(&Request::Checkpoint(pid, step))
    }

    pub(crate) fn release_all(&mut self) -> Result<()> {
        self.ask(&Request::ReleaseAll)
    }

    pub(crate) fn memory(&mut self, gpu_uuid: &str) -> Result<MemorySeen> {
        self.ask(&Request::Memory {
            gpu_uuid: gpu_uuid.into(),
        })
    }

    /// Sends SIGKILL, and waits for its end.
    pub(crate) fn kill(mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }
}

pub(crate) fn is_out_of_memory(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(CudaError::OutOfMemory))
}

impl Drop for CudaProcess {
    fn drop(&mut self) {
        child::end_by_closing_input(&mut self.child);
    }
}
