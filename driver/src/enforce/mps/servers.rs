//! The driver's view of the MPS servers that the keeper runs.

use std::time::Duration;

use tokio::sync::watch;

use super::protocol::{KeeperError, MpsServerStatus, Request, call_keeper};
use crate::host::paths::Paths;

const TIMEOUT: Duration = Duration::from_secs(2);
/// The daemon takes one command at a time, so this one may have to wait for others.
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct MpsServers {
    paths: Paths,
    latest: watch::Sender<Vec<MpsServerStatus>>,
}

impl MpsServers {
    pub fn new(paths: Paths) -> Self {
        Self {
            paths,
            latest: watch::Sender::default(),
        }
    }

    /// Asks the keeper for its servers, and returns whether it answered. The keeper cannot announce
    /// a change by itself, so the watchdog calls this with each sample.
    pub async fn refresh(&self) -> bool {
        let paths = self.paths.clone();
        let call = move || call_keeper::<Vec<MpsServerStatus>>(&paths, &Request::Status, TIMEOUT);
        let answer = tokio::task::spawn_blocking(call)
            .await
            .ok()
            .and_then(Result::ok);
        let has_answered = answer.is_some();
        let servers = answer.unwrap_or_default();
        self.latest.send_if_modified(|latest| {
            let has_changed = *latest != servers;
            *latest = servers;
            has_changed
        });
        has_answered
    }

    pub fn latest(&self) -> Vec<MpsServerStatus> {
        self.latest.borrow().clone()
    }

    pub fn on(&self, device: &str) -> Option<MpsServerStatus> {
        self.latest
            .borrow()
            .iter()
            .find(|server| server.device == device)
            .cloned()
    }

    pub fn changes(&self) -> watch::Receiver<Vec<MpsServerStatus>> {
        self.latest.subscribe()
    }

    /// Stops a client's GPU work, so that its death cannot harm the other clients. This blocks.
    pub fn terminate_client(&self, device: &str, pid: u32) -> Result<(), KeeperError> {
        let request = Request::TerminateClient {
            device: device.into(),
            pid,
        };
        call_keeper(&self.paths, &request, TERMINATE_TIMEOUT)
    }
}
