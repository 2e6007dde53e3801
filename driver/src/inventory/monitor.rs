//! The thread that watches the GPUs through NVML. It sends out the inventory and a sample of each
//! GPU's processes.
//!
//! NVML has to be polled, and a call to it can hang. So the driver's other tasks read only these
//! results, and a task beside the thread withdraws all GPUs when the thread stops making progress.

use std::{
    collections::BTreeMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tranche_api::status::Problem;

use super::{
    decision::{InventoryInputs, TenantsByUuid},
    devices::{Inventory, problem},
    mps_probe::{self, MpsProbe},
    tracker::Tracker,
    watch::InventoryWatch,
};
use crate::{
    config::Config,
    host::{
        failpoint,
        filesystem::Host,
        gpu::Sample,
        mps,
        nvml::{self, Library, XidWatch},
        paths::Paths,
        root::{self, DriverRoot, Location},
    },
};

const TICK: Duration = Duration::from_secs(1);
/// This is long enough for NVML to start on eight GPUs without persistence mode.
const HANG_TIMEOUT: Duration = Duration::from_secs(15);
/// A program can cause XIDs without end, and must not keep the thread from sampling.
const MAX_QUEUED_XIDS: usize = 256;

/// The latest sample of each device, by device name.
pub(crate) type Samples = BTreeMap<String, Sample>;

/// Why the node has no inventory at present.
#[derive(Debug)]
enum Unavailable {
    /// The node has no NVIDIA GPU, which is not a problem.
    NoGpu,
    Problem(Problem),
}

impl From<nvml::Error> for Unavailable {
    fn from(error: nvml::Error) -> Self {
        let message = format!(
            "NVML fails ({error}), so no GPU is offered; check that nvidia-smi works on the node"
        );
        Self::Problem(problem("NvmlFailed", message))
    }
}

impl From<Unavailable> for Inventory {
    fn from(unavailable: Unavailable) -> Self {
        match unavailable {
            Unavailable::NoGpu => Self::default(),
            Unavailable::Problem(problem) => Self::empty(vec![problem]),
        }
    }
}

/// The channels through which the monitor's results reach the other tasks.
pub(crate) struct Outputs {
    inventory: watch::Sender<Option<Arc<Inventory>>>,
    samples: watch::Sender<Arc<Samples>>,
    /// When the thread last made progress.
    heartbeat: Mutex<Instant>,
}

impl Outputs {
    pub fn new() -> Self {
        Self {
            inventory: watch::Sender::default(),
            samples: watch::Sender::default(),
            heartbeat: Mutex::new(Instant::now()),
        }
    }

    pub fn inventory(&self) -> InventoryWatch {
        InventoryWatch {
            receiver: self.inventory.subscribe(),
        }
    }

    pub fn samples(&self) -> watch::Receiver<Arc<Samples>> {
        self.samples.subscribe()
    }

    /// Records progress, and returns whether the GPUs may have been withdrawn for the lack of it.
    fn beat(&self) -> bool {
        let previous = std::mem::replace(&mut *self.heartbeat.lock(), Instant::now());
        previous.elapsed() > HANG_TIMEOUT
    }

    fn send_inventory(&self, inventory: Inventory) {
        self.inventory.send_if_modified(|current| {
            if current.as_deref() == Some(&inventory) {
                return false;
            }
            let devices = inventory.devices.len();
            tracing::info!(devices, problems = ?inventory.problems, "inventory changed");
            *current = Some(Arc::new(inventory));
            true
        });
    }

    fn withdraw_all(&self, reason: Unavailable) {
        self.send_inventory(reason.into());
        self.samples.send_replace(Arc::default());
    }

    pub async fn withdraw_while_nvml_hangs(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            // Under the lock, so that this cannot overwrite the results of a thread that recovers.
            let heartbeat = self.heartbeat.lock();
            if heartbeat.elapsed() > HANG_TIMEOUT {
                let message = format!(
                    "NVML has not answered for {HANG_TIMEOUT:?}, so no GPU is offered; see the \
                     kernel log"
                );
                self.withdraw_all(Unavailable::Problem(problem("NvmlHanging", message)));
            }
        }
    }
}

/// One installation of NVIDIA's driver, with its NVML opened.
struct Installation {
    library: Library,
    location: Location,
}

pub struct GpuMonitor {
    node: String,
    host: Host,
    config: Arc<Config>,
    tenants: Box<dyn Fn() -> TenantsByUuid + Send>,
    tracker: Tracker,
    has_seen_driver: bool,
}

/// Takes one look at this machine's GPUs, as if none had tenants.
pub fn discover(node: &str, host: Host, config: Config) -> Inventory {
    GpuMonitor::new(node, host, Arc::new(config), TenantsByUuid::new).discover()
}

impl GpuMonitor {
    pub(crate) fn new(
        node: &str,
        host: Host,
        config: Arc<Config>,
        tenants: impl Fn() -> TenantsByUuid + Send + 'static,
    ) -> Self {
        Self {
            node: node.into(),
            host,
            config,
            tenants: Box::new(tenants),
            tracker: Tracker::default(),
            has_seen_driver: false,
        }
    }

    /// Takes one look, on the calling thread.
    pub(crate) fn discover(&mut self) -> Inventory {
        let result = self.open().and_then(|installation| {
            let probe = self.probe_mps(&installation);
            self.take_snapshot(&installation, &probe)
        });
        result.unwrap_or_else(Inventory::from)
    }

    /// Starts the thread. The returned future completes only if the thread has panicked.
    pub(crate) fn spawn(mut self, outputs: Arc<Outputs>, paths: Paths) -> impl Future<Output = ()> {
        let (is_alive, has_ended) = oneshot::channel::<()>();
        thread::spawn(move || {
            let _is_alive = is_alive;
            loop {
                outputs.beat();
                let result = self
                    .open()
                    .and_then(|installation| self.follow(&installation, &outputs, &paths));
                if let Err(reason) = result {
                    outputs.withdraw_all(reason);
                    thread::sleep(TICK);
                }
            }
        });
        async {
            let _ = has_ended.await;
        }
    }

    fn open(&mut self) -> Result<Installation, Unavailable> {
        let location = root::locate(&self.host, &self.config).ok_or_else(|| self.no_driver())?;
        self.has_seen_driver = true;
        let root = DriverRoot::read(&self.host, &self.config, &location);
        let library = Library::open(&self.host.local(&root.nvml))?;
        Ok(Installation { library, location })
    }

    fn no_driver(&self) -> Unavailable {
        if !self.has_seen_driver && !self.host.has_nvidia_card() {
            return Unavailable::NoGpu;
        }
        let roots = root::searched_roots(&self.config);
        let roots: Vec<_> = roots.iter().map(|root| root.to_string_lossy()).collect();
        let message = format!(
            "no libnvidia-ml.so.1 under {}, so no GPU is offered; install NVIDIA's driver, or set \
             driver.config.driverRoots",
            roots.join(", ")
        );
        Unavailable::Problem(problem("NoNvidiaDriver", message))
    }

    fn probe_mps(&self, installation: &Installation) -> MpsProbe {
        let host = self.host.clone();
        let config = self.config.clone();
        let location = installation.location.clone();
        MpsProbe::start(mps_probe::BACKOFF, move || {
            // The root is read each time, because the MPS tools can be installed after NVML.
            mps::check_multi_user(&host, &DriverRoot::read(&host, &config, &location))
        })
    }

    fn take_snapshot(
        &mut self,
        installation: &Installation,
        probe: &MpsProbe,
    ) -> Result<Inventory, Unavailable> {
        let snapshot = installation.library.snapshot()?;
        let root = DriverRoot::read(&self.host, &self.config, &installation.location);
        let inputs = InventoryInputs {
            node: &self.node,
            config: &self.config,
            root: &root,
            no_mps: probe.error().map(ToString::to_string),
            tenants: &(self.tenants)(),
            mig_minors: &root.mig_minors(&self.host),
            pcie_root: &|bus_id| self.host.pcie_root(bus_id),
        };
        Ok(self
            .tracker
            .observe_snapshot(&snapshot, &inputs, Instant::now()))
    }

    /// Runs until NVIDIA's files are replaced or NVML fails.
    fn follow(
        &mut self,
        installation: &Installation,
        outputs: &Outputs,
        paths: &Paths,
    ) -> Result<(), Unavailable> {
        let library = &installation.library;
        outputs.beat();
        let mut probe = self.probe_mps(installation);
        outputs.beat();
        let mut xids = XidWatch::default();
        let mut watched_gpus = BTreeMap::new();
        self.tracker.request_snapshot();

        while root::locate(&self.host, &self.config).as_ref() == Some(&installation.location) {
            failpoint::panic_at(paths, "monitor-panics");
            let tick_end = Instant::now() + TICK;
            if probe.update() || self.tracker.is_snapshot_due(Instant::now()) {
                let inventory = self.take_snapshot(installation, &probe)?;
                // A GPU that was lost has to be registered again when it returns.
                let gpus = self.health_by_uuid();
                if gpus != watched_gpus {
                    let uuids: Vec<String> = gpus.keys().cloned().collect();
                    let earlier = std::mem::replace(&mut xids, library.watch_xids(&uuids));
                    self.read_queued_xids(&earlier);
                    watched_gpus = gpus;
                }
                outputs.beat();
                outputs.send_inventory(inventory);
            }
            self.sample(library, outputs);
            self.wait_for_xids(&xids, tick_end);
            // Sampling can use up the whole tick, and XIDs still have to be read then.
            self.read_queued_xids(&xids);
        }
        Ok(())
    }

    /// Tells for each physical GPU whether it is in service.
    fn health_by_uuid(&self) -> BTreeMap<String, bool> {
        let devices = self.tracker.devices().iter();
        devices
            .map(|device| (device.gpu_uuid().into(), device.offer.fault.is_none()))
            .collect()
    }

    fn sample(&mut self, library: &Library, outputs: &Outputs) {
        let mut samples = Samples::new();
        for device in self.tracker.devices() {
            if let Ok(sample) = library.sample(&device.offer.uuid) {
                samples.insert(device.offer.name.clone(), sample);
            }
        }
        let has_hung = outputs.beat();
        if has_hung || samples.len() < self.tracker.devices().len() {
            self.tracker.request_snapshot();
        }
        outputs.samples.send_replace(Arc::new(samples));
    }

    /// Returns at `deadline`, or earlier if a GPU goes out of service.
    fn wait_for_xids(&mut self, xids: &XidWatch, deadline: Instant) {
        while let Some(timeout) = deadline.checked_duration_since(Instant::now()) {
            if xids.next(timeout).is_some_and(|xid| self.observe_xid(&xid)) {
                return;
            }
        }
    }

    fn read_queued_xids(&mut self, xids: &XidWatch) {
        let queued = std::iter::from_fn(|| xids.next(Duration::ZERO));
        for xid in queued.take(MAX_QUEUED_XIDS) {
            self.observe_xid(&xid);
        }
    }

    /// Returns whether the XID takes its GPU out of service.
    fn observe_xid(&mut self, xid: &nvml::Xid) -> bool {
        let health = &self.config.health;
        let fault = self
            .tracker
            .observe_xid(&xid.gpu_uuid, xid.code, health, Instant::now());
        tracing::warn!(gpu = xid.gpu_uuid, xid = xid.code, fault, "XID");
        fault
    }
}
