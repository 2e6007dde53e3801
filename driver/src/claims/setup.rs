//! Puts on the node what a prepared claim needs, and takes it away again. Every step can be
//! repeated, which is how the driver recovers from a crash at any point.

use std::{
    collections::BTreeSet,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::watch;
use tranche_api::device::Kind;

use super::{
    cdi::{self, CompatLibraries, DeviceSetup},
    enforcer::{EnforcementStatus, Enforcer},
    ledger::{Ledger, PreparedClaim, PreparedDevice},
};
use crate::{
    host::{
        cdi_hook::HookProbe,
        device_nodes::{COMMON_NODES, REQUIRED_NODES},
        failpoint, files,
        paths::{ClaimUid, Paths},
        root::DriverRoot,
    },
    inventory::Inventory,
};

/// The kubelet gives a prepare 45 seconds.
const BURST_TIMEOUT: Duration = Duration::from_secs(20);
const BURST_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct NodeSetup {
    pub paths: Paths,
    pub ledger: Ledger,
    /// They prepare in this order, and unprepare in the reverse order.
    enforcers: Vec<Arc<dyn Enforcer>>,
    hook_probe: HookProbe,
    changed: watch::Sender<()>,
}

impl NodeSetup {
    pub fn new(paths: Paths, enforcers: Vec<Arc<dyn Enforcer>>) -> Self {
        Self {
            ledger: Ledger::new(&paths.plugin_dir(), &paths.run_dir),
            paths,
            enforcers,
            hook_probe: HookProbe::default(),
            changed: watch::Sender::default(),
        }
    }

    /// The receiver is woken whenever work on a claim has ended.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Runs work that blocks on a thread of its own. It finishes even if the kubelet hangs up.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let setup = self.clone();
        tokio::task::spawn_blocking(move || work(&setup)).await?
    }

    /// Runs work that blocks under a claim's lock. [`Self::prepare_devices`] and [`Self::remove`]
    /// must be called in this way.
    pub async fn with_claim_lock<T: Send + 'static>(
        self: &Arc<Self>,
        uid: &ClaimUid,
        work: impl FnOnce(&Self, &ClaimUid) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let uid = uid.clone();
        self.blocking(move |setup| {
            let _lock = setup.ledger.lock_claim(&uid)?;
            let result = work(setup, &uid);
            setup.changed.send_replace(());
            result
        })
        .await
    }

    /// Looks a claim up in the ledger.
    pub fn recorded(&self, uid: &ClaimUid) -> io::Result<Option<Arc<PreparedClaim>>> {
        Ok(self.ledger.lock()?.claims().get(uid).cloned())
    }

    /// Runs each enforcer, and then writes the CDI spec.
    pub fn prepare_devices(&self, claim: &PreparedClaim, inventory: &Inventory) -> Result<()> {
        let Some(root) = &inventory.root else {
            match inventory.problems.first() {
                Some(problem) => bail!("{}", problem.message),
                None => bail!("no NVIDIA driver was found"),
            }
        };
        let mut devices = Vec::new();
        for cdi_device in cdi::cdi_devices(claim) {
            let name = &cdi_device.prepared.device;
            let gpu = inventory
                .device(name)
                .filter(|gpu| !gpu.nodes.is_empty())
                .with_context(|| format!("this node offers no device {name} at present"))?;
            for node in REQUIRED_NODES
                .into_iter()
                .chain(gpu.nodes.iter().map(String::as_str))
            {
                ensure!(
                    self.has_device_node(root, node),
                    "the node has no {}; the driver is making it again",
                    root.dev.join(node).display()
                );
            }
            let mut device = DeviceSetup::new(cdi_device, gpu);
            // A MIG instance cannot draw, and these nodes would reach its whole GPU.
            if gpu.published.kind == Kind::Gpu {
                for node in root.drm_nodes(&self.paths.host(), &gpu.published.pci_bus_id) {
                    device.edits.add_device_node(root, &node);
                }
            }
            devices.push(device);
        }

        for enforcer in &self.enforcers {
            enforcer.prepare(claim, root, &mut devices)?;
        }
        failpoint::kill_at(&self.paths, "prepare-after-mps");

        let mut common_nodes = COMMON_NODES.to_vec();
        common_nodes.retain(|node| self.has_device_node(root, node));
        let spec = cdi::build_spec(
            root,
            &common_nodes,
            self.compat_libraries(claim, root),
            devices,
        );
        files::write(
            &self.paths.cdi_file(&claim.uid),
            &serde_json::to_vec(&spec)?,
        )?;
        failpoint::kill_at(&self.paths, "prepare-after-cdi");
        Ok(())
    }

    /// Takes the memory limit back to the request wherever an enforcer cannot promise more.
    pub fn remove_unsafe_bursts(&self, claim: &mut PreparedClaim) {
        for share in claim
            .devices
            .iter_mut()
            .filter(|share| share.burst.memory.is_some())
        {
            let mut enforcers = self.enforcers.iter();
            if let Some(reason) =
                enforcers.find_map(|each| each.obstacle_to_bursts(&claim.uid, share))
            {
                share.burst.forbid_memory(&reason);
            }
        }
    }

    /// Follows [`Self::prepare_devices`], before any container of the claim starts.
    pub fn settle_bursts(
        &self,
        mut claim: Arc<PreparedClaim>,
        inventory: &Inventory,
    ) -> Result<Arc<PreparedClaim>> {
        let mut settled = (*claim).clone();
        self.remove_unsafe_bursts(&mut settled);
        if settled != *claim {
            claim = Arc::new(settled);
            self.ledger.lock()?.put(claim.clone())?;
            self.prepare_devices(&claim, inventory)?;
        }
        let started = Instant::now();
        for share in claim.devices.iter().filter(|each| each.is_share()) {
            let device = &share.device;
            while self
                .ledger
                .lock()?
                .claims()
                .has_burst_beside(&claim.uid, device)
                && !self
                    .enforcers
                    .iter()
                    .all(|each| each.has_room_beside_bursts(&claim, device))
            {
                ensure!(
                    started.elapsed() < BURST_TIMEOUT,
                    "a burst on {device} has yet to end; the next attempt will wait for it again"
                );
                std::thread::sleep(BURST_POLL_INTERVAL);
            }
        }
        Ok(claim)
    }

    fn compat_libraries(&self, claim: &PreparedClaim, root: &DriverRoot) -> CompatLibraries {
        let has_share = claim.devices.iter().any(PreparedDevice::is_share);
        match &root.cdi_hook {
            Some(hook)
                if !has_share && self.hook_probe.has_cuda_compat(&self.paths.host(), hook) =>
            {
                CompatLibraries::LeftToHook
            }
            _ => CompatLibraries::Covered,
        }
    }

    fn has_device_node(&self, root: &DriverRoot, name: &str) -> bool {
        self.paths.host().local(&root.dev.join(name)).exists()
    }

    /// The ledger's record goes last, so that the room stays booked until it is really free.
    pub fn remove(&self, uid: &ClaimUid) -> Result<()> {
        files::remove(&self.paths.cdi_file(uid))?;
        failpoint::kill_at(&self.paths, "unprepare-after-cdi");
        for enforcer in self.enforcers.iter().rev() {
            enforcer.unprepare(uid)?;
        }
        failpoint::kill_at(&self.paths, "unprepare-after-mps");
        self.ledger.lock()?.remove(uid)?;
        failpoint::kill_at(&self.paths, "unprepare-after-ledger");
        Ok(())
    }

    /// Lists the claims that are in the ledger, or for which an enforcer has something on the node.
    pub fn known_claims(&self) -> io::Result<BTreeSet<ClaimUid>> {
        let mut uids = BTreeSet::new();
        for claim in self.ledger.lock()?.claims().entries() {
            uids.insert(claim.uid.clone());
        }
        for enforcer in &self.enforcers {
            uids.extend(enforcer.claims()?);
        }
        Ok(uids)
    }

    pub fn remove_unused(&self) -> Result<()> {
        self.enforcers
            .iter()
            .try_for_each(|enforcer| enforcer.remove_unused())
    }

    /// Asks each enforcer about one share. The one that is nearest to the program comes first.
    pub fn enforcement(
        &self,
        claim: &ClaimUid,
        share: &PreparedDevice,
        inventory: &Inventory,
    ) -> Vec<EnforcementStatus> {
        let gpu = inventory.device(&share.device);
        self.enforcers
            .iter()
            .rev()
            .map(|enforcer| enforcer.status(claim, share, gpu))
            .collect()
    }
}
