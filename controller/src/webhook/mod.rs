//! This module serves the admission webhooks over TLS. Every replica serves them.

mod allocations;
mod budgets;
pub mod certificates;
mod completeness;
mod handlers;
mod lookups;
mod parameters;
mod policies;
mod quotas;
mod reservations;
mod review;
mod rotation;
mod translation;

pub use handlers::{WebhookConfig, router};
