//! This module checks claims against the budget of their namespace.
//!
//! Kubernetes' own quotas can count devices but not their capacity. A budget is written in a
//! ResourceQuota, and our webhook enforces it when a claim is created.

mod charge;
mod check;
mod limits;
mod status;
mod usage;

pub use charge::{Charge, Charges};
pub use check::{NewClaim, Refusal, admit, check_allocation, is_overrun};
pub use limits::{BudgetExceeded, Limits};
pub use status::{BudgetStatus, quota_events, statuses};
pub use usage::{ClaimReservation, RESERVATION_SECONDS, Usage, knows_all_templates};

#[cfg(test)]
mod tests;
