//! What to do about pods that the node refused, or that wait for nothing but a retry. No I/O.

use tranche_api::units::Bytes;

use crate::{
    budget,
    world::{Amounts, Booking, Claim, Key, Pod, Waiting, World},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Its owner will make another, which the scheduler places afresh.
    Evict(String),
    /// Nothing would replace it, so it waits.
    Tell(String),
    /// What it waited for is there. A change to the pod cuts the kubelet's or the claim
    /// controller's back-off short.
    Nudge,
}

/// The node decides which share is the surplus one, so a pod that it has let in is never touched.
pub fn step(world: &World, key: &Key, pod: &Pod, waiting: &Waiting) -> Option<Step> {
    if pod.node.is_none() {
        let wants = world.wants(key, pod);
        let mut unmade = wants
            .open
            .iter()
            .filter(|(demand, claim)| claim.is_none() && world.concerns_us(demand));
        return unmade
            .any(|(demand, _)| budget::check(world, key.namespace(), demand, Bytes(0)).is_ok())
            .then_some(Step::Nudge);
    }
    let mut claims = pod
        .claims
        .iter()
        .filter_map(|reference| world.claims.get(&key.sibling(reference.claim.as_ref()?)));
    let (claim, refusal) =
        claims.find_map(|claim: &Claim| Some((claim, claim.refusal.as_ref()?)))?;
    let overbooked = claim
        .bookings
        .iter()
        .flatten()
        .filter_map(|booking| world.gpu(booking))
        .any(|gpu| gpu.is_overbooked());
    let own = || {
        pod.claims
            .iter()
            .filter_map(|reference| {
                world
                    .claims
                    .get(&key.sibling(reference.claim.as_ref()?))?
                    .bookings
                    .as_deref()
            })
            .flatten()
    };
    let alone = |booking: &Booking| {
        own()
            .filter(|other| other.device == booking.device)
            .fold(Amounts::default(), |sum, other| sum + other.used.amounts)
    };
    // A replacement would get the same allocation, for ever.
    if own().any(|booking| {
        world
            .gpu(booking)
            .is_some_and(|gpu| !alone(booking).fits_in(gpu.model.total))
    }) {
        return Some(Step::Tell(format!(
            "{refusal}; its own requests overlap, so write a count in place of allocationMode: All"
        )));
    }
    Some(match (overbooked, waiting.owned) {
        (false, _) => Step::Nudge,
        (true, true) => Step::Evict(format!(
            "{refusal}; it is being replaced, so that it can land elsewhere"
        )),
        (true, false) => Step::Tell(format!(
            "{refusal}; it has no owner to replace it, so it waits; recreate it to have it placed \
             elsewhere"
        )),
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1 as core, resource::v1::ResourceClaim};
    use serde_json::{Value, json};

    use super::*;
    use crate::world::fixtures::*;

    fn steps(world: &mut World, claim: &Key, owner: Value, status: Value) -> Vec<Step> {
        let spec = json!({"nodeName": "n0", "containers": [], "resourceClaims": [{"name": "gpu", "resourceClaimName": claim.name()}]});
        world.apply(&parse::<core::Pod>(json!({"metadata": {"namespace": "ns", "name": "p", "ownerReferences": owner}, "spec": spec, "status": status})));
        world
            .waiting_pods()
            .filter_map(|(key, pod, waiting)| step(world, key, pod, waiting))
            .collect()
    }

    #[test]
    fn only_a_refused_pod_that_has_an_owner_and_has_not_started_is_evicted() {
        let mut world = world(&["t4"]);
        let (first, second) = (
            world.book("n0", "g0", "10Gi", 0),
            world.book("n0", "g0", "10Gi", 0),
        );
        world.claims.get_mut(&second).unwrap().refusal = Some("no room".into());
        let owner = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": true}]);

        assert!(matches!(
            steps(&mut world, &second, owner.clone(), json!({}))[..],
            [Step::Evict(_)]
        ));
        assert!(matches!(
            steps(&mut world, &second, json!([]), json!({}))[..],
            [Step::Tell(_)]
        ));
        assert_eq!(
            steps(
                &mut world,
                &second,
                owner.clone(),
                json!({"phase": "Running"})
            ),
            []
        );
        assert_eq!(steps(&mut world, &first, owner.clone(), json!({})), []);
        world.delete::<ResourceClaim>(first);
        assert_eq!(
            steps(&mut world, &second, owner.clone(), json!({})),
            [Step::Nudge]
        );

        let too_large_alone = world.book("n0", "g0", "20Gi", 0);
        world.claims.get_mut(&too_large_alone).unwrap().refusal = Some("no room".into());
        assert!(matches!(
            steps(&mut world, &too_large_alone, owner, json!({}))[..],
            [Step::Tell(_)]
        ));
    }
}
