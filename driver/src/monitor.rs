//! The thread that owns NVML. Everything else reads its results, so a hanging driver stalls nothing
//! but this.

use std::{
    collections::BTreeMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tranche_api::device::Sharing;

use crate::{
    config::Config,
    health::{self, Faults},
    inventory::{self, Circumstances, Device, Inventory, problem},
    mps,
    nvml::{self, Library, Sample},
    root::{self, DriverRoot, Host, Location},
};

const TICK: Duration = Duration::from_secs(1);
const SURVEY_EVERY: Duration = Duration::from_secs(5);
/// Long enough for NVML to start on eight GPUs without persistence mode.
const PATIENCE: Duration = Duration::from_secs(15);

/// By device name.
pub(crate) type Samples = BTreeMap<String, Sample>;
/// `None` until the first look.
pub type InventoryReceiver = watch::Receiver<Option<Arc<Inventory>>>;

pub struct Monitor {
    node: String,
    host: Host,
    config: Arc<Config>,
    in_use: Box<dyn Fn() -> BTreeMap<String, Sharing> + Send>,
    busy_at_start: BTreeMap<String, bool>,
    faults: Faults,
    known: Vec<Device>,
    had_driver: bool,
}

/// One opened installation of NVML.
struct Session {
    library: Library,
    location: Location,
    mps: Result<(), String>,
}

struct Outputs {
    inventory: watch::Sender<Option<Arc<Inventory>>>,
    samples: watch::Sender<Arc<Samples>>,
    heartbeat: Mutex<Instant>,
}

impl Outputs {
    fn publish(&self, inventory: Inventory) {
        self.inventory.send_if_modified(|current| {
            let changed = current.as_deref() != Some(&inventory);
            if changed {
                tracing::info!(devices = inventory.devices.len(), problems = ?inventory.problems, "inventory changed");
                *current = Some(Arc::new(inventory));
            }
            changed
        });
    }

    fn withdraw(&self, inventory: Inventory) {
        self.publish(inventory);
        self.samples.send_replace(Arc::default());
    }
}

impl Monitor {
    /// `in_use` tells, by UUID, the sharing of each GPU that has prepared claims.
    pub fn new(
        node: &str,
        host: Host,
        config: Arc<Config>,
        in_use: impl Fn() -> BTreeMap<String, Sharing> + Send + 'static,
    ) -> Self {
        let (busy_at_start, faults, known) = Default::default();
        Self {
            node: node.into(),
            host,
            config,
            in_use: Box::new(in_use),
            busy_at_start,
            faults,
            known,
            had_driver: false,
        }
    }

    /// One look, on the calling thread.
    pub fn discover(&mut self) -> Inventory {
        self.open()
            .and_then(|session| self.survey(&session))
            .unwrap_or_else(|inventory| *inventory)
    }

    pub(crate) fn spawn(mut self) -> (InventoryReceiver, watch::Receiver<Arc<Samples>>) {
        let ((inventory, inventories), (samples, sampled)) =
            (watch::channel(None), watch::channel(Arc::default()));
        let outputs = Arc::new(Outputs {
            inventory,
            samples,
            heartbeat: Mutex::new(Instant::now()),
        });
        let watched = outputs.clone();
        thread::spawn(move || {
            loop {
                *outputs.heartbeat.lock() = Instant::now();
                if let Err(inventory) = self
                    .open()
                    .and_then(|session| self.follow(&session, &outputs))
                {
                    outputs.withdraw(*inventory);
                    thread::sleep(TICK);
                }
            }
        });
        thread::spawn(move || {
            loop {
                thread::sleep(TICK);
                let heartbeat = watched.heartbeat.lock();
                if heartbeat.elapsed() > PATIENCE {
                    let message = format!(
                        "NVML has not answered for {PATIENCE:?}, so no GPU is offered; see the \
                         kernel log"
                    );
                    watched.withdraw(Inventory::empty(vec![problem("NvmlHanging", message)]));
                }
            }
        });
        (inventories, sampled)
    }

    fn open(&mut self) -> Result<Session, Box<Inventory>> {
        let Some(location) = root::locate(&self.host, &self.config) else {
            let roots: Vec<_> = root::searched_roots(&self.config)
                .iter()
                .map(|root| root.display().to_string())
                .collect();
            let message = format!(
                "no libnvidia-ml.so.1 under {}, so no GPU is offered; install NVIDIA's driver, or \
                 set driver.config.driverRoots",
                roots.join(", ")
            );
            // A node that has no GPU has no problem.
            let expected = self.had_driver || self.host.has_nvidia_card();
            return Err(Inventory::empty(
                expected
                    .then(|| problem("NoNvidiaDriver", message))
                    .into_iter()
                    .collect(),
            )
            .into());
        };
        self.had_driver = true;
        let root = DriverRoot::read(&self.host, &self.config, &location);
        let library =
            Library::open(&self.host.local(&root.nvml)).map_err(|error| failed(&error))?;
        Ok(Session {
            library,
            location,
            mps: mps::probe(&self.host, &root),
        })
    }

    fn survey(&mut self, session: &Session) -> Result<Inventory, Box<Inventory>> {
        let survey = session.library.survey().map_err(|error| failed(&error))?;
        let (root, in_use) = (
            DriverRoot::read(&self.host, &self.config, &session.location),
            (self.in_use)(),
        );
        let (now, quiet) = (
            Instant::now(),
            Duration::from_secs(self.config.health.recover_seconds.0.into()),
        );
        for card in &survey.cards {
            let foreign = card.compute_processes > 0 && !in_use.contains_key(&card.uuid);
            // A process that was there at start and has left no longer stands in the way of MPS.
            *self
                .busy_at_start
                .entry(card.uuid.clone())
                .or_insert(foreign) &= card.compute_processes > 0;
            if card.awaits_reset && self.faults.of(&card.uuid).is_some() {
                self.faults.raise(&card.uuid, "needs-reset".into(), now);
            }
            self.faults.answered(&card.uuid, now, quiet);
        }
        let with = Circumstances {
            node: &self.node,
            config: &self.config,
            root: &root,
            mps: &session.mps,
            busy_at_start: &self.busy_at_start,
            in_use: &in_use,
            mig_minors: &root.mig_minors(&self.host),
            pcie_root: &|bus_id| self.host.pcie_root(bus_id),
        };
        let mut inventory = inventory::decide(&survey, &with);
        // A GPU that stopped answering stays listed, as unhealthy. One that has cleanly gone does
        // not.
        let silent = |device: &&Device| survey.cards.iter().all(|card| card.uuid != device.card());
        for device in self
            .known
            .iter()
            .filter(silent)
            .filter(|_| !survey.unreadable.is_empty())
        {
            self.faults.raise(device.card(), "lost".into(), now);
            inventory.devices.push(device.clone());
        }
        inventory.devices.sort_by_key(|device| device.offer.index);
        inventory
            .devices
            .iter_mut()
            .for_each(|device| device.offer.fault = self.faults.of(device.card()));
        self.known.clone_from(&inventory.devices);
        Ok(inventory)
    }

    /// Runs until the driver's files change or NVML fails.
    fn follow(&mut self, session: &Session, outputs: &Outputs) -> Result<(), Box<Inventory>> {
        let (mut followed, mut events) = (Vec::new(), session.library.events(&[]));
        let mut survey_at = Instant::now();
        while root::locate(&self.host, &self.config).as_ref() == Some(&session.location) {
            let tick = Instant::now();
            if tick >= survey_at {
                let inventory = self.survey(session)?;
                let faulty = inventory
                    .devices
                    .iter()
                    .any(|device| device.offer.fault.is_some());
                survey_at = tick + if faulty { TICK } else { SURVEY_EVERY };
                let mut cards: Vec<_> = self
                    .known
                    .iter()
                    .map(|d| (d.card().to_owned(), d.offer.fault.is_some()))
                    .collect();
                cards.dedup();
                if cards != followed {
                    events = session.library.events(
                        &cards
                            .iter()
                            .map(|(uuid, _)| uuid.clone())
                            .collect::<Vec<_>>(),
                    );
                    followed = cards;
                }
                *outputs.heartbeat.lock() = Instant::now();
                outputs.publish(inventory);
            }
            let sample = |device: &Device| {
                Some((
                    device.offer.name.clone(),
                    session.library.sample(&device.offer.uuid).ok()?,
                ))
            };
            let samples: Samples = self.known.iter().filter_map(sample).collect();
            let stalled = std::mem::replace(&mut *outputs.heartbeat.lock(), Instant::now())
                .elapsed()
                > PATIENCE;
            if stalled || samples.len() < self.known.len() {
                survey_at = tick;
            }
            outputs.samples.send_replace(Arc::new(samples));
            while let Some(left) = TICK.checked_sub(tick.elapsed()) {
                let Some((gpu, xid)) = events.wait(left) else {
                    continue;
                };
                let fault = health::is_fault(xid, &self.config.health);
                tracing::warn!(gpu, xid, fault, "XID");
                if fault {
                    self.faults.raise(gpu, format!("xid-{xid}"), Instant::now());
                    survey_at = tick;
                    break;
                }
            }
        }
        Ok(())
    }
}

fn failed(error: &nvml::Error) -> Box<Inventory> {
    let message = format!(
        "NVML fails ({error}), so no GPU is offered; check that nvidia-smi works on the node"
    );
    Inventory::empty(vec![problem("NvmlFailed", message)]).into()
}
