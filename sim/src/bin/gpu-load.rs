//! `gpu-load` is the workload of the examples and tests. It allocates GPU memory through whichever
//! `libcuda.so.1` its container was given, and holds it.

use std::{
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use nix::sys::signal::{SigSet, Signal};
use tranche_api::units::Bytes;
use tranche_cuda::{Block, Context, Error, Lookup, SimulatedWork};

/// Allocate GPU memory and hold it
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// A quantity such as 2Gi
    #[arg(long, required_unless_present = "percent")]
    memory: Option<Bytes>,
    /// A percentage of the total that CUDA reports, as vLLM and JAX size themselves
    #[arg(long, conflicts_with = "memory", value_parser = clap::value_parser!(u64).range(1..=100))]
    percent: Option<u64>,
    /// Also load a simulated module of this size, which no allocating call shows
    #[arg(long, hide = true)]
    module: Option<Bytes>,
    /// Also load a simulated kernel of this size, as CUDA does at its first launch
    #[arg(long, hide = true)]
    kernel: Option<Bytes>,
    /// Also fork a child that keeps the GPU's descriptors, as a data loader's worker does
    #[arg(long, hide = true)]
    fork: bool,
    /// The CUDA device
    #[arg(long, default_value_t = 0)]
    device: i32,
    /// How long to hold it. Without this, until stopped
    #[arg(long)]
    seconds: Option<u64>,
    /// The percentage of the time for which to keep the GPU working
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=100))]
    busy: u32,
    /// In each period of so many milliseconds, the GPU works for that percentage and then rests
    #[arg(long, hide = true, default_value_t = 500)]
    period: u32,
    /// How a simulated GPU gets its work: kernel, copy, polled, unwaited, graph or video
    #[arg(long, hide = true, value_parser = parse_work)]
    work: Option<SimulatedWork>,
}

fn parse_work(text: &str) -> serde_json::Result<SimulatedWork> {
    serde_json::from_value(text.into())
}

fn run(cli: &Cli) -> Result<(), Error> {
    let context = Context::open_device("libcuda.so.1", cli.device, Lookup::GetProcAddress)?;
    println!(
        "cuda:{} of {}: {}, {} SMs",
        cli.device,
        context.device_count()?,
        context.name()?,
        context.sm_count()?
    );
    let size = match cli.percent {
        Some(percent) => {
            let total = Bytes(context.memory_info()?.total as u64);
            println!("CUDA reports a total of {}Mi", total.floor_mib());
            Bytes(total.0 / 100 * percent)
        }
        None => cli.memory.unwrap_or_default(),
    };
    let block = context.allocate(usize::try_from(size.0).unwrap_or(usize::MAX))?;
    if let Some(size) = cli.module {
        context.load_module(&size.0.to_string())?;
    }
    if let Some(size) = cli.kernel {
        context.load_kernel(context.load_module("0")?, &size.0.to_string())?;
    }
    if cli.fork {
        println!("forked {}", context.fork_idle_child()?);
    }
    println!("allocated {size}");
    hold(cli, &context, block)
}

/// Keeps the memory, and the GPU as busy as was asked, until the time is up.
fn hold(cli: &Cli, context: &Context, block: Block) -> Result<(), Error> {
    let started = Instant::now();
    let period = Duration::from_millis(cli.period.into());
    let busy = period * cli.busy / 100;
    let work = cli
        .work
        .map(|work| context.prepare_work(work, block, busy))
        .transpose()?;
    while cli
        .seconds
        .is_none_or(|seconds| started.elapsed().as_secs() < seconds)
    {
        let period_start = Instant::now();
        match &work {
            Some(work) => work()?,
            None => {
                while period_start.elapsed() < busy {
                    context.fill(block)?;
                }
                // Even a program that rests learns of an error in its context.
                context.synchronize()?;
            }
        }
        thread::sleep(period.saturating_sub(period_start.elapsed()));
    }
    Ok(())
}

/// A container's first process ignores SIGTERM unless it handles the signal itself.
fn exit_on_stop_signal() {
    let stop_signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    if stop_signals.thread_block().is_err() {
        return;
    }
    thread::spawn(move || {
        if stop_signals.wait().is_ok() {
            process::exit(0);
        }
    });
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    exit_on_stop_signal();
    let Err(error) = run(&cli) else {
        return ExitCode::SUCCESS;
    };
    if error.is_out_of_memory() {
        println!("out of memory");
    } else {
        eprintln!("{error}");
    }
    ExitCode::FAILURE
}
