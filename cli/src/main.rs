//! `kubectl tranche`.

mod complete;
mod connect;
mod doctor;
mod output;
mod plan;
mod snapshot;
mod top;
mod why;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::{connect::Connection, output::Format};

/// See and rehearse a GPU cluster
#[derive(Parser)]
#[command(name = "kubectl-tranche", bin_name = "kubectl tranche", version)]
#[command(
    after_help = "Exit status: 0 if all is well, 1 if a pod waits or a check fails, 2 on an error."
)]
struct Cli {
    #[command(flatten)]
    connection: Connection,
    /// The form of the output
    #[arg(short, long, global = true, value_enum)]
    output: Option<Format>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show every GPU, what is booked and used of it, and by whom
    Top(top::Options),
    /// Say why a pod waits, GPU by GPU, and what would let it fit
    Why { pod: String },
    /// Show where workloads would land, without changing anything
    Plan(plan::Options),
    /// Check the cluster, before or after installing
    Doctor(doctor::Options),
    /// Print a completion script for kubectl-tranche
    Completion { shell: clap_complete::Shell },
}

/// Whether all is well.
async fn run(
    Cli {
        connection,
        output,
        command,
    }: Cli,
) -> Result<bool> {
    match command {
        Command::Top(options) => top::run(&connection, options, output).await,
        Command::Why { pod } => why::run(&connection, &pod, output).await,
        Command::Plan(options) => plan::run(&connection, options, output).await,
        Command::Doctor(options) => doctor::run(&connection, options, output).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "kubectl-tranche", &mut script);
            output::write(&String::from_utf8_lossy(&script)).map(|()| true)
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let result = match arguments.split_first() {
        Some((name, words)) if name.ends_with(complete::PROGRAM) => {
            output::write(&complete::answer(Cli::command(), words)).map(|()| true)
        }
        _ => run(Cli::parse()).await,
    };
    match result {
        Ok(well) => ExitCode::from(u8::from(!well)),
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", connect::describe(&error));
            ExitCode::from(2)
        }
    }
}
