//! This module is the command `top`, which shows every GPU with what is booked and used of it.

mod gpus;
mod report;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use kube::Client;

use self::report::Top;
use crate::{
    claim_status,
    connect::{Connection, describe},
    drivers::{self, Statuses},
    output::{self, Format, Report},
    snapshot::Snapshot,
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Show it again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<ExitCode> {
    let client = connection.client().await?;
    let is_table = !matches!(format, Some(Format::Json | Format::Yaml));
    let redraws = options.watch && is_table && io::stdout().is_terminal();
    let mut shown: Option<String> = None;
    loop {
        let mut snapshot = match Snapshot::take(&client).await {
            // Once `--watch` has shown something, it outlasts an outage of the API server.
            Err(error) if shown.is_some() => {
                eprintln!("warning: {}", describe(&error));
                tokio::time::sleep(REFRESH_INTERVAL).await;
                continue;
            }
            snapshot => snapshot?,
        };
        claim_status::complete_from_claims(&mut snapshot);
        let now = Timestamp::now();
        let statuses = statuses_of_gpu_nodes(&client, &snapshot).await;
        let top = Top {
            complete: snapshot.complete,
            gpus: gpus::collect(&snapshot, &statuses, connection.namespace.as_deref(), now),
        };
        let text = top.render(format)?;
        if shown.as_ref() != Some(&text) {
            let separator = match format {
                _ if redraws => CLEAR_SCREEN,
                _ if shown.is_none() => "",
                Some(Format::Yaml) => "---\n",
                _ => "\n",
            };
            output::write(&format!("{separator}{text}"))?;
            note_what_is_missing(&client, &snapshot, &statuses);
        }
        if !options.watch {
            return Ok(ExitCode::SUCCESS);
        }
        shown = Some(text);
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
}

async fn statuses_of_gpu_nodes<'a>(client: &Client, snapshot: &'a Snapshot) -> Statuses<'a> {
    let mut pods = drivers::find(&snapshot.pods);
    pods.retain(|name, _| {
        snapshot
            .state
            .node(name)
            .is_some_and(|node| !node.gpus.is_empty() || node.withdrawn.is_some())
    });
    drivers::statuses(client, &pods).await
}

fn note_what_is_missing(client: &Client, snapshot: &Snapshot, statuses: &Statuses) {
    if !snapshot.complete {
        eprintln!(
            "note: you may not read the whole cluster, so only the tenants of namespace {} are named",
            client.default_namespace()
        );
    }
    let first_failure = statuses
        .iter()
        .find_map(|(node, status)| Some((node, status.as_ref().err()?)));
    if let Some((node, error)) = first_failure {
        eprintln!("note: no usage from {node}: {}", describe(error));
    }
}
