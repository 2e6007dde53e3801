//! Finds the daemon's socket in a driver root, and sends messages over it.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{code::Code, messages::Request, nvml_error::DRIVER_NOT_LOADED};
use crate::process::own_file;

/// Where the daemon listens, relative to the driver root.
pub const SOCKET: &str = "run/nvidia-persistenced/socket";

/// A socket that carries one JSON message on each line.
pub struct Connection {
    reader: BufReader<UnixStream>,
}

impl Connection {
    pub fn to(socket: &Path) -> io::Result<Self> {
        UnixStream::connect(socket).map(Self::from)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.reader.get_mut().write_all(&line)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.reader.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Sends `request` and returns the reply. If the other end does not answer, the error is
    /// `no_answer`.
    pub fn call<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        no_answer: Code,
    ) -> Result<T, Code> {
        self.send(request).map_err(|_| no_answer)?;
        self.receive().unwrap_or(Err(no_answer))
    }
}

impl From<UnixStream> for Connection {
    fn from(stream: UnixStream) -> Self {
        Self {
            reader: BufReader::new(stream),
        }
    }
}

/// A simulated driver root, or a container that was given its socket.
#[derive(Clone, Debug)]
pub struct Root(pub PathBuf);

impl Root {
    /// The root that this library or tool is installed in.
    pub fn own() -> Option<Self> {
        let file = own_file()?;
        let dir = file.ancestors().find(|dir| dir.join(SOCKET).exists())?;
        Some(Self(dir.into()))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub fn connect(&self) -> io::Result<Connection> {
        Connection::to(&self.path().join(SOCKET))
    }

    /// Makes one request on a connection of its own.
    pub fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Code> {
        let mut connection = self.connect().map_err(|_| DRIVER_NOT_LOADED)?;
        connection.call(request, DRIVER_NOT_LOADED)
    }
}
