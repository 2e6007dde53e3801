//! This module is the command `drain`. It cordons devices, evicts their pods, and waits until the
//! driver has released the GPUs.

mod evict;
mod losses;
mod release;
mod tenants;

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, anyhow, bail};
use jiff::SignedDuration;
use kube::Client;

use self::{evict::Evictor, losses::Consent, tenants::DrainedPods};
use crate::{
    connect::Connection,
    cordon::{self, Action, DryRun},
    target::{self, Target},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    cordon: cordon::Options,
    #[command(flatten)]
    consent: Consent,
    /// Give up after this long, such as 90s or 5m. With 0 there is no limit
    #[arg(long, default_value = "0", value_parser = parse_timeout)]
    timeout: Duration,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let duration = text.parse::<SignedDuration>().ok();
    duration
        .and_then(|duration| duration.try_into().ok())
        .ok_or("write a duration such as 90s or 5m")
}

pub async fn run(connection: &Connection, options: Options) -> Result<ExitCode> {
    let client = connection.client().await?;
    let targets = target::resolve(&client, &options.cordon.targets).await?;
    let evictor = Evictor::new(
        connection.client_without_retries().await?,
        options.cordon.dry_run,
    );
    let work = drain(&client, evictor, &targets, &options);
    if options.timeout.is_zero() {
        work.await?;
    } else {
        let names: Vec<String> = targets.iter().map(Target::to_string).collect();
        let timed_out = |_| {
            anyhow!(
                "{} not drained within {:?}; the cordon stays, so run the command again to go on",
                names.join(", "),
                options.timeout
            )
        };
        tokio::time::timeout(options.timeout, work)
            .await
            .map_err(timed_out)??;
    }
    Ok(ExitCode::SUCCESS)
}

async fn drain(
    client: &Client,
    mut evictor: Evictor,
    targets: &[Target],
    options: &Options,
) -> Result<()> {
    let dry_run = options.cordon.dry_run;
    cordon::apply(client, targets, Action::Cordon, dry_run).await?;

    // A claim that was allocated just before the cordon can turn up in a later round.
    loop {
        let mut tenants = DrainedPods::find(client, targets).await?;
        if tenants.pods().next().is_none() {
            break;
        }
        if let Some(refusal) = tenants.losses(client).await?.refusal(options.consent) {
            bail!(refusal);
        }
        if dry_run != DryRun::None {
            evictor.evict(tenants.pods()).await?;
            break;
        }
        while tenants.pods().next().is_some() {
            evictor.evict(tenants.pods()).await?;
            tokio::time::sleep(POLL_INTERVAL).await;
            for pod in tenants.remove_those_that_left(client, targets).await? {
                dry_run.report(&format!("pod {} evicted", pod.key))?;
            }
        }
    }
    for target in targets {
        if dry_run == DryRun::None {
            release::wait(client, target).await;
        }
        dry_run.report(&format!("{target} drained"))?;
    }
    Ok(())
}
