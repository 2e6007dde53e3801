//! This module is the command `usage`, which says who has booked and used how much in a period.

mod period;
mod prices;
mod prometheus;
mod queries;
mod report;
mod totals;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use self::{
    period::Period, prices::Price, prometheus::Prometheus, queries::Grouping, report::Usage,
};
use crate::{
    connect::Connection,
    output::{self, Format, Report},
};

const MIN_COVERAGE: f64 = 0.98;

#[derive(clap::Args)]
pub struct Options {
    /// The start: a time ago such as 12h or 7d, a day in UTC such as 2027-01-01, or an RFC 3339 time
    #[arg(long, default_value = "7d")]
    since: String,
    /// The end, in the same forms
    #[arg(long, default_value = "0s")]
    until: String,
    /// namespace, workload, or label=KEY for a label of the pods or their namespaces
    #[arg(long, default_value = "namespace")]
    by: Grouping,
    /// What an hour of a GPU costs, such as t4=0.35; repeat it for more models
    #[arg(long, value_name = "MODEL=PRICE")]
    price: Vec<Price>,
    /// A URL, or NAMESPACE/SERVICE:PORT; without it, the cluster's Services are searched
    #[arg(long, env = "PROMETHEUS_URL")]
    prometheus: Option<String>,
}

pub async fn run(
    connection: &Connection,
    options: Options,
    format: Option<Format>,
) -> Result<ExitCode> {
    let period = Period::new(&options.since, &options.until, Timestamp::now())?;
    let prometheus = Prometheus::find(connection, options.prometheus.as_deref()).await?;
    let history = queries::read(
        &prometheus,
        period,
        &options.by,
        connection.namespace.as_deref(),
    )
    .await?;
    ensure!(
        !history.capacities.is_empty(),
        "{prometheus} has no metrics of Tranche from {} to {}; set the chart value \
         monitoring.serviceMonitor, or name another with --prometheus",
        period.start,
        period.end
    );
    let totals = totals::add_up(&history, &options.by, &options.price);
    let mut usage = Usage::new(period, &options.by, totals);
    usage.warnings.extend(prometheus.warnings());
    if history.coverage < MIN_COVERAGE {
        usage.warnings.push(format!("{prometheus} has metrics for only {:.0}% of the period, and the figures leave the rest out", 100.0 * history.coverage));
    }
    output::write(&usage.render(format)?)?;
    for warning in &usage.warnings {
        eprintln!("warning: {}", output::printable(warning));
    }
    Ok(ExitCode::SUCCESS)
}
