//! This file evicts pods through the Eviction API, and tries again while a disruption budget
//! refuses.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tranche_scheduling::model::Eviction;

use super::tenants::DrainedPod;
use crate::{cordon::DryRun, output::printable};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

enum Progress {
    Accepted,
    Refused { retry_at: Instant },
}

pub struct Evictor {
    client: Client,
    dry_run: DryRun,
    progress: BTreeMap<DrainedPod, Progress>,
}

impl Evictor {
    pub fn new(client: Client, dry_run: DryRun) -> Self {
        Self {
            client,
            dry_run,
            progress: BTreeMap::new(),
        }
    }

    /// Asks for the eviction of each pod that is new, or whose retry is due.
    pub async fn evict(&mut self, pods: impl Iterator<Item = DrainedPod>) -> Result<()> {
        for pod in pods {
            match self.progress.get(&pod) {
                None => self.dry_run.report(&format!("evicting pod {}", pod.key))?,
                Some(Progress::Refused { retry_at }) if *retry_at <= Instant::now() => {}
                Some(_) => continue,
            }
            let progress = self
                .ask(&pod)
                .await
                .with_context(|| format!("evicting pod {}", pod.key))?;
            self.progress.insert(pod, progress);
        }
        Ok(())
    }

    async fn ask(&self, pod: &DrainedPod) -> Result<Progress> {
        if self.dry_run == DryRun::Client {
            return Ok(Progress::Accepted);
        }
        let eviction = Eviction {
            dry_run: self.dry_run == DryRun::Server,
            ..Eviction::new(&pod.key, &pod.uid)
        };
        let api = Api::<Pod>::namespaced(self.client.clone(), pod.key.namespace());
        match api.evict(pod.key.name(), &eviction.params()).await {
            Ok(_) => Ok(Progress::Accepted),
            // The pod has gone already, or goes with its namespace.
            Err(kube::Error::Api(status))
                if matches!(status.code, 404 | 409) || is_namespace_terminating(&status) =>
            {
                Ok(Progress::Accepted)
            }
            Err(kube::Error::Api(status)) if status.code == 429 => {
                eprintln!(
                    "pod {} has to wait: {}",
                    pod.key,
                    printable(&status.message)
                );
                Ok(Progress::Refused {
                    retry_at: Instant::now() + RETRY_INTERVAL,
                })
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn is_namespace_terminating(status: &kube::core::Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| cause.reason == "NamespaceTerminating")
}
