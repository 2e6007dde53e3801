//! Probes MPS on a thread of its own, and tries again until the outcome is final.
//!
//! A daemon can fail to start for a passing reason, and it can take long to do so. Neither may
//! leave the node without MPS for good, or hold up the thread that calls NVML.

use std::{
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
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
    /// `None` until the first outcome has arrived, or the wait for it is over.
    latest: Option<Outcome>,
}

impl MpsProbe {
    /// Starts the thread. Call [`Self::wait_for_first_outcome`] before reading the result.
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
        Self {
            outcomes,
            latest: None,
        }
    }

    /// Waits a short while unless there is an outcome already, and returns how long it waited.
    pub fn wait_for_first_outcome(&mut self) -> Duration {
        if self.latest.is_some() {
            return Duration::ZERO;
        }
        let started = Instant::now();
        let late = ProbeError::Start(format!("no answer within {FIRST_OUTCOME_TIMEOUT:?}"));
        let first = self.outcomes.recv_timeout(FIRST_OUTCOME_TIMEOUT);
        self.latest = Some(first.unwrap_or(Err(late)));
        started.elapsed()
    }

    /// Takes in the outcomes that have arrived, and returns whether that changed anything.
    pub fn update(&mut self) -> bool {
        let Some(newest) = self.outcomes.try_iter().last() else {
            return false;
        };
        let has_changed = self.latest.as_ref() != Some(&newest);
        self.latest = Some(newest);
        has_changed
    }

    /// Returns why MPS cannot be used at present, if it cannot.
    pub fn error(&self) -> Option<&ProbeError> {
        self.latest.as_ref()?.as_ref().err()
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
        probe.outcomes.into_iter().collect()
    }

    #[test]
    fn the_start_does_not_wait_for_the_probe_and_only_the_first_outcome_is_awaited() {
        let (sender, outcomes) = mpsc::channel();
        let mut probe = MpsProbe::start(BACKOFF, move || outcomes.recv().unwrap_or(Ok(())));
        assert_eq!(probe.latest, None);

        sender.send(Err(ProbeError::ToolsMissing)).unwrap();
        probe.wait_for_first_outcome();
        assert_eq!(probe.error(), Some(&ProbeError::ToolsMissing));
        assert_eq!(probe.wait_for_first_outcome(), Duration::ZERO);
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
