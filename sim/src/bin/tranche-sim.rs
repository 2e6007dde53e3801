//! The simulator's daemon and fault injector. Under NVIDIA's names, it is NVIDIA's tools.

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use tranche_sim::{
    daemon, mps, smi,
    wire::{Fault, Request, Root, nvml_error},
};

/// A simulated NVIDIA driver root
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[arg(long, global = true, default_value = "/var/lib/tranche-sim")]
    root: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Install the root and serve it until stopped
    Serve(daemon::Options),
    /// Inject a fault. GPUs count from 0
    #[command(subcommand)]
    Inject(Fault),
}

fn inject(root: PathBuf, fault: Fault) -> Result<()> {
    if let Fault::Driver { version } = &fault {
        ensure!(
            daemon::is_version(version),
            "{version:?} is not a driver version such as 615.71.09"
        );
    }
    Root(root.clone())
        .call(&Request::Inject(fault))
        .map_err(|code| match code {
            nvml_error::INVALID_ARGUMENT => anyhow!("this node has no such GPU; they count from 0"),
            nvml_error::NO_PERMISSION => anyhow!("only root may inject faults"),
            _ => anyhow!("no simulator answers in {}", root.display()),
        })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args_os()
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    let name = arguments
        .first()
        .and_then(|path| Path::new(path).file_name()?.to_str());
    let result = match name {
        Some("nvidia-cuda-mps-control") => return mps::run_control(&arguments[1..]),
        Some("nvidia-cuda-mps-server") => mps::run_server(),
        Some("nvidia-smi") => smi::run(&arguments[1..]).map(|output| print!("{output}")),
        _ => match Cli::parse() {
            Cli {
                root,
                command: Command::Serve(options),
            } => daemon::serve(&root, options),
            Cli {
                root,
                command: Command::Inject(fault),
            } => inject(root, fault),
        },
    };
    result
        .inspect_err(|error| eprintln!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
