//! The simulator's daemon on a node. It installs the driver root, answers the requests of the
//! libraries and tools in it, and removes the root when it is told to stop.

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
use serde_json::Value;
use tranche_api::products::DEFAULT_DRIVER;

use crate::{
    hardware,
    kernel::Kernel,
    layout::{Installation, Layout},
    machine::{Caller, Machine},
    process,
    wire::{Code, Connection, Fault, Request, SOCKET, nvml_error},
};

/// Marks a directory as the simulator's own, which it may empty.
const OWNERSHIP_MARKER: &str = ".tranche-sim";

const NVIDIA_PCI_VENDOR: &str = "0x10de";
const DISPLAY_CONTROLLER_PCI_CLASS: &str = "0x03";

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

/// What the threads of all connections share.
struct Daemon {
    machine: Mutex<Machine>,
    /// Wakes the NVML requests that [`Fault::Hang`] has blocked.
    fault_injected: Condvar,
    installation: Mutex<Installation>,
    kernel: Kernel,
}

/// Installs a driver root in `dir`, and serves it until SIGTERM or SIGINT.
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
    // If the node has just changed pools, the old pool's daemon may still be cleaning up.
    let lock = File::open(dir)?;
    lock.lock()?;
    let stop_signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    stop_signals.thread_block()?;
    empty_dir(dir)?;
    fs::write(dir.join(OWNERSHIP_MARKER), "")?;

    let mut installation = Installation::new(dir, options.layout)?;
    let listener = listen(&installation.system.join(SOCKET))?;
    let kernel = Kernel::new(&installation.system);
    kernel.load(&options.driver_version, &gpus)?;
    installation.install(&options.driver_version)?;
    println!("simulating {} GPUs in {}", gpus.len(), dir.display());

    let machine = Mutex::new(Machine::new(
        options.driver_version,
        gpus,
        process::pid_namespace("self"),
    ));
    let daemon = Arc::new(Daemon {
        machine,
        fault_injected: Condvar::new(),
        installation: Mutex::new(installation),
        kernel,
    });
    accept_in_background(daemon.clone(), listener);
    stop_signals.wait()?;
    daemon.installation.lock().uninstall();
    daemon.kernel.unload();
    empty_dir(dir)
}

fn listen(socket: &Path) -> Result<UnixListener> {
    if let Some(parent) = socket.parent() {
        fs::create_dir_all(parent)?;
    }
    let listener =
        UnixListener::bind(socket).with_context(|| format!("listening on {}", socket.display()))?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o666))?;
    Ok(listener)
}

fn accept_in_background(daemon: Arc<Daemon>, listener: UnixListener) {
    thread::spawn(move || {
        for (connection_id, stream) in (0..).zip(listener.incoming().flatten()) {
            let daemon = daemon.clone();
            thread::spawn(move || daemon.serve_connection(connection_id, stream));
        }
    });
}

/// Whether `text` has the form of a driver version, such as `580.65.06`.
pub fn is_version(text: &str) -> bool {
    text.contains('.') && text.split('.').all(|part| part.parse::<u32>().is_ok())
}

fn has_real_gpu(pci_devices: &Path) -> bool {
    let Ok(devices) = fs::read_dir(pci_devices) else {
        return false;
    };
    devices
        .flatten()
        .any(|device| is_nvidia_gpu(&device.path()))
}

fn is_nvidia_gpu(pci_device: &Path) -> bool {
    let read = |file| fs::read_to_string(pci_device.join(file)).unwrap_or_default();
    read("vendor").starts_with(NVIDIA_PCI_VENDOR)
        && read("class").starts_with(DISPLAY_CONTROLLER_PCI_CLASS)
}

/// Removes everything in `dir`, but only if the simulator has marked it as its own.
fn empty_dir(dir: &Path) -> Result<()> {
    let mut entries: Vec<_> = fs::read_dir(dir)?.collect::<Result<_, _>>()?;
    ensure!(
        entries.is_empty() || dir.join(OWNERSHIP_MARKER).exists(),
        "{} holds other files; use an empty directory",
        dir.display()
    );
    // The marker goes last, so that the next daemon can finish an interrupted cleanup.
    entries.sort_by_key(|entry| entry.file_name() == OWNERSHIP_MARKER);
    for entry in entries {
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

impl Daemon {
    /// Answers one process's requests until it hangs up, and then frees what it held.
    fn serve_connection(&self, connection_id: u64, stream: UnixStream) {
        let Ok(peer) = getsockopt(&stream, PeerCredentials) else {
            return;
        };
        let mut caller = Caller {
            connection: connection_id,
            pid: peer.pid() as u32,
            uid: peer.uid(),
            ..Caller::default()
        };
        let mut connection = Connection::from(stream);
        while let Ok(request) = connection.receive::<Request>() {
            // Only these two requests need to know more of the caller than its credentials.
            if matches!(request, Request::Open { .. } | Request::TotalMemory { .. }) {
                caller.cgroup = process::cgroup_name(caller.pid);
                caller.name = process::name(caller.pid);
                caller.pid_in_own_namespace = process::pid_in_own_namespace(caller.pid);
            }
            let reply = self.answer(&caller, request);
            if connection.send(&reply).is_err() {
                break;
            }
        }
        self.machine.lock().close(connection_id);
    }

    fn answer(&self, caller: &Caller, request: Request) -> Result<Value, Code> {
        if matches!(request, Request::Gpu(_)) {
            let query_time = self.machine.lock().query_time;
            thread::sleep(query_time);
        }
        let mut machine = self.machine.lock();
        if blocks_while_nvml_hangs(&request) {
            self.fault_injected
                .wait_while(&mut machine, |machine| machine.hanging);
        }
        let reply = machine.handle(caller, request.clone(), Instant::now())?;
        if matches!(request, Request::Inject(_)) {
            self.fault_injected.notify_all();
        }
        if let Err(error) = self.update_files(&request, &machine) {
            eprintln!("{error:#}");
            return Err(nvml_error::DRIVER_NOT_LOADED);
        }
        Ok(reply)
    }

    /// Makes the changes to the driver root that go with a request.
    fn update_files(&self, request: &Request, machine: &Machine) -> Result<()> {
        let mut installation = self.installation.lock();
        match request {
            Request::LoadUvm => self.kernel.load_uvm()?,
            Request::Inject(Fault::Xid { gpu, xid }) => self.kernel.log_xid(*gpu, *xid)?,
            Request::Inject(Fault::Uninstall) => {
                installation.uninstall();
                self.kernel.unload();
            }
            Request::Inject(Fault::Driver { version }) => {
                installation.uninstall();
                self.kernel.load(version, &machine.gpus)?;
                installation.install(version)?;
            }
            Request::Inject(Fault::UpgradePackages { version }) => installation.install(version)?,
            Request::Inject(Fault::Reboot) => {
                installation.uninstall();
                self.kernel.boot(&machine.driver, &machine.gpus)?;
                installation.install(&machine.driver)?;
            }
            _ => {}
        }
        Ok(())
    }
}

fn blocks_while_nvml_hangs(request: &Request) -> bool {
    matches!(
        request,
        Request::Gpu(_)
            | Request::Event(_)
            | Request::SetComputeMode { .. }
            | Request::CgroupLimit { .. }
    )
}
