//! The keeper's decisions about one GPU: what state it should be in, and when its MPS server has to
//! be restarted. This module does no I/O, and is told the time.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::host::{nvml, paths::ClaimUid};

/// A server leaves the FAULT state by itself when its clients exit, which most do at once.
const FAULT_TIMEOUT: Duration = Duration::from_secs(5);
const NO_ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// The claims that need something of one GPU.
#[derive(Default)]
pub struct Claims {
    pub with_mps: BTreeSet<ClaimUid>,
    pub without_mps: BTreeSet<ClaimUid>,
}

impl Claims {
    /// Returns `None` if the GPU should have the mode that it had before the keeper changed it.
    ///
    /// `EXCLUSIVE_PROCESS` keeps out a process that has failed to reach MPS and would run without
    /// limits. But it also keeps out every tenant that does without MPS.
    pub fn compute_mode(&self) -> Option<u32> {
        if !self.without_mps.is_empty() {
            Some(nvml::DEFAULT_MODE)
        } else if !self.with_mps.is_empty() {
            Some(nvml::EXCLUSIVE_PROCESS)
        } else {
            None
        }
    }
}

/// What one check of an MPS server has found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Observation {
    Active,
    Faulted,
    ServerExited,
    DaemonExited,
    /// The server's process runs, but the daemon has not told its state. Clients that are already
    /// there do not need the daemon.
    DaemonSilent {
        may_have_clients: bool,
    },
    /// The server's process runs, but NVIDIA's files were replaced, and the control tool that is
    /// there now cannot reach the daemon.
    ControlToolReplaced,
}

#[derive(Default)]
pub struct ServerHealth {
    /// What is wrong, and since when.
    trouble: Option<(Observation, Instant)>,
}

impl ServerHealth {
    /// Returns the cause for a restart, if one is due. A restart ends the CUDA context of every
    /// client, so it is only for a server that really fails.
    pub fn step(&mut self, observation: Observation, now: Instant) -> Option<&'static str> {
        let (cause, timeout) = match observation {
            Observation::Active
            | Observation::ControlToolReplaced
            | Observation::DaemonSilent {
                may_have_clients: true,
            } => {
                self.trouble = None;
                return None;
            }
            Observation::DaemonExited => ("the MPS control daemon died", Duration::ZERO),
            Observation::ServerExited => ("the MPS server exited", Duration::ZERO),
            Observation::Faulted => ("the MPS server was stuck in FAULT", FAULT_TIMEOUT),
            Observation::DaemonSilent {
                may_have_clients: false,
            } => (
                "the MPS control daemon stopped answering",
                NO_ANSWER_TIMEOUT,
            ),
        };
        self.trouble.take_if(|(earlier, _)| *earlier != observation);
        let (_, since) = *self.trouble.get_or_insert((observation, now));
        (now - since >= timeout).then_some(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::{Observation::*, *};

    /// Returns the second at which the server is restarted. Each check has its time in seconds.
    fn restarted_at(checks: &[(u64, Observation)]) -> Option<u64> {
        let start = Instant::now();
        let mut health = ServerHealth::default();
        checks.iter().find_map(|&(second, observation)| {
            health.step(observation, start + Duration::from_secs(second))?;
            Some(second)
        })
    }

    #[test]
    fn only_a_server_that_fails_is_restarted() {
        let silent = |may_have_clients| DaemonSilent { may_have_clients };
        for (checks, expected) in [
            (&[(0, Active), (900, Active)][..], None),
            (
                &[(0, ControlToolReplaced), (900, ControlToolReplaced)],
                None,
            ),
            (&[(0, ControlToolReplaced), (2, ServerExited)], Some(2)),
            (&[(0, Active), (2, DaemonExited)], Some(2)),
            (&[(0, Faulted), (4, Faulted), (6, Faulted)], Some(6)),
            (
                &[(0, Faulted), (4, Active), (6, Faulted), (8, Active)],
                None,
            ),
            (
                &[(0, silent(false)), (14, silent(false)), (16, silent(false))],
                Some(16),
            ),
            (&[(0, silent(true)), (900, silent(true))], None),
            (&[(0, silent(true)), (900, silent(false))], None),
            (&[(0, silent(false)), (10, Faulted)], None),
        ] {
            assert_eq!(restarted_at(checks), expected, "{checks:?}");
        }
    }

    #[test]
    fn a_claim_without_mps_gets_the_default_mode_whether_or_not_a_server_runs() {
        let one_if = |present: bool| {
            ClaimUid::parse("a")
                .filter(|_| present)
                .into_iter()
                .collect()
        };
        for (with_mps, without_mps, expected) in [
            (false, false, None),
            (true, false, Some(nvml::EXCLUSIVE_PROCESS)),
            (true, true, Some(nvml::DEFAULT_MODE)),
            (false, true, Some(nvml::DEFAULT_MODE)),
        ] {
            let claims = Claims {
                with_mps: one_if(with_mps),
                without_mps: one_if(without_mps),
            };
            assert_eq!(claims.compute_mode(), expected);
        }
    }
}
