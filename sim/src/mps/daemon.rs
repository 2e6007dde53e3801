//! The state of the MPS control daemon, and the ways in which it stops its server and itself.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    process,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{limits::Limits, server::Server};
use crate::wire::Root;

pub const PID_FILE: &str = "nvidia-cuda-mps-control.pid";
/// How often the daemon checks whether a server's clients have left.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Whether one server, which root owns, takes the clients of every user.
    pub multi_user: bool,
    /// Whether the daemon speaks protocol 3.
    pub v3: bool,
}

/// The functions that run the commands of each protocol. The sockets call them through this
/// structure, because a command of protocol 3 can itself open a socket.
#[derive(Clone, Copy)]
pub struct CommandHandlers {
    pub v2: fn(&SharedDaemon, line: &str, uid: u32, privileged: bool) -> String,
    pub v3: fn(&SharedDaemon, arguments: &[String], uid: u32) -> Result<String, String>,
}

pub struct Daemon {
    pub root: Root,
    pub pipe_directory: PathBuf,
    pub options: Options,
    pub handlers: CommandHandlers,
    /// The limits that the next server starts with.
    pub defaults: Limits,
    pub server: Option<Server>,
    /// Only protocol 3 has names for servers, and namespaces.
    pub server_name: String,
    pub namespaces: BTreeMap<String, Limits>,
}

pub type SharedDaemon = Arc<Mutex<Daemon>>;

impl Daemon {
    fn has_clients(&self) -> bool {
        self.server
            .as_ref()
            .is_some_and(|server| server.has_clients(&self.root))
    }
}

/// Stops the server once its clients have left or `timeout` has passed.
pub fn stop_server(shared: &SharedDaemon, timeout: Option<Duration>) {
    let started = Instant::now();
    let has_timed_out = || timeout.is_some_and(|timeout| started.elapsed() >= timeout);
    while !has_timed_out() && shared.lock().has_clients() {
        thread::sleep(POLL_INTERVAL);
    }
    shared.lock().server = None;
}

/// Stops the server as [`stop_server`] does, and ends the daemon's process.
pub fn quit(shared: &SharedDaemon, timeout: Option<Duration>) -> ! {
    stop_server(shared, timeout);
    let _ = fs::remove_file(shared.lock().pipe_directory.join(PID_FILE));
    process::exit(0)
}
