//! What `hack/cluster` and `hack/bench` need beyond shell.

mod bench;
mod hollow;

use anyhow::Result;
use clap::Parser;
use serde_json::json;
use tranche_api::cards;

#[derive(Parser)]
enum Cli {
    /// Print a list such as t4:2,h100 as a simulated pool's gpus
    Pool { gpus: String },
    /// Measure
    Bench(bench::Options),
    /// Play the kubelet and the driver for nodes that do not exist
    Hollow {
        #[arg(long)]
        nodes: usize,
        #[arg(long)]
        gpus: String,
    },
}

fn main() -> Result<()> {
    match Cli::parse() {
        Cli::Pool { gpus } => {
            let cards = cards::parse_list(&gpus)?;
            anyhow::ensure!(cards.len() <= 32, "a simulated node has at most 32 GPUs");
            println!(
                "{}",
                json!(
                    cards
                        .chunk_by(|a, b| a == b)
                        .map(|same| json!({"model": same[0].model, "count": same.len()}))
                        .collect::<Vec<_>>()
                )
            );
        }
        Cli::Bench(options) => bench::run(options)?,
        Cli::Hollow { nodes, gpus } => {
            let cards = cards::parse_list(&gpus)?;
            let machines = (0..nodes)
                .map(|n| hollow::Machine::roomy(format!("hollow-{n:04}"), &cards))
                .collect();
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(async {
                    hollow::run(kube::Client::try_default().await?, machines).await
                })?;
        }
    }
    Ok(())
}
