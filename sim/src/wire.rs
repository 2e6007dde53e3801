//! How libraries and tools talk to the node's daemon: a line of JSON each way.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tranche_api::units::Bytes;

use crate::hardware::Gpu;

pub const SOCKET: &str = "run/nvidia-persistenced/socket";

/// An NVML or a CUDA status, whichever the caller speaks.
pub type Code = u32;

pub mod cuda_error {
    use super::Code;

    pub const INVALID_VALUE: Code = 1;
    pub const OUT_OF_MEMORY: Code = 2;
    pub const NOT_INITIALIZED: Code = 3;
    pub const DEVICE_UNAVAILABLE: Code = 46;
    pub const NO_DEVICE: Code = 100;
    pub const INVALID_DEVICE: Code = 101;
    pub const INVALID_CONTEXT: Code = 201;
    pub const NOT_FOUND: Code = 500;
    pub const NOT_PERMITTED: Code = 800;
    pub const MPS_CONNECTION_FAILED: Code = 805;
    pub const MPS_RPC_FAILURE: Code = 806;
    pub const MPS_SERVER_NOT_READY: Code = 807;
    pub const MPS_MAX_CLIENTS_REACHED: Code = 808;
    pub const MPS_CLIENT_TERMINATED: Code = 810;
    pub const UNKNOWN: Code = 999;
}

pub mod nvml_error {
    use super::Code;

    pub const INVALID_ARGUMENT: Code = 2;
    pub const NOT_SUPPORTED: Code = 3;
    pub const NO_PERMISSION: Code = 4;
    pub const NOT_FOUND: Code = 6;
    pub const INSUFFICIENT_SIZE: Code = 7;
    pub const DRIVER_NOT_LOADED: Code = 9;
    pub const TIMEOUT: Code = 10;
    pub const FUNCTION_NOT_FOUND: Code = 13;
    pub const GPU_IS_LOST: Code = 15;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Node`].
    Node,
    /// Answered with [`GpuView`]. These and the next three are NVML's, and stall while it hangs.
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
    /// The GPU and XID of the event with this number, if it has happened.
    Event(usize),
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
    /// The total that CUDA reports to the caller, who need not have a context.
    TotalMemory {
        device: String,
    },
    Work {
        millis: u64,
    },
    Synchronize,
    /// Answered with [`ServerView`].
    Server(u32),
    TerminateClient {
        server: u32,
        client: u32,
    },
    Inject(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Plain,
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
    /// Bring back a GPU that fell off the bus
    Recover { gpu: usize },
    /// Put a GPU's MPS server in FAULT
    MpsFault { gpu: usize },
    /// Make every NVML call block
    Hang,
    /// Make every NVML query of a GPU take this long
    Slow { millis: u64 },
    /// Let allocations and SM use exceed every limit of NVIDIA's driver
    IgnoreLimits,
    /// Make cuGetProcAddress hand out a way to allocate that the shim does not know
    BypassShim,
    /// Make NVML answer "not supported" for a field, such as name, minor, pci or cores
    Unsupported { field: String },
    /// End hang, slow, ignore-limits, bypass-shim and unsupported
    Clear,
    /// Replace the driver with another version
    Driver { version: String },
    /// Remove the driver's files until the next driver fault
    Uninstall,
    /// Lose all state, and change the device minors
    Reboot,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub driver: String,
    pub gpus: Vec<Gpu>,
    pub events: usize,
    /// The PID namespace in which the daemon numbers processes.
    pub pid_namespace: String,
    pub bypasses_shim: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryInfo {
    pub free: Bytes,
    pub total: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuView {
    pub gpu: Gpu,
    pub compute_mode: u32,
    pub unsupported: Vec<String>,
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    /// The UUID of the GPU or the MIG instance.
    pub device: String,
    pub role: Role,
    pub used: Bytes,
    pub sm_percent: u32,
    /// Its own PID namespace, and its PID there.
    pub inner: Option<(String, u32)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerView {
    pub faulted: bool,
    pub clients: Vec<u32>,
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn to(socket: &Path) -> io::Result<Self> {
        UnixStream::connect(socket).map(Self::from)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    /// `gone` is the caller's code for a driver that does not answer.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        gone: Code,
    ) -> Result<T, Code> {
        self.send(request)
            .and_then(|()| self.receive())
            .unwrap_or(Err(gone))
    }
}

impl From<UnixStream> for Connection {
    fn from(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }
}

/// A simulated driver root, or a container that was given its socket.
#[derive(Clone, Debug)]
pub struct Root(pub PathBuf);

impl Root {
    /// The root that this library or tool is installed in.
    pub fn own() -> Option<Self> {
        let file = crate::visible::own_file()?;
        file.ancestors()
            .find(|dir| dir.join(SOCKET).exists())
            .map(|dir| Self(dir.into()))
    }

    pub fn connect(&self) -> io::Result<Connection> {
        Connection::to(&self.0.join(SOCKET))
    }

    pub fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Code> {
        let gone = nvml_error::DRIVER_NOT_LOADED;
        self.connect().map_err(|_| gone)?.call(request, gone)
    }
}
