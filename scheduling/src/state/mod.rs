//! This module owns [`ClusterState`], the picture of the cluster that every decision starts from.

mod cluster;
#[cfg(test)]
pub(crate) mod fixtures;
mod nominations;
mod pod_claims;
mod pod_kind;
mod taint_rules;
mod updates;

pub use cluster::{ClusterState, Nomination};
pub use pod_claims::{PodClaims, UnallocatedClaim};
pub use pod_kind::PodKind;
pub use updates::WatchedResource;
