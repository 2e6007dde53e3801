//! The MPS server: holds a context on its GPU and a file in `/dev/shm`.

use std::{
    fs,
    io::{self, Read},
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, anyhow};

use super::Limits;
use crate::{
    visible::cuda_devices,
    wire::{Node, Request, Role, Root, ServerView},
};

pub fn shared_file(pid: u32) -> String {
    format!("cuda.shm.0.{pid:x}.1")
}

/// Runs until it is killed. Like the real one, it outlives its control daemon.
pub fn run() -> Result<()> {
    let root = Root::own().context("no driver")?;
    let node: Node = root
        .call(&Request::Node)
        .map_err(|code| anyhow!("driver error {code}"))?;
    let device = cuda_devices(&root, &node.gpus)
        .into_iter()
        .next()
        .context("no CUDA-capable device is detected")?
        .uuid;
    fs::write(
        Path::new("/dev/shm").join(shared_file(std::process::id())),
        [0; 4096],
    )?;
    let mut connection = root.connect()?;
    let open = Request::Open {
        device: device.clone(),
        role: Role::Server,
    };
    connection
        .call::<u32>(&open, 0)
        .map_err(|code| anyhow!("CUDA error {code}"))?;
    print!("{device}");
    io::Write::flush(&mut io::stdout())?;
    nix::unistd::close(1)?;
    Ok(connection.receive()?)
}

/// The control daemon's handle on a server.
pub struct Server {
    child: Child,
    pub uid: u32,
    pub device: String,
    pub limits: Limits,
}

impl Server {
    /// `None` if it exits at once, of which the real daemon says nothing either.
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
        server
            .child
            .stdout
            .take()?
            .read_to_string(&mut server.device)
            .ok()?;
        println!("Starting new server {} for user {uid}", server.pid());
        (!server.device.is_empty()).then_some(server)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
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

    pub fn terminate(&self, root: &Root, client: u32) -> u32 {
        root.call::<()>(&Request::TerminateClient {
            server: self.pid(),
            client,
        })
        .err()
        .unwrap_or(0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = fs::remove_file(Path::new("/dev/shm").join(shared_file(self.pid())));
    }
}
