//! The simulated `nvidia-smi`. It prints the usual table, the list of `-L`, and the CSV of
//! `--query-gpu` and `--query-compute-apps`.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow, bail};
use nvml_wrapper::Nvml;
use tranche_api::{text::clip, units::Bytes};

use crate::{
    hardware::{cuda_version, pci_bus_id},
    process::pid_namespace,
    version,
    wire::{GpuView, Node, Process, Request, Role, Root},
};

const NO_DRIVER: &str =
    "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.";

/// All that is shown of one GPU.
struct Row {
    /// Its position among the GPUs that the caller can see.
    index: usize,
    bus_id: String,
    view: GpuView,
    visible_processes: Vec<Process>,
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

    /// Used when NVML cannot be loaded, because the driver root is not on the loader's path.
    fn from_daemon(view: &GpuView) -> Self {
        let total = view.gpu.total;
        let reserved = view.gpu.reserved;
        let used = view.processes.iter().map(|process| process.used).sum();
        Self {
            total,
            reserved,
            used,
            free: total - reserved - used,
        }
    }
}

/// The name of an `nvmlComputeMode_t`.
pub fn compute_mode_name(mode: u32) -> &'static str {
    match mode % 4 {
        0 => "Default",
        1 => "Exclusive_Thread",
        2 => "Prohibited",
        _ => "Exclusive_Process",
    }
}

/// As with the real tool, a container sees only its own processes, under its own PIDs.
fn visible_processes(processes: &[Process], host_namespace: &str) -> Vec<Process> {
    let own_namespace = pid_namespace("self");
    if own_namespace == host_namespace {
        return processes.to_vec();
    }
    let mut visible = Vec::new();
    for process in processes {
        if let Some((namespace, pid)) = &process.inner
            && *namespace == own_namespace
        {
            visible.push(Process {
                pid: *pid,
                ..process.clone()
            });
        }
    }
    visible
}

/// Returns what `nvidia-smi` prints for these arguments.
pub fn run(arguments: &[String]) -> Result<String> {
    let root = Root::own().context(NO_DRIVER)?;
    let node: Node = root.call(&Request::Node).map_err(|_| anyhow!(NO_DRIVER))?;
    if !version::matches_kernel_module(&node) {
        bail!("Failed to initialize NVML: Driver/library version mismatch");
    }
    let rows = read_rows(&root, &node)?;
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
        return csv(fields, format, &rows, |row, field| {
            gpu_cell(row, &node.driver, field)
        });
    }
    if let Some(fields) = option("--query-compute-apps=") {
        let processes = rows.iter().flat_map(|row| &row.visible_processes);
        return csv(fields, format, processes, process_cell);
    }
    match arguments {
        [] => Ok(table(&node.driver, &rows)),
        [flag] if flag == "-L" || flag == "--list-gpus" => list(&root, &rows),
        _ => bail!(
            "The simulated nvidia-smi takes no option, -L, --query-gpu= or --query-compute-apps=."
        ),
    }
}

fn read_rows(root: &Root, node: &Node) -> Result<Vec<Row>> {
    let nvml = Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .init()
        .ok();
    let mut rows = Vec::new();
    for (position, gpu) in node.gpus.iter().enumerate() {
        if !root.sees(gpu) {
            continue;
        }
        let index = rows.len();
        let Ok(view) = root.call::<GpuView>(&Request::Gpu(position)) else {
            bail!("Unable to determine the device handle for GPU{index}: GPU is lost.");
        };
        let memory = nvml
            .as_ref()
            .and_then(|nvml| Memory::from_nvml(nvml, &view.gpu.uuid))
            .unwrap_or_else(|| Memory::from_daemon(&view));
        rows.push(Row {
            index,
            bus_id: pci_bus_id(position),
            visible_processes: visible_processes(&view.processes, &node.pid_namespace),
            view,
            memory,
        });
    }
    Ok(rows)
}

/// One value in CSV output. The format `nounits` leaves out its unit.
struct Cell {
    value: String,
    unit: &'static str,
}

impl Cell {
    fn with_unit(value: impl ToString, unit: &'static str) -> Self {
        Self {
            value: value.to_string(),
            unit,
        }
    }

    fn plain(value: impl ToString) -> Self {
        Self::with_unit(value, "")
    }

    fn mib(bytes: Bytes) -> Self {
        Self::with_unit(bytes.floor_mib(), " MiB")
    }
}

fn gpu_cell(row: &Row, driver: &str, field: &str) -> Option<Cell> {
    let gpu = &row.view.gpu;
    let memory = |bytes: Bytes| {
        if gpu.unified {
            Cell::plain("[N/A]")
        } else {
            Cell::mib(bytes)
        }
    };
    Some(match field {
        "index" => Cell::plain(row.index),
        "name" | "gpu_name" => Cell::plain(&gpu.name),
        "uuid" | "gpu_uuid" => Cell::plain(&gpu.uuid),
        "driver_version" => Cell::plain(driver),
        "compute_cap" => {
            let version = gpu.compute_capability;
            Cell::plain(format!("{}.{}", version.major(), version.minor()))
        }
        "compute_mode" => Cell::plain(compute_mode_name(row.view.compute_mode)),
        "memory.total" => memory(row.memory.total),
        "memory.reserved" => memory(row.memory.reserved),
        "memory.used" => memory(row.memory.used),
        "memory.free" => memory(row.memory.free),
        "utilization.gpu" => Cell::with_unit(row.view.utilization(), " %"),
        _ => return None,
    })
}

fn process_cell(process: &Process, field: &str) -> Option<Cell> {
    Some(match field {
        "pid" => Cell::plain(process.pid),
        "name" | "process_name" => Cell::plain(&process.name),
        "gpu_uuid" => Cell::plain(&process.device),
        "used_memory" | "used_gpu_memory" => Cell::mib(process.used),
        _ => return None,
    })
}

/// Prints a line for each item. `cell_of` returns `None` for a field that it does not know.
fn csv<'a, Item: 'a>(
    fields: &str,
    format: &str,
    items: impl IntoIterator<Item = &'a Item>,
    cell_of: impl Fn(&Item, &str) -> Option<Cell>,
) -> Result<String> {
    let mut out = String::new();
    if !format.contains("noheader") {
        writeln!(out, "{}", fields.replace(',', ", "))?;
    }
    for item in items {
        let mut cells = Vec::new();
        for field in fields.split(',') {
            let cell = cell_of(item, field)
                .with_context(|| format!("Field \"{field}\" is not a valid field to query."))?;
            let unit = if format.contains("nounits") {
                ""
            } else {
                cell.unit
            };
            cells.push(cell.value + unit);
        }
        writeln!(out, "{}", cells.join(", "))?;
    }
    Ok(out)
}

fn list(root: &Root, rows: &[Row]) -> Result<String> {
    let mut out = String::new();
    for row in rows {
        let gpu = &row.view.gpu;
        writeln!(out, "GPU {}: {} (UUID: {})", row.index, gpu.name, gpu.uuid)?;
        let visible_instances = gpu
            .instances
            .iter()
            .filter(|instance| root.sees_instance(gpu, instance));
        for (index, instance) in visible_instances.enumerate() {
            writeln!(
                out,
                "  MIG {:<11} Device {index:>2}: (UUID: {})",
                instance.profile, instance.uuid
            )?;
        }
    }
    Ok(out)
}

fn table(driver: &str, rows: &[Row]) -> String {
    let mut out = String::new();
    let border = format!("+{}+\n", "-".repeat(101));
    for section in [version_lines(driver), gpu_lines(rows), process_lines(rows)] {
        out += &border;
        for line in section {
            out += &format!("| {line:<99} |\n");
        }
    }
    out + &border
}

fn version_lines(driver: &str) -> Vec<String> {
    let cuda = cuda_version(driver);
    let cuda = format!("CUDA Version: {}.{}", cuda / 1000, cuda % 1000 / 10);
    vec![format!(
        "NVIDIA-SMI {driver} (simulated)    Driver Version: {driver}    {cuda}"
    )]
}

fn gpu_lines(rows: &[Row]) -> Vec<String> {
    let columns = |[gpu, name, bus, memory, load, mode]: [&str; 6]| {
        format!("{gpu:>3}  {name:<25} {bus:<16} {memory:>23} {load:>8}  {mode}")
    };
    let headings = [
        "GPU",
        "Name",
        "Bus-Id",
        "Memory-Usage",
        "GPU-Util",
        "Compute M.",
    ];
    let mut lines = vec![columns(headings)];
    for row in rows {
        let memory = if row.view.gpu.unified {
            "Not Supported".to_owned()
        } else {
            let used = row.memory.used.floor_mib();
            let total = row.memory.total.floor_mib();
            format!("{used}MiB / {total}MiB")
        };
        lines.push(columns([
            &row.index.to_string(),
            &clip(&row.view.gpu.name, 25),
            &row.bus_id,
            &memory,
            &format!("{}%", row.view.utilization()),
            compute_mode_name(row.view.compute_mode),
        ]));
    }
    lines
}

fn process_lines(rows: &[Row]) -> Vec<String> {
    let columns = |[gpu, pid, kind, name, memory]: [&str; 5]| {
        format!("{gpu:>3} {pid:>9} {kind:>6}   {name:<60} {memory:>15}")
    };
    let headings = ["GPU", "PID", "Type", "Process name", "GPU Memory"];
    let mut lines = vec!["Processes:".to_owned(), columns(headings)];
    for row in rows {
        for process in &row.visible_processes {
            let kind = match process.role {
                Role::Client { .. } => "M+C",
                Role::Plain | Role::Server => "C",
                Role::Graphics => "G",
            };
            lines.push(columns([
                &row.index.to_string(),
                &process.pid.to_string(),
                kind,
                &process.name,
                &format!("{}MiB", process.used.floor_mib()),
            ]));
        }
    }
    lines
}
