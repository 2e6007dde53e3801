//! This module decides what the webhooks refuse, what they warn about, and which pods they gate.

mod claims;
mod classes;
mod constraints;
mod findings;
mod gate;
mod near_misses;
mod old_stack;
mod other_quotas;
mod pods;

pub use claims::{check_claim, forbidden_timeslice};
pub use classes::check_class;
pub use constraints::check_distinct_values;
pub use findings::Findings;
pub use gate::{add_gate, record_pod_group};
pub use near_misses::near_misses;
pub use old_stack::old_stack_warnings;
pub use other_quotas::refusal_by_quota;
pub use pods::{SpecsByName, check_pod, pod_warnings};
