//! Turns a claim's allocation into a ledger entry, trusting none of it. No I/O.

use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use tranche_api::{
    config::{self, ClaimSharing, ClaimShim, ConfigError, Mode},
    device::{Kind, PublishedDevice, Sharing},
    names::{self, CAPACITY_GATE, DRIVER, EXCLUSIVE_CLASS, SHARED_CLASS},
    quantity::Quantity,
    units::{Bytes, Capacity},
};

use crate::{
    ledger::{Access, Entry, Grant},
    paths::ClaimUid,
};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it has no device of {DRIVER} on this node")]
    NotAllocated,
    #[error(
        "{0} is a placeholder, not a GPU; its DeviceClass has to test \
         device.attributes[\"{DRIVER}\"].type == \"gpu\""
    )]
    Placeholder(String),
    #[error("this node offers no device {0} at present")]
    NoSuchDevice(String),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(
        "{0} was allocated whole, because the feature gate {CAPACITY_GATE} is off; turn it on, or \
         use {EXCLUSIVE_CLASS}"
    )]
    GateOff(String),
    #[error(
        "its allocation on {device} has {name}: {value}, which cannot be held; ask for a positive \
         amount"
    )]
    Amount {
        device: String,
        name: &'static str,
        value: String,
    },
    #[error(
        "it is exclusive but holds only {held} of the {total} of {device}; drop its capacity \
         requests, or use {SHARED_CLASS}"
    )]
    PartlyExclusive {
        device: String,
        held: Bytes,
        total: Bytes,
    },
}

/// The results that are this driver's on this node.
pub fn results<'a>(
    claim: &'a ResourceClaim,
    node: &'a str,
) -> impl Iterator<Item = &'a DeviceRequestAllocationResult> {
    let devices = claim
        .status
        .as_ref()
        .and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let all = devices
        .and_then(|devices| devices.results.as_ref())
        .into_iter()
        .flatten();
    all.filter(move |result| result.driver == DRIVER && result.pool == node)
}

/// Whether `entry` was made from the allocation that `claim` has now.
pub fn is_current(entry: &Entry, claim: &ResourceClaim, node: &str) -> bool {
    let allocated =
        results(claim, node).map(|result| (&result.request, &result.device, &result.share_id));
    claim.metadata.uid.as_deref() == Some(entry.uid.as_str())
        && allocated.eq(entry
            .grants
            .iter()
            .map(|grant| (&grant.request, &grant.device, &grant.share_id)))
}

pub fn entry<'a>(
    uid: &ClaimUid,
    claim: &ResourceClaim,
    node: &str,
    offer: impl Fn(&str) -> Option<&'a PublishedDevice>,
    now: i64,
) -> Result<Entry, Refusal> {
    let devices = claim
        .status
        .as_ref()
        .and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let configs = devices
        .and_then(|devices| devices.config.as_deref())
        .unwrap_or_default();
    let grant = |result: &DeviceRequestAllocationResult| {
        if result.device.starts_with(Kind::Placeholder.as_str()) {
            return Err(Refusal::Placeholder(result.device.clone()));
        }
        let offer =
            offer(&result.device).ok_or_else(|| Refusal::NoSuchDevice(result.device.clone()))?;
        let settings = config::settings(configs, &result.request)?;
        let (access, booked) = terms(result, offer, settings.mode)?;
        let opted_out_of_mps = access == Access::Mps && settings.sharing == ClaimSharing::Timeslice;
        Ok(Grant {
            request: result.request.clone(),
            device: result.device.clone(),
            uuid: offer.uuid.clone(),
            share_id: result.share_id.clone(),
            access: if opted_out_of_mps {
                Access::Timeslice
            } else {
                access
            },
            booked,
            priority: settings.priority,
            opted_out_of_mps,
            opted_out_of_shim: settings.shim == ClaimShim::Off,
        })
    };
    let grants = results(claim, node)
        .map(grant)
        .collect::<Result<Vec<_>, _>>()?;
    if grants.is_empty() {
        return Err(Refusal::NotAllocated);
    }
    let (namespace, name) = (
        claim.metadata.namespace.clone(),
        claim.metadata.name.clone(),
    );
    Ok(Entry {
        uid: uid.clone(),
        namespace: namespace.unwrap_or_default(),
        name: name.unwrap_or_default(),
        prepared_at: now,
        grants,
    })
}

fn terms(
    result: &DeviceRequestAllocationResult,
    offer: &PublishedDevice,
    mode: Mode,
) -> Result<(Access, Capacity), Refusal> {
    let device = || result.device.clone();
    let amount = |name: &'static str, least: i64, default: u64| {
        let found = result
            .consumed_capacity
            .iter()
            .flatten()
            .find(|(key, _)| names::bare(key) == name);
        let Some((_, value)) = found else {
            return Ok(default);
        };
        let parsed = value
            .0
            .parse::<Quantity>()
            .ok()
            .filter(|amount| *amount >= Quantity::whole(least));
        parsed.map(Quantity::ceil).ok_or_else(|| Refusal::Amount {
            device: device(),
            name,
            value: value.0.clone(),
        })
    };
    if result.admin_access == Some(true) {
        return Ok((Access::Admin, Capacity::default()));
    }
    let total = offer.capacity;
    let memory = Bytes(amount(names::MEMORY, 1, total.memory.0)?);
    if offer.kind == Kind::Mig {
        return Ok((Access::Exclusive, total));
    }
    if mode == Mode::Exclusive {
        let partly = || Refusal::PartlyExclusive {
            device: device(),
            held: memory,
            total: total.memory,
        };
        return if memory < total.memory {
            Err(partly())
        } else {
            Ok((Access::Exclusive, total))
        };
    }
    if result.share_id.is_none() {
        return Err(Refusal::GateOff(device()));
    }
    let access = if offer.sharing == Sharing::Mps {
        Access::Mps
    } else {
        Access::Timeslice
    };
    Ok((
        access,
        Capacity {
            memory,
            sm_percent: amount(names::SM_PERCENT, 0, 0)?,
            shares: amount(names::SHARES, 1, 1)?,
        },
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::cards;

    use super::*;

    fn grants(mut result: Value, exclusive: bool) -> Result<Vec<Grant>, Refusal> {
        let offer = PublishedDevice {
            name: "gpu-1".into(),
            ..cards::find("t4").unwrap().offer("n", 0)
        };
        for (key, value) in [
            ("request", "gpu"),
            ("driver", DRIVER),
            ("pool", "n"),
            ("device", "gpu-1"),
        ] {
            result
                .as_object_mut()
                .unwrap()
                .entry(key)
                .or_insert(value.into());
        }
        let parameters = json!({"apiVersion": config::API_VERSION, "kind": config::KIND, "mode": if exclusive { "exclusive" } else { "shared" }});
        let config = json!([{"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": parameters}}]);
        let foreign =
            json!({"request": "nic", "driver": "net.example.com", "pool": "n", "device": "gpu-1"});
        let status =
            json!({"allocation": {"devices": {"results": [foreign, result], "config": config}}});
        let claim =
            serde_json::from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap();
        entry(
            &ClaimUid::parse("u").unwrap(),
            &claim,
            "n",
            |name| (name == "gpu-1").then_some(&offer),
            0,
        )
        .map(|entry| entry.grants)
    }

    fn share(memory: &str) -> Value {
        json!({"shareID": "s", "consumedCapacity": {"gpu.tranche.dev/memory": memory, "smPercent": "24500m", "shares": "1"}})
    }

    #[test]
    fn a_share_is_what_was_consumed_and_other_drivers_results_are_ignored() {
        let [grant] = &grants(share("3G"), false).unwrap()[..] else {
            panic!()
        };
        assert_eq!(
            grant.booked,
            Capacity {
                memory: Bytes(3_000_000_000),
                sm_percent: 25,
                shares: 1
            }
        );
        assert_eq!(
            (grant.access, grant.memory_limit()),
            (Access::Mps, Bytes::mib(2862))
        );
    }

    #[test]
    fn whole_gpus_work_with_the_gate_off_and_shares_do_not() {
        assert_eq!(
            grants(json!({}), true).unwrap()[0].access,
            Access::Exclusive
        );
        assert_eq!(
            grants(json!({}), false),
            Err(Refusal::GateOff("gpu-1".into()))
        );
    }

    #[test]
    fn allocations_that_would_defeat_the_accounting_are_refused() {
        for memory in ["0", "-8Ei", "lots"] {
            assert!(
                matches!(grants(share(memory), false), Err(Refusal::Amount { .. })),
                "{memory}"
            );
        }
        assert!(matches!(
            grants(share("3Gi"), true),
            Err(Refusal::PartlyExclusive { .. })
        ));
        assert!(matches!(
            grants(json!({"device": "placeholder-0"}), false),
            Err(Refusal::Placeholder(_))
        ));
        assert!(matches!(
            grants(json!({"device": "gpu-2"}), false),
            Err(Refusal::NoSuchDevice(_))
        ));
        assert_eq!(
            grants(json!({"pool": "other"}), false),
            Err(Refusal::NotAllocated)
        );
    }
}
