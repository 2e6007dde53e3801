//! What the driver and the keeper exchange. A keeper outlives upgrades of the driver, so fields may
//! be added here, but never changed or removed.
//!
//! The driver writes what it needs into files, one for each claim and GPU, and then asks the keeper
//! over a socket to act on them. A keeper that was away catches up by reading the files.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tranche_api::units::Bytes;

use super::client::ClientDirs;
use crate::host::{
    files,
    mps::{Namespace, Protocol, SERVER},
    paths::{ClaimUid, Paths},
    root::DriverRoot,
};

/// The content of a holder file, which says that a claim needs an MPS server on a GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MpsRequest {
    pub uuid: String,
    pub root: DriverRoot,
    /// The most memory that any client of the server may have.
    pub ceiling: Bytes,
    pub protocol: Protocol,
    /// One for each share. The name is also that of its gate, and the limits are for protocol 3.
    pub namespaces: Vec<Namespace>,
    /// How the claim's containers reach the server. It is `None` until the trial has decided that,
    /// and for a claim of a release before 0.3.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub isolation: Option<Isolation>,
    /// Whether the containers are told how many connections to the server to open.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sets_connections: bool,
}

/// What keeps a tenant apart from the MPS server and from its other clients.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Isolation {
    /// It has a gate, and not the daemon's own pipe directory.
    pub has_gate: bool,
    /// It keeps its own `/dev/shm`, and does not get the server's.
    pub has_own_shm: bool,
}

impl Isolation {
    pub const FULL: Self = Self {
        has_gate: true,
        has_own_shm: true,
    };
    pub const NONE: Self = Self {
        has_gate: false,
        has_own_shm: false,
    };
}

impl MpsRequest {
    pub fn path(paths: &Paths, device: &str, claim: &ClaimUid) -> PathBuf {
        paths.holders_dir().join(format!("{device}_{claim}"))
    }

    pub fn read(paths: &Paths, device: &str, claim: &ClaimUid) -> Option<Self> {
        read_json(&Self::path(paths, device, claim))
    }

    pub fn write(&self, paths: &Paths, device: &str, claim: &ClaimUid) -> io::Result<()> {
        files::write(
            &Self::path(paths, device, claim),
            &serde_json::to_vec(self)?,
        )
    }

    /// Lists the device and the claim of each holder file.
    pub fn list(paths: &Paths) -> io::Result<Vec<(String, ClaimUid)>> {
        list_devices_and_claims(&paths.holders_dir())
    }
}

/// Says that a claim uses a GPU without MPS, and so needs it in the default compute mode.
#[derive(Serialize, Deserialize)]
pub(crate) struct TimesliceRequest {
    pub uuid: String,
    pub nvml: PathBuf,
    /// Why it does, if the claim has not asked for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl TimesliceRequest {
    pub fn path(paths: &Paths, device: &str, claim: &ClaimUid) -> PathBuf {
        paths.timesliced_dir().join(format!("{device}_{claim}"))
    }

    pub fn read(paths: &Paths, device: &str, claim: &ClaimUid) -> Option<Self> {
        read_json(&Self::path(paths, device, claim))
    }

    pub fn write(&self, paths: &Paths, device: &str, claim: &ClaimUid) -> io::Result<()> {
        files::write(
            &Self::path(paths, device, claim),
            &serde_json::to_vec(self)?,
        )
    }

    pub fn list(paths: &Paths) -> io::Result<Vec<(String, ClaimUid)>> {
        list_devices_and_claims(&paths.timesliced_dir())
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn list_devices_and_claims(dir: &Path) -> io::Result<Vec<(String, ClaimUid)>> {
    let parse = |name: &String| {
        let (device, claim) = name.split_once('_')?;
        Some((device.into(), ClaimUid::parse(claim)?))
    };
    Ok(files::names(dir)?.iter().filter_map(parse).collect())
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Starts, adjusts or stops MPS on a GPU to suit the files. The answer is an
    /// [`MpsServerStatus`], or null if no server runs.
    Sync {
        device: String,
        /// The claim whose holder file is new. With it, the keeper need not read all the others.
        added: Option<ClaimUid>,
    },
    /// Stops one client's GPU work, so that it can be killed safely.
    TerminateClient { device: String, pid: u32 },
    /// The answer is a list of [`MpsServerStatus`].
    Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MpsServerStatus {
    pub device: String,
    pub server_pid: u32,
    pub protocol: Protocol,
    /// Why protocol 3 is not in use although it was asked for.
    pub fallback: Option<String>,
    /// The last time that the server had to be restarted.
    #[serde(rename = "incident")]
    pub last_restart: Option<MpsRestart>,
    /// Whether the GPU is in the default compute mode, for tenants that do without MPS.
    pub default_mode: bool,
    /// False for a keeper of a release before 0.3.0, whose tenants share its directories.
    pub has_gates: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MpsRestart {
    /// A time in RFC 3339 form.
    pub at: String,
    pub cause: String,
    /// The claims whose processes lost their CUDA contexts.
    pub claims: Vec<ClaimUid>,
}

/// The directories of one GPU's MPS.
pub struct Dirs(pub PathBuf);

impl Dirs {
    pub fn of(paths: &Paths, device: &str) -> Self {
        Self(paths.daemons_dir().join(device))
    }

    /// A keeper before 0.3.0 had this directory's content one level up, where its tenants may still
    /// have it mounted.
    pub fn daemon(&self) -> PathBuf {
        self.0.join("daemon")
    }

    pub fn gates(&self) -> PathBuf {
        self.0.join("gates")
    }
}

/// The pipe directory for a namespace's clients, of the daemon whose directory is `dir`.
pub fn daemon_pipe(dir: &Path, protocol: Protocol, namespace: &str) -> PathBuf {
    match protocol {
        Protocol::V2 => dir.join("pipe"),
        // A client's namespace follows from the directory that it connects through.
        Protocol::V3 => dir.join("pipe").join(SERVER).join(namespace),
    }
}

impl MpsServerStatus {
    pub(crate) fn requested_protocol(&self) -> Protocol {
        match self.fallback {
            Some(_) => Protocol::V3,
            None => self.protocol,
        }
    }

    pub(crate) fn daemon_dir(&self, paths: &Paths) -> PathBuf {
        let dirs = Dirs::of(paths, &self.device);
        if self.has_gates {
            dirs.daemon()
        } else {
            dirs.0
        }
    }

    pub(crate) fn client_dirs(
        &self,
        paths: &Paths,
        namespace: &str,
        isolation: Isolation,
    ) -> ClientDirs {
        let daemon = self.daemon_dir(paths);
        let pipe = if isolation.has_gate {
            Dirs::of(paths, &self.device).gates().join(namespace)
        } else {
            daemon_pipe(&daemon, self.protocol, namespace)
        };
        ClientDirs {
            pipe,
            shm: (!isolation.has_own_shm).then(|| daemon.join("shm")),
        }
    }
}

/// Each message is one line of JSON.
pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    stream.write_all(line.as_bytes())
}

pub fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

#[derive(Debug, thiserror::Error)]
pub enum KeeperError {
    #[error("the MPS keeper does not answer ({0}); see this node's tranche-mps pod")]
    Unreachable(io::Error),
    /// The keeper has answered with this error.
    #[error("{0}")]
    Failed(String),
}

pub fn call_keeper<T: DeserializeOwned>(
    paths: &Paths,
    request: &Request,
    timeout: Duration,
) -> Result<T, KeeperError> {
    let exchange = || {
        let stream = UnixStream::connect(paths.keeper_socket())?;
        stream.set_read_timeout(Some(timeout))?;
        send(&stream, request)?;
        receive::<Result<T, String>>(&stream)
    };
    exchange()
        .map_err(KeeperError::Unreachable)?
        .map_err(KeeperError::Failed)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_status_of_an_earlier_keeper_opens_whole_and_keeps_its_keys() {
        let fixture = include_str!("../../../fixtures/keeper-status-v1");
        let status: MpsServerStatus = serde_json::from_str(fixture).unwrap();
        let mut expected: Value = serde_json::from_str(fixture).unwrap();
        expected["hasGates"] = false.into();
        assert_eq!(json!(status), expected);
    }
}
