//! This file evicts pods.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, Config};
use tranche_scheduling::model::Eviction;

#[derive(Clone)]
pub struct Evictions(pub(super) Client);

impl Evictions {
    pub async fn new() -> Result<Self> {
        // A disruption budget refuses with status 429. The usual client would retry that for
        // minutes, and hold up the leader's other work.
        let mut config = Config::infer().await?;
        config.default_retry = false;
        Ok(Self(config.try_into()?))
    }

    pub async fn evict(&self, eviction: Eviction<'_>) -> kube::Result<()> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), eviction.pod.namespace());
        pods.evict(eviction.pod.name(), &eviction.params())
            .await
            .map(drop)
    }
}
