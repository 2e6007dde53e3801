//! Removes stale claims, which are in the ledger although they are no longer allocated here. They
//! arise when a pod is force-deleted and the kubelet never unprepares its claim.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Client;

use super::{allocation, api, ledger::PreparedClaim, setup::NodeSetup};

/// Tells whether a process of the claim may still be on a GPU.
pub type IsInUse = Arc<dyn Fn(&PreparedClaim) -> bool + Send + Sync>;

#[derive(Clone)]
pub struct StaleClaims {
    pub node: String,
    pub client: Client,
    pub setup: Arc<NodeSetup>,
    pub is_in_use: IsInUse,
}

/// `live` is the claim of that name in the API. A claim whose processes still hold GPU memory is
/// not stale yet, because its room is not free.
fn is_stale(
    prepared: &PreparedClaim,
    live: Option<&ResourceClaim>,
    node: &str,
    is_in_use: bool,
) -> bool {
    !is_in_use && !live.is_some_and(|live| allocation::is_current(prepared, live, node))
}

impl StaleClaims {
    /// Removes the stale ones among the claims that `filter` selects, and returns their number.
    pub async fn remove(&self, filter: impl Fn(&PreparedClaim) -> bool) -> usize {
        let claims = self.setup.ledger.snapshot().claims().unwrap_or_default();
        let mut removed = 0;
        for prepared in claims {
            if !filter(&prepared) {
                continue;
            }
            // Without the API server, no claim can be known to be stale.
            let Ok(live) = api::get(&self.client, &prepared.namespace, &prepared.name).await else {
                break;
            };
            if !is_stale(
                &prepared,
                live.as_ref(),
                &self.node,
                (self.is_in_use)(&prepared),
            ) {
                continue;
            }
            match self.remove_if_unchanged(prepared).await {
                Ok(()) => removed += 1,
                Err(error) => tracing::warn!("removing a stale claim: {error:#}"),
            }
        }
        removed
    }

    /// The claim may have been prepared again, with a new allocation, since it was found stale.
    async fn remove_if_unchanged(&self, stale: Arc<PreparedClaim>) -> anyhow::Result<()> {
        let uid = stale.uid.clone();
        tracing::info!(claim = %uid, "removing a claim that is no longer allocated here");
        let removal = self.setup.with_claim_lock(&uid, move |setup, uid| {
            if setup.recorded(uid)? == Some(stale) {
                setup.remove(uid)?;
            }
            Ok(())
        });
        removal.await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::names::DRIVER;

    use super::*;

    #[test]
    fn a_claim_is_stale_once_its_allocation_and_its_processes_have_gone() {
        let prepared = PreparedClaim::example("a");
        let device = &prepared.devices[0];
        let live = |uid: &str, node: &str| {
            let result = json!({
                "request": device.request,
                "driver": DRIVER,
                "pool": node,
                "device": device.device,
                "shareID": device.share_id,
            });
            let status = json!({"allocation": {"devices": {"results": [result]}}});
            let claim = json!({"metadata": {"uid": uid}, "spec": {}, "status": status});
            Some(serde_json::from_value(claim).unwrap())
        };
        for (case, live, is_in_use, expected) in [
            ("still allocated", live("a", "n"), false, false),
            ("deleted", None, false, true),
            ("deleted, with a process left", None, true, false),
            ("allocated elsewhere", live("a", "other"), false, true),
            ("replaced under the same name", live("b", "n"), false, true),
        ] {
            assert_eq!(
                is_stale(&prepared, live.as_ref(), "n", is_in_use),
                expected,
                "{case}"
            );
        }
    }
}
