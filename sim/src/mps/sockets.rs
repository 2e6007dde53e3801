//! Serves the sockets of the MPS control daemon. It admits new clients, and passes commands to the
//! daemon's handlers.

use std::{
    fs, io,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::Path,
    thread,
};

use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::geteuid,
};

use super::{
    daemon::{Daemon, POLL_INTERVAL, SharedDaemon},
    protocol::{Admission, Message},
    server::{Server, shared_file},
};
use crate::wire::{
    Code, Connection,
    cuda_error::{MPS_CONNECTION_FAILED, NOT_PERMITTED},
};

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
    let listener = UnixListener::bind(path)?;
    let mode = match kind {
        SocketKind::Privileged => 0o755,
        SocketKind::Unprivileged | SocketKind::Namespace(_) => 0o666,
    };
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    let shared = shared.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            if let SocketKind::Namespace(name) = &kind
                && !shared.lock().namespaces.contains_key(name)
            {
                return;
            }
            let shared = shared.clone();
            let kind = kind.clone();
            thread::spawn(move || serve_connection(&shared, &kind, stream));
        }
    });
    Ok(())
}

fn serve_connection(
    shared: &SharedDaemon,
    kind: &SocketKind,
    stream: UnixStream,
) -> io::Result<()> {
    let uid = getsockopt(&stream, PeerCredentials)?.uid();
    let privileged = *kind == SocketKind::Privileged;
    let handlers = shared.lock().handlers;
    let mut connection = Connection::from(stream);
    loop {
        let message = connection.receive()?;
        // The daemon forgets a server that has died, so that it can start another.
        shared.lock().server.take_if(Server::has_exited);
        match message {
            Message::Client => connection.send(&admit(shared, kind, uid))?,
            Message::Line(line) => {
                let output = (handlers.v2)(shared, &line, uid, privileged);
                send_output(&mut connection, output, 0)?;
            }
            Message::Arguments(arguments) => match (handlers.v3)(shared, &arguments, uid) {
                Ok(output) => send_output(&mut connection, output, 0)?,
                Err(error) => send_output(&mut connection, error + "\n", 1)?,
            },
        }
    }
}

fn send_output(connection: &mut Connection, output: String, exit_status: u8) -> io::Result<()> {
    let reply: Result<_, Code> = Ok((output, exit_status));
    connection.send(&reply)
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
        shared_file: (!options.v3).then(|| shared_file(server.pid())),
        limits,
    }))
}
