//! Keeps the API told, away from the path of prepare: claim status, lost MPS servers, the node's
//! problems.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};
use tranche_api::{
    event::{EventSpec, InvolvedObject},
    names::NVIDIA_GPU,
    status::Problem,
    text::stable_hash,
};

use crate::{
    hook,
    inventory::problem,
    keeper::protocol::{self, Request, Running},
    ledger::Grant,
    prepare::Driver,
    report::{self, Means},
    watchdog::Pods,
};

const EVERY: Duration = Duration::from_secs(1);
/// Status is written when no prepare has begun for this long, so that the two do not compete for
/// the API.
const LULL: Duration = Duration::from_millis(200);
const LULL_PATIENCE: Duration = Duration::from_secs(3);
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(30);

impl Driver {
    pub async fn daemons(&self) -> Option<Vec<Running>> {
        let paths = self.setup.paths.clone();
        tokio::task::spawn_blocking(move || {
            protocol::call(&paths, &Request::Status, Duration::from_secs(2)).ok()
        })
        .await
        .ok()?
    }

    pub fn problems(&self) -> Vec<Problem> {
        let inventory = self.inventory_now();
        let mut problems = inventory.problems.clone();
        for offer in inventory.devices.iter().map(|device| &device.offer) {
            let fault = offer.fault.as_ref().map(|fault| {
                format!(
                    "{} is out of service ({fault}); it returns by itself when it has recovered",
                    offer.name
                )
            });
            problems.extend(fault.map(|message| problem("GpuUnhealthy", message)));
        }
        if self.rival.load(Ordering::Relaxed) && !inventory.devices.is_empty() {
            let message = format!(
                "a device plugin also advertises {NVIDIA_GPU} on this node, so both can hand out \
                 the same GPU; turn it off here. If driver.config.gpus excludes all of its GPUs, \
                 this does no harm"
            );
            problems.push(problem("RivalDevicePlugin", message));
        }
        problems
    }

    pub async fn watch_for_rival(self: Arc<Self>) {
        let own = watcher::Config::default().fields(&format!("metadata.name={}", self.node));
        let mut nodes = watcher(Api::<Node>::all(self.client.clone()), own)
            .default_backoff()
            .applied_objects()
            .boxed();
        while let Some(node) = nodes.next().await {
            if let Ok(node) = node {
                let advertised = node
                    .status
                    .and_then(|status| status.allocatable?.remove(NVIDIA_GPU));
                self.rival.store(
                    advertised.is_some_and(|count| count.0 != "0"),
                    Ordering::Relaxed,
                );
            }
        }
    }

    async fn await_lull(&self, deadline: Instant) {
        while Instant::now() < deadline
            && self
                .last_prepare
                .lock()
                .is_some_and(|began| began.elapsed() < LULL)
        {
            tokio::time::sleep(LULL).await;
        }
    }

    pub async fn keep_reporting(self: Arc<Self>, pods: Pods) {
        let (started, mut told, mut written) = (Instant::now(), HashSet::new(), BTreeMap::new());
        loop {
            tokio::time::sleep(EVERY).await;
            let deadline = Instant::now() + LULL_PATIENCE;
            self.await_lull(deadline).await;
            let (daemons, inventory, entries) = (
                self.daemons().await.unwrap_or_default(),
                self.inventory().await,
                self.setup.ledger.entries(),
            );

            let mut problems = self.problems();
            if !self.registered.load(Ordering::Relaxed) && started.elapsed() > REGISTRATION_PATIENCE
            {
                let dir = self.setup.paths.kubelet_dir.display();
                problems.push(problem(
                    "NotRegistered",
                    format!(
                        "the kubelet has not found the driver in {dir}; set kubeletDir to its \
                         --root-dir"
                    ),
                ));
            }
            let on_node = |problem: &Problem| {
                EventSpec::warning(
                    InvolvedObject::node(&self.node),
                    "GpuProblem",
                    format!("{}: {}", problem.reason, problem.message),
                )
            };
            let mut notices: HashSet<EventSpec> = problems.iter().map(on_node).collect();
            for (running, incident) in daemons
                .iter()
                .filter_map(|running| Some((running, running.incident.as_ref()?)))
            {
                let message = format!(
                    "MPS on {} was restarted at {}, because {}; processes that were using the GPU \
                     have to be restarted",
                    running.device, incident.at, incident.cause
                );
                let users = entries
                    .iter()
                    .filter(|entry| incident.claims.contains(&entry.uid))
                    .flat_map(|entry| pods.users_of(entry));
                notices.extend(
                    users.map(|pod| EventSpec::warning(pod.subject(), "MpsRestarted", &message)),
                );
            }
            notices
                .difference(&told)
                .for_each(|notice| report::event(&self.client, notice.clone()));
            told = notices;

            let outcomes = hook::outcomes(&self.setup.paths);
            let mut current = BTreeMap::new();
            for entry in &entries {
                let means = |grant: &Grant| Means {
                    watchdog: self.setup.config.watchdog.mode,
                    mps: daemons
                        .iter()
                        .find(|running| running.device == grant.device)
                        .cloned(),
                    shim: self.setup.shim.status(&entry.uid),
                    cgroup: match inventory
                        .device(&grant.device)
                        .filter(|_| grant.access.sharing().is_some())
                        .map(|device| self.setup.limit_hook(device))
                    {
                        Some(Err(why)) => Some(Err(why)),
                        _ => outcomes.get(&entry.uid).cloned(),
                    },
                };
                self.await_lull(deadline).await;
                let patch = report::prepared(entry, &self.node, means);
                let digest = stable_hash(&patch.to_string());
                if written.get(&entry.uid) != Some(&digest)
                    && let Err(error) = report::write_status(&self.client, &patch).await
                {
                    tracing::warn!("{error:#}");
                    current.extend(std::mem::take(&mut written));
                    break;
                }
                current.insert(entry.uid.clone(), digest);
            }
            written = current;
        }
    }
}
