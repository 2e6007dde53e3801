//! Starts and stops the MPS server of a GPU that has no tenant yet. The first prepare on that GPU
//! takes the server over, or stops it if its claim wants the GPU without MPS.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;

use super::{
    enforcer::{EARLY_HOLDER, Mps},
    protocol::MpsRequest,
};
use crate::{claims::setup::NodeSetup, host::root::DriverRoot, inventory::Device};

/// Does nothing if the GPU has a tenant or is out of service. It does not wait for the server.
pub fn start(mps: &Arc<Mps>, setup: &NodeSetup, root: &DriverRoot, gpu: &Device) -> Result<()> {
    if !gpu.is_in_service() {
        return Ok(());
    }
    let name = gpu.published.name.clone();
    // A prepare records its claim under this lock, and removes the holder file afterwards. So no
    // server can be left under a claim that holds the whole GPU.
    let ledger = setup.ledger.lock()?;
    if !ledger.damaged().is_empty() || ledger.claims().entries().any(|claim| claim.uses(&name)) {
        return Ok(());
    }
    mps.request(root, gpu, Vec::new())
        .write(&setup.paths, &name, &EARLY_HOLDER)?;
    drop(ledger);

    tracing::debug!(device = name, "starting MPS for a pod that has been bound");
    let mps = mps.clone();
    tokio::task::spawn_blocking(move || mps.notify_keeper(&name));
    Ok(())
}

/// Also stops the servers that an earlier driver has started in this way.
pub fn stop_except(mps: &Mps, setup: &NodeSetup, awaited: &BTreeSet<String>) -> Result<()> {
    for (device, holder) in MpsRequest::list(&setup.paths)? {
        if holder == *EARLY_HOLDER && !awaited.contains(&device) {
            tracing::debug!(device, "stopping MPS, because no prepare has followed");
            mps.remove_early_holder(&device)?;
            mps.notify_keeper(&device);
        }
    }
    Ok(())
}
