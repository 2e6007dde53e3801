//! This module checks claims against the budget of their namespace.
//!
//! Kubernetes' own quotas can count devices but not their capacity. A budget is written in a
//! ResourceQuota, and our webhook enforces it when a claim is created.

mod charge;
mod check;
mod status;
mod usage;

pub use charge::{Charge, ClaimCharge, claim_charge};
pub use check::{BudgetExceeded, admit, check_pod, limit_on};
pub use status::{BudgetStatus, excess_events, statuses};
pub use usage::{ClaimReservation, RESERVATION_SECONDS, knows_all_templates};

#[cfg(test)]
mod tests;
