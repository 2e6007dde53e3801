//! This module owns [`ClusterState`], the picture of the cluster that every decision starts from.

mod autosized;
mod cluster;
#[cfg(test)]
pub(crate) mod fixtures;
mod gangs;
mod gpu_tenants;
mod idle;
mod interner;
mod namespace_claims;
mod nodes;
mod nominations;
mod optional_kinds;
mod pod_claims;
mod pods;
mod policies;
mod shared;
mod taint_rules;
mod unbound_pod;
mod updates;
mod volumes;

pub use autosized::SizedPod;
pub use cluster::{ClusterState, Nomination};
pub use gangs::Gang;
pub use idle::Idleness;
pub use optional_kinds::{OPTIONAL_KINDS, OptionalKind};
pub use pod_claims::{PodClaims, UnallocatedClaim};
pub use pods::Pods;
pub use shared::SharedState;
pub use unbound_pod::UnboundPod;
pub use updates::WatchedResource;
pub use volumes::Volumes;
