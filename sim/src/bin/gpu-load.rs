//! Allocates GPU memory through whatever `libcuda.so.1` the container was given, and holds it.

use std::{
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use nix::sys::signal::{SigSet, Signal};
use tranche_api::units::Bytes;
use tranche_cuda::{Context, Error};

/// Allocate GPU memory on cuda:0 and hold it
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// A quantity such as 2Gi
    #[arg(long)]
    memory: Bytes,
    /// How long to hold it. Without this, until stopped
    #[arg(long)]
    seconds: Option<u64>,
    /// The percentage of the time for which to keep the GPU working
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=100))]
    busy: u32,
}

const PERIOD: Duration = Duration::from_millis(500);

fn run(cli: &Cli) -> Result<(), Error> {
    let context = Context::open("libcuda.so.1")?;
    println!("cuda:0 of {}: {}, {} SMs", context.device_count()?, context.name()?, context.sm_count()?);
    let block = context.allocate(usize::try_from(cli.memory.0).unwrap_or(usize::MAX))?;
    println!("allocated {}", cli.memory);
    let started = Instant::now();
    while cli.seconds.is_none_or(|seconds| started.elapsed().as_secs() < seconds) {
        let period = Instant::now();
        while period.elapsed() < PERIOD * cli.busy / 100 {
            context.fill(block)?;
        }
        thread::sleep(PERIOD.saturating_sub(period.elapsed()));
        context.synchronize()?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    // As a container's first process, it would otherwise ignore SIGTERM.
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    if stop.thread_block().is_ok() {
        thread::spawn(move || stop.wait().map(|_| process::exit(0)));
    }
    match run(&cli) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if error.is_out_of_memory() => println!("out of memory"),
        Err(error) => eprintln!("{error}"),
    }
    ExitCode::FAILURE
}
