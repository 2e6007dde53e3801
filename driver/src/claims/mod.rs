//! Prepares and unprepares ResourceClaims on this node, and keeps the ledger of those that are
//! prepared.

pub mod allocation;
pub mod api;
pub mod burst_policy;
pub mod cdi;
pub(crate) mod enforcer;
pub mod ledger;
pub(crate) mod prepare;
pub(crate) mod rebuild;
pub(crate) mod reconcile;
pub(crate) mod setup;
pub(crate) mod stale;
pub mod status;
