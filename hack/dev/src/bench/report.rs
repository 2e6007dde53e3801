//! This module collects a benchmark's figures and prints them, and has the helpers that take them.
//!
//! A figure can have a floor, which is what this machine needs for the part of the work that is not
//! Tranche's. The floor shows how much of a figure is ours, on a slow machine as on a fast one.

use std::{
    fmt, fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub struct Figure {
    name: String,
    value: f64,
    /// A count has an empty unit.
    unit: &'static str,
    floor: Option<Floor>,
}

struct Floor {
    value: f64,
    /// What was timed to get the value.
    what: &'static str,
}

/// The JSON output has a floor as a pair, and users' scripts may rely on that.
impl Serialize for Floor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.value, self.what).serialize(serializer)
    }
}

impl Figure {
    pub fn floor(&mut self, value: f64, what: &'static str) {
        self.floor = Some(Floor { value, what });
    }

    fn line(&self, name_width: usize) -> String {
        let Self {
            name, value, unit, ..
        } = self;
        let digits = if unit.is_empty() { 0 } else { 2 };
        let mut line = format!("{name:name_width$} {value:9.digits$} {unit:4}");
        if let Some(Floor { value, what }) = self.floor {
            line += &format!(" floor {value:.2} {unit}: {what}");
        }
        line.trim_end().into()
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
        let (_, model) = cpus
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
            .unwrap_or_default();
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

    pub fn add_count(&mut self, name: impl Into<String>, count: usize) {
        self.add(name, count as f64, "");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name_lengths = self.figures.iter().map(|figure| figure.name.len());
        let name_width = name_lengths.max().unwrap_or(0);
        for figure in &self.figures {
            writeln!(f, "{}", figure.line(name_width))?;
        }
        write!(f, "\n{}", self.machine)
    }
}

/// Runs `work`, and returns how long it took and its result.
pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed(), result)
}

/// Returns a percentile of the times in milliseconds, by the nearest-rank method.
pub fn percentile(times: &[Duration], percent: usize) -> f64 {
    let mut times = times.to_vec();
    times.sort();
    let rank = (times.len() * percent).div_ceil(100).max(1);
    times[rank - 1].as_secs_f64() * 1e3
}

/// Returns a process's resident memory. `process` is its directory in `/proc`.
pub fn resident_mib(process: &Path) -> Result<f64> {
    let status = fs::read_to_string(process.join("status"))?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next())
        .context("no VmRSS")?;
    Ok(kib.parse::<f64>()? / 1024.0)
}
