//! This crate is the controller's I/O: it watches the cluster, serves the admission webhooks, and
//! carries out the decisions of `tranche-scheduling`. This file parses its command line.
//!
//! Each module imports only those before it in this list: `metrics`, `context`, `events`,
//! `election`, `own_objects`, `optional_kinds`, `watch`, `webhook`, `leader`, `uninstall`, `app`.

mod app;
mod context;
mod election;
mod events;
#[cfg(test)]
mod fake_api;
mod leader;
mod metrics;
mod optional_kinds;
mod own_objects;
mod uninstall;
mod uninstall_guard;
mod watch;
mod webhook;

use std::process::ExitCode;

use clap::Parser;
use tranche_log::LogOptions;

/// The cluster side of Tranche
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    log: LogOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Admit, translate, explain, place and repair GPU claims
    Run(Box<app::Options>),
    /// Fail if any claim holds a GPU. The chart runs this before it is uninstalled
    CheckUnused,
    /// Remove slices, generated templates and scheduling gates. The chart runs this afterwards
    CleanUp,
    /// Do nothing until the process is ended. A stand-in pod runs this, should it ever start
    Pause,
}

#[tokio::main(worker_threads = 4)]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    cli.log.start();
    let result = match cli.command {
        Command::Run(options) => app::run(*options).await,
        Command::CheckUnused => uninstall::check_unused().await,
        Command::Pause => std::future::pending().await,
        Command::CleanUp => uninstall::clean_up().await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            cli.log.report_failure("tranche-controller", error);
            ExitCode::FAILURE
        }
    }
}
