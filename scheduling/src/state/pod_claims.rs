//! This file resolves the claims and templates that a pod names.

use std::sync::Arc;

use super::cluster::ClusterState;
use crate::model::{Claim, ClaimRef, ClaimSpec, ObjectKey, Pod, fingerprint};

/// A spec that has yet to be allocated, with its claim if that has been created.
pub type UnallocatedClaim<'a> = (&'a Arc<ClaimSpec>, Option<(ObjectKey, &'a Claim)>);

/// A pod's claims, as far as they are known.
#[derive(Default)]
pub struct PodClaims<'a> {
    /// The claims that have yet to be allocated.
    pub open: Vec<UnallocatedClaim<'a>>,
    /// The node that the pod has to run on, because one of its claims is allocated there.
    pub tied_to: Option<&'a str>,
    /// For each of `open`, the name of the template that it is made from.
    templates: Vec<Option<&'a str>>,
    /// The names of claims and templates that do not exist.
    pub missing: Vec<&'a str>,
}

impl<'a> PodClaims<'a> {
    /// The specs that have yet to be allocated.
    pub fn specs(&self) -> impl Iterator<Item = &'a Arc<ClaimSpec>> {
        self.open.iter().map(|(spec, _)| *spec)
    }

    /// The name of the template that one of the open specs comes from.
    pub fn template_of(&self, spec: &Arc<ClaimSpec>) -> Option<&'a str> {
        let position = self.specs().position(|own| Arc::ptr_eq(own, spec))?;
        self.templates[position]
    }

    pub fn lacks_any(&self) -> bool {
        !self.missing.is_empty() || self.specs_without_claim().next().is_some()
    }

    /// The state has one copy of each spec, so its address stands for it.
    pub fn fingerprint(&self) -> u64 {
        let specs: Vec<_> = self.specs().map(Arc::as_ptr).collect();
        fingerprint((specs, self.tied_to, &self.missing))
    }

    /// The specs of the templates from which no claim has been created yet.
    pub fn specs_without_claim(&self) -> impl Iterator<Item = &'a Arc<ClaimSpec>> {
        let without_claim = self.open.iter().filter(|(_, claim)| claim.is_none());
        without_claim.map(|(spec, _)| *spec)
    }
}

impl ClusterState {
    pub fn pod_claims<'a>(&'a self, key: &ObjectKey, pod: &'a Pod) -> PodClaims<'a> {
        let mut claims = PodClaims {
            open: Vec::with_capacity(pod.claims.len()),
            templates: Vec::with_capacity(pod.claims.len()),
            ..PodClaims::default()
        };
        for reference in &pod.claims {
            match self.find_claim(key, reference) {
                Some((_, claim)) if claim.is_allocated() => {
                    if let Some(device) = claim.allocated_devices().first() {
                        claims.tied_to = Some(&device.node);
                    }
                }
                Some((claim_key, claim)) => {
                    claims.open.push((&claim.spec, Some((claim_key, claim))));
                }
                None => match self.find_template_spec(key, reference) {
                    Some(spec) => claims.open.push((spec, None)),
                    None => {
                        let name = reference.template.as_deref().or(reference.claim.as_deref());
                        claims.missing.extend(name);
                    }
                },
            }
            claims
                .templates
                .resize(claims.open.len(), reference.template.as_deref());
        }
        claims
    }

    /// Those of a pod's claims that exist, whether they are allocated or not.
    pub fn existing_claims<'a>(
        &'a self,
        key: &ObjectKey,
        pod: &Pod,
    ) -> impl Iterator<Item = &'a Claim> {
        let found = pod
            .claims
            .iter()
            .filter_map(|reference| self.find_claim(key, reference));
        found.map(|(_, claim)| claim)
    }

    fn find_claim(&self, pod: &ObjectKey, reference: &ClaimRef) -> Option<(ObjectKey, &Claim)> {
        let key = pod.sibling(reference.claim.as_ref()?);
        let claim = self.claims.get(&key)?;
        Some((key, claim))
    }

    fn find_template_spec(&self, pod: &ObjectKey, reference: &ClaimRef) -> Option<&Arc<ClaimSpec>> {
        let key = pod.sibling(reference.template.as_ref()?);
        Some(&self.templates.get(&key)?.spec)
    }
}
