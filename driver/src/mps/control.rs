//! A client of one MPS control daemon, through NVIDIA's tool: the socket protocol is not published.

use std::{
    io::{self, Read, Seek, Write},
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tranche_api::{config::Priority, units::Bytes};

use super::reply::{self, ServerState};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The one server of a protocol 3 daemon.
pub const SERVER: &str = "tranche";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run the MPS control tool: {0}")]
    Run(#[from] io::Error),
    #[error("MPS did not answer {0:?} within {TIMEOUT:?}")]
    Timeout(String),
    #[error("MPS answered {command:?} with {reply:?}")]
    Reply { command: String, reply: String },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    #[default]
    V2,
    V3,
}

/// The limits of one share, which a protocol 3 server holds itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Namespace {
    pub name: String,
    pub memory: Bytes,
    pub sm_percent: u64,
    pub priority: Priority,
}

#[derive(Clone, Debug)]
pub struct Control {
    pub tool: PathBuf,
    pub pipe: PathBuf,
    pub protocol: Protocol,
}

/// The child's status, or `None` if it still runs after `timeout`.
pub fn wait(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    loop {
        match child.try_wait()? {
            None if started.elapsed() < timeout => thread::sleep(
                (started.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            ),
            status => return Ok(status),
        }
    }
}

/// A file in memory. Unlike a pipe it never blocks, and unlike a temporary file it needs no
/// writable directory.
pub fn scratch_file() -> io::Result<std::fs::File> {
    Ok(nix::sys::memfd::memfd_create("mps", nix::sys::memfd::MFdFlags::MFD_CLOEXEC)?.into())
}

impl Control {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.tool);
        command
            .env_clear()
            .env("CUDA_MPS_PIPE_DIRECTORY", &self.pipe);
        command
    }

    /// Sends one command and parses what comes back.
    pub fn ask<T>(&self, line: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Error> {
        let (mut input, mut output, mut command) =
            (scratch_file()?, scratch_file()?, self.command());
        match self.protocol {
            Protocol::V2 => writeln!(input, "{line}").and_then(|()| input.rewind())?,
            Protocol::V3 => drop(command.args(line.split(' '))),
        }
        let mut child = command
            .stdin(input)
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        let Some(status) = wait(&mut child, TIMEOUT)? else {
            child.kill().and_then(|()| child.wait())?;
            return Err(Error::Timeout(line.into()));
        };
        let mut bytes = Vec::new();
        output
            .rewind()
            .and_then(|()| output.take(1 << 20).read_to_end(&mut bytes))?;
        let reply = String::from_utf8_lossy(&bytes);
        let parsed = status.success().then(|| parse(&reply)).flatten();
        parsed.ok_or_else(|| Error::Reply {
            command: line.into(),
            reply: tranche_api::text::clip(reply.trim(), 300),
        })
    }

    /// For protocol 3 commands, whose output on success is not documented. What they do is read
    /// back.
    fn order(&self, line: &str) -> Result<(), Error> {
        self.ask(line, |reply| (!reply.starts_with("Failed")).then_some(()))
    }

    pub fn ping(&self) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => self
                .ask("get_default_active_thread_percentage", reply::percent)
                .map(drop),
            Protocol::V3 => self.order("server list --format=csv,noheader"),
        }
    }

    /// The most memory that any client of the next server gets, whatever its own variable says.
    pub fn set_ceiling(&self, memory: Bytes) -> Result<(), Error> {
        self.ask(
            &format!(
                "set_default_device_pinned_mem_limit 0 {}M",
                memory.floor_mib()
            ),
            reply::nothing,
        )?;
        let confirmed =
            |text: &str| reply::memory(text).filter(|read| reply::confirms(*read, memory));
        self.ask("get_default_device_pinned_mem_limit 0", confirmed)
            .map(drop)
    }

    /// Succeeds even if the server dies at once.
    pub fn start_server(&self, uuid: &str) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => self.ask("start_server -uid 0", reply::nothing),
            Protocol::V3 => self.order(&format!(
                "server create {SERVER} --uid=0 --allowed-devices={uuid}"
            )),
        }
    }

    pub fn server(&self) -> Result<Option<(u32, ServerState)>, Error> {
        match self.protocol {
            Protocol::V2 => {
                let Some(&pid) = self.ask("get_server_list", reply::pids)?.first() else {
                    return Ok(None);
                };
                self.ask(&format!("get_server_status {pid}"), |text| {
                    match text.trim() {
                        gone if gone == format!("Server {pid} not found") => Some(None),
                        state => reply::server_state(state).map(|state| Some((pid, state))),
                    }
                })
            }
            Protocol::V3 => self.ask(
                "server list --format=csv,noheader",
                |text| match reply::row(text, SERVER).as_deref() {
                    Some([_, _, pid, state, ..]) => {
                        Some(Some((pid.parse().ok()?, reply::server_state(state)?)))
                    }
                    other => other.is_none().then_some(None),
                },
            ),
        }
    }

    /// Stops a client's GPU work, after which a signal to it cannot harm the other clients.
    pub fn terminate_client(&self, server: u32, client: u32) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => self.ask(&format!("terminate_client {server} {client}"), |text| {
                (text.trim() == "0").then_some(())
            }),
            Protocol::V3 => self.order(&format!("client terminate {client}")),
        }
    }

    /// A new namespace has no limits, so one whose limits cannot be read back is deleted.
    pub fn create_namespace(&self, namespace: &Namespace) -> Result<(), Error> {
        let Namespace {
            name,
            memory,
            sm_percent,
            priority,
        } = namespace;
        let confirmed = |text: &str| match reply::row(text, name)?[..] {
            [_, _, _, read_memory, read_percent, ..] => {
                (reply::confirms(reply::memory(read_memory)?, *memory)
                    && reply::percent(read_percent)? == *sm_percent as f64)
                    .then_some(())
            }
            _ => None,
        };
        let limits = format!(
            "--pinned-memory-limit={}M --active-thread-percentage={sm_percent} \
             --client-priority={}",
            memory.floor_mib(),
            u8::from(*priority == Priority::Low)
        );
        self.order(&format!("namespace create {name} --server={SERVER}"))
            .and_then(|()| self.order(&format!("namespace set {name} --server={SERVER} {limits}")))
            .and_then(|()| self.ask("namespace list --format=csv,noheader", confirmed))
            .inspect_err(|_| drop(self.delete_namespace(name)))
    }

    pub fn delete_namespace(&self, name: &str) -> Result<(), Error> {
        self.order(&format!(
            "namespace delete {name} --server={SERVER} --force"
        ))
    }

    pub fn quit(&self) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => self.ask("quit -t 1", reply::nothing),
            Protocol::V3 => self.order("-q"),
        }
    }
}
