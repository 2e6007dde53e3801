//! `nvidia-cuda-mps-control` and `nvidia-cuda-mps-server`, awkward parts included.

mod control;
mod server;
mod v2;
mod v3;

use std::{env, io::BufRead, path::PathBuf, process::ExitCode};

use serde::{Deserialize, Serialize};
pub use server::run as run_server;
use tranche_api::{device::Version, units::Bytes};

use crate::wire::{Connection, Node, Request, Root};

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// From libcuda. Answered with [`Admission`].
    Client,
    /// A line of protocol 2, or the arguments of protocol 3. Answered with the output and the exit
    /// status.
    Line(String),
    Arguments(Vec<String>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub memory: Option<Bytes>,
    pub thread_percent: f64,
    pub priority: u8,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
            thread_percent: 100.0,
            priority: 0,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Admission {
    pub server: u32,
    pub device: String,
    /// The server's file that the client has to find in its own `/dev/shm`.
    pub shared_file: Option<String>,
    pub limits: Limits,
}

pub(crate) fn pipe_directory() -> PathBuf {
    env::var_os("CUDA_MPS_PIPE_DIRECTORY")
        .unwrap_or("/tmp/nvidia-mps".into())
        .into()
}

pub(crate) fn parse_percent(text: &str) -> Option<f64> {
    text.parse()
        .ok()
        .filter(|percent| *percent > 0.0 && *percent <= 100.0)
}

/// As loose as the real parser: only a `G` straight after the digits is anything but MiB.
pub(crate) fn parse_memory(text: &str) -> Option<Bytes> {
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let count = digits.parse().ok().filter(|count| *count > 0)?;
    Some(if unit.starts_with(['G', 'g']) {
        Bytes::gib(count)
    } else {
        Bytes::mib(count)
    })
}

pub fn run_control(arguments: &[String]) -> ExitCode {
    let root = Root::own();
    let node = root
        .as_ref()
        .and_then(|root| root.call::<Node>(&Request::Node).ok());
    let branch = node.map_or(0, |node| Version::lenient(&node.driver).0);
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match (&arguments[..], root) {
        (["-f", flags @ ..], Some(root))
            if let Some(options) = control::Options::parse(flags, branch) =>
        {
            control::run(root, options)
        }
        (["-f", ..], _) if branch >= 555 => {
            println!("Usage: nvidia-cuda-mps-control [-d | -f]");
            ExitCode::FAILURE
        }
        ([_, ..], _) if branch >= 615 => front_end([Message::Arguments(
            arguments.iter().map(|&a| a.into()).collect(),
        )]),
        _ => front_end(
            std::io::stdin()
                .lock()
                .lines()
                .map_while(Result::ok)
                .map(Message::Line),
        ),
    }
}

fn front_end(messages: impl IntoIterator<Item = Message>) -> ExitCode {
    let pipe = pipe_directory();
    let socket = Connection::to(&pipe.join("control_privileged"))
        .or_else(|_| Connection::to(&pipe.join("control")));
    let Ok(mut connection) = socket else {
        eprint!("Cannot find MPS control daemon process");
        return ExitCode::FAILURE;
    };
    for message in messages {
        let (output, status): (String, u8) = connection.call(&message, 0).unwrap_or_default();
        print!("{output}");
        if status != 0 {
            return status.into();
        }
    }
    ExitCode::SUCCESS
}
