//! This file evicts the tenants of lost GPUs, as `tranche_scheduling::lost_gpus` decides.

use tranche_api::event::{EventSpec, InvolvedObject};
use tranche_scheduling::{
    lost_gpus::{Delays, LostTenant},
    model::Eviction,
};

use super::eviction::Evictions;
use crate::context::log_failure;

pub struct Evictor {
    pub evictions: Evictions,
    /// How long a GPU has to stay lost. It is `None` if no pod is to be evicted.
    pub evict_after: Option<Delays>,
}

impl Evictor {
    /// Returns an Event for each tenant.
    pub async fn carry_out(&self, tenants: Vec<LostTenant>) -> Vec<EventSpec> {
        let mut events = Vec::new();
        for tenant in tenants {
            if tenant.evict_now {
                log_failure(
                    &format!("evicting {} from a lost GPU", tenant.pod),
                    self.evictions
                        .evict(Eviction::new(&tenant.pod, &tenant.uid))
                        .await,
                );
            }
            let pod = InvolvedObject::pod(tenant.pod.namespace(), tenant.pod.name(), &tenant.uid);
            events.push(EventSpec::warning(pod, "GpuLost", tenant.message));
        }
        events
    }
}
