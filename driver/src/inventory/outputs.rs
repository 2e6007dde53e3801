//! The channels through which the monitor's results reach the driver's other tasks.
//!
//! A call to NVML can hang. So those tasks read only these results, and a task beside the monitor's
//! thread withdraws all GPUs when the thread stops making progress.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{devices::Inventory, unavailable::Unavailable, watch::InventoryWatch};
use crate::host::gpu::Sample;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// This is long enough for NVML to start on eight GPUs without persistence mode.
const HANG_TIMEOUT: Duration = Duration::from_secs(15);

/// The latest sample of each device, by device name.
pub type Samples = BTreeMap<String, Sample>;

pub struct Outputs {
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
    pub(super) fn beat(&self) -> bool {
        let previous = std::mem::replace(&mut *self.heartbeat.lock(), Instant::now());
        previous.elapsed() > HANG_TIMEOUT
    }

    pub(super) fn send_inventory(&self, inventory: Inventory) {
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

    pub(super) fn send_samples(&self, samples: Samples) {
        self.samples.send_replace(Arc::new(samples));
    }

    pub(super) fn withdraw_all(&self, reason: Unavailable) {
        self.send_inventory(reason.into());
        self.send_samples(Samples::new());
    }

    pub async fn withdraw_while_nvml_hangs(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            // Under the lock, so that this cannot overwrite the results of a thread that recovers.
            let heartbeat = self.heartbeat.lock();
            if heartbeat.elapsed() > HANG_TIMEOUT {
                self.withdraw_all(Unavailable::NvmlHangs(HANG_TIMEOUT));
            }
        }
    }
}
