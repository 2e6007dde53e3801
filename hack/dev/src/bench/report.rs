//! Figures, and how they are taken and shown.

use std::{
    fmt, fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde::Serialize;

#[derive(Serialize)]
pub struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
    /// What this machine needs for the part that is not ours, and what that part is.
    floor: Option<(f64, &'static str)>,
}

impl Figure {
    pub fn floor(&mut self, value: f64, what: &'static str) {
        self.floor = Some((value, what));
    }
}

#[derive(Serialize)]
pub struct Report {
    machine: String,
    figures: Vec<Figure>,
}

impl Report {
    pub fn new() -> Self {
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .unwrap_or_default()
            .1;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            machine: format!("{cores} cores of {model}; simulated GPUs"),
            figures: Vec::new(),
        }
    }

    pub fn add(&mut self, name: impl Into<String>, value: f64, unit: &'static str) -> &mut Figure {
        self.figures.push_mut(Figure {
            name: name.into(),
            value,
            unit,
            floor: None,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self
            .figures
            .iter()
            .map(|figure| figure.name.len())
            .max()
            .unwrap_or(0);
        for Figure {
            name,
            value,
            unit,
            floor,
        } in &self.figures
        {
            let floor = floor
                .map(|(value, what)| format!("floor {value:.2} {unit}: {what}"))
                .unwrap_or_default();
            let digits = if unit.is_empty() { 0 } else { 2 };
            writeln!(
                f,
                "{}",
                format!("{name:width$} {value:9.digits$} {unit:4} {floor}").trim_end()
            )?;
        }
        write!(f, "\n{}", self.machine)
    }
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed(), result)
}

/// In milliseconds, by nearest rank.
pub fn percentile(times: &[Duration], percent: usize) -> f64 {
    let mut times = times.to_vec();
    times.sort();
    times[(times.len() * percent).div_ceil(100).max(1) - 1].as_secs_f64() * 1e3
}

/// `process` is a directory of `/proc`.
pub fn resident_mib(process: &Path) -> Result<f64> {
    let status = fs::read_to_string(process.join("status"))?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next())
        .context("no VmRSS")?;
    Ok(kib.parse::<f64>()? / 1024.0)
}
