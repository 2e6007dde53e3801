//! `nvidia-smi`: the table, `-L`, and CSV queries.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow, bail};
use nvml_wrapper::Nvml;
use tranche_api::{text::clip, units::Bytes};

use crate::{
    hardware::cuda_version,
    visible::pid_namespace,
    wire::{GpuView, Node, Process, Request, Role, Root},
};

struct Row {
    index: usize,
    bus: usize,
    view: GpuView,
    seen: Vec<Process>,
    memory: Memory,
}

struct Memory {
    total: Bytes,
    reserved: Bytes,
    used: Bytes,
    free: Bytes,
}

impl Memory {
    /// The real tool asks whichever `libnvidia-ml.so.1` the loader finds, which in a share is the
    /// shim.
    fn from_nvml(nvml: &Nvml, uuid: &str) -> Option<Self> {
        let memory = nvml.device_by_uuid(uuid).ok()?.memory_info().ok()?;
        Some(Self {
            total: Bytes(memory.total),
            reserved: Bytes(memory.reserved),
            used: Bytes(memory.used),
            free: Bytes(memory.free),
        })
    }

    /// For a root that is not on the loader's path.
    fn from_daemon(view: &GpuView) -> Self {
        let (total, reserved) = (view.gpu.total, view.gpu.reserved);
        let used = view.processes.iter().map(|process| process.used).sum();
        Self {
            total,
            reserved,
            used,
            free: total - reserved - used,
        }
    }
}

impl Row {
    fn utilization(&self) -> u32 {
        self.view
            .processes
            .iter()
            .map(|process| process.sm_percent)
            .sum::<u32>()
            .min(100)
    }

    fn compute_mode(&self) -> &'static str {
        [
            "Default",
            "Exclusive_Thread",
            "Prohibited",
            "Exclusive_Process",
        ][self.view.compute_mode as usize % 4]
    }
}

/// As with the real tool, a container sees only its own processes, under its own PIDs.
fn seen(processes: &[Process], host_namespace: &str) -> Vec<Process> {
    let own = pid_namespace("self");
    let renumber = |process: &Process| match &process.inner {
        _ if own == host_namespace => Some(process.clone()),
        Some((namespace, pid)) if *namespace == own => Some(Process {
            pid: *pid,
            ..process.clone()
        }),
        _ => None,
    };
    processes.iter().filter_map(renumber).collect()
}

pub fn run(arguments: &[String]) -> Result<String> {
    let silent = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.";
    let root = Root::own().context(silent)?;
    let node: Node = root.call(&Request::Node).map_err(|_| anyhow!(silent))?;
    let nvml = Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .init()
        .ok();
    let mut rows = Vec::new();
    for (index, (at, _)) in node
        .gpus
        .iter()
        .enumerate()
        .filter(|(_, gpu)| root.sees(gpu))
        .enumerate()
    {
        let lost =
            |_| anyhow!("Unable to determine the device handle for GPU{index}: GPU is lost.");
        let view: GpuView = root.call(&Request::Gpu(at)).map_err(lost)?;
        let memory = nvml
            .as_ref()
            .and_then(|nvml| Memory::from_nvml(nvml, &view.gpu.uuid));
        let memory = memory.unwrap_or_else(|| Memory::from_daemon(&view));
        rows.push(Row {
            index,
            bus: 0x3b + at,
            seen: seen(&view.processes, &node.pid_namespace),
            view,
            memory,
        });
    }
    if rows.is_empty() {
        bail!("No devices were found");
    }
    let option = |name: &str| {
        arguments
            .iter()
            .find_map(|argument| argument.strip_prefix(name))
    };
    let format = option("--format=").unwrap_or_default();
    if let Some(fields) = option("--query-gpu=") {
        csv(
            fields,
            format,
            rows.iter()
                .map(|row| |field: &str| gpu_field(row, &node.driver, field)),
        )
    } else if let Some(fields) = option("--query-compute-apps=") {
        csv(
            fields,
            format,
            rows.iter()
                .flat_map(|row| &row.seen)
                .map(|process| |field: &str| process_field(process, field)),
        )
    } else {
        match arguments {
            [] => table(&node.driver, &rows),
            [flag] if flag == "-L" || flag == "--list-gpus" => list(&root, &rows),
            _ => bail!(
                "The simulated nvidia-smi takes no option, -L, --query-gpu= or \
                 --query-compute-apps=."
            ),
        }
    }
}

type Field = Option<(String, &'static str)>;

fn gpu_field(row: &Row, driver: &str, field: &str) -> Field {
    let gpu = &row.view.gpu;
    let memory = |bytes: Bytes| {
        if gpu.unified {
            ("[N/A]".into(), "")
        } else {
            (bytes.floor_mib().to_string(), " MiB")
        }
    };
    Some(match field {
        "index" => (row.index.to_string(), ""),
        "name" | "gpu_name" => (gpu.name.clone(), ""),
        "uuid" | "gpu_uuid" => (gpu.uuid.clone(), ""),
        "driver_version" => (driver.into(), ""),
        "compute_cap" => (
            format!("{}.{}", gpu.compute_capability.0, gpu.compute_capability.1),
            "",
        ),
        "compute_mode" => (row.compute_mode().into(), ""),
        "memory.total" => memory(row.memory.total),
        "memory.reserved" => memory(row.memory.reserved),
        "memory.used" => memory(row.memory.used),
        "memory.free" => memory(row.memory.free),
        "utilization.gpu" => (row.utilization().to_string(), " %"),
        _ => return None,
    })
}

fn process_field(process: &Process, field: &str) -> Field {
    Some(match field {
        "pid" => (process.pid.to_string(), ""),
        "name" | "process_name" => (process.name.clone(), ""),
        "gpu_uuid" => (process.device.clone(), ""),
        "used_memory" | "used_gpu_memory" => (process.used.floor_mib().to_string(), " MiB"),
        _ => return None,
    })
}

fn csv(
    fields: &str,
    format: &str,
    rows: impl Iterator<Item = impl Fn(&str) -> Field>,
) -> Result<String> {
    let mut out = if format.contains("noheader") {
        String::new()
    } else {
        fields.replace(',', ", ") + "\n"
    };
    for row in rows {
        let cell = |field| {
            let (value, unit) = row(field)
                .with_context(|| format!("Field \"{field}\" is not a valid field to query."))?;
            Ok(if format.contains("nounits") {
                value
            } else {
                value + unit
            })
        };
        writeln!(
            out,
            "{}",
            fields
                .split(',')
                .map(cell)
                .collect::<Result<Vec<_>>>()?
                .join(", ")
        )?;
    }
    Ok(out)
}

fn list(root: &Root, rows: &[Row]) -> Result<String> {
    let mut out = String::new();
    for Row {
        index,
        view: GpuView { gpu, .. },
        ..
    } in rows
    {
        writeln!(out, "GPU {index}: {} (UUID: {})", gpu.name, gpu.uuid)?;
        for (n, instance) in gpu
            .instances
            .iter()
            .filter(|instance| root.sees_instance(gpu, instance))
            .enumerate()
        {
            writeln!(
                out,
                "  MIG {:<11} Device {n:>2}: (UUID: {})",
                instance.profile, instance.uuid
            )?;
        }
    }
    Ok(out)
}

fn table(driver: &str, rows: &[Row]) -> Result<String> {
    let rule = format!("+{}+\n", "-".repeat(101));
    let line = |text: String| format!("| {text:<99} |\n");
    let cuda = cuda_version(driver);
    let version = format!("CUDA Version: {}.{}", cuda / 1000, cuda % 1000 / 10);
    let mut out = rule.clone()
        + &line(format!(
            "NVIDIA-SMI {driver} (simulated)    Driver Version: {driver}    {version}"
        ))
        + &rule;
    let columns = |[gpu, name, bus, memory, load, mode]: [&str; 6]| {
        line(format!(
            "{gpu:>3}  {name:<25} {bus:<16} {memory:>23} {load:>8}  {mode}"
        ))
    };
    out += &columns([
        "GPU",
        "Name",
        "Bus-Id",
        "Memory-Usage",
        "GPU-Util",
        "Compute M.",
    ]);
    for row in rows {
        let gpu = &row.view.gpu;
        let memory = format!(
            "{}MiB / {}MiB",
            row.memory.used.floor_mib(),
            row.memory.total.floor_mib()
        );
        let memory = if gpu.unified {
            "Not Supported"
        } else {
            &memory
        };
        let (bus, load) = (
            format!("00000000:{:02X}:00.0", row.bus),
            format!("{}%", row.utilization()),
        );
        out += &columns([
            &row.index.to_string(),
            &clip(&gpu.name, 25),
            &bus,
            memory,
            &load,
            row.compute_mode(),
        ]);
    }
    out += &(rule.clone() + &line("Processes:".into()));
    let columns = |[gpu, pid, kind, name, memory]: [&str; 5]| {
        line(format!(
            "{gpu:>3} {pid:>9} {kind:>6}   {name:<60} {memory:>15}"
        ))
    };
    out += &columns(["GPU", "PID", "Type", "Process name", "GPU Memory"]);
    for (row, process) in rows
        .iter()
        .flat_map(|row| row.seen.iter().map(move |process| (row, process)))
    {
        let kind = if matches!(process.role, Role::Client { .. }) {
            "M+C"
        } else {
            "C"
        };
        let (pid, used) = (process.pid, format!("{}MiB", process.used.floor_mib()));
        out += &columns([
            &row.index.to_string(),
            &pid.to_string(),
            kind,
            &process.name,
            &used,
        ]);
    }
    Ok(out + &rule)
}
