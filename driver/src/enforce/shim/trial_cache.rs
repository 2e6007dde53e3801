//! Remembers the outcomes of the shim's trials, so that most prepares need none.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;

use super::trial;
use crate::host::tenant;

/// A failed trial is not repeated sooner, so that a broken node does not slow every prepare down.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// All that the outcome of a trial depends on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrialKey {
    pub libraries: PathBuf,
    pub product_name: String,
    /// Under MPS, a context grows with the SMs that it may use.
    pub mps_sm_percent: Option<u64>,
}

#[derive(Clone)]
pub enum Outcome {
    Passed(trial::Findings),
    Failed { reason: String, at: Instant },
}

#[derive(Default)]
pub struct TrialCache {
    /// Each has a lock of its own, so that a claim waits only for the trial that it needs.
    outcomes: Mutex<BTreeMap<TrialKey, Arc<Mutex<Option<Outcome>>>>>,
}

impl TrialCache {
    pub fn get_or_run(
        &self,
        key: TrialKey,
        run: impl FnOnce() -> Result<trial::Findings>,
    ) -> Outcome {
        let known = self.outcomes.lock().entry(key).or_default().clone();
        let mut known = known.lock();
        match &*known {
            Some(Outcome::Failed { at, .. }) if at.elapsed() > RETRY_INTERVAL => {}
            Some(outcome) => return outcome.clone(),
            None => {}
        }
        let result = run();
        let outcome = match &result {
            Ok(findings) => Outcome::Passed(*findings),
            Err(error) => Outcome::Failed {
                reason: format!("{error:#}"),
                at: Instant::now(),
            },
        };
        // A share that is too small for a context says nothing about the next share.
        let was_too_small = result
            .is_err_and(|error| tenant::is_out_of_memory(&error) || error.is::<trial::NoRoom>());
        if !was_too_small {
            *known = Some(outcome.clone());
        }
        outcome
    }
}
