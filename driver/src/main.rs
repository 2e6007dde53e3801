use std::{fs, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use tranche_api::units::Bytes;
use tranche_driver::{
    config::Config,
    hook,
    keeper::{self, protocol},
    monitor::Monitor,
    paths::Paths,
    plugin,
    root::Host,
    selftest,
};

/// The node side of Tranche
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    paths: Paths,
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
        /// The size of each GPU's /dev/shm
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
    /// Run the self-test, the shim's checks and the machine's own PyTorch, JAX, Triton and CuPy on
    /// an idle GPU
    HardwareCheck(selftest::hardware::Options),
    /// Fail unless the container runtime has given this container a GPU. `kubectl tranche doctor`
    /// runs it
    CheckInjection,
    #[command(hide = true)]
    SelftestTenant { library: PathBuf },
    #[command(hide = true)]
    LimitHook(hook::Options),
}

/// Returns whether it passed.
fn print_report(report: &selftest::Report, json: bool) -> Result<bool> {
    if json {
        println!("{}", serde_json::to_string_pretty(report)?);
    } else {
        print!("{report}");
    }
    Ok(report.passed())
}

fn run(cli: Cli) -> Result<bool> {
    let read = |path: &PathBuf| {
        fs::read(path)
            .map_err(Into::into)
            .and_then(|file| Config::parse(&file))
            .with_context(|| path.display().to_string())
    };
    let mut config = cli
        .config
        .as_ref()
        .map(read)
        .transpose()?
        .unwrap_or_default();
    if let Some(root) = cli.driver_root {
        config.driver_roots = vec![std::path::absolute(root)?];
    }
    let host = Host(cli.paths.host_root.clone());
    match cli.command {
        Command::Plugin(options) => plugin::run(cli.paths, config, options)?,
        Command::Keeper { shm_size } => keeper::run(cli.paths, shm_size)?,
        Command::KeeperStatus => {
            let status = protocol::call::<serde_json::Value>(
                &cli.paths,
                &protocol::Request::Status,
                Duration::from_secs(5),
            );
            println!("{}", status.map_err(|error| anyhow!(error))?);
        }
        Command::Discover { node } => {
            let inventory =
                Monitor::new(&node, host, Arc::new(config), Default::default).discover();
            println!("{}", serde_json::to_string_pretty(&inventory)?);
        }
        Command::Selftest(options) => {
            return print_report(&selftest::run(&host, config, &options)?, options.json);
        }
        Command::HardwareCheck(options) => {
            return print_report(
                &selftest::hardware::run(&host, config, &options)?,
                options.json,
            );
        }
        Command::CheckInjection => {
            return Ok(std::env::var_os("TRANCHE_GPU_MEMORY_BYTES").is_some()
                && fs::exists("/dev/nvidiactl")?);
        }
        Command::SelftestTenant { library } => selftest::tenant::serve(&library)?,
        // Any other status would keep the container from starting.
        Command::LimitHook(options) => {
            hook::run(&cli.paths, options).unwrap_or_else(|error| eprintln!("{error:#}"))
        }
    }
    Ok(true)
}

fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(tracing::Level::INFO)
        .init();
    match run(Cli::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("tranche-driver: {error:#}");
            ExitCode::from(2)
        }
    }
}
