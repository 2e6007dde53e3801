//! Sends an Event when the node gets a problem or a notice, and tells pods when their MPS server
//! was restarted.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    time::Duration,
};

use kube::Client;
use tokio::time::Instant;
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    status::Problem,
};

use super::node_state::{NodeSources, NodeState};
use crate::{events, inventory::problem};

/// The kubelet finds a new driver within seconds, if it looks in the same directory.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);
/// Changes come in bursts, and one look after each burst is enough.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(client: Client, sources: NodeSources, kubelet_dir: PathBuf) {
    let registration_deadline = Instant::now() + REGISTRATION_TIMEOUT;
    let mut sent = HashSet::new();
    loop {
        tokio::time::sleep(MIN_INTERVAL).await;
        let next_change = sources.next_change();
        let state = sources.state();
        let is_registration_due = Instant::now() >= registration_deadline;

        let mut problems = state.problems();
        if is_registration_due && !state.is_registered {
            problems.push(not_registered(&kubelet_dir));
        }
        let mut current = mps_restart_events(&state);
        current.extend(
            problems
                .iter()
                .map(|problem| node_event(&state.node, "GpuProblem", problem)),
        );
        let notices = state.inventory.notices.iter();
        current.extend(notices.map(|notice| node_event(&state.node, "GpuNotice", notice)));
        for event in current.difference(&sent) {
            events::send(&client, event.clone());
        }
        sent = current;

        tokio::select! {
            () = next_change => {}
            () = tokio::time::sleep_until(registration_deadline), if !is_registration_due => {}
        }
    }
}

fn not_registered(kubelet_dir: &Path) -> Problem {
    let message = format!(
        "the kubelet has not found the driver in {}; set kubeletDir to its --root-dir",
        kubelet_dir.display()
    );
    problem("NotRegistered", message)
}

fn node_event(node: &str, reason: &'static str, problem: &Problem) -> EventSpec {
    let message = format!("{}: {}", problem.reason, problem.message);
    EventSpec::warning(InvolvedObject::node(node), reason, message)
}

fn mps_restart_events(state: &NodeState) -> HashSet<EventSpec> {
    let mut events = HashSet::new();
    for server in &state.mps_servers {
        let Some(restart) = &server.last_restart else {
            continue;
        };
        let message = format!(
            "MPS on {} was restarted at {}, because {}; processes that were using the GPU have to \
             be restarted",
            server.device, restart.at, restart.cause
        );
        let affected = state
            .claims
            .iter()
            .filter(|claim| restart.claims.contains(&claim.uid));
        for pod in affected.flat_map(|claim| state.users_of(claim)) {
            events.insert(EventSpec::warning(
                pod.involved_object(),
                "MpsRestarted",
                &message,
            ));
        }
    }
    events
}
