//! The requests that the node's daemon takes, and the replies that it gives.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tranche_api::units::Bytes;

use crate::hardware::Gpu;

/// A request to the daemon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Node`].
    Node,
    /// Answered with [`GpuView`]. This request and the next three come from NVML, so they block
    /// during [`Fault::Hang`].
    Gpu(usize),
    SetComputeMode {
        gpu: usize,
        mode: u32,
    },
    /// Sets the hard limit of a cgroup if one is given, and answers with the limit and the use.
    CgroupLimit {
        gpu: usize,
        cgroup: String,
        hard: Option<Bytes>,
    },
    /// Answered with the GPU and the XID of the event with this number, if it has happened.
    Event(usize),
    /// Keeps the kernel module in use, for as long as the connection lasts.
    OpenNvml,
    /// Also keeps this GPU in use.
    Attach(usize),
    /// Answered with the compute mode of each GPU, whatever state the node is in.
    ComputeModes,
    /// Loads the module `nvidia-uvm`.
    LoadUvm,
    /// Starts to use a device, for as long as the connection lasts. Answered with the SMs that it
    /// may use.
    Open {
        device: String,
        role: Role,
    },
    Allocate(Bytes),
    Free(Bytes),
    /// Answered with [`MemoryInfo`].
    MemoryInfo,
    /// Answered with the total that CUDA reports to the caller, which need not have a context.
    TotalMemory {
        device: String,
    },
    /// Keeps an engine busy for this long, once the caller's earlier work has ended.
    Work {
        engine: Engine,
        duration: Duration,
    },
    /// One of NVIDIA's checkpoint calls, for the process with this PID.
    Checkpoint {
        pid: u32,
        step: CheckpointStep,
    },
    /// Fails if the caller's context has an error.
    Synchronize,
    /// Answered with the [`ServerView`] of the MPS server that has this PID.
    Server(u32),
    TerminateClient {
        server: u32,
        client: u32,
    },
    Inject(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Engine {
    Sms,
    VideoEncoder,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckpointStep {
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

/// Whether a process computes on a GPU directly, draws on it, or is an MPS server or client.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Plain,
    Graphics,
    Server,
    Client {
        server: u32,
        memory: Option<Bytes>,
        thread_percent: f64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize, clap::Subcommand)]
pub enum Fault {
    /// Report an XID. 79 also takes the GPU off the bus
    Xid { gpu: usize, xid: u64 },
    /// Make a GPU well again, as if it had been repaired
    Recover { gpu: usize },
    /// Give a GPU a memory row that waits for a reset to be remapped
    RemapPending { gpu: usize },
    /// Make a GPU's row remapping fail, which neither a reset nor a reboot cures
    RemapFailure { gpu: usize },
    /// Make a GPU ask for one of NVML's recovery actions, such as 1 for a reset
    RecoveryAction { gpu: usize, action: u32 },
    /// Reset a GPU, as nvidia-smi -r does. It fails while any process has the GPU open
    Reset { gpu: usize },
    /// Put a GPU's MPS server in FAULT
    MpsFault { gpu: usize },
    /// Make every NVML call block
    Hang,
    /// Make every NVML query of a GPU take this long
    Slow { millis: u64 },
    /// Make NVML show this much more for each process than the process was charged
    Skew { size: Bytes },
    /// Let allocations and SM use exceed every limit of NVIDIA's driver
    IgnoreLimits,
    /// Make cuGetProcAddress hand out a way to allocate that the shim does not know
    BypassShim,
    /// Make CUDA clients greet the MPS daemon in a way that Tranche does not know
    NewMpsHandshake,
    /// Make NVML answer "not supported" for a field, such as name, minor, pci or cores
    Unsupported { field: String },
    /// End hang, slow, skew, ignore-limits, bypass-shim, new-mps-handshake and unsupported
    Clear,
    /// Replace NVIDIA's files, and leave the old kernel module loaded
    UpgradePackages { version: String },
    /// Replace the files and the kernel module. It fails while any process has NVML or a GPU open
    Driver { version: String },
    /// Remove the driver until the next driver fault. It fails in the same case
    Uninstall,
    /// Lose all state, load the installed version, and leave no nvidia-uvm and no device nodes
    Reboot,
}

/// The node's driver version and GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    /// The version of the loaded kernel module.
    pub driver: String,
    pub gpus: Vec<Gpu>,
    /// How many XID events have happened so far.
    pub events: usize,
    /// The PID namespace in which the daemon numbers processes.
    pub pid_namespace: String,
    /// Whether [`Fault::BypassShim`] is in effect.
    pub bypasses_shim: bool,
    /// Whether [`Fault::NewMpsHandshake`] is in effect.
    pub has_new_mps_handshake: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryInfo {
    pub free: Bytes,
    pub total: Bytes,
}

/// One GPU as NVML sees it now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuView {
    pub gpu: Gpu,
    pub compute_mode: u32,
    /// The fields that [`Fault::Unsupported`] has turned off.
    pub unsupported: Vec<String>,
    pub processes: Vec<Process>,
    pub condition: Condition,
    /// What NVML adds to each process's memory.
    pub skew: Bytes,
}

/// What a GPU reports about the state of its hardware.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Condition {
    pub remap_pending: bool,
    pub remap_failed: bool,
    pub recovery_action: u32,
}

impl GpuView {
    /// The percentage of the SMs that all processes keep busy together.
    pub(crate) fn utilization(&self) -> u32 {
        let sum: u32 = self
            .processes
            .iter()
            .map(|process| process.sm_percent)
            .sum();
        sum.min(100)
    }
}

/// A process that uses a GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    /// The UUID of the GPU or the MIG instance.
    pub device: String,
    pub role: Role,
    pub used: Bytes,
    pub sm_percent: u32,
    pub encoder_percent: u32,
    /// Its own PID namespace, and its PID there.
    pub inner: Option<(String, u32)>,
}

/// The state of an MPS server, and the PIDs of its clients.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerView {
    pub faulted: bool,
    pub clients: Vec<u32>,
}
