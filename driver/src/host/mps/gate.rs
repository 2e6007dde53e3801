//! Stands in front of an MPS control daemon, and lets only CUDA clients through.
//!
//! The daemon takes commands on the socket that its clients use, and does nothing else while it
//! waits for a caller. So a tenant gets a socket of ours. The handshake on it is not published:
//!
//! 1. The daemon sends a greeting.
//! 2. The caller sends its credentials, and then its kind.
//! 3. The daemon gives a CUDA client a connection to the server.
//! 4. The client sends four bytes once it has settled with the server, and hangs up.
//!
//! The gate plays the daemon until step 2 is over, and only then connects to the real one.

use std::{
    collections::HashSet,
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use parking_lot::Mutex;
use rustix::{
    net::UCred,
    process::{Gid, Uid},
};

use super::{
    listeners::{self, Service},
    packets::Socket,
};
use crate::host::{child::NOBODY, files, process::ProcessId};

/// The name of the socket that CUDA looks for in the pipe directory.
pub const SOCKET: &str = "control";

const GREETING: &[u8] = b"OUTBHELL\0";
const CREDENTIALS: &[u8] = b"OUTBCRED\0";
const CUDA_CLIENT: [u8; 4] = 2_u32.to_ne_bytes();
const SETTLED_BYTES: usize = 4;

/// How long a tenant gets for each step. It holds up only the other processes of its own share.
const TENANT_TIMEOUT: Duration = Duration::from_secs(10);
const DAEMON_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the daemon is kept waiting for step 4. It takes a hang-up in its place.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(250);

/// Serves one share, one caller at a time, until it is dropped.
pub struct Gate {
    shared: Arc<Shared>,
}

struct Shared {
    listener: Socket,
    daemon_socket: PathBuf,
    clients: Mutex<HashSet<ProcessId>>,
}

impl Gate {
    /// Makes `dir` a pipe directory that leads to `daemon_pipe`. A directory that exists is kept,
    /// because containers may have it mounted.
    pub fn open(dir: &Path, daemon_pipe: &Path) -> Result<Self> {
        fs::create_dir_all(dir)?;
        fs::set_permissions(dir, Permissions::from_mode(0o755))?;
        let path = dir.join(SOCKET);
        files::remove(&path)?;
        let listener =
            Socket::listen(&path).with_context(|| format!("listening on {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        let shared = Arc::new(Shared {
            listener,
            daemon_socket: daemon_pipe.join(SOCKET),
            clients: Mutex::default(),
        });
        listeners::serve(&shared)?;
        Ok(Self { shared })
    }

    /// Whether a process that has passed it still runs.
    pub fn has_clients(&self) -> bool {
        let clients = self.shared.clients.lock();
        clients.iter().any(|client| client.exists())
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = self.shared.listener.shut_down();
    }
}

impl Service for Shared {
    fn listener(&self) -> &Socket {
        &self.listener
    }

    fn serve(&self, tenant: &Socket) {
        // A tenant can cause these at will, so they must not fill the log.
        if let Err(error) = self.shake_hands(tenant) {
            tracing::debug!("a caller did not get to MPS: {error:#}");
        }
    }
}

impl Shared {
    fn shake_hands(&self, tenant: &Socket) -> Result<()> {
        tenant.send(GREETING)?;
        let credentials = match tenant.receive(TENANT_TIMEOUT) {
            // CUDA's first connection only looks for the greeting.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            packet => packet?.bytes,
        };
        let kind = tenant.receive(TENANT_TIMEOUT)?.bytes;
        ensure!(
            credentials == CREDENTIALS && kind == CUDA_CLIENT,
            "it is no CUDA client"
        );

        // The daemon refuses every command of this user, should one ever get that far.
        let sender = UCred {
            uid: Uid::from_raw(NOBODY),
            gid: Gid::from_raw(NOBODY),
            ..tenant.peer()?
        };
        self.remember(sender.pid.as_raw_pid() as u32);
        let daemon = Socket::connect(&self.daemon_socket, DAEMON_TIMEOUT)?;
        let greeting = daemon.receive(DAEMON_TIMEOUT)?.bytes;
        ensure!(greeting == GREETING, "the daemon's greeting is unknown");
        daemon.send_as(CREDENTIALS, sender)?;
        daemon.send_as(&CUDA_CLIENT, sender)?;
        let answer = daemon.receive(DAEMON_TIMEOUT)?;
        let Some(server) = answer.socket else {
            return Ok(tenant.send(&answer.bytes)?);
        };
        tenant.send_socket(&answer.bytes, &server)?;

        let mut settled = tenant.receive(SETTLE_TIMEOUT);
        match &settled {
            Ok(packet) if packet.bytes.len() == SETTLED_BYTES => {
                daemon.send_as(&packet.bytes, sender)?
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                drop(daemon);
                settled = tenant.receive(TENANT_TIMEOUT);
            }
            _ => {}
        }
        // The server may be waiting for this client, and the daemon then waits for the server.
        if !settled.is_ok_and(|packet| packet.bytes.len() == SETTLED_BYTES) {
            server.shut_down()?;
        }
        Ok(())
    }

    fn remember(&self, pid: u32) {
        let mut clients = self.clients.lock();
        clients.retain(|client| client.exists());
        clients.extend(ProcessId::of(pid));
    }
}
