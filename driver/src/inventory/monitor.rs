//! The thread that watches the GPUs through NVML, which has to be polled. It sends out the
//! inventory and a sample of each GPU's processes.
//!
//! It runs three nested loops. The outer one finds an installation of NVIDIA's driver. The middle
//! one opens NVML anew whenever other GPUs are to be released. The inner one ticks once a second.

use std::{
    collections::BTreeMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::sync::{oneshot, watch};

use super::{
    controls::NodeControls,
    decision::TenantsByUuid,
    devices::{Inventory, problem},
    installation::{self, Files, Installation},
    missed_xids::MissedXids,
    mps_probe::MpsProbe,
    mps_trials::{MpsTrials, TrialOutcomes},
    outputs::{Outputs, Samples},
    own_processes,
    tracker::{GpuIndexes, Observation, Tracker},
    unavailable::Unavailable,
    xid_file::XidFile,
};
use crate::{
    config::Config,
    host::{
        device_nodes, failpoint,
        filesystem::Host,
        gpu::NvmlSnapshot,
        nvml::{self, Library, XidWatch},
        paths::Paths,
        root::DriverRoot,
    },
};

const TICK: Duration = Duration::from_secs(1);
const XID_INTERVAL: Duration = Duration::from_millis(250);
/// Tenants can request samples without end.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(40);
/// For failures that write to the kernel log, the pauses double up to this many ticks.
const MAX_PAUSE_TICKS: u32 = 60;
/// After a reboot the API server may itself wait for this node, so the GPUs cannot wait for it.
const FIRST_NODE_TIMEOUT: Duration = Duration::from_secs(5);
/// A program can cause XIDs without end, and must not keep the thread from sampling.
const MAX_QUEUED_XIDS: usize = 256;

/// Takes one look at this machine's GPUs, as if none had tenants.
pub fn discover(node: &str, host: Host, config: Config) -> Inventory {
    installation::look_once(node, host, Arc::new(config))
}

pub(crate) struct GpuMonitor {
    pub node: String,
    pub paths: Paths,
    pub config: Arc<Config>,
    pub tenants: Box<dyn Fn() -> TenantsByUuid + Send>,
    pub mps_trials: Arc<MpsTrials>,
    /// The value is `None` until the Node has been read.
    pub controls: watch::Receiver<Option<NodeControls>>,
    pub outputs: Arc<Outputs>,
}

impl GpuMonitor {
    /// Starts the thread, and completes only if that has panicked.
    pub async fn run(mut self) {
        let _ =
            tokio::time::timeout(FIRST_NODE_TIMEOUT, self.controls.wait_for(Option::is_some)).await;
        let (is_alive, has_ended) = oneshot::channel::<()>();
        thread::spawn(move || {
            let _is_alive = is_alive;
            MonitorThread::new(self).run()
        });
        let _ = has_ended.await;
    }
}

/// Why the inner loop has ended.
#[derive(PartialEq)]
enum Next {
    ReopenNvml,
    FindInstallation,
}

struct MonitorThread {
    monitor: GpuMonitor,
    host: Host,
    tracker: Tracker,
    xid_file: XidFile,
    missed_xids: MissedXids,
    had_driver: bool,
    /// What the Node asked for at the start of this tick.
    controls: Option<NodeControls>,
    /// What the trials had found by then.
    mps_trials: TrialOutcomes,
}

impl MonitorThread {
    fn new(monitor: GpuMonitor) -> Self {
        let xid_file = XidFile::load(&monitor.paths);
        let mut tracker = Tracker::default();
        tracker.restore_xids(xid_file.saved(), Instant::now());
        Self {
            host: monitor.paths.host(),
            missed_xids: MissedXids::new(&monitor.paths),
            monitor,
            tracker,
            xid_file,
            had_driver: false,
            controls: None,
            mps_trials: TrialOutcomes::default(),
        }
    }

    fn run(mut self) -> ! {
        let mut pause_ticks = 1;
        loop {
            self.monitor.outputs.beat();
            let Err(reason) = self.follow_installation() else {
                pause_ticks = 1;
                continue;
            };
            pause_ticks = match reason {
                Unavailable::DeviceNodes(_) | Unavailable::Outdated(_) => {
                    (2 * pause_ticks).min(MAX_PAUSE_TICKS)
                }
                _ => 1,
            };
            self.monitor.outputs.withdraw_all(reason);
            for _ in 0..pause_ticks {
                thread::sleep(TICK);
                self.monitor.outputs.beat();
                // The watchdog may have started since, and acts only when a sample comes.
                self.monitor.outputs.send_samples(Samples::none());
            }
        }
    }

    /// Fails while the GPU Operator has paused its clients.
    fn read_controls(&mut self) -> Result<(), Unavailable> {
        let latest = self.monitor.controls.borrow().clone();
        if latest != self.controls {
            self.controls = latest;
            self.tracker.request_snapshot();
        }
        match &self.controls {
            Some(controls) if controls.is_paused => Err(Unavailable::Paused),
            _ => Ok(()),
        }
    }

    /// Runs until NVIDIA's driver is replaced, or cannot be used.
    fn follow_installation(&mut self) -> Result<(), Unavailable> {
        self.read_controls()?;
        let GpuMonitor { node, config, .. } = &self.monitor;
        let installation = Installation::find(node, &self.host, config, self.had_driver)?;
        self.had_driver = true;
        self.ensure_device_nodes(&installation.root())?;
        self.tracker.start_over();
        let mut library = Some(installation.open_except(&GpuIndexes::new())?);
        self.monitor.outputs.beat();
        let mut probe = installation.probe_mps();

        while self.follow_gpus(&installation, library.as_ref(), &mut probe)? == Next::ReopenNvml {
            // NVML lets go of its GPUs only when it is closed altogether.
            drop(library.take());
            if !self.tracker.releases_all_gpus() {
                library = Some(installation.open_except(self.tracker.gpus_to_release())?);
            }
        }
        Ok(())
    }

    fn ensure_device_nodes(&self, root: &DriverRoot) -> Result<(), Unavailable> {
        // A node without a card can still have NVIDIA's packages, from its machine image.
        if !root.simulated && !self.host.has_nvidia_card() {
            return Ok(());
        }
        device_nodes::ensure_for_driver(&self.host, root).map_err(Unavailable::DeviceNodes)
    }

    /// `library` is `None` while all GPUs are released.
    fn follow_gpus(
        &mut self,
        installation: &Installation,
        library: Option<&Library>,
        probe: &mut MpsProbe,
    ) -> Result<Next, Unavailable> {
        let released = self.tracker.gpus_to_release().clone();
        let mut xids = XidWatch::default();
        let mut watched_gpus = BTreeMap::new();
        let mut was_outdated = false;
        let mut may_have_missed_xids = true;
        loop {
            failpoint::panic_at(&self.monitor.paths, "monitor-panics");
            let tick_end = Instant::now() + TICK;
            self.read_controls()?;
            let files = installation.files();
            if matches!(files, Files::Replaced) && !self.is_left_to_administrator(library) {
                self.read_queued_xids(&xids);
                return Ok(Next::FindInstallation);
            }
            let is_outdated = matches!(files, Files::Outdated(_));
            let earlier_trials =
                std::mem::replace(&mut self.mps_trials, self.monitor.mps_trials.outcomes());
            let has_changed =
                probe.update() || is_outdated != was_outdated || self.mps_trials != earlier_trials;
            was_outdated = is_outdated;

            if has_changed || self.tracker.is_snapshot_due(Instant::now()) {
                failpoint::stop_at(&self.monitor.paths, "monitor-stops-before-snapshot");
                let daemons_dir = self.monitor.paths.daemons_dir();
                let snapshot = library
                    .map(|library| {
                        own_processes::snapshot_without_them(&daemons_dir, || library.snapshot())
                    })
                    .transpose()
                    .map_err(Unavailable::Nvml)?;
                // A GPU does not answer while NVIDIA's driver is removed, and is not lost for that.
                if snapshot.is_some() && matches!(installation.files(), Files::Replaced) {
                    self.read_queued_xids(&xids);
                    return Ok(Next::FindInstallation);
                }
                // The probe runs beside the first snapshot, which a long wait would make stale.
                self.monitor.outputs.beat();
                if probe.wait_for_first_outcome() > TICK {
                    self.monitor.outputs.beat();
                    self.tracker.request_snapshot();
                    continue;
                }
                if let Some(fresh) = &snapshot
                    && self
                        .tracker
                        .detect_renumbering(fresh, &released, Instant::now())
                {
                    return Ok(Next::FindInstallation);
                }
                if let Some(fresh) = &snapshot
                    && std::mem::take(&mut may_have_missed_xids)
                {
                    self.catch_up_on_xids(&installation.root(), fresh);
                }
                let inventory =
                    self.take_inventory(installation, snapshot, &released, files, probe)?;
                // A GPU that was lost has to be registered again when it returns.
                let gpus = self.health_by_uuid();
                if let Some(library) = library
                    && gpus != watched_gpus
                {
                    let uuids: Vec<String> = gpus.keys().cloned().collect();
                    let earlier = std::mem::replace(&mut xids, library.watch_xids(&uuids));
                    self.read_queued_xids(&earlier);
                    watched_gpus = gpus;
                }
                self.monitor.outputs.beat();
                // A GPU that comes back from its release is offered only after a fresh look at it.
                if released.is_subset(self.tracker.gpus_to_release()) {
                    self.monitor.outputs.send_inventory(inventory);
                }
            }
            self.sample(library);
            if *self.tracker.gpus_to_release() != released {
                self.read_queued_xids(&xids);
                return Ok(Next::ReopenNvml);
            }
            self.finish_tick(library, &xids, tick_end);
        }
    }

    /// With all GPUs drained, someone may be reinstalling NVIDIA's driver. To load its modules in
    /// the middle of that would make it fail.
    fn is_left_to_administrator(&self, library: Option<&Library>) -> bool {
        let is_cordoned = |name| {
            self.controls
                .as_ref()
                .is_some_and(|controls| controls.cordoned.contains(name))
        };
        library.is_none()
            && self
                .tracker
                .devices()
                .iter()
                .all(|device| is_cordoned(&device.published.name))
    }

    fn take_inventory(
        &mut self,
        installation: &Installation,
        snapshot: Option<NvmlSnapshot>,
        released: &GpuIndexes,
        files: Files,
        probe: &MpsProbe,
    ) -> Result<Inventory, Unavailable> {
        let can_prepare = snapshot.is_some() && matches!(files, Files::Unchanged);
        let root = installation.root();
        if can_prepare {
            self.ensure_device_nodes(&root)?;
        }
        let observation = Observation {
            snapshot,
            released,
            cordoned: &self.controls.clone().unwrap_or_default().cordoned,
            is_outdated: matches!(files, Files::Outdated(_)),
        };
        let tenants = (self.monitor.tenants)();
        let mut inventory = installation.take_inventory(
            &root,
            &mut self.tracker,
            observation,
            probe,
            &self.mps_trials,
            &tenants,
        );
        inventory.is_provisional = self.controls.is_none();
        if let Err(error) = self.xid_file.save(self.tracker.xids()) {
            tracing::warn!("saving the XIDs: {error}");
        }
        if can_prepare {
            self.make_nodes_of_devices(&mut inventory);
        }
        if let Files::Outdated(mismatch) = files {
            // Without a root nothing is prepared, and the tenants' CDI specs are left alone.
            inventory.root = None;
            let outdated = Inventory::from(Unavailable::Outdated(mismatch));
            inventory.problems.splice(..0, outdated.problems);
        }
        Ok(inventory)
    }

    /// A MIG instance has device nodes of its own. A device that lacks one is not offered.
    fn make_nodes_of_devices(&self, inventory: &mut Inventory) {
        let Some(root) = &inventory.root else { return };
        for device in inventory
            .devices
            .iter_mut()
            .filter(|device| device.published.fault.is_none())
        {
            if let Err(error) = device_nodes::ensure(&self.host, root, &device.nodes) {
                let message = format!("{} is not offered: {error:#}", device.published.name);
                inventory.problems.push(problem("GpuNotOffered", message));
                *device = device.clone().unpublished();
            }
        }
    }

    /// Tells for each physical GPU that is not released whether it is healthy.
    fn health_by_uuid(&self) -> BTreeMap<String, bool> {
        let open = self
            .tracker
            .devices()
            .iter()
            .filter(|device| !device.is_released);
        open.map(|device| (device.gpu_uuid().into(), device.published.fault.is_none()))
            .collect()
    }

    fn sample(&mut self, library: Option<&Library>) {
        let mut samples = Samples::none();
        let mut has_failed = false;
        for device in self
            .tracker
            .devices()
            .iter()
            .filter(|device| !device.is_released)
        {
            match library.map(|library| library.sample(&device.published.uuid)) {
                Some(Ok(sample)) => {
                    samples
                        .by_device
                        .insert(device.published.name.clone(), sample);
                }
                Some(Err(_)) | None => has_failed = true,
            }
        }
        let has_hung = self.monitor.outputs.beat();
        if has_hung || has_failed {
            self.tracker.request_snapshot();
        }
        self.monitor.outputs.send_samples(samples);
    }

    /// Reads XIDs, and takes the samples that are requested. Returns at `deadline`, or earlier if a
    /// GPU goes out of service.
    fn finish_tick(&mut self, library: Option<&Library>, xids: &XidWatch, deadline: Instant) {
        while !self.read_queued_xids(xids)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if self
                .monitor
                .outputs
                .wait_for_request(left.min(XID_INTERVAL))
            {
                self.sample(library);
                thread::sleep(MIN_SAMPLE_INTERVAL);
            }
        }
    }

    /// Returns whether one of them takes its GPU out of service.
    fn read_queued_xids(&mut self, xids: &XidWatch) -> bool {
        let mut has_fault = false;
        for xid in std::iter::from_fn(|| xids.next()).take(MAX_QUEUED_XIDS) {
            has_fault |= self.observe_xid(&xid);
        }
        has_fault
    }

    fn catch_up_on_xids(&mut self, root: &DriverRoot, snapshot: &NvmlSnapshot) {
        let max_age = Duration::from_secs(self.monitor.config.health.recover_seconds.get().into());
        match self.missed_xids.read(&self.host, root, snapshot, max_age) {
            Ok(xids) => {
                for xid in xids {
                    self.observe_xid(&xid);
                }
            }
            Err(error) => tracing::warn!("looking for XIDs in the kernel's log: {error}"),
        }
    }

    /// Returns whether the XID takes its GPU out of service.
    fn observe_xid(&mut self, xid: &nvml::Xid) -> bool {
        let health = &self.monitor.config.health;
        let fault = self
            .tracker
            .observe_xid(&xid.gpu_uuid, xid.code, health, Instant::now());
        tracing::warn!(gpu = xid.gpu_uuid, xid = xid.code, fault, "XID");
        if let Err(error) = self.missed_xids.mark_seen() {
            tracing::warn!("saving the time of an XID: {error}");
        }
        fault
    }
}
