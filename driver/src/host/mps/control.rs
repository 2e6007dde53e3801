//! Sends commands to one MPS control daemon. They go through NVIDIA's `nvidia-cuda-mps-control`
//! tool, because the protocol on the daemon's socket is not published.
//!
//! The daemon serves one tool at a time and drops any other, which then prints nothing and often
//! exits with 0. So our own tools take turns, and an empty reply proves nothing by itself.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tranche_api::{config::Priority, text::clip, units::Bytes};

use super::reply::{self, ServerState};
use crate::{config::Config, host::child};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How often a command is sent that the daemon seems to have dropped for somebody else's tool.
const ATTEMPTS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const MAX_REPLY_BYTES: u64 = 1 << 20;
/// The name of the one server that a protocol 3 daemon runs.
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

impl Error {
    fn may_have_been_dropped(&self) -> bool {
        matches!(self, Self::Reply { reply, .. } if reply.is_empty())
    }
}

fn retry_if_dropped<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.may_have_been_dropped() => thread::sleep(RETRY_PAUSE),
            result => return result,
        }
    }
    attempt()
}

/// The version of the control daemon's commands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// Every driver has this one. A client's limits come from its environment.
    #[default]
    V2,
    /// Driver 615 adds this one. The server keeps a client's limits in a namespace.
    V3,
}

impl Protocol {
    pub fn of(config: &Config) -> Self {
        match config.mps_protocol.get() {
            3 => Self::V3,
            _ => Self::V2,
        }
    }
}

/// An MPS namespace, which holds the limits of one share in a protocol 3 server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Namespace {
    pub name: String,
    pub memory: Bytes,
    pub sm_percent: u64,
    pub priority: Priority,
}

impl Namespace {
    /// Tells whether the daemon's list of namespaces shows this one with its limits.
    fn is_listed_in(&self, list: &str) -> bool {
        let row = reply::row(list, &self.name).unwrap_or_default();
        let [_, _, _, memory, sm_percent, ..] = row[..] else {
            return false;
        };
        reply::memory(memory).is_some_and(|read| reply::confirms(read, self.memory))
            && reply::percent(sm_percent) == Some(self.sm_percent as f64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerInfo {
    pub pid: u32,
    pub state: ServerState,
}

#[derive(Clone, Debug)]
pub struct Control {
    pub tool: PathBuf,
    /// The directory of the daemon's sockets, which NVIDIA calls the pipe directory.
    pub pipe: PathBuf,
    pub protocol: Protocol,
    /// The daemon's own directory. Whoever runs the tool locks it, in whatever process.
    dir: PathBuf,
}

impl Control {
    pub fn new(tool: PathBuf, dir: &Path, protocol: Protocol) -> Self {
        Self {
            tool,
            pipe: dir.join("pipe"),
            protocol,
            dir: dir.into(),
        }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.tool);
        command
            .env_clear()
            .env("CUDA_MPS_PIPE_DIRECTORY", &self.pipe);
        command
    }

    /// Sends one command and parses the reply. A reply that `parse` rejects is an error.
    pub fn ask<T>(&self, line: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Error> {
        retry_if_dropped(|| self.ask_once(line, &parse))
    }

    fn ask_once<T>(&self, line: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Error> {
        let turn = File::open(&self.dir)?;
        turn.lock()?;
        let mut input = child::scratch_file()?;
        let mut output = child::scratch_file()?;
        let mut command = self.command();
        match self.protocol {
            Protocol::V2 => {
                writeln!(input, "{line}")?;
                input.rewind()?;
            }
            Protocol::V3 => {
                command.args(line.split(' '));
            }
        }
        command
            .stdin(input)
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        let mut tool = command.spawn()?;
        let Some(status) = child::wait(&mut tool, TIMEOUT)? else {
            tool.kill()?;
            tool.wait()?;
            return Err(Error::Timeout(line.into()));
        };

        let mut bytes = Vec::new();
        output.rewind()?;
        output.take(MAX_REPLY_BYTES).read_to_end(&mut bytes)?;
        let reply = String::from_utf8_lossy(&bytes);
        let parsed = if status.success() {
            parse(&reply)
        } else {
            None
        };
        parsed.ok_or_else(|| Error::Reply {
            command: line.into(),
            reply: clip(reply.trim(), 300),
        })
    }

    /// Sends a protocol 3 command. NVIDIA does not document their output on success, so callers
    /// read back whatever matters.
    fn execute(&self, line: &str) -> Result<(), Error> {
        self.ask(line, |reply| (!reply.starts_with("Failed")).then_some(()))
    }

    pub fn ping(&self) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => {
                self.ask("get_default_active_thread_percentage", reply::percent)?;
                Ok(())
            }
            Protocol::V3 => self.execute("server list --format=csv,noheader"),
        }
    }

    /// Sets the most memory that any client of the next server gets, whatever its own environment
    /// says.
    pub fn set_ceiling(&self, memory: Bytes) -> Result<(), Error> {
        let set = format!(
            "set_default_device_pinned_mem_limit 0 {}M",
            memory.floor_mib()
        );
        retry_if_dropped(|| {
            self.ask_once(&set, reply::nothing)?;
            self.ask_once("get_default_device_pinned_mem_limit 0", |text| {
                reply::confirms(reply::memory(text)?, memory).then_some(())
            })
        })
    }

    /// Asks for a server. This succeeds even if the server dies at once.
    pub fn start_server(&self, uuid: &str) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => self.ask("start_server -uid 0", reply::nothing),
            Protocol::V3 => self.execute(&format!(
                "server create {SERVER} --uid=0 --allowed-devices={uuid}"
            )),
        }
    }

    /// Returns `None` if the daemon lists no server, which is also how a dropped command looks.
    pub fn server_info(&self) -> Result<Option<ServerInfo>, Error> {
        match self.protocol {
            Protocol::V2 => self.server_info_v2(),
            Protocol::V3 => self.server_info_v3(),
        }
    }

    fn server_info_v2(&self) -> Result<Option<ServerInfo>, Error> {
        let Some(&pid) = self.ask("get_server_list", reply::pids)?.first() else {
            return Ok(None);
        };
        Ok(self
            .server_state(pid)?
            .map(|state| ServerInfo { pid, state }))
    }

    /// Returns `None` if the daemon does not know the server.
    pub fn server_state(&self, pid: u32) -> Result<Option<ServerState>, Error> {
        if self.protocol == Protocol::V3 {
            let server = self.server_info_v3()?.filter(|server| server.pid == pid);
            return Ok(server.map(|server| server.state));
        }
        self.ask(&format!("get_server_status {pid}"), |text| {
            if text.trim() == format!("Server {pid} not found") {
                return Some(None);
            }
            reply::server_state(text).map(Some)
        })
    }

    fn server_info_v3(&self) -> Result<Option<ServerInfo>, Error> {
        self.ask("server list --format=csv,noheader", |text| {
            let Some(row) = reply::row(text, SERVER) else {
                return Some(None);
            };
            let [_, _, pid, state, ..] = row[..] else {
                return None;
            };
            Some(Some(ServerInfo {
                pid: pid.parse().ok()?,
                state: reply::server_state(state)?,
            }))
        })
    }

    /// Stops a client's GPU work. After that, a signal to it cannot harm the other clients.
    pub fn terminate_client(&self, server: u32, client: u32) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => {
                let is_success = |text: &str| (text.trim() == "0").then_some(());
                self.ask(&format!("terminate_client {server} {client}"), is_success)
            }
            Protocol::V3 => self.execute(&format!("client terminate {client}")),
        }
    }

    pub fn create_namespace(&self, namespace: &Namespace) -> Result<(), Error> {
        let name = &namespace.name;
        let result = self
            .execute(&format!("namespace create {name} --server={SERVER}"))
            .and_then(|()| self.set_limits(namespace));
        // A new namespace has no limits, so it must not stay unless they were read back.
        if result.is_err() {
            let _ = self.delete_namespace(name);
        }
        result
    }

    fn set_limits(&self, namespace: &Namespace) -> Result<(), Error> {
        self.execute(&format!(
            "namespace set {} --server={SERVER} --pinned-memory-limit={}M \
             --active-thread-percentage={} --client-priority={}",
            namespace.name,
            namespace.memory.floor_mib(),
            namespace.sm_percent,
            u8::from(namespace.priority == Priority::Low)
        ))?;
        self.ask("namespace list --format=csv,noheader", |list| {
            namespace.is_listed_in(list).then_some(())
        })
    }

    pub fn delete_namespace(&self, name: &str) -> Result<(), Error> {
        self.execute(&format!(
            "namespace delete {name} --server={SERVER} --force"
        ))
    }

    /// Tells whether a command takes effect that root sends through another pipe directory. The
    /// command is harmless, and is undone.
    pub fn obeys_through(&self, pipe: &Path) -> Result<bool, Error> {
        let other = Self {
            pipe: pipe.into(),
            ..self.clone()
        };
        if self.protocol == Protocol::V3 {
            let name = "intruder";
            let _ = other.ask_once(
                &format!("namespace create {name} --server={SERVER}"),
                reply::nothing,
            );
            let is_listed = |list: &str| Some(reply::row(list, name).is_some());
            let has_obeyed = self.ask("namespace list --format=csv,noheader", is_listed)?;
            if has_obeyed {
                self.delete_namespace(name)?;
            }
            return Ok(has_obeyed);
        }
        let read = || self.ask("get_default_active_thread_percentage", reply::percent);
        let set = |percent: f64| format!("set_default_active_thread_percentage {percent}");
        let before = read()?;
        let is_answered = other.ask_once(&set(before / 2.0), reply::percent).is_ok();
        let has_changed = read()? != before;
        if has_changed {
            self.ask(&set(before), reply::percent)?;
        }
        Ok(is_answered || has_changed)
    }

    pub fn quit(&self) -> Result<(), Error> {
        match self.protocol {
            Protocol::V2 => self.ask("quit -t 1", reply::nothing),
            Protocol::V3 => self.execute("-q"),
        }
    }
}
