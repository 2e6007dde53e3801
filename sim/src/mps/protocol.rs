//! The messages that `libcuda.so.1` and the command line send to the MPS control daemon, and the
//! directory in which they find its sockets.

use std::{env, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::limits::Limits;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// A CUDA process asks to become a client. Answered with [`Admission`].
    Client,
    /// A command of protocol 2. Answered with the output and the exit status.
    Line(String),
    /// A command of protocol 3. Answered with the output and the exit status.
    Arguments(Vec<String>),
}

/// Tells a new client which server it has joined, and under which limits.
#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub server: u32,
    pub device: String,
    /// The server's file that the client has to find in its own `/dev/shm`.
    pub shared_file: Option<String>,
    pub limits: Limits,
}

pub fn pipe_directory() -> PathBuf {
    env::var_os("CUDA_MPS_PIPE_DIRECTORY")
        .unwrap_or("/tmp/nvidia-mps".into())
        .into()
}
