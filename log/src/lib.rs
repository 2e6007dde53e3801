//! Sets up the log of the driver, the keeper and the controller from their flags.

use std::{fmt::Display, io};

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct LogOptions {
    /// The least severe messages to log
    #[arg(long, global = true, default_value = "info")]
    log_level: Level,
    /// With json, each line of the log is one object
    #[arg(long, global = true, default_value = "text")]
    log_format: Format,
}

impl LogOptions {
    /// Sends the log to the standard error. Call it once.
    pub fn start(self) {
        let registry = tracing_subscriber::registry().with(filter(self.log_level));
        let lines = fmt::layer().with_writer(io::stderr);
        match self.log_format {
            Format::Text => registry.with(lines).init(),
            Format::Json => registry.with(lines.json().flatten_event(true)).init(),
        }
    }

    /// Reports the error that ends the program.
    pub fn report_failure(self, program: &str, error: impl Display) {
        match self.log_format {
            Format::Text => eprintln!("{program}: {error:#}"),
            Format::Json => tracing::error!(target: "tranche", "{program}: {error:#}"),
        }
    }
}

/// Libraries never log below `info`, because their debug messages hold whole requests and objects.
fn filter(level: Level) -> Targets {
    let level = match level {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    };
    Targets::new()
        .with_default(level.min(tracing::Level::INFO))
        .with_target("tranche", level)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_code_logs_at_the_debug_level() {
        let logs = |level, target, message| filter(level).would_enable(target, &message);
        let own = "tranche_driver::claims";
        assert!(logs(Level::Debug, own, tracing::Level::DEBUG));
        assert!(!logs(Level::Info, own, tracing::Level::DEBUG));
        assert!(!logs(Level::Debug, "kube_client", tracing::Level::DEBUG));
        assert!(logs(Level::Debug, "kube_client", tracing::Level::INFO));
        assert!(!logs(Level::Error, "kube_client", tracing::Level::WARN));
    }
}
