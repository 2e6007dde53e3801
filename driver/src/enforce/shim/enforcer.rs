//! Decides for each claim whether its containers get the shim, and keeps the files that CDI mounts
//! for it.
//!
//! The decision is made once and recorded, because containers keep the mounts that they started
//! with. It is made again only when NVIDIA's libraries have been replaced.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use fs_err as fs;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tranche_api::units::Bytes;
use tranche_shim::format::{CONTAINER_DIR, Limit, MPS_ENVIRONMENT, SHARES_DIR};

use super::{
    libraries::{self, Libraries, WRAPPERS},
    share_files::ShareFiles,
    trial::{self, Findings, GpuAccess},
    trial_cache::{Outcome, TrialCache, TrialKey},
};
use crate::{
    claims::{
        cdi::{self, CompatLibraries, ContainerEdits, DeviceSetup, MountMode, ReportedTotal},
        enforcer::{EnforcementStatus, Enforcer},
        ledger::{PreparedClaim, PreparedDevice},
    },
    config::ShimChoice,
    enforce::mps::client::{self, ClientDirs},
    host::{
        files,
        paths::{ClaimUid, Paths},
        root::DriverRoot,
    },
    inventory::Device,
};

const LINK_DIR: &str = "links";
const ROOT_LINK: &str = "root";

/// The decision about one claim, which is stored in the claim's directory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    /// Identifies the libraries of NVIDIA's for which the decision was made.
    nvidia_stamp: String,
    /// The directory of the shim's libraries, or the reason why the claim does without them.
    libraries: Result<PathBuf, String>,
    /// For each device name, the memory that a CUDA context took in the trial.
    contexts: BTreeMap<String, Bytes>,
    /// Whether these libraries keep to an allowance. Those of an earlier release do not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_allowance: bool,
    #[serde(default, skip_serializing_if = "Reports::is_nothing")]
    reports: Reports,
}

/// What a claim's shim writes to the activity file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reports {
    /// The claim has no shim, or that of an earlier release.
    #[default]
    Nothing,
    /// The trial has not shown that it sees work.
    Memory,
    MemoryAndWork,
}

impl Reports {
    fn is_nothing(&self) -> bool {
        *self == Self::Nothing
    }
}

impl Record {
    fn still_holds(&self, nvidia_stamp: &str) -> bool {
        let libraries_exist = self.libraries.as_deref().map_or(true, has_both_libraries);
        self.nvidia_stamp == nvidia_stamp && libraries_exist
    }
}

fn has_both_libraries(dir: &Path) -> bool {
    WRAPPERS
        .iter()
        .all(|wrapper| dir.join(wrapper.soname).exists())
}

/// Estimates a CUDA context's memory, for a GPU on which NVML gives no figure for a process.
/// Published figures run from 107Mi on 34 SMs to 555Mi on 188.
pub fn estimated_context(sm_count: u32) -> Bytes {
    Bytes::mib(64 + 3 * u64::from(sm_count))
}

pub struct Shim {
    paths: Paths,
    choice: ShimChoice,
    installed: Mutex<Option<Arc<Libraries>>>,
    trials: TrialCache,
}

impl Shim {
    pub fn new(paths: Paths, choice: ShimChoice) -> Self {
        Self {
            paths,
            choice,
            installed: Mutex::default(),
            trials: TrialCache::default(),
        }
    }

    /// Lists the files of a claim's shares of one device.
    pub fn share_files(&self, claim: &PreparedClaim, device: &str) -> Vec<ShareFiles> {
        let dir = self.claim_dir(&claim.uid);
        cdi::cdi_devices(claim)
            .iter()
            .filter(|share| {
                share.prepared.device == device && share.prepared.is_share() && !share.is_sum
            })
            .map(|share| ShareFiles::new(&dir, &share.name))
            .collect()
    }

    /// Whether a claim's processes can ask the driver for memory. `None` until that has been decided.
    pub fn can_ask(&self, claim: &ClaimUid) -> Option<bool> {
        Some(self.read_record(claim)?.has_allowance)
    }

    /// Returns `None` until that has been decided.
    pub fn reports(&self, claim: &ClaimUid) -> Option<Reports> {
        Some(self.read_record(claim)?.reports)
    }

    /// The libraries are not in the run directory, which many systems mount `noexec`.
    fn libraries_dir(&self) -> PathBuf {
        self.paths.plugin_dir().join("shim")
    }

    /// Returns a directory whose one entry is a link to `/`.
    fn make_link_dir(&self) -> io::Result<PathBuf> {
        let dir = self.paths.run_dir.join(LINK_DIR);
        fs::create_dir_all(&dir)?;
        match fs::os::unix::fs::symlink("/", dir.join(ROOT_LINK)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(dir),
        }
    }

    fn claim_dir(&self, claim: &ClaimUid) -> PathBuf {
        self.paths.shim_dir().join(claim.as_str())
    }

    fn record_path(&self, claim: &ClaimUid) -> PathBuf {
        self.claim_dir(claim).join("record.json")
    }

    fn read_record(&self, claim: &ClaimUid) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.record_path(claim)).ok()?).ok()
    }

    fn decide(
        &self,
        claim: &PreparedClaim,
        root: &DriverRoot,
        shares: &[&mut DeviceSetup],
    ) -> Record {
        let nvidia_stamp = libraries::nvidia_stamp(&self.paths.host(), root).unwrap_or_default();
        let mut trials = BTreeMap::new();
        let earlier = self.read_record(&claim.uid);
        // The claim's running containers keep the libraries that they have.
        let had_allowance = earlier.as_ref().is_none_or(|record| record.has_allowance);
        let had_reports = earlier
            .as_ref()
            .is_none_or(|record| !record.reports.is_nothing());
        let libraries = match earlier {
            Some(record) if record.still_holds(&nvidia_stamp) => return record,
            None if self.paths.cdi_file(&claim.uid).exists() => Err("the claim was prepared by a \
                                                                     release without it; it \
                                                                     comes with the next pod"
                .into()),
            _ => self.choose_libraries(claim, root, shares, &mut trials),
        };
        let sees_work = |share: &&mut DeviceSetup| {
            trials
                .get(&share.gpu.published.name)
                .is_some_and(|trial: &Findings| trial.sees_work)
        };
        Record {
            reports: match had_reports && libraries.is_ok() {
                true if shares.iter().all(sees_work) => Reports::MemoryAndWork,
                true => Reports::Memory,
                false => Reports::Nothing,
            },
            has_allowance: had_allowance && libraries.is_ok(),
            nvidia_stamp,
            libraries,
            contexts: trials
                .into_iter()
                .filter_map(|(gpu, trial)| Some((gpu, trial.context?)))
                .collect(),
        }
    }

    /// Fills `trials` with the findings of those that pass, by device name.
    fn choose_libraries(
        &self,
        claim: &PreparedClaim,
        root: &DriverRoot,
        shares: &[&mut DeviceSetup],
        trials: &mut BTreeMap<String, Findings>,
    ) -> Result<PathBuf, String> {
        if self.choice == ShimChoice::Off {
            return Err("driver.config.shim is off".into());
        }
        if claim
            .devices
            .iter()
            .any(|prepared| prepared.opted_out_of_shim)
        {
            return Err("the claim has opted out".into());
        }
        let libraries = self
            .install(root)
            .map_err(|error| format!("it cannot be installed: {error:#}"))?;
        for share in shares.iter().filter(|share| !share.cdi.is_sum) {
            let gpu = &share.gpu.published.name;
            match self.run_trial(root, &libraries, share) {
                Outcome::Passed(findings) => {
                    trials.insert(gpu.clone(), findings);
                }
                Outcome::Failed { .. } if self.choice == ShimChoice::On => {}
                Outcome::Failed { reason, .. } => {
                    return Err(format!("its trial on {gpu} failed: {reason}"));
                }
            }
        }
        Ok(libraries.dir.clone())
    }

    fn install(&self, root: &DriverRoot) -> Result<Arc<Libraries>> {
        let host = self.paths.host();
        let mut installed = self.installed.lock();
        if let Some(libraries) = &*installed
            && libraries.nvidia_stamp == libraries::nvidia_stamp(&host, root)?
            && has_both_libraries(&libraries.dir)
        {
            return Ok(libraries.clone());
        }
        let libraries = Libraries::install(&self.libraries_dir(), &host, root)?;
        Ok(installed.insert(Arc::new(libraries)).clone())
    }

    fn run_trial(&self, root: &DriverRoot, libraries: &Libraries, share: &DeviceSetup) -> Outcome {
        let prepared = &share.cdi.prepared;
        let mps_dirs = ClientDirs::find_in(&share.edits);
        let key = TrialKey {
            libraries: libraries.dir.clone(),
            product_name: share.gpu.published.product_name.clone(),
            mps_sm_percent: mps_dirs.is_some().then_some(prepared.sm_limit()),
        };
        let access = match mps_dirs {
            Some(dirs) => GpuAccess {
                gpu_uuid: prepared.uuid.clone(),
                environment: client::environment(prepared, &dirs.pipe),
                shm: dirs.shm,
            },
            None => GpuAccess::without_mps(&prepared.uuid),
        };
        self.trials.get_or_run(key, || {
            let host = self.paths.host();
            let result = trial::run(&std::env::temp_dir(), &host, root, libraries, &access);
            tracing::info!(gpu = prepared.device, ?result, "the shim's trial has run");
            result
        })
    }
}

impl Enforcer for Shim {
    /// A shim that does not work is no error. The claim then does without it.
    fn prepare(
        &self,
        claim: &PreparedClaim,
        root: &DriverRoot,
        devices: &mut [DeviceSetup],
    ) -> Result<()> {
        let shares: Vec<_> = devices
            .iter_mut()
            .filter(|device| device.cdi.prepared.is_share())
            .collect();
        if shares.is_empty() {
            return Ok(());
        }
        let dir = self.claim_dir(&claim.uid);
        fs::create_dir_all(&dir)?;
        let record = self.decide(claim, root, &shares);
        files::write(&self.record_path(&claim.uid), &serde_json::to_vec(&record)?)?;

        for share in shares {
            let gpu = &share.gpu.published;
            let measured = record.contexts.get(&gpu.name).copied();
            let context = measured.unwrap_or(estimated_context(gpu.sm_count));
            if record.libraries.is_ok() {
                share.reported_total = ReportedTotal::LimitLessContext(context);
            }
            let has_mps = ClientDirs::find_in(&share.edits).is_some();
            if has_mps {
                mount_mps_environment(&dir, share)?;
            }
            if share.cdi.is_sum {
                continue;
            }
            // The share's files are mounted even without the libraries. Another claim of the same
            // container may bring those, and the shim then has to count this share too.
            mount_share_files(&dir, share, context)?;
            if let Ok(libraries) = &record.libraries {
                // Under MPS, a container has no other claim.
                let link_dir = if has_mps {
                    None
                } else {
                    Some(self.make_link_dir()?)
                };
                mount_libraries(libraries, root, link_dir.as_deref(), &mut share.edits);
            }
        }
        Ok(())
    }

    fn unprepare(&self, claim: &ClaimUid) -> Result<()> {
        Ok(files::remove_dir(&self.claim_dir(claim))?)
    }

    fn claims(&self) -> io::Result<Vec<ClaimUid>> {
        let names = files::names(&self.paths.shim_dir())?;
        Ok(names
            .iter()
            .filter_map(|name| ClaimUid::parse(name))
            .collect())
    }

    fn status(
        &self,
        claim: &ClaimUid,
        _: &PreparedDevice,
        _: Option<&Device>,
    ) -> EnforcementStatus {
        match self.read_record(claim).map(|record| record.libraries) {
            Some(Ok(_)) => EnforcementStatus::holding_memory("shim"),
            Some(Err(reason)) => EnforcementStatus::inactive(format!("no shim: {reason}")),
            None => EnforcementStatus::default(),
        }
    }

    fn obstacle_to_bursts(&self, claim: &ClaimUid, share: &PreparedDevice) -> Option<String> {
        match self
            .read_record(claim)
            .filter(|record| record.has_allowance)
        {
            Some(record) if record.contexts.contains_key(&share.device) => None,
            Some(_) => Some(
                "the shim's trial has not shown that NVML gives the memory of each process".into(),
            ),
            None => Some("the claim has no shim".into()),
        }
    }

    fn has_room_beside_bursts(&self, claim: &PreparedClaim, device: &str) -> bool {
        let shares = self.share_files(claim, device);
        shares.iter().all(|share| share.ask_once().unwrap_or(false))
    }

    fn remove_unused(&self) -> Result<()> {
        libraries::remove_unused(&self.libraries_dir(), |dir| {
            // If the claims cannot be listed, any of them may be using the directory.
            let Ok(claims) = self.claims() else {
                return true;
            };
            let mut records = claims.iter().filter_map(|claim| self.read_record(claim));
            records.any(|record| record.libraries.as_deref() == Ok(dir))
        })
    }
}

fn mount_share_files(claim_dir: &Path, share: &mut DeviceSetup, context: Bytes) -> Result<()> {
    let prepared = &share.cdi.prepared;
    let on_host = ShareFiles::new(claim_dir, &share.cdi.name);
    on_host.create(&Limit {
        gpu_uuid: prepared.uuid.clone(),
        memory_bytes: prepared.memory_request().0,
        burst_bytes: prepared.burst.memory.map(|bytes| bytes.0),
        context_bytes: context.0,
        has_driver: true,
    })?;
    let container_dir = Path::new(CONTAINER_DIR).join(SHARES_DIR);
    let in_container = ShareFiles::new(&container_dir, &share.cdi.name);
    share
        .edits
        .mount(&on_host.limit, in_container.limit, MountMode::ReadOnly);
    share
        .edits
        .mount(&on_host.usage, in_container.usage, MountMode::Writable);
    share.edits.mount(
        &on_host.activity,
        in_container.activity,
        MountMode::Writable,
    );
    Ok(())
}

/// A sum's file replaces those of its shares, as its variables do.
fn mount_mps_environment(claim_dir: &Path, share: &mut DeviceSetup) -> Result<()> {
    let variables = client::environment(&share.cdi.prepared, Path::new(client::PIPE_DIR));
    let lines: String = variables
        .iter()
        .map(|(name, value)| format!("{name}={value}\n"))
        .collect();
    let on_host = claim_dir.join(format!("{}.env", share.cdi.name));
    files::write(&on_host, lines.as_bytes())?;
    let in_container = Path::new(CONTAINER_DIR).join(MPS_ENVIRONMENT);
    share
        .edits
        .mount(&on_host, in_container, MountMode::ReadOnly);
    Ok(())
}

/// Puts each of the shim's libraries in the place of NVIDIA's, and NVIDIA's where the shim looks
/// for it. These are a device's own mounts, so only the containers of a share get them.
///
/// Another claim of the container mounts NVIDIA's libraries at the same paths, and the later claim
/// wins. But the runtime mounts longer paths last. So with `link_dir`, the shim is mounted once
/// more through the link in it.
fn mount_libraries(
    shim_dir: &Path,
    root: &DriverRoot,
    link_dir: Option<&Path>,
    edits: &mut ContainerEdits,
) {
    let mut container_roots = vec![PathBuf::from("/")];
    if let Some(link_dir) = link_dir {
        let in_container = Path::new(CONTAINER_DIR).join(LINK_DIR);
        container_roots.push(in_container.join(ROOT_LINK));
        edits.mount(link_dir, in_container, MountMode::ReadOnly);
    }
    for wrapper in &WRAPPERS {
        if let Some(real) = root
            .libraries
            .iter()
            .find(|library| library.has_name(wrapper.soname))
        {
            let file = shim_dir.join(wrapper.soname);
            for container_root in &container_roots {
                edits.mount_library(real, &file, CompatLibraries::Covered, container_root);
            }
            let behind_shim = Path::new(CONTAINER_DIR).join(wrapper.real_name());
            edits.mount(&real.path, behind_shim, MountMode::ReadOnly);
        }
    }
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
