//! This program is the plugin `kubectl tranche`. This file runs the chosen command and turns its
//! result into an exit status.
//!
//! Each command has a module.
//! They reach the cluster through `connect`, read it through `snapshot`, `kinds`, `chart_values`
//! and `drivers`, and print through `output`.

mod arguments;
mod budgets;
mod chart_values;
mod claim_status;
mod complete;
mod connect;
mod cordon;
mod doctor;
mod drain;
mod drivers;
mod kinds;
mod migrate;
mod output;
mod plan;
mod snapshot;
mod target;
mod top;
mod usage;
mod warnings;
mod why;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::arguments::{Cli, Command};

const ERROR_STATUS: u8 = 2;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let result = match arguments.split_first() {
        Some((program, words)) if program.ends_with(complete::PROGRAM) => print_completions(words),
        _ => run(Cli::parse()).await,
    };
    match result {
        Ok(status) => status,
        // The reader has seen enough, as in `kubectl tranche top | head`.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", connect::describe(&error));
            ExitCode::from(ERROR_STATUS)
        }
    }
}

async fn run(cli: Cli) -> Result<ExitCode> {
    let connection = &cli.connection;
    match cli.command {
        Command::Top(options) => top::run(connection, options, cli.output).await,
        Command::Why { pod } => why::run(connection, &pod, cli.output).await,
        Command::Plan(options) => plan::run(connection, options, cli.output).await,
        Command::Budgets => budgets::run(connection, cli.output).await,
        Command::Usage(options) => usage::run(connection, options, cli.output).await,
        Command::Migrate => migrate::run(connection, cli.output).await,
        Command::Doctor(options) => doctor::run(connection, options, cli.output).await,
        Command::Cordon(options) => cordon::run(connection, options, cordon::Action::Cordon).await,
        Command::Drain(options) => drain::run(connection, options).await,
        Command::Uncordon(options) => {
            cordon::run(connection, options, cordon::Action::Uncordon).await
        }
        Command::Completion { shell } => print_completion_script(shell),
    }
}

fn print_completions(words: &[String]) -> Result<ExitCode> {
    output::write(&complete::answer(Cli::command(), words))?;
    Ok(ExitCode::SUCCESS)
}

fn print_completion_script(shell: clap_complete::Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kubectl-tranche", &mut script);
    output::write(&String::from_utf8_lossy(&script))?;
    Ok(ExitCode::SUCCESS)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let io_error = error.downcast_ref::<io::Error>();
    io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
