//! This module reads the command line of `hack/bench`, runs one benchmark and prints its report.
//! Kubernetes is real in the benchmarks that need it, and the GPUs are always simulated.

mod autoscale;
mod bill;
mod budgets;
mod burst;
mod controller;
mod model;
mod packing;
mod plot;
mod preemption;
mod prepare;
mod queue;
mod replay;
mod report;
mod shim;
mod sizing;
mod soak;
mod trace;

use std::path::PathBuf;

use anyhow::Result;

use self::report::Report;

#[derive(clap::Args)]
pub struct Options {
    /// Print the report as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    bench: Bench,
}

#[derive(clap::Subcommand)]
enum Bench {
    /// The driver: prepare, start-up, memory and size
    Prepare,
    /// What the shim adds to a program's start, an allocation and a launch
    Shim,
    /// Placement, explanation and the leader's pass on a large cluster, and the webhook
    Controller,
    /// 1,024 quarter-GPU pods on 32 hollow nodes, with Tranche's placement and without
    Burst,
    /// 500 pods of 125 namespaces get their claims, with budgets and without
    Budgets,
    /// From no node to 1,000 pods and back, under doubles of the autoscalers
    Autoscale,
    /// A preemptor races against the waiting replicas of its victims
    Preemption,
    /// Pods come and go under random faults
    Soak {
        #[arg(long, default_value_t = 2000)]
        pods: usize,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// The placement policy on each openb_pod_list_*.csv in a directory
    Packing {
        trace_dir: PathBuf,
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
        seeds: u64,
        /// Also draw the results, as SVG
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
    /// Node-hours in use while the pods of those traces arrive and leave
    Bill { trace_dir: PathBuf },
    /// The rule of autosize on a CSV file of pods' GPU memory use, beside two other rules
    Sizing { file: PathBuf },
    /// A part of one trace through the real scheduler, beside the model
    Replay {
        trace_dir: PathBuf,
        #[arg(long, default_value = "default")]
        trace: String,
        /// Keep one node in so many
        #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
        scale: u16,
    },
}

pub fn run(options: Options) -> Result<()> {
    let mut report = Report::new();
    match options.bench {
        Bench::Prepare => prepare::run(&mut report),
        Bench::Shim => shim::run(&mut report),
        Bench::Controller => controller::run(&mut report),
        Bench::Burst => burst::run(&mut report),
        Bench::Budgets => budgets::run(&mut report),
        Bench::Autoscale => autoscale::run(&mut report),
        Bench::Preemption => preemption::run(&mut report),
        Bench::Soak { pods, seed } => soak::run(&mut report, pods, seed),
        Bench::Packing {
            trace_dir,
            seeds,
            plot,
        } => packing::run(&mut report, &trace_dir, seeds, plot.as_deref()),
        Bench::Sizing { file } => sizing::run(&mut report, &file),
        Bench::Bill { trace_dir } => bill::run(&mut report, &trace_dir),
        Bench::Replay {
            trace_dir,
            trace,
            scale,
        } => replay::run(&mut report, &trace_dir, &trace, scale.into()),
    }?;
    if options.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        println!("{report}");
    }
    Ok(())
}
