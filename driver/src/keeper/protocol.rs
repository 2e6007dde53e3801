//! What the driver and the keeper exchange. A keeper outlives driver upgrades, so fields may only
//! be added.
//!
//! The driver states what it needs as *holder* files, one for each claim and GPU, and then asks the
//! keeper to act on them. So a keeper that was away catches up by reading a directory.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tranche_api::units::Bytes;

use crate::{
    files,
    mps::{Namespace, Protocol, SERVER},
    paths::{ClaimUid, Paths},
    root::DriverRoot,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub uuid: String,
    pub root: DriverRoot,
    pub ceiling: Bytes,
    pub protocol: Protocol,
    pub namespaces: Vec<Namespace>,
}

impl Holder {
    pub fn path(paths: &Paths, device: &str, claim: &ClaimUid) -> PathBuf {
        paths.holders_dir().join(format!("{device}_{claim}"))
    }

    pub fn read(paths: &Paths, device: &str, claim: &ClaimUid) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(paths, device, claim)).ok()?).ok()
    }

    /// The device and the claim of each holder file.
    pub fn list(paths: &Paths) -> io::Result<Vec<(String, ClaimUid)>> {
        devices_and_claims(&paths.holders_dir())
    }
}

/// An empty file for each claim that uses a GPU without MPS. While a GPU has one, it stays in the
/// default compute mode.
pub(crate) struct Timesliced;

impl Timesliced {
    pub fn path(paths: &Paths, device: &str, claim: &ClaimUid) -> PathBuf {
        paths.timesliced_dir().join(format!("{device}_{claim}"))
    }

    pub fn list(paths: &Paths) -> io::Result<Vec<(String, ClaimUid)>> {
        devices_and_claims(&paths.timesliced_dir())
    }
}

fn devices_and_claims(dir: &Path) -> io::Result<Vec<(String, ClaimUid)>> {
    let parse = |name: &String| {
        name.split_once('_')
            .and_then(|(device, claim)| Some((device.into(), ClaimUid::parse(claim)?)))
    };
    Ok(files::names(dir)?.iter().filter_map(parse).collect())
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Starts, adjusts or stops a GPU's daemon to suit its holders. Answered with
    /// `Option<Running>`.
    Sync {
        device: String,
        /// The one holder that is new, which spares the keeper a look at all others.
        added: Option<ClaimUid>,
    },
    TerminateClient {
        device: String,
        pid: u32,
    },
    /// Answered with a list of [`Running`].
    Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Running {
    pub device: String,
    pub server_pid: u32,
    pub protocol: Protocol,
    /// Why protocol 3 was asked for and is not in use.
    pub fallback: Option<String>,
    pub incident: Option<Incident>,
    /// Whether the GPU is in the default compute mode, for tenants that do without MPS.
    pub default_mode: bool,
}

/// The last time that the server was lost, with whose shares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub at: String,
    pub cause: String,
    pub claims: Vec<ClaimUid>,
}

impl Running {
    /// The pipe directory for one share, and the GPU's `/dev/shm`.
    pub fn mounts(&self, paths: &Paths, namespace: &str) -> (PathBuf, PathBuf) {
        let dir = paths.daemons_dir().join(&self.device);
        let pipe = dir.join("pipe");
        (
            if self.protocol == Protocol::V3 {
                pipe.join(SERVER).join(namespace)
            } else {
                pipe
            },
            dir.join("shm"),
        )
    }
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

pub fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

pub fn call<T: DeserializeOwned>(
    paths: &Paths,
    request: &Request,
    timeout: Duration,
) -> Result<T, String> {
    let exchange = || {
        let stream = UnixStream::connect(paths.keeper_socket())?;
        stream.set_read_timeout(Some(timeout))?;
        send(&stream, request).and_then(|()| receive::<Result<T, String>>(&stream))
    };
    exchange().map_err(|error| {
        format!("the MPS keeper does not answer ({error}); see this node's tranche-mps pod")
    })?
}
