//! This file evicts the tenants of lost GPUs, as `tranche_scheduling::lost_gpus` decides.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Config,
    api::{DeleteParams, EvictParams, Preconditions},
};
use tranche_api::event::{EventSpec, InvolvedObject};
use tranche_scheduling::lost_gpus::LostTenant;

use crate::context::ignore_conflict_or_not_found;

pub struct Evictor {
    client: Client,
    /// How long a GPU has to stay lost. It is `None` if no pod is to be evicted.
    pub evict_after: Option<Duration>,
}

impl Evictor {
    pub async fn new(evict_after: Option<Duration>) -> Result<Self> {
        // A disruption budget refuses with status 429. The usual client would retry that for
        // minutes, and hold up the leader's other work.
        let mut config = Config::infer().await?;
        config.default_retry = false;
        Ok(Self {
            client: config.try_into()?,
            evict_after,
        })
    }

    /// Returns an Event for each tenant.
    pub async fn carry_out(&self, tenants: Vec<LostTenant>) -> Vec<EventSpec> {
        let mut events = Vec::new();
        for tenant in tenants {
            if tenant.evict_now {
                ignore_conflict_or_not_found(
                    &format!("evicting {} from a lost GPU", tenant.pod),
                    self.evict(&tenant).await,
                );
            }
            let pod = InvolvedObject::pod(tenant.pod.namespace(), tenant.pod.name(), &tenant.uid);
            events.push(EventSpec::warning(pod, "GpuLost", tenant.message));
        }
        events
    }

    /// The UID keeps a StatefulSet's replacement, which has the same name, from being evicted too.
    async fn evict(&self, tenant: &LostTenant) -> kube::Result<()> {
        let preconditions = Preconditions {
            uid: Some(tenant.uid.to_string()),
            resource_version: None,
        };
        let params = EvictParams {
            delete_options: Some(DeleteParams::default().preconditions(preconditions)),
            ..EvictParams::default()
        };
        let pods = Api::<Pod>::namespaced(self.client.clone(), tenant.pod.namespace());
        pods.evict(tenant.pod.name(), &params).await.map(drop)
    }
}
