//! This module reads the openb traces of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023),
//! and draws pods from them in the way that the paper does.

use std::{collections::HashMap, fs, iter, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tranche_api::{names::GPU_MILLI, products, units::Bytes};
use tranche_tests::manifest;

use crate::hollow::{self, HollowNode};

/// The traces give no GPU memory. With this size, a thousandth of a GPU is the smallest share.
const GPU_MEMORY: Bytes = Bytes::mib(128_000);
/// The pods together ask for this much of the nodes' GPUs.
const LOAD_PERCENT: u64 = 130;

/// One pod of a trace.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Task {
    milli_cpu: u64,
    memory_mib: u64,
    /// Thousandths of a GPU.
    pub gpu_milli: u64,
    /// The GPU models that it accepts, separated by `|`. If this is empty, it accepts any.
    pub models: String,
}

impl Task {
    pub fn pod(&self, name: &str) -> Value {
        let cpu = format!("{}m", self.milli_cpu);
        let memory = format!("{}Mi", self.memory_mib);
        let mut resources = json!({"requests": {"cpu": cpu, "memory": memory}});
        if self.gpu_milli > 0 {
            resources["limits"] = json!({GPU_MILLI: self.gpu_milli.to_string()});
        }
        let patch = json!({
            "metadata": {"annotations": {"nvidia.com/use-gputype": self.models.replace('|', ",")}},
            "spec": {"nodeSelector": {hollow::LABEL: "true"}},
        });
        manifest::with(manifest::pod(name, "", resources), patch)
    }
}

struct Row<'a> {
    by_column: HashMap<&'a str, &'a str>,
}

impl Row<'_> {
    fn text(&self, column: &str) -> String {
        self.by_column
            .get(column)
            .copied()
            .unwrap_or_default()
            .into()
    }

    fn number(&self, column: &str) -> Result<u64> {
        self.text(column)
            .parse()
            .with_context(|| format!("column {column}"))
    }
}

fn read_csv<T>(path: &Path, parse: impl Fn(Row) -> Result<T>) -> Result<Vec<T>> {
    let file = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    let mut lines = file.lines().filter(|line| !line.is_empty());
    let header = lines.next().unwrap_or_default();
    let mut rows = Vec::new();
    for (number, line) in (1..).zip(lines) {
        let by_column = header.split(',').zip(line.split(',')).collect();
        let row = parse(Row { by_column });
        rows.push(row.with_context(|| format!("{}, row {number}", path.display()))?);
    }
    Ok(rows)
}

/// Returns the sorted names of the traces in a directory.
pub fn names(dir: &Path) -> Result<Vec<String>> {
    let trace_name = |entry: fs::DirEntry| {
        let file = entry.file_name().into_string().ok()?;
        let name = file.strip_prefix("openb_pod_list_")?.strip_suffix(".csv")?;
        Some(name.to_owned())
    };
    let mut names: Vec<String> = fs::read_dir(dir)?
        .flatten()
        .filter_map(trace_name)
        .collect();
    ensure!(
        !names.is_empty(),
        "{} has no openb_pod_list_*.csv",
        dir.display()
    );
    names.sort();
    Ok(names)
}

/// Reads the nodes, which all traces have in common.
pub fn nodes(dir: &Path) -> Result<Vec<HollowNode>> {
    let card = products::find("t4")?;
    read_csv(&dir.join("openb_node_list_gpu_node.csv"), |row| {
        let name = row.text("sn");
        let device = |index| {
            let mut device = card.to_published_device(&name, index);
            device.product_name = row.text("model");
            device.capacity.memory = GPU_MEMORY;
            device
        };
        let gpus = u32::try_from(row.number("gpu")?)?;
        Ok(HollowNode {
            devices: (0..gpus).map(device).collect(),
            milli_cpu: row.number("cpu_milli")?,
            memory: Bytes::mib(row.number("memory_mib")?),
            name,
        })
    })
}

pub fn tasks(dir: &Path, trace: &str) -> Result<Vec<Task>> {
    let tasks = read_csv(&dir.join(format!("openb_pod_list_{trace}.csv")), |row| {
        let gpu_milli = row.number("num_gpu")? * row.number("gpu_milli")?;
        Ok(Task {
            milli_cpu: row.number("cpu_milli")?,
            memory_mib: row.number("memory_mib")?,
            gpu_milli,
            models: row.text("gpu_spec"),
        })
    })?;
    ensure!(
        tasks.iter().any(|task| task.gpu_milli > 0),
        "no pod of trace {trace} asks for a GPU"
    );
    Ok(tasks)
}

/// When each pod of [`tasks`] was created and deleted, in seconds. Not every trace says so.
pub fn lifetimes(dir: &Path, trace: &str) -> Option<Vec<(u64, u64)>> {
    let times = |row: Row| Ok((row.number("creation_time")?, row.number("deletion_time")?));
    read_csv(&dir.join(format!("openb_pod_list_{trace}.csv")), times).ok()
}

pub fn total_gpu_milli(nodes: &[HollowNode]) -> u64 {
    let gpus: usize = nodes.iter().map(|node| node.devices.len()).sum();
    1000 * gpus as u64
}

pub fn percent_of_gpus(gpu_milli: u64, nodes: &[HollowNode]) -> f64 {
    100.0 * gpu_milli as f64 / total_gpu_milli(nodes) as f64
}

/// Returns the pods in the order in which they arrive. The trace is shuffled, and is then cut short
/// or extended with random draws, so that it reaches the load.
pub fn arrivals<'a>(tasks: &'a [Task], nodes: &[HollowNode], seed: u64) -> Vec<&'a Task> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut shuffled: Vec<&Task> = tasks.iter().collect();
    rng.shuffle(&mut shuffled);
    let draws = iter::repeat_with(|| &tasks[rng.usize(..tasks.len())]);

    let mut milli_left = total_gpu_milli(nodes) * LOAD_PERCENT / 100;
    let mut arrivals = Vec::new();
    for task in shuffled.into_iter().chain(draws) {
        if task.gpu_milli > milli_left {
            break;
        }
        milli_left -= task.gpu_milli;
        arrivals.push(task);
    }
    arrivals
}
