//! Probes MPS on a thread of its own, and tries again until the outcome is final.
//!
//! A daemon can fail to start for a passing reason, and it can take long to do so. Neither may
//! leave the node without MPS for good, or hold up the thread that calls NVML.

use std::{
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::host::mps::ProbeError;

/// The first inventory waits this long for the probe, so that no pod is time-sliced needlessly.
const FIRST_OUTCOME_TIMEOUT: Duration = Duration::from_secs(10);
/// The pauses grow from one second to one minute.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new().without_max_times();

type Outcome = Result<(), ProbeError>;

pub struct MpsProbe {
    outcomes: Receiver<Outcome>,
    latest: Outcome,
}

impl MpsProbe {
    /// Starts the thread, and waits a short while for its first outcome.
    pub fn start(
        backoff: ExponentialBuilder,
        mut probe: impl FnMut() -> Outcome + Send + 'static,
    ) -> Self {
        let (sender, outcomes) = mpsc::channel();
        thread::spawn(move || {
            for pause in backoff.build() {
                let outcome = probe();
                let is_final = outcome.as_ref().err().is_none_or(ProbeError::is_final);
                let is_abandoned = sender.send(outcome).is_err();
                if is_final || is_abandoned {
                    return;
                }
                thread::sleep(pause);
            }
        });
        let late = ProbeError::Start(format!("no answer within {FIRST_OUTCOME_TIMEOUT:?}"));
        let latest = outcomes
            .recv_timeout(FIRST_OUTCOME_TIMEOUT)
            .unwrap_or(Err(late));
        Self { outcomes, latest }
    }

    /// Takes in the outcomes that have arrived, and returns whether that changed anything.
    pub fn update(&mut self) -> bool {
        let Some(newest) = self.outcomes.try_iter().last() else {
            return false;
        };
        let has_changed = newest != self.latest;
        self.latest = newest;
        has_changed
    }

    /// Returns why MPS cannot be used at present, if it cannot.
    pub fn error(&self) -> Option<&ProbeError> {
        self.latest.as_ref().err()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the outcomes of all attempts, for a probe that would give these in turn.
    fn attempts(possible: Vec<Outcome>) -> Vec<Outcome> {
        let mut possible = possible.into_iter();
        let no_pause = BACKOFF.with_min_delay(Duration::ZERO);
        let probe = MpsProbe::start(no_pause, move || possible.next().unwrap());
        std::iter::once(probe.latest)
            .chain(probe.outcomes)
            .collect()
    }

    #[test]
    fn the_probe_is_repeated_until_it_passes_or_the_driver_is_known_to_be_too_old() {
        let busy = Err(ProbeError::Start("no memory".into()));
        let too_old = Err(ProbeError::NoMultiUser("unknown flag".into()));
        let missing = Err(ProbeError::ToolsMissing);
        let recovering = vec![missing, busy.clone(), Ok(())];
        assert_eq!(attempts(recovering.clone()), recovering);
        assert_eq!(attempts(vec![Ok(()), busy]), [Ok(())]);
        assert_eq!(attempts(vec![too_old.clone(), Ok(())]), [too_old]);
    }
}
