//! The command line of `tranche-driver`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Parser;
use tranche_api::units::Bytes;
use tranche_driver::{
    config::Config,
    enforce::{
        cgroup,
        mps::{
            keeper,
            protocol::{Request, call_keeper},
        },
        shm,
    },
    host::{filesystem::Host, paths::Paths, tenant},
    inventory::monitor,
    selftest,
    serve::plugin,
};
use tranche_log::LogOptions;

const KEEPER_TIMEOUT: Duration = Duration::from_secs(5);

/// The node side of Tranche
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    log: LogOptions,
    /// A YAML file with the chart's driver.config values
    #[arg(long, global = true)]
    config: Option<PathBuf>,
    /// Where NVIDIA's driver is on the host, instead of the usual places
    #[arg(long, global = true)]
    driver_root: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Publish this node's GPUs and serve the kubelet
    Plugin(plugin::Options),
    /// Run the MPS daemons
    Keeper {
        /// The size of each MPS server's /dev/shm
        #[arg(long, default_value = "8Gi")]
        shm_size: Bytes,
    },
    /// Print the keeper's MPS servers as JSON; fails if no keeper runs
    KeeperStatus,
    /// Print what this machine would offer, as JSON
    Discover {
        /// The node name that rules in the configuration are matched against
        #[arg(long, env = "NODE_NAME", default_value = "")]
        node: String,
    },
    /// Check sharing and limits on an idle GPU, with no cluster
    Selftest(selftest::Options),
    /// Run the self-test, the shim's checks and the machine's own PyTorch, JAX, Triton and CuPy
    HardwareCheck(selftest::hardware::Options),
    /// Fail unless the container runtime has given this container a GPU. `kubectl tranche doctor`
    /// runs it
    CheckInjection,
    #[command(hide = true)]
    SelftestTenant { library: PathBuf },
    #[command(hide = true)]
    LimitHook(cgroup::hook::Options),
    #[command(hide = true)]
    ShmHook(shm::hook::Options),
}

fn read_config(path: &Path) -> Result<Config> {
    let file = fs_err::read(path)?;
    Config::parse(&file).with_context(|| path.display().to_string())
}

fn exit_code(has_passed: bool) -> ExitCode {
    if has_passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn print_report(report: &selftest::Report, as_json: bool) -> Result<ExitCode> {
    if as_json {
        println!("{}", serde_json::to_string_pretty(report)?);
    } else {
        print!("{report}");
    }
    Ok(exit_code(report.passed()))
}

/// A hook that fails would keep the container from starting.
fn end_hook(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("{error:#}");
    }
}

fn run(cli: Cli) -> Result<ExitCode> {
    let mut config = match &cli.config {
        Some(path) => read_config(path)?,
        None => Config::default(),
    };
    if let Some(root) = cli.driver_root {
        config.driver_roots = vec![std::path::absolute(root)?];
    }
    let host = Host(cli.paths.host_root.clone());
    match cli.command {
        Command::Plugin(options) => plugin::run(cli.paths, config, options)?,
        Command::Keeper { shm_size } => keeper::run(cli.paths, shm_size)?,
        Command::KeeperStatus => {
            let servers: serde_json::Value =
                call_keeper(&cli.paths, &Request::Status, KEEPER_TIMEOUT)?;
            println!("{servers}");
        }
        Command::Discover { node } => {
            let inventory = monitor::discover(&node, host, config);
            println!("{}", serde_json::to_string_pretty(&inventory)?);
        }
        Command::Selftest(options) => {
            let report = selftest::run(&host, config, &options)?;
            return print_report(&report, options.json);
        }
        Command::HardwareCheck(options) => {
            let report = selftest::hardware::run(&host, config, &options)?;
            return print_report(&report, options.json);
        }
        Command::CheckInjection => {
            let has_variables = std::env::var_os("TRANCHE_GPU_MEMORY_BYTES").is_some();
            return Ok(exit_code(
                has_variables && std::fs::exists("/dev/nvidiactl")?,
            ));
        }
        Command::SelftestTenant { library } => tenant::serve(&library)?,
        Command::LimitHook(options) => end_hook(cgroup::hook::run(&cli.paths, options)),
        Command::ShmHook(options) => end_hook(shm::hook::run(&cli.paths, options)),
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let log = cli.log;
    log.start();
    run(cli).unwrap_or_else(|error| {
        log.report_failure("tranche-driver", error);
        ExitCode::from(2)
    })
}
