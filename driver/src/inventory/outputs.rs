//! The channels through which the monitor's results reach the driver's other tasks.
//!
//! A call to NVML can hang. So those tasks read only these results, and a task beside the monitor's
//! thread withdraws all GPUs when the thread stops making progress.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::{devices::Inventory, unavailable::Unavailable, watch::InventoryWatch};
use crate::host::gpu::Sample;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// This is long enough for NVML to start on eight GPUs without persistence mode.
const HANG_TIMEOUT: Duration = Duration::from_secs(15);

/// The latest sample of each device.
pub struct Samples {
    /// None of them is older.
    pub taken_at: Instant,
    pub by_device: BTreeMap<String, Sample>,
}

impl Samples {
    pub(super) fn none() -> Self {
        Self {
            taken_at: Instant::now(),
            by_device: BTreeMap::new(),
        }
    }
}

pub struct Outputs {
    inventory: watch::Sender<Option<Arc<Inventory>>>,
    samples: watch::Sender<Arc<Samples>>,
    /// When the thread last made progress.
    heartbeat: Mutex<Instant>,
    is_sample_wanted: Mutex<bool>,
    sample_wanted: Condvar,
}

impl Outputs {
    pub fn new() -> Self {
        Self {
            inventory: watch::Sender::default(),
            samples: watch::Sender::new(Arc::new(Samples::none())),
            is_sample_wanted: Mutex::new(false),
            sample_wanted: Condvar::new(),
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

    /// Has the GPUs sampled soon, and not only at the next tick.
    pub fn request_sample(&self) {
        *self.is_sample_wanted.lock() = true;
        self.sample_wanted.notify_one();
    }

    /// Returns whether a sample has been requested.
    pub(super) fn wait_for_request(&self, timeout: Duration) -> bool {
        let mut is_wanted = self.is_sample_wanted.lock();
        self.sample_wanted
            .wait_while_for(&mut is_wanted, |is_wanted| !*is_wanted, timeout);
        std::mem::take(&mut is_wanted)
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
        self.send_samples(Samples::none());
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
