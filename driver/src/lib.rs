//! The node side of Tranche.

pub mod cdi;
mod client;
pub mod config;
#[doc(hidden)]
pub mod enforce;
mod failpoint;
mod files;
pub mod grant;
mod health;
pub mod hook;
mod host;
mod housekeeping;
mod http;
pub mod inventory;
pub mod keeper;
pub mod kubelet;
pub mod ledger;
mod metrics;
pub mod monitor;
pub mod mps;
mod nvml;
pub mod paths;
pub mod plugin;
mod prepare;
pub mod publish;
mod reconcile;
pub mod report;
pub mod root;
pub mod selftest;
mod setup;
pub mod watchdog;
