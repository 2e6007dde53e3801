//! Namespaces' budgets of GPU memory. No I/O.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
};

use k8s_openapi::api::core::v1::ResourceQuota;
use serde::{Deserialize, Serialize};
use tranche_api::{
    names::BUDGET,
    quantity::Quantity,
    units::{Bytes, MIN_SHARE},
};

use crate::{
    eval::{FUEL, Matcher, Suit},
    world::{Alternative, Booking, Demand, World, in_namespace},
};

/// Long enough for a new claim to reach every replica's cache.
pub const RESERVATION_SECONDS: i64 = 30;

#[derive(Debug, PartialEq)]
pub struct Exceeded {
    quota: String,
    /// `None` for a whole GPU of unknown size.
    pub asked: Option<Bytes>,
    used: Bytes,
    limit: Bytes,
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            quota, used, limit, ..
        } = self;
        match self.asked {
            Some(asked) => write!(
                f,
                "exceeded quota {quota}: {BUDGET} asked: {asked}, used: {used}, limit: {limit}"
            ),
            None => write!(
                f,
                "quota {quota} limits {BUDGET} to {limit}, and no present GPU tells how large a \
                 whole one is; ask for an amount of memory"
            ),
        }
    }
}

/// The most that a claim can come to hold. `None` if it wants whole GPUs and none is there to
/// measure.
pub fn cost(world: &World, demand: &Demand) -> Option<Bytes> {
    let fuel = Cell::new(FUEL);
    let of = |alternative: &Alternative| {
        let matcher = Matcher::new(world, alternative, &fuel);
        let (mut largest, mut most) = (None, 0);
        for node in world.nodes() {
            let sizes = node
                .real_gpus()
                .filter_map(|gpu| match matcher.suit(gpu, &fuel) {
                    Suit::Yes(amounts) if gpu.model.shareable => Some(amounts.memory()),
                    Suit::Yes(_) => Some(gpu.model.total.memory()),
                    Suit::Unknown => Some(
                        alternative.capacity[0]
                            .filter(|_| gpu.model.shareable)
                            .map_or(gpu.model.total.memory(), Bytes::from),
                    ),
                    _ => None,
                });
            let (count, size) = sizes.fold((0, None), |(count, size), next| {
                (count + 1, size.max(Some(next)))
            });
            (largest, most) = (largest.max(size), most.max(count));
        }
        let each =
            largest.or(alternative.capacity[0].map(|memory| Bytes::from(memory).max(MIN_SHARE)))?;
        Some(Bytes(each.0.saturating_mul(
            alternative.count.unwrap_or(most.max(1)) as u64,
        )))
    };
    let counted =
        |alternative: &&Alternative| !alternative.admin && may_be_ours(world, alternative);
    let requests = demand.requests.iter().filter(|request| {
        request
            .alternatives
            .iter()
            .any(|alternative| counted(&alternative))
    });
    requests
        .map(|request| {
            request
                .alternatives
                .iter()
                .filter(counted)
                .filter_map(of)
                .max()
        })
        .sum()
}

/// A class that never mentions us can still select our devices.
fn may_be_ours(world: &World, alternative: &Alternative) -> bool {
    let selects = || {
        let fuel = Cell::new(FUEL);
        let matcher = Matcher::new(world, alternative, &fuel);
        world
            .specimens()
            .iter()
            .any(|gpu| matches!(matcher.suit(gpu, &fuel), Suit::Yes(_)))
    };
    world.mode_of(&alternative.class).is_some()
        || (world.classes.contains_key(&alternative.class) && selects())
}

/// A quota with scopes sets none: scopes select pods, and a claim is not one.
pub fn of(quota: &ResourceQuota) -> Option<Bytes> {
    let spec = quota
        .spec
        .as_ref()
        .filter(|spec| spec.scopes.is_none() && spec.scope_selector.is_none())?;
    Some(
        spec.hard
            .as_ref()?
            .get(BUDGET)?
            .0
            .parse::<Quantity>()
            .unwrap_or_default()
            .into(),
    )
}

pub fn limit<'a>(world: &'a World, namespace: &'a str) -> Option<(&'a str, Bytes)> {
    in_namespace(&world.budgets, namespace)
        .map(|(key, limit)| (key.name(), *limit))
        .min_by_key(|(_, limit)| *limit)
}

/// Allocated claims count as what they hold, and waiting ones as the most that they could.
pub fn used(world: &World, namespace: &str) -> Bytes {
    let mut costs = HashMap::new();
    let held = |booking: &Booking| match world.gpu(booking) {
        Some(gpu) if booking.used.whole > 0 => gpu.model.total.memory(),
        _ => booking.used.amounts.memory(),
    };
    let claims = in_namespace(&world.claims, namespace).map(|(_, claim)| match &claim.bookings {
        Some(bookings) => bookings.iter().map(held).sum(),
        None => *costs
            .entry(Arc::as_ptr(&claim.demand))
            .or_insert_with(|| cost(world, &claim.demand).unwrap_or_default()),
    });
    claims.sum()
}

/// What a new claim would add, if the namespace has a budget and it fits beside `reserved`.
pub fn check(
    world: &World,
    namespace: &str,
    demand: &Demand,
    reserved: Bytes,
) -> Result<Option<Bytes>, Exceeded> {
    let Some((quota, limit)) = limit(world, namespace) else {
        return Ok(None);
    };
    let (asked, used) = (cost(world, demand), used(world, namespace) + reserved);
    match asked {
        Some(Bytes(0)) => Ok(None),
        Some(asked) if used + asked <= limit => Ok(Some(asked)),
        _ => Err(Exceeded {
            quota: quota.into(),
            asked,
            used,
            limit,
        }),
    }
}

/// A claim that was admitted, and may not be in every replica's cache yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    pub namespace: String,
    pub name: String,
    pub bytes: Bytes,
    /// Unix seconds.
    pub expires: i64,
}

/// What `reservations`, by claim UID, hold in a namespace beyond the claims that `world` has seen.
pub fn reserved(
    world: &World,
    namespace: &str,
    reservations: &BTreeMap<String, Reservation>,
) -> Bytes {
    let seen = |uid: &str, name: &str| {
        world.deleted_claims.contains_key(uid)
            || world
                .claims
                .get(&crate::world::Key::new(namespace, name))
                .is_some_and(|claim| *claim.uid == *uid)
    };
    reservations
        .iter()
        .filter(|(uid, held)| held.namespace == namespace && !seen(uid, &held.name))
        .map(|(_, held)| held.bytes)
        .sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::world::{Key, fixtures::*};

    #[test]
    fn a_whole_gpu_counts_as_the_largest_that_it_could_get() {
        let demand = Demand::read(&parse(
            json!({"devices": {"requests": [{"name": "a", "exactly": {"deviceClassName": "exclusive.gpu.tranche.dev", "count": 2}}]}}),
        ));
        assert_eq!(
            cost(&world(&["t4:2", "m4000"]), &demand),
            Some(Bytes::mib(2 * 14848))
        );
        assert_eq!(cost(&world(&[]), &demand), None);
    }

    #[test]
    fn held_waiting_and_reserved_memory_each_count_once() {
        let mut world = world(&["t4"]);
        world.budgets.insert(Key::new("ns", "gpu"), Bytes::gib(8));
        let held = world.book("n0", "g0", "3Gi", 0);
        world.ask(share(json!({"memory": "2Gi"})));
        let reservation = |name: &str, gib| {
            (
                name.to_owned(),
                Reservation {
                    namespace: "ns".into(),
                    name: name.into(),
                    bytes: Bytes::gib(gib),
                    expires: 0,
                },
            )
        };
        let reservations = BTreeMap::from([reservation(held.name(), 3), reservation("new", 1)]);
        let ask = |world: &World, size| {
            check(
                world,
                "ns",
                &Demand::read(&parse(json!({"devices": share(json!({"memory": size}))}))),
                reserved(world, "ns", &reservations),
            )
        };
        assert_eq!(ask(&world, "2Gi"), Ok(Some(Bytes::gib(2))));
        assert_eq!(
            ask(&world, "3Gi").unwrap_err().to_string(),
            "exceeded quota gpu: requests.tranche.dev/gpu-memory asked: 3Gi, used: 6Gi, limit: 8Gi"
        );
        world.delete::<k8s_openapi::api::resource::v1::ResourceClaim>(held);
        assert_eq!(ask(&world, "5Gi"), Ok(Some(Bytes::gib(5))));
    }
}
