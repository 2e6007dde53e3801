//! Turns a claim's allocation into a record for the ledger. It checks every figure, because anyone
//! who may write a claim's status can write an allocation. This module does no I/O.

use k8s_openapi::api::resource::v1::{
    DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim,
};
use kube::ResourceExt;
use tranche_api::{
    config::{self, ClaimSharing, ClaimShim, ConfigError, Mode},
    device::{Kind, PublishedDevice, Sharing},
    names::{self, CAPACITY_GATE, DRIVER, EXCLUSIVE_CLASS, SHARED_CLASS},
    quantity::Quantity,
    units::{Bytes, Capacity},
};

use super::ledger::{Access, Burst, PreparedClaim, PreparedDevice};
use crate::host::paths::ClaimUid;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidAllocation {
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

pub(super) fn allocated_devices(claim: &ResourceClaim) -> Option<&DeviceAllocationResult> {
    claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()
}

/// Lists the results of the claim's allocation that are this driver's on this node.
pub fn results<'a>(
    claim: &'a ResourceClaim,
    node: &'a str,
) -> impl Iterator<Item = &'a DeviceRequestAllocationResult> {
    allocated_devices(claim)
        .and_then(|devices| devices.results.as_ref())
        .into_iter()
        .flatten()
        .filter(move |result| result.driver == DRIVER && result.pool == node)
}

/// Tells whether `prepared` was made from the allocation that `claim` has now.
pub fn is_current(prepared: &PreparedClaim, claim: &ResourceClaim, node: &str) -> bool {
    let allocated =
        results(claim, node).map(|result| (&result.request, &result.device, &result.share_id));
    let recorded = prepared
        .devices
        .iter()
        .map(|device| (&device.request, &device.device, &device.share_id));
    claim.metadata.uid.as_deref() == Some(prepared.uid.as_str()) && allocated.eq(recorded)
}

/// `find_device` looks one of the node's devices up by its name. `now` is in Unix seconds.
pub fn to_prepared_claim<'a>(
    uid: &ClaimUid,
    claim: &ResourceClaim,
    node: &str,
    find_device: impl Fn(&str) -> Option<&'a PublishedDevice>,
    now: i64,
) -> Result<PreparedClaim, InvalidAllocation> {
    let mut devices = Vec::new();
    for result in results(claim, node) {
        let name = &result.device;
        if name.starts_with(Kind::Placeholder.as_str()) {
            return Err(InvalidAllocation::Placeholder(name.clone()));
        }
        let device =
            find_device(name).ok_or_else(|| InvalidAllocation::NoSuchDevice(name.clone()))?;
        devices.push(to_prepared_device(claim, result, device)?);
    }
    if devices.is_empty() {
        return Err(InvalidAllocation::NotAllocated);
    }
    Ok(PreparedClaim {
        uid: uid.clone(),
        namespace: claim.namespace().unwrap_or_default(),
        name: claim.name_any(),
        prepared_at: now,
        devices,
    })
}

fn to_prepared_device(
    claim: &ResourceClaim,
    result: &DeviceRequestAllocationResult,
    device: &PublishedDevice,
) -> Result<PreparedDevice, InvalidAllocation> {
    let configs = allocated_devices(claim).and_then(|devices| devices.config.as_deref());
    let settings = config::settings(configs.unwrap_or_default(), &result.request)?;
    let (access, booked) = if result.admin_access == Some(true) {
        (Access::Admin, Capacity::default())
    } else if device.kind == Kind::Mig {
        (Access::Exclusive, device.capacity)
    } else if settings.mode == Mode::Exclusive {
        (
            Access::Exclusive,
            exclusive_capacity(claim, result, device)?,
        )
    } else if device.sharing == Sharing::Mps {
        (Access::Mps, share_capacity(result, device)?)
    } else {
        (Access::Timeslice, share_capacity(result, device)?)
    };
    let opted_out_of_mps = access == Access::Mps && settings.sharing == ClaimSharing::Timeslice;
    Ok(PreparedDevice {
        request: result.request.clone(),
        device: result.device.clone(),
        uuid: device.uuid.clone(),
        share_id: result.share_id.clone(),
        access: if opted_out_of_mps {
            Access::Timeslice
        } else {
            access
        },
        booked,
        priority: settings.priority_of(booked.sm_percent),
        opted_out_of_mps,
        opted_out_of_shim: settings.shim == ClaimShim::Off,
        process_memory_limit: settings.process_memory_limit,
        // A limit holds only once `BurstPolicy` has passed it.
        burst: Burst::default(),
    })
}

/// Reads one of the result's consumed capacities, which has to be at least `minimum`.
fn consumed(
    result: &DeviceRequestAllocationResult,
    name: &'static str,
    minimum: i64,
) -> Result<Option<u64>, InvalidAllocation> {
    let mut capacities = result.consumed_capacity.iter().flatten();
    let Some((_, value)) = capacities.find(|(key, _)| names::bare(key) == name) else {
        return Ok(None);
    };
    match value.0.parse::<Quantity>() {
        Ok(amount) if amount >= Quantity::whole(minimum) => Ok(Some(amount.ceil())),
        _ => Err(InvalidAllocation::Amount {
            device: result.device.clone(),
            name,
            value: value.0.clone(),
        }),
    }
}

fn consumed_memory(
    result: &DeviceRequestAllocationResult,
    device: &PublishedDevice,
) -> Result<Bytes, InvalidAllocation> {
    Ok(consumed(result, names::MEMORY, 1)?.map_or(device.capacity.memory, Bytes))
}

fn share_capacity(
    result: &DeviceRequestAllocationResult,
    device: &PublishedDevice,
) -> Result<Capacity, InvalidAllocation> {
    if result.share_id.is_none() {
        return Err(InvalidAllocation::GateOff(result.device.clone()));
    }
    Ok(Capacity {
        memory: consumed_memory(result, device)?,
        sm_percent: consumed(result, names::SM_PERCENT, 0)?.unwrap_or(0),
        shares: consumed(result, names::SHARES, 1)?.unwrap_or(1),
    })
}

/// A request that names no memory was given all that the GPU had. If it holds less than the GPU has
/// now, the GPU has grown since, and the claim is still valid.
fn exclusive_capacity(
    claim: &ResourceClaim,
    result: &DeviceRequestAllocationResult,
    device: &PublishedDevice,
) -> Result<Capacity, InvalidAllocation> {
    let held = consumed_memory(result, device)?;
    let total = device.capacity.memory;
    if held < total && names_memory(claim, &result.request) != Some(false) {
        let device = result.device.clone();
        return Err(InvalidAllocation::PartlyExclusive {
            device,
            held,
            total,
        });
    }
    Ok(Capacity {
        memory: held.min(total),
        ..device.capacity
    })
}

/// Tells whether a request, or a `request/subrequest`, asks for an amount of memory. Returns `None`
/// if the claim has no such request.
fn names_memory(claim: &ResourceClaim, full_name: &str) -> Option<bool> {
    let mut names = full_name.split('/');
    let request_name = names.next()?;
    let requests = claim.spec.devices.as_ref()?.requests.as_ref()?;
    let request = requests
        .iter()
        .find(|request| request.name == request_name)?;
    let capacity = match names.next() {
        None => &request.exactly.as_ref()?.capacity,
        Some(name) => {
            let mut subrequests = request.first_available.iter().flatten();
            &subrequests
                .find(|subrequest| subrequest.name == name)?
                .capacity
        }
    };
    let mut amounts = capacity
        .iter()
        .flat_map(|capacity| &capacity.requests)
        .flatten();
    Some(amounts.any(|(name, _)| names::bare(name) == names::MEMORY))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::products;

    use super::*;

    /// Reads an allocation on a T4 with 14848Mi. `result` has the fields that differ from the usual
    /// ones, and `capacity` is what the claim's request asks for.
    fn read(
        mode: Mode,
        mut result: Value,
        capacity: Value,
    ) -> Result<PreparedDevice, InvalidAllocation> {
        let usual = [
            ("request", "gpu"),
            ("driver", DRIVER),
            ("pool", "n"),
            ("device", "gpu-1"),
        ];
        for (key, value) in usual {
            result
                .as_object_mut()
                .unwrap()
                .entry(key)
                .or_insert(value.into());
        }
        let foreign = json!({"request": "nic", "driver": "net.io", "pool": "n", "device": "gpu-1"});
        let parameters =
            json!({"apiVersion": config::API_VERSION, "kind": config::KIND, "mode": mode});
        let opaque = json!({"driver": DRIVER, "parameters": parameters});
        let request = json!({"deviceClassName": "c", "capacity": {"requests": capacity}});
        let claim = json!({
            "metadata": {},
            "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}},
            "status": {"allocation": {"devices": {
                "results": [foreign, result],
                "config": [{"source": "FromClass", "opaque": opaque}],
            }}},
        });
        let claim = serde_json::from_value(claim).unwrap();

        let t4 = products::find("t4").unwrap().to_published_device("n", 0);
        let find_device = |name: &str| (name == "gpu-1").then_some(&t4);
        let uid = ClaimUid::parse("u").unwrap();
        let mut devices = to_prepared_claim(&uid, &claim, "n", find_device, 0)?.devices;
        assert_eq!(devices.len(), 1);
        Ok(devices.remove(0))
    }

    fn read_shared(result: Value) -> Result<PreparedDevice, InvalidAllocation> {
        read(Mode::Shared, result, json!({}))
    }

    fn consuming(memory: &str) -> Value {
        let consumed =
            json!({"gpu.tranche.dev/memory": memory, "smPercent": "24500m", "shares": "1"});
        json!({"shareID": "s", "consumedCapacity": consumed})
    }

    #[test]
    fn a_share_is_what_was_consumed_and_other_drivers_results_are_ignored() {
        let share = read_shared(consuming("3G")).unwrap();
        assert_eq!(
            share.booked,
            Capacity {
                memory: Bytes(3_000_000_000),
                sm_percent: 25,
                shares: 1
            }
        );
        assert_eq!(share.access, Access::Mps);
        assert_eq!(share.memory_limit(), Bytes::mib(2862));
    }

    #[test]
    fn whole_gpus_work_with_the_gate_off_and_shares_do_not() {
        let whole = read(Mode::Exclusive, json!({}), json!({})).unwrap();
        assert_eq!(whole.access, Access::Exclusive);
        assert_eq!(
            read_shared(json!({})),
            Err(InvalidAllocation::GateOff("gpu-1".into()))
        );
    }

    #[test]
    fn an_exclusive_claim_holds_less_than_the_gpu_only_if_the_gpu_has_grown() {
        let grown = read(Mode::Exclusive, consuming("12Gi"), json!({})).unwrap();
        assert_eq!(grown.access, Access::Exclusive);
        assert_eq!(grown.booked.memory, Bytes::gib(12));

        let partial = read(
            Mode::Exclusive,
            consuming("12Gi"),
            json!({"memory": "12Gi"}),
        );
        assert!(matches!(
            partial,
            Err(InvalidAllocation::PartlyExclusive { .. })
        ));
    }

    #[test]
    fn allocations_that_would_defeat_the_accounting_are_refused() {
        use InvalidAllocation::{Amount, NoSuchDevice, NotAllocated, Placeholder};
        for memory in ["0", "-8Ei", "lots"] {
            assert!(
                matches!(read_shared(consuming(memory)), Err(Amount { .. })),
                "{memory}"
            );
        }
        let on = |device: &str| read_shared(json!({"device": device}));
        assert!(matches!(on("placeholder-0"), Err(Placeholder(_))));
        assert!(matches!(on("gpu-2"), Err(NoSuchDevice(_))));
        assert_eq!(read_shared(json!({"pool": "other"})), Err(NotAllocated));
    }
}
