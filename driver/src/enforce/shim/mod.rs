//! Decides for each claim whether its containers get the shim, and keeps the files that CDI mounts
//! for it.
//!
//! The decision is made once and recorded, because containers keep the mounts that they started
//! with. It is made again only when NVIDIA's libraries have been replaced.

mod exports;
mod libraries;
mod measure;
mod share_files;
mod standalone;
pub(crate) mod trial;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tranche_api::{device::PublishedDevice, units::Bytes};
pub use tranche_shim::format::Limit;
use tranche_shim::format::{CONTAINER_DIR, SHARES_DIR};

pub(crate) use self::measure::{Measurer, Sampled};
pub use self::{libraries::Libraries, share_files::ShareFiles, standalone::Standalone};
use self::{libraries::WRAPPERS, trial::Route};
use crate::{
    cdi::{self, Part, ShimEdits, Supply},
    config::ShimChoice,
    files,
    host::tenant,
    ledger::Entry,
    paths::{ClaimUid, Paths},
    root::{DriverRoot, Host},
};

/// A trial that failed is not repeated sooner, so that a broken node does not make every prepare
/// wait for one.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// Stored in the claim's directory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    nvidia_stamp: String,
    /// The directory of the claim's libraries, or why it has none.
    libraries: Result<PathBuf, String>,
    /// By device name: what the trial found a context to take.
    contexts: BTreeMap<String, Bytes>,
}

/// What the outcome of a trial depends on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct TrialKey {
    libraries: PathBuf,
    product_name: String,
    /// Under MPS, a context grows with the SMs that it may use.
    mps_sm_percent: Option<u64>,
}

#[derive(Clone)]
enum Trial {
    Passed { context: Option<Bytes> },
    Failed { why: String, at: Instant },
}

/// One CDI device of a claim that is a share.
pub(crate) struct Share<'a> {
    pub part: &'a Part,
    pub gpu: &'a PublishedDevice,
    pub supply: &'a Supply,
}

pub(crate) struct Shim {
    paths: Paths,
    choice: ShimChoice,
    installed: Mutex<Option<Arc<Libraries>>>,
    /// Each has a lock of its own, so that claims wait only for the trial that they need.
    trials: Mutex<BTreeMap<TrialKey, Arc<Mutex<Option<Trial>>>>>,
}

/// For a GPU on which NVML gives no figure for a process. Reports run from 107Mi on 34 SMs to 555Mi
/// on 188.
pub(crate) fn estimated_context(sm_count: u32) -> Bytes {
    Bytes::mib(64 + 3 * u64::from(sm_count))
}

impl Shim {
    pub fn new(paths: Paths, choice: ShimChoice) -> Self {
        Self {
            paths,
            choice,
            installed: Mutex::default(),
            trials: Mutex::default(),
        }
    }

    fn host(&self) -> Host {
        Host(self.paths.host_root.clone())
    }

    /// Not in the run directory, which many systems mount `noexec`.
    fn libraries_dir(&self) -> PathBuf {
        self.paths.plugin_dir().join("shim")
    }

    fn claim_dir(&self, claim: &ClaimUid) -> PathBuf {
        self.paths.shim_dir().join(claim.as_str())
    }

    fn record_path(&self, claim: &ClaimUid) -> PathBuf {
        self.claim_dir(claim).join("record.json")
    }

    fn record(&self, claim: &ClaimUid) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.record_path(claim)).ok()?).ok()
    }

    /// Returns the edits for each of `shares`. A shim that does not work is no error: the claim
    /// does without it.
    pub fn prepare(
        &self,
        entry: &Entry,
        root: &DriverRoot,
        shares: &[Share],
    ) -> Result<Vec<ShimEdits>> {
        if shares.is_empty() {
            return Ok(Vec::new());
        }
        let dir = self.claim_dir(&entry.uid);
        files::at(&dir, fs::create_dir_all(&dir))?;
        let nvidia_stamp = libraries::nvidia_stamp(&self.host(), root).unwrap_or_default();
        let record = match self.record(&entry.uid) {
            Some(record) if record.still_holds(&nvidia_stamp) => record,
            earlier => {
                let mut contexts = BTreeMap::new();
                let libraries = if earlier.is_none() && self.paths.cdi_file(&entry.uid).exists() {
                    Err(
                        "the claim was prepared by a release without it; it comes with the next \
                         pod"
                        .into(),
                    )
                } else {
                    self.choose_libraries(entry, root, shares, &mut contexts)
                };
                Record {
                    nvidia_stamp,
                    libraries,
                    contexts,
                }
            }
        };
        files::write(&self.record_path(&entry.uid), &serde_json::to_vec(&record)?)?;
        shares
            .iter()
            .map(|share| prepare_share(&dir, &record, root, share))
            .collect()
    }

    fn choose_libraries(
        &self,
        entry: &Entry,
        root: &DriverRoot,
        shares: &[Share],
        contexts: &mut BTreeMap<String, Bytes>,
    ) -> Result<PathBuf, String> {
        if self.choice == ShimChoice::Off {
            return Err("driver.config.shim is off".into());
        }
        if entry.grants.iter().any(|grant| grant.opted_out_of_shim) {
            return Err("the claim has opted out".into());
        }
        let libraries = self
            .install(root)
            .map_err(|error| format!("it cannot be installed: {error:#}"))?;
        for share in shares.iter().filter(|share| !share.part.is_sum) {
            match self.trial(root, &libraries, share) {
                Trial::Passed { context } => {
                    contexts.extend(context.map(|context| (share.gpu.name.clone(), context)))
                }
                Trial::Failed { .. } if self.choice == ShimChoice::On => {}
                Trial::Failed { why, .. } => {
                    return Err(format!("its trial on {} failed: {why}", share.gpu.name));
                }
            }
        }
        Ok(libraries.dir.clone())
    }

    fn install(&self, root: &DriverRoot) -> Result<Arc<Libraries>> {
        let mut installed = self.installed.lock();
        let stamp = libraries::nvidia_stamp(&self.host(), root)?;
        if let Some(libraries) = installed
            .as_ref()
            .filter(|known| known.nvidia_stamp == stamp && is_whole(&known.dir))
        {
            return Ok(libraries.clone());
        }
        let libraries = Libraries::install(&self.libraries_dir(), &self.host(), root)?;
        Ok(installed.insert(Arc::new(libraries)).clone())
    }

    fn trial(&self, root: &DriverRoot, libraries: &Libraries, share: &Share) -> Trial {
        let grant = &share.part.grant;
        let key = TrialKey {
            libraries: libraries.dir.clone(),
            product_name: share.gpu.product_name.clone(),
            mps_sm_percent: share
                .supply
                .mps
                .is_some()
                .then_some(grant.booked.sm_percent),
        };
        let known = self.trials.lock().entry(key).or_default().clone();
        let mut known = known.lock();
        match known.clone() {
            Some(Trial::Failed { at, .. }) if at.elapsed() > RETRY_AFTER => {}
            Some(trial) => return trial,
            None => {}
        }
        let route = match &share.supply.mps {
            Some((pipe, shm)) => Route {
                gpu_uuid: grant.uuid.clone(),
                environment: cdi::mps_environment(grant, pipe),
                shm: Some(shm.clone()),
            },
            None => Route::without_mps(&grant.uuid),
        };
        let result = trial::run(&std::env::temp_dir(), &self.host(), root, libraries, &route);
        tracing::info!(gpu = share.gpu.name, ?result, "the shim's trial has run");
        let failed = |error: &anyhow::Error| Trial::Failed {
            why: format!("{error:#}"),
            at: Instant::now(),
        };
        match result {
            Ok(context) => known.insert(Trial::Passed { context }).clone(),
            // A share that is too small for a context says nothing about the next one.
            Err(error) if tenant::is_out_of_memory(&error) || error.is::<trial::NoRoom>() => {
                failed(&error)
            }
            Err(error) => known.insert(failed(&error)).clone(),
        }
    }

    /// Whether a claim's containers have the shim, or why not. `None` for a claim that has no
    /// share.
    pub fn status(&self, claim: &ClaimUid) -> Option<Result<(), String>> {
        Some(
            self.record(claim)?
                .libraries
                .map(drop)
                .map_err(|why| format!("no shim: {why}")),
        )
    }

    /// The files of a claim's shares of one device.
    pub fn share_files(&self, entry: &Entry, device: &str) -> Vec<ShareFiles> {
        let dir = self.claim_dir(&entry.uid);
        let parts = cdi::parts(entry)
            .into_iter()
            .filter(|part| part.grant.device == device && !part.is_sum);
        parts
            .map(|part| ShareFiles::new(&dir, &part.name))
            .collect()
    }

    /// The claims that have files here.
    pub fn claims(&self) -> io::Result<Vec<ClaimUid>> {
        Ok(files::names(&self.paths.shim_dir())?
            .iter()
            .filter_map(|name| ClaimUid::parse(name))
            .collect())
    }

    pub fn unprepare(&self, claim: &ClaimUid) -> io::Result<()> {
        let dir = self.claim_dir(claim);
        match fs::remove_dir_all(&dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => files::at(&dir, result),
        }
    }

    pub fn remove_unused_libraries(&self) -> Result<()> {
        let names = |claim: &ClaimUid, dir: &Path| {
            self.record(claim)
                .is_some_and(|record| record.libraries.is_ok_and(|named| named == dir))
        };
        libraries::remove_unused(&self.libraries_dir(), |dir| {
            self.claims()
                .map_or(true, |claims| claims.iter().any(|claim| names(claim, dir)))
        })
    }
}

fn is_whole(libraries: &Path) -> bool {
    WRAPPERS
        .iter()
        .all(|wrapper| libraries.join(wrapper.soname).exists())
}

impl Record {
    fn still_holds(&self, nvidia_stamp: &str) -> bool {
        self.nvidia_stamp == nvidia_stamp && self.libraries.as_deref().map_or(true, is_whole)
    }
}

/// A share's files are mounted even without the libraries. Another claim of the same container may
/// bring those, and the shim then has to count this share too.
fn prepare_share(
    dir: &Path,
    record: &Record,
    root: &DriverRoot,
    share: &Share,
) -> Result<ShimEdits> {
    let context = record
        .contexts
        .get(&share.gpu.name)
        .copied()
        .unwrap_or(estimated_context(share.gpu.sm_count));
    let mut edits = ShimEdits {
        context: record.libraries.is_ok().then_some(context),
        ..ShimEdits::default()
    };
    if share.part.is_sum {
        return Ok(edits);
    }
    let grant = &share.part.grant;
    let on_host = ShareFiles::new(dir, &share.part.name);
    on_host.create(&Limit {
        gpu_uuid: grant.uuid.clone(),
        memory_bytes: grant.memory_limit().0,
        context_bytes: context.0,
    })?;
    let in_container =
        ShareFiles::new(&Path::new(CONTAINER_DIR).join(SHARES_DIR), &share.part.name);
    edits.read_only.insert(in_container.limit, on_host.limit);
    edits.writable.insert(in_container.usage, on_host.usage);
    let Ok(libraries) = &record.libraries else {
        return Ok(edits);
    };
    for wrapper in &WRAPPERS {
        let real = root.library(wrapper.soname).map(Path::to_owned);
        edits
            .read_only
            .extend(real.map(|real| (Path::new(CONTAINER_DIR).join(wrapper.real_name()), real)));
        edits
            .in_place_of
            .insert(wrapper.soname, libraries.join(wrapper.soname));
    }
    Ok(edits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_the_first_format_opens_whole() {
        let stored = include_str!("../../../fixtures/shim-record-v1");
        let record: Record = serde_json::from_str(stored).unwrap();
        assert_eq!(record.contexts["gpu-1f3a9c20"], Bytes::mib(104));
        assert_eq!(serde_json::to_string(&record).unwrap(), stored.trim());
    }
}
