//! This file sorts each namespace's claims for its budget, as they change. Most of them belong to a
//! pod that is bound and have one device. Those are grouped by size, so that they need not be read
//! one by one to be added up.

use std::collections::BTreeSet;

use super::cluster::ClusterState;
use crate::model::{Claim, ConsumedCapacity, ObjectKey, Pod};

impl ClusterState {
    /// The claims with one device whose pod is bound, by what they take of that device.
    pub fn claims_of_bound_pods(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&ConsumedCapacity, &BTreeSet<ObjectKey>)> {
        let claims = self.namespace_claims.get(namespace).into_iter();
        claims.flat_map(|claims| &claims.of_bound_pods)
    }

    /// Those that [`Self::claims_of_bound_pods`] leaves out.
    pub fn other_claims(&self, namespace: &str) -> impl Iterator<Item = (&ObjectKey, &Claim)> {
        let claims = self.namespace_claims.get(namespace).into_iter();
        let keys = claims.flat_map(|claims| &claims.others);
        keys.filter_map(|key| self.claim(key))
    }

    /// For a claim that is about to change or go.
    pub(super) fn unsort_claim(&mut self, key: &ObjectKey) {
        let Some(claims) = self.namespace_claims.get_mut(key.namespace()) else {
            return;
        };
        claims.others.remove(key);
        if let Some([device]) = self.claims.get(key).map(|claim| claim.allocated_devices())
            && let Some(alike) = claims.of_bound_pods.get_mut(&device.used)
            && alike.remove(key)
            && alike.is_empty()
        {
            claims.of_bound_pods.remove(&device.used);
        }
        if claims.others.is_empty() && claims.of_bound_pods.is_empty() {
            self.namespace_claims.remove(key.namespace());
        }
    }

    pub(super) fn sort_claim(&mut self, key: &ObjectKey) {
        let Some((key, claim)) = self.claims.get_key_value(key) else {
            return;
        };
        // A claim is sorted again only when a pod that names it changes.
        let has_bound_pod = claim.owner.as_ref().is_some_and(|owner| {
            self.pods.get(&key.sibling(&owner.name)).is_some_and(|pod| {
                pod.uid == owner.uid
                    && pod.node.is_some()
                    && claims_named_by(key, pod).any(|named| named == *key)
            })
        });
        let claims = self
            .namespace_claims
            .entry(key.namespace().into())
            .or_default();
        let set = match claim.allocated_devices() {
            [device] if has_bound_pod => claims.of_bound_pods.entry(device.used).or_default(),
            _ => &mut claims.others,
        };
        set.insert(key.clone());
    }
}

/// `key` is that of any object in the pod's namespace.
pub(super) fn claims_named_by(key: &ObjectKey, pod: &Pod) -> impl Iterator<Item = ObjectKey> {
    let names = pod.claims.iter().filter_map(|each| each.claim.as_deref());
    names.map(|name| key.sibling(name))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use k8s_openapi::api::{core::v1 as core, resource::v1 as api};
    use serde_json::json;

    use super::*;
    use crate::{model::in_namespace, state::fixtures::*};

    fn change_something(state: &mut ClusterState, rng: &mut Rng) {
        let [name, other] = [(); 2].map(|()| rng.choice(["a", "b"]).unwrap());
        let uid = rng.choice(["1", "2"]).unwrap();
        match rng.u8(..8) {
            0 => state.delete::<core::Pod>(key(name)),
            1 => state.delete::<api::ResourceClaim>(key(name)),
            2..5 => state.apply::<core::Pod>(&parse(json!({
                "metadata": {"namespace": "ns", "name": name, "uid": uid},
                "spec": {"containers": [], "nodeName": rng.bool().then_some("n"), "resourceClaims": [{"name": "gpu", "resourceClaimName": other}]},
            }))),
            _ => {
                let result = allocation_result("n", "g0", rng.choice(["1Gi", "2Gi"]).unwrap(), 0);
                let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": other, "uid": uid, "controller": true});
                state.apply::<api::ResourceClaim>(&parse(json!({
                    "metadata": {"namespace": "ns", "name": name, "ownerReferences": [owner]},
                    "spec": {},
                    "status": {"allocation": {"devices": {"results": vec![result; rng.usize(..3)]}}},
                })));
            }
        }
    }

    #[test]
    fn each_claim_is_listed_once_and_a_grouped_one_has_that_size_and_a_bound_pod() {
        let (mut state, mut rng, mut grouped) = (cluster(&[]), Rng::with_seed(1), 0);
        for _ in 0..3000 {
            change_something(&mut state, &mut rng);
            let mut listed: Vec<_> = state.other_claims("ns").map(|(key, _)| key).collect();
            for (used, keys) in state.claims_of_bound_pods("ns") {
                for key in keys {
                    let claim = &state.claims[key];
                    let owner = claim.owner.as_ref().unwrap();
                    let pod = &state.pods[&key.sibling(&owner.name)];
                    assert!(pod.uid == owner.uid && pod.node.is_some());
                    assert!(matches!(claim.allocated_devices(), [device] if device.used == *used));
                    grouped += 1;
                }
                listed.extend(keys);
            }
            listed.sort();
            let all: Vec<_> = in_namespace(&state.claims, "ns")
                .map(|(key, _)| key)
                .collect();
            assert_eq!(listed, all);
            assert_eq!(state.namespace_claims.is_empty(), all.is_empty());
        }
        assert!(grouped > 50, "{grouped}");
    }
}
