//! The simulator's program. As `tranche-sim` it runs the daemon or injects a fault. The daemon
//! copies it into the driver root under the names of NVIDIA's tools, and under those names it acts
//! as those tools.

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use tranche_api::units::Bytes;
use tranche_sim::{
    daemon, graphics, mps, smi,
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
    /// Hold GPU memory as a graphics program does, until stopped
    Draw {
        /// A quantity such as 2Gi
        #[arg(long)]
        memory: Bytes,
    },
    /// Print each GPU's compute mode, even when nvidia-smi does not work
    ComputeModes,
}

fn inject(root: PathBuf, fault: Fault) -> Result<()> {
    if let Fault::Driver { version } | Fault::UpgradePackages { version } = &fault {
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
            nvml_error::IN_USE => anyhow!("it is in use: a process has NVML or a GPU open"),
            _ => anyhow!("no simulator answers in {}", root.display()),
        })
}

fn print_compute_modes(root: PathBuf) -> Result<()> {
    let modes: Result<Vec<u32>, _> = Root(root.clone()).call(&Request::ComputeModes);
    for mode in modes.map_err(|_| anyhow!("no simulator answers in {}", root.display()))? {
        println!("{}", smi::compute_mode_name(mode));
    }
    Ok(())
}

/// Only `-u` does anything, and loads `nvidia-uvm`.
fn run_modprobe(arguments: &[String]) -> Result<()> {
    if arguments.iter().any(|argument| argument == "-u") {
        let root = Root::own().context("no driver")?;
        root.call::<()>(&Request::LoadUvm)
            .map_err(|code| anyhow!("driver error {code}"))?;
    }
    Ok(())
}

fn run_cli() -> Result<()> {
    let cli = Cli::parse();
    match cli.command {
        Command::Serve(options) => daemon::serve(&cli.root, options),
        Command::Inject(fault) => inject(cli.root, fault),
        Command::Draw { memory } => graphics::draw(memory, Root(cli.root)),
        Command::ComputeModes => print_compute_modes(cli.root),
    }
}

fn run_smi(arguments: &[String]) -> Result<()> {
    print!("{}", smi::run(arguments)?);
    Ok(())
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
        Some("nvidia-modprobe") => run_modprobe(&arguments[1..]),
        Some("nvidia-smi") => run_smi(&arguments[1..]),
        _ => run_cli(),
    };
    if let Err(error) = result {
        eprintln!("{error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
