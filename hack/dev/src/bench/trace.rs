//! The openb traces of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), and their way of
//! making a load.

use std::{collections::HashMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tranche_api::{cards, device::PublishedDevice, names::GPU_MILLI, units::Bytes};
use tranche_tests::manifest;

use crate::hollow::{self, Machine};

/// The trace has no GPU memory. With this size, a thousandth of a GPU is the smallest share.
const GPU_MEMORY: Bytes = Bytes::mib(128_000);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Task {
    milli_cpu: u64,
    memory_mib: u64,
    pub gpu_milli: u64,
    models: String,
}

impl Task {
    pub fn pod(&self, name: &str) -> Value {
        let mut resources = json!({"requests": {"cpu": format!("{}m", self.milli_cpu), "memory": format!("{}Mi", self.memory_mib)}});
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

struct Row<'a>(HashMap<&'a str, &'a str>);

impl Row<'_> {
    fn text(&self, column: &str) -> String {
        self.0.get(column).copied().unwrap_or_default().into()
    }

    fn number(&self, column: &str) -> Result<u64> {
        self.text(column)
            .parse()
            .with_context(|| format!("column {column}"))
    }
}

fn read<T>(path: &Path, parse: impl Fn(Row) -> Result<T>) -> Result<Vec<T>> {
    let file = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    let mut lines = file.lines().filter(|line| !line.is_empty());
    let header = lines.next().unwrap_or_default();
    let row = |(n, line): (usize, &str)| {
        parse(Row(header.split(',').zip(line.split(',')).collect()))
            .with_context(|| format!("{}, row {n}", path.display()))
    };
    (1..).zip(lines).map(row).collect()
}

pub fn machines(dir: &Path) -> Result<Vec<Machine>> {
    let card = cards::find("t4")?;
    read(&dir.join("openb_node_list_gpu_node.csv"), |row| {
        let offer = |index| {
            let mut offer = PublishedDevice {
                product_name: row.text("model"),
                ..card.offer(&row.text("sn"), index)
            };
            offer.capacity.memory = GPU_MEMORY;
            offer
        };
        let offers = (0..u32::try_from(row.number("gpu")?)?).map(offer).collect();
        Ok(Machine {
            name: row.text("sn"),
            milli_cpu: row.number("cpu_milli")?,
            memory: Bytes::mib(row.number("memory_mib")?),
            offers,
        })
    })
}

pub fn tasks(dir: &Path, trace: &str) -> Result<Vec<Task>> {
    let tasks = read(&dir.join(format!("openb_pod_list_{trace}.csv")), |row| {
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

pub fn gpu_milli(machines: &[Machine]) -> u64 {
    machines
        .iter()
        .map(|machine| 1000 * machine.offers.len() as u64)
        .sum()
}

/// Shuffled, then cut or filled with draws to 130% of the machines' GPUs.
pub fn arrivals<'a>(tasks: &'a [Task], machines: &[Machine], seed: u64) -> Vec<&'a Task> {
    let (mut rng, mut order) = (
        fastrand::Rng::with_seed(seed),
        tasks.iter().collect::<Vec<_>>(),
    );
    rng.shuffle(&mut order);
    let mut left = Some(gpu_milli(machines) * 13 / 10);
    let draws = std::iter::repeat_with(|| &tasks[rng.usize(..tasks.len())]);
    let within = |task: &&Task| {
        left = left.and_then(|left| left.checked_sub(task.gpu_milli));
        left.is_some()
    };
    order.into_iter().chain(draws).take_while(within).collect()
}
