//! This program does the parts of `hack/cluster` and `hack/bench` that are too much for a shell
//! script: it runs hollow nodes, a double of the autoscalers, and the benchmarks.

mod autoscaler;
mod bench;
mod hollow;

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use tranche_api::{products, topology::Nvlink};

use crate::hollow::HollowNode;

#[derive(Parser)]
enum Cli {
    /// Print a list such as t4:2,h100 as a simulated pool's gpus
    Pool {
        gpus: String,
        #[arg(long, default_value = "none")]
        nvlink: Nvlink,
    },
    /// Run a benchmark
    Bench(bench::Options),
    /// Play the kubelet and the driver for nodes that do not exist
    Hollow {
        #[arg(long)]
        nodes: usize,
        #[arg(long)]
        gpus: String,
        #[arg(long, default_value = "none")]
        nvlink: Nvlink,
    },
    /// Add and remove hollow nodes as an autoscaler would
    Autoscale {
        #[arg(long, value_enum)]
        like: autoscaler::Autoscaler,
        #[arg(long)]
        gpus: String,
    },
}

fn main() -> Result<()> {
    match Cli::parse() {
        Cli::Pool { gpus, nvlink } => print_pool(&gpus, nvlink),
        Cli::Bench(options) => bench::run(options),
        Cli::Hollow {
            nodes,
            gpus,
            nvlink,
        } => run_hollow_nodes(nodes, &gpus, nvlink),
        Cli::Autoscale { like, gpus } => {
            let cards = products::parse_list(&gpus)?;
            with_client(async |client| autoscaler::run(client, like, &cards).await)
        }
    }
}

fn print_pool(gpus: &str, nvlink: Nvlink) -> Result<()> {
    let cards = products::parse_list(gpus)?;
    ensure!(cards.len() <= 32, "a simulated node has at most 32 GPUs");
    let groups: Value = cards
        .chunk_by(|a, b| a == b)
        .map(|same| {
            let mut group = json!({"model": same[0].model, "count": same.len()});
            if nvlink != Nvlink::None {
                group["nvlink"] = json!(nvlink);
            }
            group
        })
        .collect();
    println!("{groups}");
    Ok(())
}

fn run_hollow_nodes(count: usize, gpus: &str, nvlink: Nvlink) -> Result<()> {
    let cards = products::parse_list(gpus)?;
    let nodes = (0..count)
        .map(|number| HollowNode::large(format!("hollow-{number:04}"), &cards).with_nvlink(nvlink))
        .collect();
    with_client(async |client| hollow::run(client, nodes).await)
}

fn with_client(work: impl AsyncFnOnce(kube::Client) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async { work(kube::Client::try_default().await?).await })
}
