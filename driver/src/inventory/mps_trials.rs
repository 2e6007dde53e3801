//! Keeps the outcomes of the trials that show whether MPS can keep tenants apart. They last until
//! the node reboots, so a driver that restarts disturbs no GPU with another trial.

use std::{collections::BTreeMap, io, path::PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tranche_api::device::PublishedDevice;

use crate::host::{files, mps::Protocol, paths::Paths};

/// By default, the trial has passed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrialOutcome {
    /// Why tenants cannot be given a gate in place of the daemon's own socket.
    pub gate_failure: Option<String>,
    /// Why they cannot keep their own `/dev/shm`.
    pub shm_failure: Option<String>,
}

impl TrialOutcome {
    /// Returns why tenants that do not trust each other cannot use MPS, if they cannot.
    pub fn obstacle(&self) -> Option<String> {
        let (risk, failure) = match (&self.shm_failure, &self.gate_failure) {
            (Some(failure), _) => ("share one /dev/shm", failure),
            (None, Some(failure)) => ("be able to command its daemon", failure),
            (None, None) => return None,
        };
        Some(format!(
            "under MPS its tenants would {risk} (trial: {failure}); use a later NVIDIA driver, or \
             set driver.config.trustedTenants"
        ))
    }
}

/// The outcomes by all that they depend on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrialOutcomes(BTreeMap<String, TrialOutcome>);

fn key(gpu: &PublishedDevice, protocol: Protocol) -> String {
    format!("{}, {}, {protocol:?}", gpu.product_name, gpu.driver_version)
}

impl TrialOutcomes {
    pub fn get(&self, gpu: &PublishedDevice, protocol: Protocol) -> Option<&TrialOutcome> {
        self.0.get(&key(gpu, protocol))
    }

    pub fn insert(&mut self, gpu: &PublishedDevice, protocol: Protocol, outcome: TrialOutcome) {
        self.0.insert(key(gpu, protocol), outcome);
    }
}

pub struct MpsTrials {
    path: PathBuf,
    outcomes: Mutex<TrialOutcomes>,
}

impl MpsTrials {
    pub fn load(paths: &Paths) -> Self {
        Self::at(paths.run_dir.join("mps-trials.json"))
    }

    /// A file that cannot be read counts as empty.
    fn at(path: PathBuf) -> Self {
        let bytes = std::fs::read(&path).unwrap_or_default();
        Self {
            outcomes: Mutex::new(serde_json::from_slice(&bytes).unwrap_or_default()),
            path,
        }
    }

    pub fn outcomes(&self) -> TrialOutcomes {
        self.outcomes.lock().clone()
    }

    pub fn record(
        &self,
        gpu: &PublishedDevice,
        protocol: Protocol,
        outcome: TrialOutcome,
    ) -> io::Result<()> {
        let mut outcomes = self.outcomes.lock();
        outcomes.insert(gpu, protocol, outcome);
        files::write(&self.path, &serde_json::to_vec(&*outcomes)?)
    }
}

#[cfg(test)]
mod tests {
    use tranche_api::{device::Version, products};

    use super::*;

    #[test]
    fn format_1_opens_and_holds_only_for_its_own_driver_and_protocol() {
        let fixture = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures/mps-trials-v1");
        let outcomes = MpsTrials::at(fixture).outcomes();
        let mut gpu = products::find("t4").unwrap().to_published_device("n", 0);
        assert_eq!(outcomes.get(&gpu, Protocol::V2), None);
        gpu.driver_version = Version(555, 58, 2);
        let obstacle = outcomes
            .get(&gpu, Protocol::V2)
            .unwrap()
            .obstacle()
            .unwrap();
        assert!(
            obstacle.contains("share one /dev/shm (trial: error 205)"),
            "{obstacle}"
        );
        assert_eq!(outcomes.get(&gpu, Protocol::V3), None);
    }
}
