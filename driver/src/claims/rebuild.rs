//! Rebuilds ledger records that are damaged or missing, from the claims in the API.
//!
//! The kubelet does not ask again for a pod that is running. Without its record, that pod's room
//! would look free. A record counts as missing when its claim has a CDI spec.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Client;
use tokio::sync::Mutex;
use tranche_api::event::{EventSpec, InvolvedObject};

use super::{
    allocation::{self, InvalidAllocation},
    api,
    burst_policy::BurstPolicy,
    ledger::PreparedClaim,
    setup::NodeSetup,
};
use crate::{
    events,
    host::paths::ClaimUid,
    inventory::{Inventory, InventoryWatch},
};

/// The claims whose records cannot be rebuilt yet, each with the names of its devices. What they
/// hold is unknown, so those devices take no new claim.
pub type Unresolved = BTreeMap<ClaimUid, BTreeSet<String>>;

#[derive(Debug, PartialEq)]
enum Action {
    Restore(PreparedClaim),
    /// The claim is no longer allocated here, so all that it has on the node is removed.
    Remove,
    /// Its pod may be running, so nothing is touched.
    Keep {
        devices: BTreeSet<String>,
        reason: InvalidAllocation,
    },
}

/// `live` is the claim with this UID in the API, and `now` is in Unix seconds.
fn decide(
    uid: &ClaimUid,
    live: Option<&ResourceClaim>,
    node: &str,
    inventory: &Inventory,
    now: i64,
) -> Action {
    let Some(claim) = live else {
        return Action::Remove;
    };
    let find_device = |name: &str| inventory.device(name).map(|device| &device.published);
    match allocation::to_prepared_claim(uid, claim, node, find_device, now) {
        Ok(prepared) => Action::Restore(prepared),
        Err(InvalidAllocation::NotAllocated) => Action::Remove,
        Err(reason) => Action::Keep {
            devices: allocation::results(claim, node)
                .map(|result| result.device.clone())
                .collect(),
            reason,
        },
    }
}

/// The outcome of the last complete pass.
struct LastPass {
    inventory: Arc<Inventory>,
    unresolved: Unresolved,
}

pub struct Rebuilder {
    node: String,
    client: Client,
    setup: Arc<NodeSetup>,
    inventory: InventoryWatch,
    burst_policy: BurstPolicy,
    /// Its lock also keeps two passes from running at once.
    last_pass: Mutex<Option<LastPass>>,
}

impl Rebuilder {
    pub fn new(
        node: &str,
        client: Client,
        setup: Arc<NodeSetup>,
        inventory: InventoryWatch,
        burst_policy: BurstPolicy,
    ) -> Self {
        Self {
            node: node.into(),
            client,
            setup,
            inventory,
            burst_policy,
            last_pass: Mutex::default(),
        }
    }

    /// Looks at all records and CDI specs, and rebuilds what it can.
    pub async fn rebuild_all(&self) -> Result<Unresolved> {
        *self.last_pass.lock().await = None;
        self.rebuild_if_needed().await
    }

    /// Every prepare calls this. It does no work unless something has changed since the last pass.
    pub async fn rebuild_if_needed(&self) -> Result<Unresolved> {
        let mut last_pass = self.last_pass.lock().await;
        let inventory = self.inventory.wait().await;
        let look_for_missing = last_pass
            .as_ref()
            .is_none_or(|last| !last.unresolved.is_empty());
        let unreadable = self
            .setup
            .blocking(move |setup| find_unreadable(setup, look_for_missing))
            .await?;

        let known = last_pass
            .as_ref()
            .filter(|last| Arc::ptr_eq(&last.inventory, &inventory));
        if let Some(last) = known
            && unreadable.keys().eq(last.unresolved.keys())
        {
            return Ok(last.unresolved.clone());
        }
        let unresolved = self.rebuild(unreadable, &inventory).await?;
        *last_pass = Some(LastPass {
            inventory,
            unresolved: unresolved.clone(),
        });
        Ok(unresolved)
    }

    async fn rebuild(
        &self,
        unreadable: BTreeMap<ClaimUid, String>,
        inventory: &Inventory,
    ) -> Result<Unresolved> {
        let mut unresolved = Unresolved::new();
        if unreadable.is_empty() {
            return Ok(unresolved);
        }
        let uids = unreadable.keys().cloned().collect();
        let live = api::find_by_uid(&self.client, &uids).await?;
        for (uid, cause) in unreadable {
            let now = jiff::Timestamp::now().as_second();
            let mut action = decide(&uid, live.get(&uid), &self.node, inventory, now);
            if let (Action::Restore(prepared), Some(claim)) = (&mut action, live.get(&uid)) {
                self.burst_policy.apply(prepared, claim, inventory);
                self.setup.remove_unsafe_bursts(prepared);
            }
            let event = self.describe(&uid, &cause, &action);
            match action {
                Action::Keep { devices, .. } => {
                    unresolved.insert(uid, devices);
                }
                action => {
                    self.setup
                        .with_claim_lock(&uid, |setup, uid| apply(setup, uid, action))
                        .await?
                }
            }
            events::send(&self.client, event);
        }
        Ok(unresolved)
    }

    fn describe(&self, uid: &ClaimUid, cause: &str, action: &Action) -> EventSpec {
        let (reason, outcome) = match action {
            Action::Restore(PreparedClaim {
                namespace, name, ..
            }) => (
                "LedgerRebuilt",
                format!("it was rebuilt from claim {namespace}/{name}"),
            ),
            Action::Remove => (
                "LedgerRebuilt",
                "its claim has gone, so it was cleaned up".into(),
            ),
            Action::Keep { reason, .. } => (
                "LedgerDamaged",
                format!(
                    "it cannot be rebuilt yet ({reason}), so its GPUs take no new claim until \
                     they answer or its pod is deleted"
                ),
            ),
        };
        let message = format!(
            "ledger entry {uid} could not be read ({cause}); {outcome}; damaged files are kept in \
             {}",
            self.setup.ledger.dir().display()
        );
        EventSpec::warning(InvolvedObject::node(&self.node), reason, message)
    }
}

/// Lists the claims whose records cannot be read, each with the cause.
fn find_unreadable(
    setup: &NodeSetup,
    look_for_missing: bool,
) -> Result<BTreeMap<ClaimUid, String>> {
    let ledger = setup.ledger.lock()?;
    let mut unreadable = ledger.damaged().clone();
    if look_for_missing {
        for uid in setup.paths.cdi_claims()? {
            if ledger.claims().get(&uid).is_none() {
                unreadable
                    .entry(uid)
                    .or_insert_with(|| "it is missing".into());
            }
        }
    }
    Ok(unreadable)
}

fn apply(setup: &NodeSetup, uid: &ClaimUid, action: Action) -> Result<()> {
    // The kubelet may have prepared or unprepared the claim while the API was being asked.
    if !find_unreadable(setup, true)?.contains_key(uid) {
        return Ok(());
    }
    match action {
        Action::Restore(prepared) => Ok(setup.ledger.lock()?.put(Arc::new(prepared))?),
        Action::Remove => setup.remove(uid),
        Action::Keep { .. } => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::{device::PublishedDevice, names::DRIVER, products};

    use super::*;
    use crate::inventory::Device;

    /// Decides for a node `n` that has only `gpu-1`.
    fn decide_for(allocated: Option<(&str, &str)>) -> Action {
        let live = allocated.map(|(node, device)| {
            let result = json!({
                "request": "gpu",
                "driver": DRIVER,
                "pool": node,
                "device": device,
                "shareID": "s",
            });
            let status = json!({"allocation": {"devices": {"results": [result]}}});
            serde_json::from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap()
        });
        let published = PublishedDevice {
            name: "gpu-1".into(),
            ..products::find("t4").unwrap().to_published_device("n", 0)
        };
        let inventory = Inventory {
            devices: vec![Device {
                published,
                ..Device::default()
            }],
            ..Inventory::default()
        };
        decide(
            &ClaimUid::parse("u").unwrap(),
            live.as_ref(),
            "n",
            &inventory,
            0,
        )
    }

    #[test]
    fn a_record_is_removed_only_if_its_claim_is_not_allocated_here() {
        assert_eq!(decide_for(None), Action::Remove);
        assert_eq!(decide_for(Some(("other", "gpu-1"))), Action::Remove);
        assert!(matches!(
            decide_for(Some(("n", "gpu-1"))),
            Action::Restore(_)
        ));
        assert_eq!(
            decide_for(Some(("n", "gpu-2"))),
            Action::Keep {
                devices: ["gpu-2".into()].into(),
                reason: InvalidAllocation::NoSuchDevice("gpu-2".into()),
            }
        );
    }
}
