//! Gives the driver's tasks the latest inventory.

use std::sync::Arc;

use tokio::sync::watch;

use super::devices::Inventory;

/// The value is `None` until NVML has been asked for the first time.
pub type InventoryReceiver = watch::Receiver<Option<Arc<Inventory>>>;

#[derive(Clone)]
pub struct InventoryWatch {
    pub receiver: InventoryReceiver,
}

impl InventoryWatch {
    /// Returns an empty inventory if there is none yet.
    pub fn current(&self) -> Arc<Inventory> {
        self.receiver.borrow().clone().unwrap_or_default()
    }

    /// Waits until there is an inventory. The monitor sends one even when NVML hangs.
    pub async fn wait(&self) -> Arc<Inventory> {
        let _ = self.receiver.clone().wait_for(Option::is_some).await;
        self.current()
    }
}
