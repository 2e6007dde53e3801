//! The node's daemon: installs the root, serves the machine, and removes both when told to stop.

use std::{
    fs::{self, File},
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    signal::{SigSet, Signal},
    socket::{getsockopt, sockopt::PeerCredentials},
};
use parking_lot::{Condvar, Mutex};
use tranche_api::cards::DEFAULT_DRIVER;

use crate::{
    hardware,
    layout::{Installation, Layout},
    machine::{Caller, Machine},
    visible::pid_namespace,
    wire::{Connection, Fault, Request, SOCKET, nvml_error},
};

/// Marks a directory as the simulator's own, which it may empty.
const OWNED: &str = ".tranche-sim";

#[derive(clap::Args)]
pub struct Options {
    /// Models and counts, as in t4:2,h100, or a JSON list of the chart's `gpus` entries
    #[arg(long)]
    gpus: String,
    #[arg(long, default_value = DEFAULT_DRIVER)]
    driver_version: String,
    #[arg(long, value_enum, default_value = "ubuntu")]
    layout: Layout,
    /// The UUIDs follow from it
    #[arg(long, env = "NODE_NAME", default_value = "local")]
    node: String,
    /// Run although the machine has an NVIDIA GPU
    #[arg(long)]
    beside_real_gpus: bool,
    #[arg(long, default_value = "/sys/bus/pci/devices", hide = true)]
    pci: PathBuf,
}

struct Shared {
    machine: Mutex<Machine>,
    changed: Condvar,
    installation: Mutex<Installation>,
}

pub fn serve(dir: &Path, options: Options) -> Result<()> {
    ensure!(
        options.beside_real_gpus || !has_real_gpu(&options.pci),
        "node {} has a real NVIDIA GPU, which a simulated pool would hide; remove its \
         tranche.dev/simulated-pool label",
        options.node
    );
    ensure!(
        is_version(&options.driver_version),
        "{:?} is not a driver version such as {DEFAULT_DRIVER}",
        options.driver_version
    );
    let gpus = hardware::parse(&options.node, &options.gpus)?;
    fs::create_dir_all(dir)?;
    // After a relabel, the former pool's daemon may still be cleaning up.
    let lock = File::open(dir)?;
    lock.lock()?;
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop.thread_block()?;
    empty(dir)?;
    fs::write(dir.join(OWNED), "")?;

    let mut installation = Installation::new(dir, options.layout)?;
    let socket = installation.system.join(SOCKET);
    socket.parent().map_or(Ok(()), fs::create_dir_all)?;
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("listening on {}", socket.display()))?;
    fs::set_permissions(&socket, fs::Permissions::from_mode(0o666))?;
    installation.install(&options.driver_version, &gpus)?;
    println!("simulating {} GPUs in {}", gpus.len(), dir.display());

    let machine = Mutex::new(Machine::new(
        options.driver_version,
        gpus,
        pid_namespace("self"),
    ));
    let shared = Arc::new(Shared {
        machine,
        changed: Condvar::new(),
        installation: Mutex::new(installation),
    });
    let serving = shared.clone();
    thread::spawn(move || {
        for (number, stream) in (0..).zip(listener.incoming().flatten()) {
            let shared = serving.clone();
            thread::spawn(move || converse(&shared, number, stream));
        }
    });
    stop.wait()?;
    shared.installation.lock().uninstall();
    empty(dir)
}

pub fn is_version(text: &str) -> bool {
    text.contains('.') && text.split('.').all(|part| part.parse::<u32>().is_ok())
}

fn has_real_gpu(pci: &Path) -> bool {
    let starts =
        |path: PathBuf, prefix| fs::read_to_string(path).is_ok_and(|text| text.starts_with(prefix));
    let mut devices = fs::read_dir(pci)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    devices.any(|device| {
        starts(device.join("vendor"), "0x10de") && starts(device.join("class"), "0x03")
    })
}

fn empty(dir: &Path) -> Result<()> {
    let mut entries: Vec<_> = fs::read_dir(dir)?.collect::<Result<_, _>>()?;
    ensure!(
        entries.is_empty() || dir.join(OWNED).exists(),
        "{} holds other files; use an empty directory",
        dir.display()
    );
    entries.sort_by_key(|entry| entry.file_name() == OWNED);
    for entry in entries {
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())
        } else {
            fs::remove_file(entry.path())
        }?;
    }
    Ok(())
}

fn converse(shared: &Shared, number: u64, stream: UnixStream) {
    let Ok(peer) = getsockopt(&stream, PeerCredentials) else {
        return;
    };
    let mut caller = Caller {
        connection: number,
        pid: peer.pid() as u32,
        uid: peer.uid(),
        ..Caller::default()
    };
    let mut connection = Connection::from(stream);
    while let Ok(request) = connection.receive::<Request>() {
        if matches!(request, Request::Open { .. } | Request::TotalMemory { .. }) {
            // The kernel can cut a process's name in the middle of a character.
            let read = |file| {
                String::from_utf8_lossy(
                    &fs::read(format!("/proc/{}/{file}", caller.pid)).unwrap_or_default(),
                )
                .into_owned()
            };
            let cgroups = read("cgroup");
            let line = cgroups
                .lines()
                .find(|line| line.contains(":memory:"))
                .or(cgroups.lines().last());
            caller.cgroup = line
                .and_then(|line| line.rsplit('/').next())
                .unwrap_or_default()
                .into();
            caller.name = read("comm").trim().into();
            let status = read("status");
            let pids = status
                .lines()
                .find(|line| line.starts_with("NSpid:"))
                .unwrap_or_default();
            let inner = pids
                .split_whitespace()
                .last()
                .and_then(|pid| pid.parse().ok());
            caller.inner = inner.map(|pid| (pid_namespace(&caller.pid.to_string()), pid));
        }
        if matches!(request, Request::Gpu(_)) {
            let query_time = shared.machine.lock().query_time;
            thread::sleep(query_time);
        }
        let mut machine = shared.machine.lock();
        if matches!(
            request,
            Request::Gpu(_)
                | Request::Event(_)
                | Request::SetComputeMode { .. }
                | Request::CgroupLimit { .. }
        ) {
            shared
                .changed
                .wait_while(&mut machine, |machine| machine.hanging);
        }
        let mut reply = machine.handle(&caller, request.clone(), Instant::now());
        if let (Request::Inject(fault), Ok(_)) = (request, &reply) {
            shared.changed.notify_all();
            let mut installation = shared.installation.lock();
            match fault {
                Fault::Uninstall => installation.uninstall(),
                Fault::Driver { .. } | Fault::Reboot => {
                    if let Err(error) = installation.install(&machine.driver, &machine.gpus) {
                        eprintln!("{error:#}");
                        reply = Err(nvml_error::DRIVER_NOT_LOADED);
                    }
                }
                _ => {}
            }
        }
        drop(machine);
        if connection.send(&reply).is_err() {
            break;
        }
    }
    shared.machine.lock().close(number);
}
