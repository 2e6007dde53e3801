//! The simulated MPS server, which holds a context on its GPU, and the handle
//! through which the control daemon starts and stops it.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use tranche_api::device::Version;

use super::limits::Limits;
use crate::{
    ffi::to_status,
    version,
    visible::cuda_devices,
    wire::{Code, Node, Request, Role, Root, ServerView, cuda_error::SYSTEM_DRIVER_MISMATCH},
};

/// An older server shares memory with its clients through a file in `/dev/shm`.
const FIRST_BRANCH_WITH_ANONYMOUS_MEMORY: u32 = 575;

fn shared_file(pid: u32) -> PathBuf {
    format!("/dev/shm/cuda.shm.0.{pid:x}.1").into()
}

/// Runs the server until it is killed. Like the real one, it outlives its control daemon.
pub fn run() -> Result<()> {
    let root = Root::own().context("no driver")?;
    let node: Node = root
        .call(&Request::Node)
        .map_err(|code| anyhow!("driver error {code}"))?;
    ensure!(
        version::matches_kernel_module(&node),
        "CUDA error {SYSTEM_DRIVER_MISMATCH}"
    );
    let devices = cuda_devices(&root, &node.gpus);
    let device = devices
        .first()
        .context("no CUDA-capable device is detected")?;
    if Version::lenient(&node.driver).major() < FIRST_BRANCH_WITH_ANONYMOUS_MEMORY {
        let file = shared_file(std::process::id());
        fs::write(&file, [0; 4096])?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o666))?;
    }
    let mut connection = root.connect()?;
    let open = Request::Open {
        device: device.uuid.clone(),
        role: Role::Server,
    };
    connection
        .call::<u32>(&open, 0)
        .map_err(|code| anyhow!("CUDA error {code}"))?;
    // The control daemon reads standard output to its end, to learn that the server is ready.
    print!("{}", device.uuid);
    io::stdout().flush()?;
    nix::unistd::close(1)?;
    // The simulator's daemon sends nothing more, so this blocks until that daemon ends.
    Ok(connection.receive()?)
}

/// The control daemon's handle on a server. Dropping it kills the server.
pub struct Server {
    child: Child,
    pub uid: u32,
    pub device: String,
    pub limits: Limits,
}

impl Server {
    /// Returns `None` if the server exits at once. The real daemon reports no error for that
    /// either.
    pub fn start(uid: u32, limits: Limits, devices: Option<&str>) -> Option<Self> {
        let mut command = Command::new("nvidia-cuda-mps-server");
        command.envs(devices.map(|devices| ("CUDA_VISIBLE_DEVICES", devices)));
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .ok()?;
        let mut server = Self {
            child,
            uid,
            device: String::new(),
            limits,
        };
        let mut stdout = server.child.stdout.take()?;
        stdout.read_to_string(&mut server.device).ok()?;
        println!("Starting new server {} for user {uid}", server.pid());
        (!server.device.is_empty()).then_some(server)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn shared_file(&self) -> Option<PathBuf> {
        Some(shared_file(self.pid())).filter(|file| file.exists())
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub fn view(&self, root: &Root) -> ServerView {
        root.call(&Request::Server(self.pid()))
            .unwrap_or(ServerView {
                faulted: true,
                clients: Vec::new(),
            })
    }

    pub fn has_clients(&self, root: &Root) -> bool {
        !self.view(root).clients.is_empty()
    }

    /// Ends a client's context, and returns CUDA's status, which is 0 on success.
    pub fn terminate(&self, root: &Root, client: u32) -> Code {
        let request = Request::TerminateClient {
            server: self.pid(),
            client,
        };
        to_status(root.call(&request))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = fs::remove_file(shared_file(self.pid()));
    }
}
