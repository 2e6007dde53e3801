//! What `libcuda.so.1` and the command line exchange with the MPS control daemon, and the directory
//! in which they find its sockets.
//!
//! The handshake is that of NVIDIA's daemon, packet for packet. What follows it is our own JSON.

use std::{env, io, path::PathBuf};

use nix::sys::socket::{ControlMessage, UnixCredentials};
use serde::{Deserialize, Serialize};

use super::{limits::Limits, packets::Socket};

pub const GREETING: &[u8] = b"OUTBHELL\0";
pub const CREDENTIALS: &[u8] = b"OUTBCRED\0";
/// This packet carries a client's connection to the server.
pub const SERVER_CONNECTION: &[u8] = b"OUTBCUFD\0";

// The kinds of caller.
pub const CUDA_CLIENT: u32 = 2;
pub const CONTROL_TOOL: u32 = 4;
/// What a CUDA client says that it is under the fault `new-mps-handshake`.
pub const NEW_CUDA_CLIENT: u32 = 9;

/// The caller's part of the handshake.
pub fn introduce(socket: &Socket, kind: u32) -> io::Result<()> {
    socket.receive()?;
    let own = UnixCredentials::new();
    socket.send(CREDENTIALS, &[ControlMessage::ScmCredentials(&own)])?;
    socket.send(&kind.to_ne_bytes(), &[])
}

/// Each is answered with the output and the exit status.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// A command of protocol 2.
    Line(String),
    /// A command of protocol 3.
    Arguments(Vec<String>),
}

/// Tells a new client which server it has joined, and under which limits.
#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub server: u32,
    pub device: String,
    /// The server's file that the client has to find in its own `/dev/shm`.
    pub shared_file: Option<PathBuf>,
    pub limits: Limits,
}

pub fn pipe_directory() -> PathBuf {
    env::var_os("CUDA_MPS_PIPE_DIRECTORY")
        .unwrap_or("/tmp/nvidia-mps".into())
        .into()
}
