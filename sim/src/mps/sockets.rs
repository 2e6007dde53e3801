//! Serves the sockets of the MPS control daemon. It admits new clients, and passes commands to the
//! daemon's handlers.
//!
//! Like the real daemon, it does nothing else while it waits for a caller's handshake, and it drops
//! a control tool while another is connected.

use std::{
    fs, io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::Path,
    sync::{Arc, Weak},
    thread,
};

use nix::{sys::socket::ControlMessage, unistd::geteuid};
use parking_lot::Mutex;

use super::{
    daemon::{Daemon, POLL_INTERVAL, SharedDaemon},
    packets::Socket,
    protocol::{
        Admission, CONTROL_TOOL, CREDENTIALS, CUDA_CLIENT, Command, GREETING, NEW_CUDA_CLIENT,
        SERVER_CONNECTION,
    },
    server::Server,
};
use crate::wire::{
    Code,
    cuda_error::{MPS_CONNECTION_FAILED, NOT_PERMITTED},
};

/// The latest control tool. The lock is held for each handshake, on whichever socket.
static TOOL: Mutex<Weak<Socket>> = Mutex::new(Weak::new());

#[derive(Clone, PartialEq, Eq)]
pub enum SocketKind {
    /// Only the daemon's own user and root can connect.
    Privileged,
    Unprivileged,
    /// Its clients get the limits of the MPS namespace with this name.
    Namespace(String),
}

/// Serves a socket in the background. A namespace's socket is served until the first connection
/// after the namespace has been deleted.
pub fn listen(shared: &SharedDaemon, path: &Path, kind: SocketKind) -> io::Result<()> {
    let _ = fs::remove_file(path);
    let listener = Socket::listen(path)?;
    let mode = match kind {
        SocketKind::Privileged => 0o755,
        SocketKind::Unprivileged | SocketKind::Namespace(_) => 0o666,
    };
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    let shared = shared.clone();
    thread::spawn(move || {
        while let Ok(caller) = listener.accept() {
            if let SocketKind::Namespace(name) = &kind
                && !shared.lock().namespaces.contains_key(name)
            {
                return;
            }
            // A caller may hang up at any step.
            let _ = shake_hands(&shared, &kind, caller);
        }
    });
    Ok(())
}

fn shake_hands(shared: &SharedDaemon, kind: &SocketKind, caller: Socket) -> io::Result<()> {
    let mut tool = TOOL.lock();
    caller.send(GREETING, &[])?;
    let credentials = caller.receive()?;
    let Some(uid) = credentials
        .sender_uid
        .filter(|_| credentials.bytes == CREDENTIALS)
    else {
        return Ok(());
    };
    let caller_kind = caller.receive()?.bytes.try_into().map(u32::from_ne_bytes);
    let (shared, kind) = (shared.clone(), kind.clone());
    match caller_kind {
        Ok(CUDA_CLIENT | NEW_CUDA_CLIENT) => {
            let (ours, theirs) = Socket::pair()?;
            let descriptors = [theirs.0.as_raw_fd()];
            caller.send(
                SERVER_CONNECTION,
                &[ControlMessage::ScmRights(&descriptors)],
            )?;
            thread::spawn(move || ours.send_json(&admit(&shared, &kind, uid)));
            // The client says when it has settled with the server.
            caller.receive()?;
        }
        Ok(CONTROL_TOOL) if tool.upgrade().is_none_or(|other| other.has_hung_up()) => {
            let caller = Arc::new(caller);
            *tool = Arc::downgrade(&caller);
            thread::spawn(move || serve_tool(&shared, &kind, &caller, uid));
        }
        _ => {}
    }
    Ok(())
}

fn serve_tool(shared: &SharedDaemon, kind: &SocketKind, tool: &Socket, uid: u32) -> io::Result<()> {
    let privileged = *kind == SocketKind::Privileged;
    let handlers = shared.lock().handlers;
    loop {
        let command = tool.receive_json()?;
        // A handshake that stalls holds up the commands too.
        drop(TOOL.lock());
        forget_dead_server(&mut shared.lock());
        let (output, exit_status) = match command {
            Command::Line(line) => ((handlers.v2)(shared, &line, uid, privileged), 0),
            Command::Arguments(arguments) => match (handlers.v3)(shared, &arguments, uid) {
                Ok(output) => (output, 0),
                Err(error) => (error + "\n", 1),
            },
        };
        tool.send_json(&(output, exit_status))?;
    }
}

/// The daemon can then start another.
fn forget_dead_server(daemon: &mut Daemon) {
    daemon.server.take_if(Server::has_exited);
}

/// Admits a client. If the server belongs to another user, this waits until that user's clients
/// have left.
fn admit(shared: &SharedDaemon, kind: &SocketKind, uid: u32) -> Result<Admission, Code> {
    loop {
        let admission = try_admit(&mut shared.lock(), kind, uid)?;
        match admission {
            Some(admission) => return Ok(admission),
            None => thread::sleep(POLL_INTERVAL),
        }
    }
}

/// Returns `None` if the client has to wait.
fn try_admit(daemon: &mut Daemon, kind: &SocketKind, uid: u32) -> Result<Option<Admission>, Code> {
    forget_dead_server(daemon);
    let options = daemon.options;
    if options.v3 && !options.multi_user && uid != geteuid().as_raw() {
        return Err(NOT_PERMITTED);
    }
    let owner = if options.multi_user { 0 } else { uid };
    if let Some(server) = &daemon.server
        && server.uid != owner
        && !server.has_clients(&daemon.root)
    {
        daemon.server = None;
    }
    // Protocol 2 starts a server on demand. In protocol 3 a command has to create it.
    if daemon.server.is_none() && !options.v3 {
        daemon.server = Server::start(owner, daemon.defaults, None);
    }
    let server = daemon.server.as_ref().ok_or(MPS_CONNECTION_FAILED)?;
    if server.uid != owner {
        return Ok(None);
    }
    let limits = match kind {
        SocketKind::Namespace(name) => *daemon.namespaces.get(name).ok_or(MPS_CONNECTION_FAILED)?,
        SocketKind::Privileged | SocketKind::Unprivileged => server.limits,
    };
    Ok(Some(Admission {
        server: server.pid(),
        device: server.device.clone(),
        shared_file: server.shared_file(),
        limits,
    }))
}
