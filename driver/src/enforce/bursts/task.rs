//! Polls the usage files for questions, and has each GPU looked at when there is a reason to.
//!
//! The shim asks through a file that it has mapped, which wakes nobody. So this has a thread of its
//! own, and keeps the files open.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use fs_err::File;
use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
};

use super::gpu::{GpuState, Parts};
use crate::{
    claims::ledger::{LedgerSnapshot, PreparedClaim},
    enforce::{shim::Header, watchdog::WatchdogReport},
    host::paths::ClaimUid,
    inventory::InventoryWatch,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Questions come in runs, as when a burst grows.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(10);
const BUSY_TIME: Duration = Duration::from_secs(1);

pub struct BurstManager {
    pub parts: Parts,
    pub ledger: LedgerSnapshot,
    pub inventory: InventoryWatch,
    pub report: watch::Receiver<Arc<WatchdogReport>>,
}

/// The usage files of one prepared claim, each with the name of its device.
struct OpenFiles {
    /// A claim that is prepared again has new files.
    claim: Arc<PreparedClaim>,
    files: Vec<(String, File)>,
}

impl BurstManager {
    /// Starts the thread, and completes only if that has panicked.
    pub async fn run(self) {
        self.inventory.wait().await;
        let runtime = Handle::current();
        let (is_alive, has_ended) = oneshot::channel::<()>();
        thread::spawn(move || {
            let _is_alive = is_alive;
            let _runtime = runtime.enter();
            self.poll()
        });
        let _ = has_ended.await;
    }

    fn poll(mut self) -> ! {
        let mut open = BTreeMap::new();
        let mut gpus: BTreeMap<String, GpuState> = BTreeMap::new();
        let mut busy_until = Instant::now();
        loop {
            let claims = self.ledger.claims().unwrap_or_default();
            open = self.open_files(&claims, open);
            let has_new_report = self.report.has_changed().unwrap_or(false);
            let report = self.report.borrow_and_update().clone();

            let mut due: BTreeSet<&str> = BTreeSet::new();
            for (device, file) in open.values().flat_map(|open| &open.files) {
                let Ok(header) = Header::read(file) else {
                    continue;
                };
                if header.has_question() {
                    busy_until = Instant::now() + BUSY_TIME;
                }
                if header.has_question()
                    || (has_new_report && (header.allowance > 0 || header.overdrawn > 0))
                {
                    due.insert(device);
                }
            }
            if has_new_report {
                due.extend(may_be_above_request(&claims, &report));
            }
            gpus.retain(|device, state| due.contains(device.as_str()) || state.is_busy());
            for device in due {
                gpus.entry(device.into()).or_default();
            }
            let inventory = self.inventory.current();
            for (device, state) in &mut gpus {
                state.step(
                    &self.parts,
                    device,
                    inventory.device(device),
                    &claims,
                    &report,
                );
            }
            thread::sleep(if Instant::now() < busy_until {
                BUSY_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            });
        }
    }

    fn open_files(
        &self,
        claims: &[Arc<PreparedClaim>],
        mut earlier: BTreeMap<ClaimUid, OpenFiles>,
    ) -> BTreeMap<ClaimUid, OpenFiles> {
        let open = |claim: &Arc<PreparedClaim>| {
            let devices: BTreeSet<_> = claim.devices.iter().map(|each| &each.device).collect();
            let mut files = Vec::new();
            for device in devices {
                for share in self.parts.shim.share_files(claim, device) {
                    // A claim is in the ledger before its files are made.
                    files.push((device.clone(), File::open(share.usage).ok()?));
                }
            }
            Some(OpenFiles {
                claim: claim.clone(),
                files,
            })
        };
        let entry = |claim: &Arc<PreparedClaim>| {
            let kept = earlier
                .remove(&claim.uid)
                .filter(|open| Arc::ptr_eq(&open.claim, claim));
            Some((claim.uid.clone(), kept.or_else(|| open(claim))?))
        };
        claims.iter().filter_map(entry).collect()
    }
}

/// Lists the devices that have a share which may burst, or which NVML shows above its request.
fn may_be_above_request<'a>(
    claims: &'a [Arc<PreparedClaim>],
    report: &WatchdogReport,
) -> impl Iterator<Item = &'a str> {
    claims.iter().flat_map(move |claim| {
        let shares = claim.devices.iter().filter(move |share| {
            let used = report.readings.of(&share.device, &claim.uid).memory_bytes;
            share.is_share()
                && (share.burst.memory.is_some() || used > Some(share.memory_request()))
        });
        shares.map(|share| share.device.as_str())
    })
}
